"""Token files give the very steps that the same rows give from Parquet, with no copy, for as long as they last."""

import contextlib
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace.errors import DataError, StateError
from headrace_server.ingest.files import SIZES, describe_file
from headrace_server.ingest.tokens.ranges import merged, read_ranges
from headrace_server.runs.pruning import prune
from headrace_server.storage.blocks import Origin
from headrace_server.storage.cache import Cache
from tests.support.byte_tokens import byte_tokenizer, text_source
from tests.support.data import bytes_of
from tests.tokens.support import EOS, documents, job_of, joined, served, steps_of, write_pair, write_parquet

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
PARTS = [documents(count, seed=count, vocabulary=256) for count in (150, 1, 120)]
APART = {"chunk": 32, "boundaries": "documents"}
PACKED = {"batch": {"max_tokens": 128, "layout": "packed"}}
JOBS = {
    "rows": ({}, {"epochs": 2}),
    "packed rows": ({}, PACKED),
    "skip": ({"max_length": 20, "too_long": "skip"}, {}),
    "truncate": ({"columns": {"input_ids": {"max_length": 20, "side": "left"}}, "too_long": "truncate"}, {}),
    "split": ({"max_length": 8, "too_long": "split"}, {"loss": None}),
    "chunks": ({"chunk": 32}, {"epochs": 2}),
    "chunks without a loss": ({"chunk": 32}, {"loss": None, "shuffle": False}),
    "a last chunk of one token": ({"chunk": sum(map(len, joined(PARTS))) - 1}, {"batch": {"max_rows": 2}}),
    "documents": (APART, {"mix": {"mode": "weighted", "unit": "tokens"}, "steps": 40}),
    "packed documents": (APART, PACKED),
    "chunks without a target": (APART | {"chunk": 2}, {}),
    "rotate": (APART | {"rotate": True}, {"epochs": 4}),
    "masked rows": ({}, {"loss": "masked", "epochs": 2}),
    "masked documents": (APART, {"loss": "masked"} | PACKED),
    "stratify": ({}, {"stratify": True, "accumulate": 4}),
    "shapes": ({}, {"batch": {"max_tokens": 256, "shapes": 3}}),
    "holdout": ({"holdout": {"valid": 0.1, "small": 3}}, {}),
    "holdout of documents": (APART | {"holdout": {"valid": 0.2}}, {}),
    "holdout of masked chunks": ({"chunk": 32, "holdout": {"valid": 0.2}}, {"loss": "masked"}),
}


@pytest.fixture
def kinds(tmp_path, monkeypatch):
    """The same rows as Parquet, as pairs and as flat files, of which the last two have several blocks each."""
    monkeypatch.setattr(SIZES, "piece_bytes", 500)
    for number, rows in enumerate(PARTS):
        write_parquet(tmp_path / f"{number}.parquet", rows)
        write_pair(tmp_path / str(number), rows, ("uint16", "int32", "uint8")[number])
        np.save(tmp_path / f"{number}.npy", np.array(joined(rows), np.uint16))
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(["<mask>"])
    both = {"tokenizer": text_source(tmp_path, [], {}, tokenizer)["tokenizer"]}
    return [
        both | keys | {"path": [f"{tmp_path}/{number}{ending}" for number in range(3)]}
        for ending, keys in ((".parquet", {}), ("", {}), (".npy", {"flat": {"eos": EOS}}))
    ]


def job_with(source, case):
    own, keys = JOBS[case]
    sources = {"web": source | own, "other": source | {"path": source["path"][2], "chunk": 16}}
    evaluated = {"test": {"like": "web", "path": source["path"][0]}}
    return job_of(None, sources=sources, eval=evaluated, loss="causal", ranks=2) | keys


@pytest.mark.parametrize("case", JOBS)
def test_steps_equal_those_from_parquet(case, kinds):
    expected, *found = (steps_of(job_with(source, case), rank=1, world_size=3) for source in kinds)
    assert expected[0] and found == [expected] * 2


@pytest.mark.parametrize("case", ["split", "documents", "holdout of masked chunks"])
def test_through_the_server_and_across_a_resume(case, kinds, server):
    job = job_with(kinds[1], case)
    expected = steps_of(job_with(kinds[0], case))
    assert steps_of(job, server=server.address) == expected
    with headrace.Loader(job) as loader:
        state = loader.state_dict(5)
    assert steps_of(job, server=server.address, state=state)[0] == expected[0][5:]


