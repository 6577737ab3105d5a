"""How a read's frames are sized, built ahead and sent."""

import asyncio
import threading

import numpy as np
import pytest

import headrace
from headrace._transport.backend import Backend
from headrace._transport.tuning import Tuning
from headrace._wire.frames import WireFrame
from headrace.errors import StaleRunError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.api.feeder import FeederService, SendLimits
from headrace_server.core.counters import Counts
from headrace_server.feeding.frames import frame_size
from tests.feeding.support import Call, until
from tests.support.data import write_tokens


class Frames:
    """A feeder whose reads have three frames, or lose their run at a step."""

    def __init__(self, lost_at=None):
        self.built, self._lost_at = [], lost_at

    def read(self, request, user):
        for step in range(3):
            if step == self._lost_at:
                raise StaleRunError("lost")
            self.built.append((request.seat.rank, step))
            yield WireFrame(pb.Frame(first_step=step + 1), [])


class Reader(Call):
    def __init__(self, service, rank=0):
        super().__init__(service, pb.ReadRequest(seat=pb.Seat(rank=rank)))


def service_of(frames, **limits):
    return FeederService(frames, 8, Counts(), SendLimits(read_seconds=600, **limits))


@pytest.mark.parametrize(("lost_at", "got"), [(None, [1, 2, 3]), (1, [1, "NOT_FOUND"]), (2, [1, 2, "NOT_FOUND"])])
def test_one_frame_is_built_ahead_and_nothing_overtakes_another(lost_at, got):
    async def run():
        reader = Reader(service_of(frames := Frames(lost_at)))
        await until(lambda: len(frames.built) >= min(2, lost_at or 2))
        assert len(frames.built) <= 2 and not reader.got
        reader.awake.set()
        await reader.call
        return reader.got

    assert asyncio.run(run()) == got


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_reader_that_stalls_or_leaves_gives_up_its_places(cancelled):
    async def run():
        service = service_of(frames := Frames(), frames_per_run=2, place_seconds=600 if cancelled else 0.2)
        stalled = Reader(service)
        await until(lambda: len(frames.built) == 2)
        (other := Reader(service, rank=1)).awake.set()
        if cancelled:
            await until(lambda: True)
            assert not other.got
            stalled.call.cancel()
        await asyncio.wait_for(other.call, 30)
        return other.got

    assert asyncio.run(run()) == [1, 2, 3]


def test_a_congested_feeder_builds_nothing_ahead():
    async def run():
        reader = Reader(service_of(frames := Frames(), congested_bytes=-1))
        await until(lambda: frames.built)
        assert len(frames.built) == 1
        reader.awake.set()
        await reader.call
        return reader.got

    assert asyncio.run(run()) == [1, 2, 3]


@pytest.mark.parametrize(
    ("ranks", "seconds", "mebibytes"),
    [(1, 0.1, [16, 32, 64, 64]), (1, 5, [16] * 4), (64, 0.1, [16, 32, 32, 32]), (1024, 5, [1, 2, 2, 2])],
)
def test_starved_reads_double_unless_the_link_is_slow_or_the_world_large(ranks, seconds, mebibytes):
    size = 1
    assert [
        (size := Tuning().next_read_bytes(ranks, size, seconds, starved=True)) / 2**20 for _ in range(4)
    ] == mebibytes


def test_reads_shrink_slowly_once_the_trainer_no_longer_waits_but_at_once_on_a_slow_link():
    size = 64 * 2**20
    sizes = [(size := Tuning().next_read_bytes(1, size, 0.1, starved=False)) / 2**20 for _ in range(12)]
    assert sizes[:2] == [56, 49] and sizes[-2:] == [16, 16]
    assert Tuning().next_read_bytes(1, 64 * 2**20, 5, starved=False) == 16 * 2**20


def test_a_client_with_grpcs_default_limit_can_take_the_frames_of_a_usual_read():
    assert [frame_size(2**power) / 2**20 for power in (20, 22, 24, 26)] == [1, 3.75, 3.75, 15]


def test_reads_grow_only_after_the_trainer_had_to_wait(tmp_path, monkeypatch):
    asked, may_answer = [], threading.Semaphore(0)

    def held(self, name, first, end, max_bytes, stop, frames=Backend.frames):
        asked.append(max_bytes)
        may_answer.acquire()
        return frames(self, name, first, first + 1, max_bytes, stop)

    def answer_late():
        threading.Timer(0.5, may_answer.release).start()

    monkeypatch.setattr(Backend, "frames", held)
    job = {"sources": write_tokens(tmp_path / "rows.parquet", np.full(4, 3)), "batch": {"max_rows": 1}}
    with headrace.Loader(job, device="cpu", _tuning=Tuning(slow_read_seconds=600)) as loader:
        steps = iter(loader)
        may_answer.release()
        next(steps)
        answer_late()
        next(steps)
        may_answer.release()
        asyncio.run(until(lambda: len(asked) == 4))
        may_answer.release()
        assert len(list(steps)) == 2
    assert asked == [1, 2**24, 2**25, 2**25 * 7 // 8]
