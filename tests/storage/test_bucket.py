"""A cache in S3 serves what a folder does, whatever happens to the store and the local disk."""

import gzip
import itertools
import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import headrace
from headrace_server import local
from headrace_server.cli.cache import cache as command
from headrace_server.core.columns import Column, ColumnType
from headrace_server.core.counters import Counts
from headrace_server.ingest.files import SIZES
from headrace_server.runs.pruning import holdings, prune
from headrace_server.storage.blocks import write_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table, columns_at
from tests.support.data import bytes_of, random_lengths, write_tokens
from tests.support.s3 import sometimes
from tests.support.servers import own_port

pytestmark = pytest.mark.slow
LISTS = ColumnType("list", "int32")


def steps_of(job):
    with headrace.Loader(job) as loader:
        return list(map(bytes_of, loader))


@pytest.fixture
def job(tmp_path):
    for number in range(3):
        write_tokens(tmp_path / f"data/{number}.parquet", random_lengths(700, 300, number), 700 * number)
    return {"sources": str(tmp_path / "data"), "batch": {"max_tokens": 8192}}


@pytest.fixture
def expected(job):
    return steps_of(job)


@pytest.fixture
def cache(expected, url, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE", url)
    return Cache()


def test_it_serves_resumes_and_prunes_as_a_folder_does(job, expected, cache, url):
    with headrace.Loader(job) as loader:
        first = list(map(bytes_of, itertools.islice(loader, 5)))
        state = loader.state_dict()
        (listed,) = json.loads(CliRunner().invoke(command, ["--cache", url, "--json"]).output)["data_sets"]
        assert listed["in_use"] and listed["rows"] == 2100 and not prune(cache).removed
    assert not prune(cache, older_than=3600).removed
    assert "Removed 1 data set" in CliRunner().invoke(command, ["prune", "--cache", url]).output
    assert holdings(cache).bytes == 0
    with headrace.Loader(job, state=state) as loader:
        assert first + list(map(bytes_of, loader)) == expected


@pytest.mark.parametrize("keys", [{"chunk": 64, "boundaries": "documents"}, {"max_length": 99, "too_long": "split"}])
def test_rows_that_are_cut_are_the_same(job, keys, url, monkeypatch):
    job["sources"] = {"train": {"path": job["sources"], "holdout": {"valid": 0.1}, **keys}}
    expected = steps_of(job)
    monkeypatch.setenv("HEADRACE_CACHE", url)
    assert steps_of(job) == expected


def test_compressed_text_and_token_files_are_the_same(url, tmp_path, monkeypatch):
    dice, tokenizer = np.random.default_rng(0), Path(__file__).parents[1] / "project/corrected/tokenizer"
    lines = (f"{dice.bytes(dice.integers(1, 30)).hex()}\n" for _ in range(500))
    (tmp_path / "lines.txt.gz").write_bytes(gzip.compress("".join(lines).encode()))
    np.save(tmp_path / "ids.npy", dice.integers(0, 50, 20_000, np.uint16))
    text = {"path": str(tmp_path / "lines.txt.gz"), "tokenizer": str(tokenizer)}
    tokens = {"path": str(tmp_path / "ids.npy"), "flat": {"eos": 7}, "chunk": 64, "boundaries": "documents"}
    job = {"sources": {"text": text, "tokens": tokens}, "batch": {"max_tokens": 2048}}
    monkeypatch.setattr(SIZES, "piece_bytes", 4000)  # so that pieces wait in the cache
    expected = steps_of(job)
    monkeypatch.setenv("HEADRACE_CACHE", url)
    assert steps_of(job) == expected


def test_a_later_rank_joins_the_live_run_though_the_files_changed(job, expected, cache, tmp_path):
    with headrace.Loader(job, rank=1, world_size=2) as first, headrace.Loader(job, rank=0, world_size=2) as second:
        steps = len(first)
        write_tokens(tmp_path / "data/3.parquet", random_lengths(700, 300))
        with pytest.warns(headrace.HeadraceWarning):
            assert len(second) == steps
    with headrace.Loader(job, rank=1, world_size=2) as later:
        assert len(later) > steps


HARM = {
    "flipped": lambda content, other: (
        np.frombuffer(content, np.uint8) ^ (np.arange(len(content)) % 4000 == 99)
    ).tobytes(),
    "shortened": lambda content, other: content[:100],
    "another's": lambda content, other: other.ljust(len(content))[: len(content)],
    "removed": None,
}


@pytest.mark.parametrize("harm", HARM)
def test_damaged_objects_are_noticed_and_rebuilt(job, expected, cache, harm):
    assert steps_of(job) == expected
    bucket = cache.backend
    contents = {name: bucket.read("blocks", name) for name in cache.files("blocks")}
    for name, other in zip(contents, np.roll(list(contents), 1)):
        if HARM[harm]:
            bucket.write("blocks", name, HARM[harm](contents[name], contents[other]))
        else:
            cache.remove("blocks", name)
    assert steps_of(job) == expected
    assert {name: bucket.read("blocks", name) for name in contents} == contents


@pytest.mark.parametrize("fault", ["drop", "throttle", "lose", "unrouted"])
def test_failing_requests_only_slow_a_run(job, expected, cache, relay, fault):
    relay.fault = sometimes(fault, 0.2)
    cache.check()
    assert steps_of(job) == expected
    cache.report(counts := Counts())
    assert counts.snapshot().totals["s3_retries"] > 5


def test_a_warm_local_cache_spares_s3_and_its_damage_is_only_a_miss(job, expected, url, relay, tmp_path, monkeypatch):
    cache = pickle.loads(pickle.dumps(Cache(url, tmp_path / "local", 10**7)))
    monkeypatch.setattr(local, "Cache", lambda: cache)
    cache.report(Counts())
    assert steps_of(job) == expected and relay.bytes_read("/blocks/") == 0
    cache.report(counts := Counts())
    (file,), seen = (tmp_path / "local").iterdir(), counts.snapshot()
    assert seen.totals["local_cache_hit_bytes"] > 600_000 and not seen.totals["local_cache_miss_bytes"]
    assert seen.gauges["local_cache_bytes"] == file.stat().st_size
    content = bytearray(file.read_bytes())
    content[-400_000::30_000] = bytes(len(content[-400_000::30_000]))
    file.write_bytes(content)
    assert steps_of(job) == expected and (fetched := relay.bytes_read("/blocks/"))
    assert steps_of(job) == expected and relay.bytes_read("/blocks/") == fetched


def test_a_local_cache_that_cannot_be_written_only_slows_a_run(job, expected, url, tmp_path, monkeypatch, caplog):
    (tmp_path / "local").write_text("a file")
    monkeypatch.setattr(local, "Cache", lambda: Cache(url, tmp_path / "local"))
    assert steps_of(job) == expected
    assert "cannot write to the local cache" in caplog.text
    with pytest.raises(headrace.CacheError, match="choose another folder with --local-cache"):
        Cache(url, tmp_path / "local").check()


@pytest.mark.parametrize(("length", "rows", "windows"), [(12, 1_310_720, 10), (500, 20_000, 1), (3000, 1000, 0)])
def test_with_a_tenth_kept_locally_an_epoch_reads_s3_at_most_twice(url, relay, tmp_path, length, rows, windows):
    """Without windows, the rows are read as if one were too large to keep."""
    dice = np.random.default_rng(0)
    values = dice.integers(0, 60_000, (4, rows // 4 * length), np.uint16)
    blocks = [write_block(Cache(url), {"x": Column(LISTS, own, np.full(rows // 4, length))}) for own in values]
    size = sum(block.size for block in blocks)
    table = Table(Cache(url, tmp_path / "local", size // 10), blocks)
    table.mapped.expect_windows_of(windows and size // windows, rows // (windows or 1))
    spans = dice.permutation(np.arange(rows).reshape(-1, 2048 if windows > 1 else 1))
    for window in spans.reshape(windows or 1, -1):
        for frame in np.array_split(dice.permutation(window), 20):
            found = columns_at(table, {"x": LISTS}, frame)["x"].values
            assert np.array_equal(found, values.reshape(rows, length)[frame].ravel())
    assert size < relay.bytes_read("/blocks/") < 2 * size
    assert sum(path.stat().st_size for path in (tmp_path / "local").iterdir()) <= size // 10


def test_a_store_that_ignores_conditions_is_refused(url, relay):
    Cache(url).check()
    relay.fault = lambda method, path: "agree"
    with pytest.raises(headrace.CacheError, match="does not honour conditional writes"):
        Cache(url).check()


def test_mistakes_are_refused_with_their_cause(url, tmp_path, monkeypatch):
    with pytest.raises(headrace.CacheError, match="make the bucket"):
        Cache("s3://absent/prefix").check()
    for wrong in "s3://key:hunter2@cache/a", "gs://cache/a", "s3://", "s3://cache/../a":
        with pytest.raises(headrace.UsageError, match="like s3://bucket/prefix") as caught:
            Cache(wrong)
        assert "hunter2" not in str(caught.value)
    for arguments in (tmp_path, tmp_path), (url, None, 10**9), (url, tmp_path, 500):
        with pytest.raises(headrace.UsageError, match=r"local.cache"):
            Cache(*arguments)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(headrace.CacheError, match="check this machine's credentials"):
        Cache(url).check()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{own_port()}")
    with pytest.raises(headrace.CacheError, match="did not answer"):
        Cache(url).backend.check(seconds=0)


def test_keys_may_come_from_a_profile(url, seaweed, tmp_path, monkeypatch):
    keys = [f"{name.lower()} = {seaweed[name]}\n" for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    (tmp_path / "credentials").write_text("[team]\n" + "".join(keys))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", f"http://127.0.0.1:{own_port()}")  # should the refusal fail
    with pytest.raises(headrace.CacheError, match="there are no credentials"):
        Cache(url).check()
    monkeypatch.setenv("AWS_PROFILE", "team")
    Cache(url).check()


def test_keys_that_are_replaced_in_their_file_are_read_again(url, seaweed, tmp_path, monkeypatch):
    def write_keys(secret):
        keys = f"aws_access_key_id = {seaweed['AWS_ACCESS_KEY_ID']}\naws_secret_access_key = {secret}\n"
        (tmp_path / "credentials").write_text(f"[default]\n{keys}")

    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "credentials"))
    write_keys("expired")
    with pytest.raises(headrace.CacheError, match="check this machine's credentials"):
        (cache := Cache(url)).check()
    write_keys(seaweed["AWS_SECRET_ACCESS_KEY"])
    cache.check()


def test_a_process_that_ends_does_not_wait_for_an_outage(url, relay):
    program = f"""
import threading, time
from headrace_server.storage.cache import Cache
from headrace_server.storage.s3.client import tally
threading.Thread(target=Cache({url!r}).backend.has_blocks, args=[dict(a=1, b=1)], daemon=True).start()
while not tally.take()["s3_retries"]:
    time.sleep(0.05)
"""
    relay.fault = lambda method, path: "drop"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=30)
