"""The same rows give the same batches in every format, whether a file is read whole or in pieces."""

import csv
import json
import lzma

import pyarrow as pa
import pyarrow.feather
import pytest

import headrace
from headrace_server.storage.cache import Cache
from tests.ingest.support import (
    GPT2,
    column,
    compressed,
    contents_of,
    job_of,
    reference,
    refusal,
    sentences,
    served,
    write,
    write_arrow,
    write_csv,
    write_jsonl,
    write_parquet,
)
from tests.support.data import bytes_of, random_lengths, tokens_of

AWKWARD = ['say "hi", twice', "two\nlines\r\nhere", "tab\there; and | more", " 007 ", "2024-05-01", "NA", "\u2028\x85"]
ROWS = [
    {"input_ids": tokens_of(row, length), "label": row % 3 - 1, "score": row / 8, "good": row % 2 == 0, "note": note}
    for row, (length, note) in enumerate(zip(random_lengths(420, 30), (AWKWARD + sentences(53)) * 7))
]


def saved_to_disk(folder):
    import datasets

    datasets.Dataset.from_list(ROWS).save_to_disk(folder / "saved", num_shards=5)
    write_arrow(folder / "saved" / "cache-0123.arrow", ROWS[:5])  # as `map` leaves one
    return folder / "saved"


def feather(folder):
    pyarrow.feather.write_feather(pa.Table.from_pylist(ROWS), folder / "a.feather", compression="lz4", chunksize=30)
    return folder / "a.feather"


def with_dictionary(folder):
    table = pa.Table.from_pylist(ROWS)
    return write_arrow(folder / "a.arrow", table.set_column(4, "note", table["note"].dictionary_encode()), rows=25)


def in_shards(folder):
    write_parquet(folder / "0.parquet", ROWS[:100])
    write_jsonl(folder / "1.jsonl", ROWS[100:101])
    write_csv(folder / "2.csv", ROWS[101:])
    return folder


WRITERS = {
    "parquet": lambda folder: write_parquet(folder / "a.parquet", ROWS, row_group_size=25),
    "arrow stream": lambda folder: write_arrow(folder / "a.arrow", ROWS, rows=25),
    "arrow file": lambda folder: write_arrow(folder / "a.arrow", ROWS, pa.ipc.new_file, rows=25),
    "arrow with dictionary": with_dictionary,
    "arrow, gzip": lambda folder: compressed(write_arrow(folder / "a.arrow", ROWS, pa.ipc.new_file), "gzip", "gz"),
    "feather": feather,
    "save_to_disk": saved_to_disk,
    "jsonl": lambda folder: write_jsonl(folder / "a.jsonl", ROWS),
    "jsonl named json": lambda folder: write_jsonl(folder / "a.json", ROWS),
    "jsonl, gzip": lambda folder: compressed(write_jsonl(folder / "a.jsonl", ROWS), "gzip", "gz"),
    "jsonl, zstd": lambda folder: compressed(write_jsonl(folder / "A.JSONL", ROWS), "zstd", "ZST"),
    "jsonl, bzip2": lambda folder: compressed(write_jsonl(folder / "a.jsonl", ROWS), "bz2", "bz2"),
    "json array": lambda folder: write(folder / "a.json", json.dumps(ROWS)),
    "json array, indented": lambda folder: write(folder / "a.json", json.dumps(ROWS, indent=1, ensure_ascii=False)),
    "json array, xz": lambda folder: write(folder / "a.json.xz", lzma.compress(json.dumps(ROWS).encode())),
    "json objects, indented": lambda folder: write(folder / "a.json", "\n".join(json.dumps(r, indent=1) for r in ROWS)),
    "csv": lambda folder: write_csv(folder / "a.csv", ROWS),
    "csv, semicolons": lambda folder: write_csv(folder / "a.csv", ROWS, delimiter=";", quoting=csv.QUOTE_ALL),
    "csv, gzip": lambda folder: compressed(write_csv(folder / "a.csv", ROWS), "gzip", "gz"),
    "tsv": lambda folder: write_csv(folder / "a.tsv", ROWS, delimiter="\t"),
    "three formats": in_shards,
}


