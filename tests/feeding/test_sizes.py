"""Steps are measured by the sizes of their own sources, and one that is too large is refused before step 0."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.cli.queries import ask_about_job
from headrace_server.core.tasks import TaskRunner
from headrace_server.feeding import frames
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec
from headrace_server.storage.cache import Cache
from tests.support.data import random_lengths, write_tokens

ROW_BYTES = 16 * 2048 * 4


def write_features(path, rows, **columns):
    values = pa.FixedSizeListArray.from_arrays(pa.array(np.ones(rows * 16 * 2048, np.float32)), 2048)
    features = pa.ListArray.from_arrays(pa.array(np.arange(rows + 1, dtype=np.int32) * 16), values)
    pq.write_table(pa.table({"features": features, **columns}), path)
    return str(path)


@pytest.fixture
def features(tmp_path):
    return write_features(tmp_path / "features.parquet", 32)


@pytest.fixture
def mixed(tmp_path, features):
    text = write_tokens(tmp_path / "text.parquet", random_lengths(20_000))
    return {
        "sources": {"text": {"path": text, "weight": 99}, "features": {"path": features, "weight": 1}},
        "mix": {"mode": "weighted"},
        "batch": {"max_tokens": 16384},
        "ramp": {"of": "accumulate", "unit": "steps", "stages": {0: 1, 50: 8}},
    }


@pytest.fixture
def small_limit(monkeypatch):
    """Ten rows of features for each rank."""
    monkeypatch.setattr("headrace_server.runs.run.MAX_FRAME_BYTES", 2 * 10 * ROW_BYTES)


def run_of(job):
    opened = Opener(LoadedRuns(Cache(), Roots())).open(RunSpec(headrace.Job.load(job), 1), TaskRunner())
    opened.close()
    return opened.run


@pytest.mark.parametrize("length", [{"steps": 55}, {"epochs": "endless"}])
@pytest.mark.slow
def test_a_rare_source_of_large_rows_does_not_count_for_the_others(mixed, length):
    with headrace.Loader(mixed | length) as loader:
        assert [batch.source for batch in loader.step(51)] == ["text"] * 8


def test_frames_of_small_rows_are_not_cut_short_by_a_source_of_large_ones(mixed):
    fingerprint = run_of(mixed | {"steps": 20}).record.fingerprint
    request = pb.ReadRequest(fingerprint=fingerprint, seat=pb.Seat(world_size=1), max_bytes=2**22)
    assert len(next(Feeder(LoadedRuns(Cache(), Roots())).read(request)).frame.steps.batches) == 20


@pytest.mark.parametrize("settings", [{}, {"length": "text"}, {"length": "text", "max_length": 4, "too_long": "split"}])
def test_a_steps_size_is_that_of_its_frame(tmp_path, settings):
    path = write_features(tmp_path / "pairs.parquet", 12, text=[[1] * length for length in range(1, 13)])
    split = run_of({"sources": {"train": {"path": path, **settings}}, "batch": {"max_rows": 4}}).train
    for step, size in enumerate(split.schedule.through(1).steps["bytes"]):
        assert size == pytest.approx(frames.build_frame(split, step, step + 1, frames.RankSpec(0, 1)).size, rel=0.02)


def growing(features, **job):
    ramp = {"of": "accumulate", "unit": "steps", "stages": {0: 1, 5000: 4}}
    return {"sources": features, "batch": {"max_rows": 4}, "ramp": ramp, "ranks": 1, **job}


@pytest.mark.slow
def test_a_late_step_is_refused_at_opening_for_the_real_world_size(features, small_limit):
    job = growing(features, steps=5010)
    with pytest.raises(headrace.LimitError, match="step 5,000 holds about 2 MiB for each rank in a world of 1"):
        len(headrace.Loader(job))
    with headrace.Loader(job, rank=0, world_size=2) as loader:
        assert loader.step(5000).rows == 16


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"mix": {"mode": "weighted"}},
        {"mix": {"mode": "together"}},
        {"batch": {}, "ramp": {"of": "max_rows", "unit": "epochs", "stages": {0: 4, 900: 16}}},
    ],
)
@pytest.mark.slow
def test_an_endless_run_is_refused_by_the_largest_step_that_it_can_come_to(features, small_limit, change):
    job = growing(features, epochs="endless") | change
    with pytest.raises(headrace.LimitError, match="a later step of this endless run can hold about 2 MiB"):
        headrace.Loader(job).step(0)
    with headrace.Loader(job, rank=0, world_size=2) as loader:
        assert len(list(itertools.islice(loader, 3))) == 3


def test_an_evaluation_set_is_checked_too(tmp_path, features, small_limit):
    job = {"sources": write_tokens(tmp_path / "text.parquet", [5]), "eval": {"valid": features}}
    with pytest.raises(headrace.LimitError, match="step 0 of evaluation set 'valid' holds"):
        len(headrace.Loader(job | {"batch": {"max_rows": 16}}))


def test_the_plan_command_refuses_it_too(tmp_path, features, small_limit):
    (path := tmp_path / "job.yaml").write_text(json.dumps({"sources": features, "batch": {"max_rows": 16}}))
    with pytest.raises(headrace.LimitError, match="step 0 holds about 2 MiB"):
        ask_about_job("plan", str(path), server=None, token_file=None, ranks=1, options={})
