"""What users stored with a release must open in every later one.

Each folder of stored/ was written by one release: a job, its data, a state, the steps that follow it, and a cache.
Never change one. A release with a new format adds its own.
"""

import json
import shutil
from pathlib import Path

import pytest

import headrace
from headrace.frames import Frame
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.feeding.feeder import Feeder
from headrace_server.runs.layouts import describe_split
from headrace_server.runs.record import RunRecord
from headrace_server.runs.run import Run
from headrace_server.sources.prepare import prepare_source
from headrace_server.sources.rules import Use
from headrace_server.storage.cache import Cache
from headrace_server.work import Work

RANKS = 3


@pytest.fixture(params=sorted((Path(__file__).parent / "stored").iterdir()), ids=lambda folder: folder.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(folder := shutil.copytree(request.param, tmp_path / "release"))
    return folder


def steps_after(state, rank, world_size):
    with headrace.Loader("job.yaml", rank=rank, world_size=world_size, state=state) as loader:
        return [[[batch.source, batch.row_ids.tolist()] for batch in step] for step in loader]


def test_a_state_resumes_the_same_batches(release):
    state, order = (json.loads((release / name).read_text()) for name in ("state.json", "order.json"))
    assert [steps_after(state, rank, RANKS) for rank in range(RANKS)] == order
    together = [
        sorted((source, row) for step in steps for source, rows in step for row in rows) for steps in zip(*order)
    ]
    alone = steps_after(state, 0, 1)
    assert [sorted((source, row) for source, rows in step for row in rows) for step in alone] == together


def test_a_cache_serves_its_run_and_needs_no_file_again(release):
    cache, state = Cache(release / "cache"), json.loads((release / "state.json").read_text())
    (path,) = cache.root.glob("*/runs/*/*")
    record, feeder = cache.load("runs", path.name, RunRecord), Feeder(cache)
    run = Run(cache, record, feeder.windows, Work())
    for name, source in run.job.sources.items():
        use = Use(source.loss or run.job.loss, run.job.smallest_batch_of(source), training=True)
        # The files that the listing names are gone, so this succeeds only from the cache.
        prepared = prepare_source(cache, name, source, use, record.sources[name].listing, Work())
        assert prepared == record.sources[name]
        assert prepared.served.tokens == prepared.shards[0].tokens  # which the release's own index records lack
    seat = pb.Seat(rank=0, world_size=RANKS)
    request = pb.ReadRequest(fingerprint=path.name, seat=seat, first_step=state["step"], max_bytes=1)
    frame = Frame(next(feeder.read(request)), describe_split(run.train), state["step"])
    with headrace.Loader("job.yaml", rank=0, world_size=RANKS, state=state) as loader:
        batches = [batch for step in loader for batch in step]
    for rows in frame.rows.values():
        expected = [batch["input_ids"][batch.mask()].tolist() for batch in batches if batch.source == rows.name]
        assert rows.numbers["input_ids"].values.tolist() == [token for tokens in expected for token in tokens] != []