@pytest.fixture
def large(tmp_path):
    """Only a sample of it is digested."""
    ids = np.random.default_rng(0).integers(1, 50_000, (4000, 1000))
    return write_pair(tmp_path / "web", ids.tolist()), ids


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, APART | {"chunk": 512}, APART | {"holdout": {"valid": 0.1}, "chunk": 512}])
def test_the_cache_holds_no_token_and_no_chunk(keys, large, cache_folder):
    job = job_of({"path": large[0]} | keys, batch={"max_tokens": 2**18})
    assert len(joined(served(job))) == pytest.approx(large[1].size * (0.9 if "holdout" in keys else 1), rel=0.02)
    assert Cache().size() < (0.025 if "holdout" in keys else 0.015) * 2 * large[1].size


def overwrite(path, keep_time=False):
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(300_000)
        file.write(b"\1\1" * 1000)
    if keep_time:
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "shrinks": lambda path: os.truncate(path, 4096),
    "is overwritten": overwrite,
    "is overwritten with its time kept": lambda path: overwrite(path, True),
    "is replaced": lambda path: (
        path.with_name("new").write_bytes(bytes(8_000_000)),
        path.with_name("new").replace(path),
    ),
    "is moved": lambda path: path.rename(path.with_name("moved")),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_that_changes_under_a_run_is_an_error(change, large, address):
    (prefix, ids), job = large, job_of({"path": large[0], "chunk": 1000}, batch={"max_rows": 64}, epochs=100)
    with headrace.Loader(job, server=address, device="cpu") as loader:
        steps = iter(loader)
        next(steps)
        CHANGES[change](Path(f"{prefix}.bin"))
        with pytest.raises(DataError, match=r"web\.bin"):
            for (batch,) in steps:
                assert (batch["input_ids"].numpy() == ids[batch.row_ids]).all()
    assert Path(f"{prefix}.bin").exists() != (change == "is moved")


@pytest.mark.slow
def test_a_file_that_shrinks_in_the_middle_of_a_read_crashes_nothing(tmp_path):
    path, starts = tmp_path / "a.bin", np.arange(0, 2**24, 2**12)
    for attempt in range(20):
        path.write_bytes(b"\7" * 2**24)
        file = describe_file(str(path), str(path))
        origin = Origin(file.name, file.location, file.size, file.version, 0)
        (cut := threading.Timer(attempt / 4000, os.truncate, [path, 0])).start()
        with pytest.raises(DataError, match=r"a\.bin changed"):
            while True:
                assert (read_ranges([origin], starts * 0, starts, starts * 0 + 2**11) == 7).all()
        cut.join()


@pytest.mark.slow
def test_a_state_knows_its_files_by_their_index_and_a_sample(large, address):
    prefix, ids = large
    job = job_of({"path": prefix, "chunk": 1000}, batch={"max_rows": 4}, ranks=2)
    seat = {"server": address, "rank": 0, "world_size": 2}
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(headrace.Loader(job, **seat))
        state, expected = old.state_dict(3), bytes_of(old.step(3))
        Path(f"{prefix}.bin").touch()
        # A rank that opens now must not join the run that can no longer be served.
        new = stack.enter_context(headrace.Loader(job, state=state, **seat))
        assert bytes_of(next(iter(new))) == expected
        with pytest.raises(DataError, match="resume from the last state"):
            old.step(4)
    rows = ids.tolist()
    for other in [[9, *rows[0][1:]], *rows[1:]], [rows[0][:-1], rows[0][-1:] + rows[1], *rows[2:]]:
        write_pair(Path(prefix), other)
        with pytest.raises(StateError, match="other data"):
            len(headrace.Loader(job, state=state, **seat))


def test_pruning_and_damage_cost_only_the_offsets(kinds, tmp_path):
    job = job_with(kinds[1], "holdout of documents")
    expected, files = steps_of(job), {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    with headrace.Loader(job) as loader:
        len(loader)
        prune(Cache())
        assert list(map(bytes_of, loader)) == expected[0]
    for key in Cache().files("blocks"):
        path = Cache().path("blocks", key)
        path.write_bytes(bytes(path.stat().st_size))
    assert steps_of(job) == expected
    assert prune(Cache()).kept_bytes == 0 and steps_of(job) == expected
    assert {path: path.read_bytes() for path in files} == files


@pytest.mark.parametrize("waste", [0, 0.2])
def test_merged_ranges_cover_what_is_wanted_and_little_more(waste):
    for rng in map(np.random.default_rng, range(100)):
        starts, sizes = rng.integers(0, 3000, 50), rng.integers(1, 60, 50)
        wanted, fetched = np.zeros((2, 3100), int)
        for start, size in zip(starts, sizes):
            wanted[start : start + size] = 1
        for start, size in zip(*merged(starts, sizes, waste)):
            fetched[start : start + size] += 1
        assert (fetched >= wanted).all() and fetched.max() == 1 and fetched.sum() <= (1 + waste) * wanted.sum()