def run_of(path):
    with headrace.Loader(job_of(path) | {"batch": {"max_tokens": 1000}}) as loader:
        return [bytes_of(step) for step in loader], loader.state_dict()


@pytest.mark.parametrize("cut", [False, True], ids=["whole", "in pieces"])
@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.slow
def test_every_format_gives_the_same_batches_and_state(name, cut, tmp_path, tmp_path_factory, request):
    expected = run_of(write_parquet(tmp_path_factory.mktemp("plain") / "a.parquet", ROWS))
    if cut:
        request.getfixturevalue("small_pieces")
    pieces = request.getfixturevalue("prepared_pieces")
    path = WRITERS[name](tmp_path)
    assert served(path) == ROWS
    assert run_of(path) == expected
    assert len(pieces) > 4 if cut else len(pieces) <= len(list(tmp_path.rglob("*")))
    assert not list((Cache().folder / "spools").glob("*/*"))


@pytest.mark.parametrize("writer", [write_parquet, write_arrow])
@pytest.mark.slow
def test_one_huge_row_group_or_batch_is_tokenized_in_many_tasks(writer, tmp_path, small_pieces, prepared_pieces):
    texts = sentences(600)
    path = writer(tmp_path / f"a.{writer.__name__[6:]}", {"text": texts})
    ids = column("input_ids", path, tokenizer=GPT2, columns={"input_ids": {"text": "text"}})
    assert ids == reference(GPT2)(texts)["input_ids"]
    assert len(prepared_pieces) > 4


def test_blocks_are_bounded_though_a_record_batch_is_not(tmp_path, monkeypatch, small_pieces):
    monkeypatch.setattr("headrace_server.storage.blocks.BLOCK_BYTES", 5000)
    blocks = contents_of(write_arrow(tmp_path / "a.arrow", ROWS), columns=["input_ids"]).blocks
    assert sum(block.rows for block in blocks) == len(ROWS)
    assert max(block.columns["input_ids"].elements * 2 for block in blocks) <= 5000


@pytest.mark.parametrize("name", ["parquet", "arrow stream", "arrow file", "jsonl, gzip", "jsonl, zstd", "json array"])
def test_a_file_that_is_cut_short_is_refused_even_when_rows_may_be_skipped(name, tmp_path):
    path = WRITERS[name](tmp_path)
    write(path, path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert str(path) in refusal(path, on_error="skip")


@pytest.mark.parametrize(
    ("writer", "ending", "place"),
    [(write_parquet, "parquet", "row 400"), (write_arrow, "arrow", "row 400"), (write_jsonl, "jsonl", "line 401")],
)
def test_a_fault_in_a_late_piece_is_placed_in_the_whole_file(writer, ending, place, tmp_path, small_pieces):
    rows = [row | {"label": None} if at == 400 else row for at, row in enumerate(ROWS)]
    options = {"parquet": {"row_group_size": 25}, "arrow": {"rows": 25}}.get(ending, {})
    path = writer(tmp_path / f"a.{ending}", rows, **options)
    assert f"{path}, {place}: column 'label' is null" in refusal(path)


def test_empty_shards_add_no_rows(tmp_path):
    write_parquet(tmp_path / "0.parquet", pa.Table.from_pylist(ROWS).slice(0, 0))
    for name, content in {"1.jsonl": "", "2.json": "[ ]\n", "3.csv": "x,y\n", "4.tsv": "\n\n", "5.parquet": ""}.items():
        write(tmp_path / name, content)
    compressed(write(tmp_path / "6.jsonl", ""), "gzip", "gz")
    write_jsonl(tmp_path / "7.jsonl", ROWS[:3])
    assert served(tmp_path) == ROWS[:3]


def test_format_names_what_an_ending_does_not(tmp_path):
    path = write_jsonl(tmp_path / "part-00000", ROWS[:3])
    assert "has no known ending" in refusal(path)
    assert served(path, format="JSONL") == ROWS[:3]


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl"])
def test_a_pointer_of_git_lfs_is_named_as_one(name, tmp_path):
    path = write(tmp_path / name, "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 12\n")
    assert "git lfs pull" in refusal(path)
