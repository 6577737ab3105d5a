"""Which files a path names, on disk and in S3, and that all of them lie under the data roots."""

import json
import os

import pytest

import headrace
from headrace.errors import AccessError, DataError, JobError
from headrace.job import Source
from headrace_server.ingest.files import Roots
from headrace_server.ingest.globs import find_files
from headrace_server.ingest.listing import list_source
from headrace_server.storage.cache import Cache
from tests.ingest.support import (
    column,
    compressed,
    contents_of,
    job_of,
    refusal,
    served,
    write,
    write_arrow,
    write_csv,
    write_jsonl,
    write_parquet,
)

DATA = ["a.csv", "b [1].CSV", "license_plates.csv", "sub/c.csv", "sub/deep/é ü.csv"]
CLUTTER = ["_SUCCESS", ".a.csv.crc", "README.md", "LICENSE", "~$a.csv", ".git/x.csv", "_temporary/0.csv", "Thumbs.db"]
PATTERNS = [
    ("", DATA),
    ("/", DATA),
    ("/*.csv", DATA[:3]),
    ("/**/*.csv", DATA),
    ("/**", DATA),
    ("/s?b/*/*", DATA[4:]),
    ("/*/c.csv", DATA[3:4]),
    ("/b [1].CSV", DATA[1:2]),
    ("/_temporary/*", ["_temporary/0.csv"]),
]


def names(roots, base, *paths):
    return [file.name.removeprefix(f"{base}/") for file in find_files(roots, [f"{base}{path}" for path in paths])]


@pytest.mark.parametrize(("pattern", "expected"), PATTERNS)
def test_folders_and_globs_pass_over_clutter(pattern, expected, tmp_path):
    for name in DATA + CLUTTER:
        write(tmp_path / name, "x")
    assert names(Roots([tmp_path]), tmp_path, pattern) == expected


def test_a_list_gives_each_file_once_in_sorted_order(tmp_path, monkeypatch):
    monkeypatch.chdir(write(tmp_path / "run [2]" / "b.csv", "x").parent)
    write(tmp_path / "run [2]" / "a.csv", "x")
    assert [file.name[-5:] for file in find_files(Roots(), ["b.csv", "./*.csv", "a.csv"])] == ["a.csv", "b.csv"]


def test_nothing_tells_what_lies_outside_the_roots(tmp_path):
    secret = write(tmp_path / "data-private" / "secret.csv", "x")
    root = write(tmp_path / "data" / "a.csv", "x").parent
    (root / "link").symlink_to(secret.parent)
    (root / "loop").mkdir()
    (root / "loop" / "back").symlink_to(root / "loop")
    outside = [secret, secret.with_name("absent"), "../data-private/*", "link/absent", "*/../../data-private/*", "."]
    for path in [*outside, f"{tmp_path}/*/secret.csv", f"file://{secret}", "s3://bucket/a.csv"]:
        with pytest.raises(AccessError, match="outside the server's data roots"):
            find_files(Roots([root]), [str(path)])
    with pytest.raises(DataError, match="no data file"):
        find_files(Roots([root]), ["loop"])


def test_an_aligned_partner_must_lie_under_the_roots_too(tmp_path):
    german = write(tmp_path / "data" / "train.de", "eins\n")
    german.with_suffix(".en").symlink_to(write(tmp_path / "secret", "one\n"))
    with pytest.raises(AccessError):
        contents_of(german, roots=[german.parent], aligned=["de", "en"])


@pytest.mark.parametrize(
    "url",
    ["s3://corpora-private/web", "s3://corpora/website", "s3://corpora/web/../x", "gs://corpora/web", "s3://corpora/*"],
)
def test_a_url_must_match_a_root_in_scheme_bucket_and_whole_segments(url):
    with pytest.raises(AccessError):
        find_files(Roots(["s3://corpora/web/"]), [url])


@pytest.mark.parametrize(
    "url", ["s3://key:hunter2@bucket/a", "s3://bucket/a?secret_key=hunter2", "s3://hunter2:9000/a"]
)
def test_a_job_carries_no_credentials_or_endpoint_and_the_refusal_does_not_repeat_them(url):
    with pytest.raises(JobError, match="no user, port or query") as caught:
        headrace.Job.load(job_of(url))
    assert "hunter2" not in str(caught.value)


def test_what_cannot_be_read_as_files_is_refused_with_its_reason(tmp_path):
    os.mkfifo(tmp_path / "pipe.jsonl")
    assert "is a pipe or a device" in refusal(tmp_path / "pipe.jsonl")
    with pytest.raises(JobError, match="https:// cannot be read"):
        find_files(Roots([tmp_path]), ["https://localhost/a.csv"])
    write(tmp_path / "delta" / "_delta_log" / "0.json", "{}")
    assert "is a Delta table" in refusal(tmp_path / "delta")


def test_a_saved_data_set_must_be_one_whole_split(tmp_path):
    write(tmp_path / "dataset_dict.json", "{}")
    for split in "test", "train":
        write(tmp_path / split / "dataset_info.json", "{}")
        write(tmp_path / split / "state.json", json.dumps({"_data_files": [{"filename": "data.arrow"}]}))
    write_arrow(tmp_path / "train" / "data.arrow", {"n": [1]})
    assert f"holds the splits test, train; name one, as in {tmp_path}/train" in refusal(tmp_path)
    assert "lists data.arrow, which is missing" in refusal(tmp_path / "test")
    assert column("n", tmp_path / "train") == [1]


