"""Token files in a real S3 server are read by ranges."""

import os
from pathlib import Path

import numpy as np
import pytest

import headrace
from headrace.errors import DataError
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.stores import STORES
from tests.support.servers import Server, own_port
from tests.tokens.counting import CountingStore
from tests.tokens.support import EOS, MEGATRON, documents, job_of, joined, megatron_rows, served, steps_of, write_pair

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")]


def put_pair(put, path, prefix):
    for ending in ".bin", ".idx":
        put(path + ending, Path(f"{prefix}{ending}"))
    return f"s3://{path}"


def test_each_kind_is_served_token_for_token(put, tmp_path):
    rows = documents(300)
    put("tokens/flat/a.npy", np.array(joined(rows), np.uint32).tobytes())
    with Server(tmp_path / "server", "--data-root", "s3://tokens", "--feeders", 1) as server:
        for address in None, server.address:
            megatron = put_pair(put, "tokens/megatron/web_text_document", MEGATRON / "int32")
            assert served(job_of(megatron), server=address) == megatron_rows("int32")
            put_pair(put, "tokens/fairseq/train", write_pair(tmp_path / "a", rows))
            assert joined(served(job_of({"path": "s3://tokens/fairseq", "chunk": 64}), server=address)) == joined(rows)
            flat = {"path": "s3://tokens/flat/*.npy", "flat": {"dtype": "uint32", "eos": EOS}}
            assert served(job_of(flat), server=address) == rows


@pytest.fixture
def large(put, tmp_path):
    ids = np.random.default_rng(0).integers(1, 50_000, (4000, 1000))
    return put_pair(put, "tokens/large/web", prefix := write_pair(tmp_path / "web", ids.tolist())), prefix, ids


def test_steps_equal_those_from_a_disk_in_a_mixture(large):
    def job(path):
        chunks = {"path": path, "chunk": 4096, "boundaries": "documents"}
        sources = {"web": chunks, "rows": {"path": path, "holdout": {"valid": 9}}, "local": chunks | {"path": large[1]}}
        return {"sources": sources, "loss": "causal", "batch": {"max_tokens": 2**15}, "ranks": 4, "accumulate": 3}

    assert steps_of(job(large[0]), rank=2, world_size=5) == steps_of(job(large[1]), rank=2, world_size=5)


@pytest.mark.parametrize("world", [1, 3])
def test_an_epoch_fetches_little_more_than_the_data(world, large, monkeypatch):
    monkeypatch.setitem(STORES, "s3", store := CountingStore(STORES["s3"]))
    job, size = job_of({"path": large[0], "chunk": 2000}, batch={"max_rows": 8}), 2 * large[2].size
    len(headrace.Loader(job))
    assert sum(store.reads) < 0.02 * size
    assert sum(len(served(job, rank=rank, world_size=world)) for rank in range(world)) == 2000
    assert size < sum(store.reads) < 1.25 * size and len(store.reads) < (900 if world == 1 else 1800)


def test_peers_with_one_rank_share_what_is_fetched(large, monkeypatch):
    def read_twice(feeder, request, read=Feeder.read):
        list(read(feeder, request))
        return read(feeder, request)

    monkeypatch.setattr(Feeder, "read", read_twice)
    monkeypatch.setitem(STORES, "s3", store := CountingStore(STORES["s3"]))
    assert served(job_of({"path": large[0], "chunk": 1000}, batch={"max_rows": 8})) == large[2].tolist()
    assert sum(store.reads) < 1.5 * 2 * large[2].size


def test_a_run_outlasts_a_store_that_is_briefly_unreachable(large, monkeypatch):
    job, endpoint = job_of({"path": large[0], "chunk": 1000}), os.environ["AWS_ENDPOINT_URL"]
    with headrace.Loader(job | {"batch": {"max_rows": 4}}, device="cpu") as loader:
        len(loader)
        store, failures = STORES["s3"], []

        class Returning(CountingStore):
            def open(self, location):
                try:
                    return store.open(location)
                except OSError as error:
                    failures.append(error)
                    os.environ["AWS_ENDPOINT_URL"] = endpoint
                    raise

        monkeypatch.setitem(STORES, "s3", Returning(store))
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{own_port()}")  # where nothing listens
        (batch,) = loader.step(7)
    assert failures and (batch["input_ids"].numpy() == large[2][batch.row_ids]).all()


@pytest.mark.parametrize("size", [8_000_000, 1000])
def test_an_object_that_is_replaced_under_a_run_is_an_error(size, large, put):
    job = job_of({"path": large[0], "chunk": 1000}, batch={"max_rows": 64}, epochs=100)
    with headrace.Loader(job, device="cpu") as loader, pytest.raises(DataError, match=r"large/web\.bin changed"):
        for step in loader:
            assert (step[0]["input_ids"].numpy() == large[2][step[0].row_ids]).all()
            if step.index == 0:
                put("tokens/large/web.bin", bytes(size))
