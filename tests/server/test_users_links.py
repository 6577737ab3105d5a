"""A user swaps a file of their live run for a link to another's. What they are told must not depend on its end."""

import numpy as np
import pytest

import headrace
from headrace.errors import DataError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.tasks import TaskRunner
from headrace_server.core.users import User
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec
from headrace_server.storage.cache import Cache
from tests.audio.support import encoded, job_of, manifest, voice, write_tar


def tokens(folder):
    np.save(path := folder / "ids.npy", np.arange(1, 999, dtype=np.uint16))
    return path, {"sources": {"a": {"path": str(path), "flat": {}, "chunk": 64}}, "batch": {"max_tokens": 256}}


def archive(folder):
    return (path := folder / "a.tar"), job_of(write_tar(path, [("0.flac", encoded(voice(0)))]), {"audio": "flac"})


def missing_clip(folder):
    job = job_of(manifest(folder, 1), on_error="skip")
    (folder / "clips/0.flac").unlink()
    return folder / "manifest.jsonl", job


@pytest.mark.parametrize("write", [tokens, archive, missing_clip])
def test_a_file_that_became_a_link_tells_nothing_of_its_end(tmp_path, write):
    for name in "bob", "ana", "ana/folder":
        (tmp_path / name).mkdir()
    (tmp_path / "ana/file").write_bytes(bytes(100_000))
    bob, runs, told = User("bob", (str(tmp_path / "bob"),)), LoadedRuns(Cache(), Roots()), set()
    path, job = write(tmp_path / "bob")
    opened = Opener(runs.of(bob)).open(RunSpec(headrace.Job.load(job), 1), TaskRunner())
    request = pb.ReadRequest(fingerprint=opened.run.record.fingerprint, seat=pb.Seat(world_size=1))
    feeder = Feeder(runs)
    for end in "file", "folder", "absent", "file/below":
        path.unlink()
        path.symlink_to(tmp_path / "ana" / end)
        with pytest.raises(DataError) as refused:
            list(feeder.read(request, bob))
        told.add(str(refused.value))
    feeder.close()
    opened.close()
    assert len(told) == 1