@pytest.mark.slow
def test_folders_and_globs_mean_the_same_in_s3(put):
    for name in DATA + CLUTTER:
        put(f"globs/data/{name}", b"x")
    put("globs/data-private/secret.csv", b"x")
    for pattern, expected in PATTERNS:
        assert names(Roots(["s3://globs/data"]), "s3://globs/data", pattern) == expected, pattern


def test_every_kind_of_file_is_read_from_s3_in_pieces(put, tmp_path, small_pieces, prepared_pieces):
    rows = [{"n": n, "ids": [n] * (n % 7 + 1)} for n in range(400)]
    files = [
        write_parquet(tmp_path / "a.parquet", rows, row_group_size=50),
        write_arrow(tmp_path / "a.arrow", rows, rows=50),
        write_jsonl(tmp_path / "a.jsonl", rows),
        compressed(write_jsonl(tmp_path / "b.jsonl", rows), "gzip", "gz"),
        write_csv(tmp_path / "a.csv", rows),
    ]
    for file in files:
        assert served(put(f"formats/{file.name}", file)) == rows
        assert prepared_pieces.count(file.name) > 1


def test_an_object_that_is_written_again_at_once_and_as_large_is_noticed(put, prepared_pieces):
    for value in 1, 1, 2:
        assert column("n", put("versions/a.jsonl", b'{"n": %d}' % value)) == [value]
    assert len(prepared_pieces) == 2


def test_what_s3_refuses_or_lacks_is_explained(put, monkeypatch):
    url = put("refusals/a.jsonl", b'{"n": 1}')
    assert "no data file was found at s3://refusals/b.jsonl" in refusal("s3://refusals/b.jsonl")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    assert "the server's credentials and endpoint" in refusal(url)


def test_a_loop_of_links_does_not_hide_a_link_out_of_the_roots(tmp_path):
    write(tmp_path / "outside" / "secret.txt", "x")
    root = write(tmp_path / "data" / "a.txt", "x").parent
    for name, target in {"loop": "loop", "out": "../outside", "both": "loop/../out"}.items():
        (root / name).symlink_to(target)
    for path in "loop/../out/secret.txt", "loop/../out", "loop/../out/*", "both/secret.txt", "loop/../both/absent":
        with pytest.raises(AccessError):
            find_files(Roots([root]), [path])
        with pytest.raises(AccessError):
            Roots([root]).check(f"{root}/{path}")


def listed_with_notes(path, **source):
    listing = list_source(Source(path=path, **source), Roots(), Cache())
    return [file.name.rpartition("/")[2] for file in listing.files], " ".join(listing.notes)


def test_data_with_the_name_of_clutter_is_read_or_noted(tmp_path):
    for name in "changelog/a.txt", "notice.txt", "policy.txt", "b.md", "README.md", "_c.txt.gz", "._policy.txt":
        write(tmp_path / name, "x")
    assert listed_with_notes(tmp_path / "**/*.txt") == (["a.txt", "notice.txt", "policy.txt"], "")
    assert listed_with_notes(tmp_path / "*.md", format="text") == (["b.md"], "")
    files, notes = listed_with_notes(tmp_path)
    assert files == ["a.txt", "policy.txt"]
    assert f"names: {tmp_path}/_c.txt.gz, {tmp_path}/b.md, {tmp_path}/notice.txt;" in notes
    assert "notice" not in listed_with_notes([tmp_path, tmp_path / "notice.txt"])[1]


def test_rows_that_are_reached_twice_are_noted(tmp_path):
    path = write(tmp_path / "v1" / "a.txt", "x")
    (tmp_path / "latest").symlink_to("v1")
    assert f"{tmp_path}/latest/a.txt and {path} seem to hold the same rows" in listed_with_notes(tmp_path)[1]
    assert listed_with_notes(path.parent)[1] == ""
    write(tmp_path / "v1" / "a.txt.gz", "x")
    assert f"{path} and {path}.gz seem" in listed_with_notes(path.parent)[1]


def test_many_double_stars_walk_each_folder_once_for_each(tmp_path, monkeypatch):
    write(tmp_path / ("a/" * 16) / "x.txt", "x")
    listings, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda folder: listings.append(folder) or scandir(folder))
    for pattern in "/**" * 1200, "/**/*" * 8:
        assert names(Roots([tmp_path]), tmp_path, f"{pattern}/*.txt") == ["a/" * 16 + "x.txt"]
    assert len(listings) < 400


def test_a_relative_path_that_finds_nothing_is_told_where_it_starts(tmp_path):
    with pytest.raises(DataError, match=f"is relative and so starts at {tmp_path} on the server"):
        find_files(Roots([tmp_path]), ["data/a.csv"])


def test_more_files_than_the_limit_are_refused(tmp_path, set_sizes):
    for name in "abc":
        write(tmp_path / f"{name}.txt", name)
    set_sizes(max_files=2)
    assert "more than the limit of 2 files" in refusal(tmp_path)
