"""A transform that opens the files which its rows name."""

import os
import warnings

import numpy as np
import pyarrow as pa
import pytest
import soundfile

import headrace
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.tasks import TaskRunner
from headrace_server.core.users import User
from headrace_server.ingest import pieces
from headrace_server.ingest.files import Roots
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import run_spec_of
from headrace_server.runs.warnings import warnings_for
from headrace_server.storage.cache import Cache
from tests.audio.support import RATE, nemo_rows, served, voice, write_rows
from tests.support.packages import install


def job_of(path, **source):
    return {"sources": {"a": {"path": path, "transform": "decoded", **source}}, "batch": {"max_rows": 4}}


def decoded(rows):
    paths = [own["path"] if isinstance(own, dict) else own for own in rows["audio_filepath"].to_pylist()]
    return pa.table(
        {"input_values": [soundfile.read(f"{os.environ['CORPUS']}/{own}", 50, dtype="int16")[0] for own in paths]}
    )


def untouched(rows):
    return pa.table({"input_ids": [[1, 2]] * len(rows)})


@pytest.fixture
def rows(tmp_path, monkeypatch):
    """Also installs the transform, as the results of a function in memory are never reused."""
    entries = {name: f"{__name__}:{name}" for name in ("decoded", "untouched")}
    install(tmp_path / "site", "corpus", "headrace.transforms", entries)
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("CORPUS", str(tmp_path))
    return nemo_rows(tmp_path, 6)


@pytest.mark.parametrize("form", ["beside", "here", "absolute", "nested", "compressed"])
def test_a_replaced_file_is_read_again_and_no_other_start_runs_the_transform(form, rows, tmp_path, monkeypatch):
    if form == "absolute":
        monkeypatch.setenv("CORPUS", "")
        rows = [{"audio_filepath": str(tmp_path / row["audio_filepath"])} for row in rows]
    if form == "nested":
        rows = [{"audio_filepath": {"path": row["audio_filepath"]}} for row in rows]
    if form == "here":
        monkeypatch.chdir(tmp_path)
    path = write_rows(tmp_path / ("lists/a.jsonl" if form == "here" else "a.jsonl"), rows)
    if form == "compressed":
        with pa.output_stream(path := f"{path}.gz") as packed:
            packed.write((tmp_path / "a.jsonl").read_bytes())
    with warnings.catch_warnings():
        warnings.simplefilter("error", headrace.HeadraceWarning)
        served(job_of(path))
    with monkeypatch.context() as patch:
        patch.setattr(pieces, "convert_piece", None)
        assert served(job_of(path))[3].tolist() == voice(3)[:50].tolist()
    soundfile.write(tmp_path / "clips/3.flac", voice(99), RATE)
    assert served(job_of(path))[3].tolist() == voice(99)[:50].tolist()


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
def test_a_restored_file_mends_its_row_also_with_a_holdout(rows, tmp_path):
    job = job_of(write_rows(tmp_path / "a.jsonl", rows), on_error="skip", holdout={"valid": 1})
    (tmp_path / "clips/0.flac").rename(tmp_path / "away")
    assert len(served(job)) == 4
    (tmp_path / "away").rename(tmp_path / "clips/0.flac")
    found = served(job)
    assert len(found) == 5 and all(np.array_equal(own, voice(row)[:50]) for row, own in found.items())


def test_files_that_only_the_transform_can_find_are_warned_of(rows, tmp_path):
    with pytest.warns(headrace.HeadraceWarning, match="if the transform reads the files in 'audio_filepath'"):
        served(job_of(write_rows(tmp_path / "lists/a.jsonl", rows)))


def test_a_user_is_warned_alike_whether_or_not_anothers_file_exists(rows, tmp_path):
    opener, told = Opener(LoadedRuns(Cache(), Roots()).of(User("bob", (str(tmp_path / "bob"),)))), []
    for name in "0", "absent":
        path = write_rows(tmp_path / f"bob/{name}.jsonl", [{"audio_filepath": f"{tmp_path}/clips/{name}.flac"}])
        job = headrace.Job.load(job_of(path, transform="untouched")).to_json()
        spec = run_spec_of(pb.OpenRequest(protocol=PROTOCOL, job=job, seat=pb.Seat(world_size=1)))
        told.append(warnings_for((opened := opener.open(spec, TaskRunner())).run))
        opened.close()
    assert told[0] == told[1] and any("if the transform reads" in own.message for own in told[0])
