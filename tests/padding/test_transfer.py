"""The CUDA transfer's bookkeeping, on stand-in streams whose events end when the test says so."""

import contextlib

import numpy as np
import pytest
import torch

from headrace._padding.device import BufferPool, CudaTransfer


class Event:
    def __init__(self, ended=False):
        self.ended = ended

    def query(self):
        return self.ended


class Allocator(list):
    def __call__(self, size):
        self.append(torch.empty(size, dtype=torch.uint8))
        return self[-1]


def test_a_buffer_in_flight_is_never_handed_out_and_the_pool_stops_growing():
    random, made = np.random.default_rng(0), Allocator()
    pool, in_flight = BufferPool(made), []
    for number in range(2000):
        size = int(random.integers(1, 2**20))
        buffer = pool.acquire(size)
        assert len(buffer) >= size
        assert all(buffer is not busy for busy, _ in in_flight)
        in_flight.append((buffer, Event()))
        pool.release(*in_flight[-1])
        while len(in_flight) > random.integers(0, 4):
            in_flight.pop(0)[1].ended = True
        if number == 200:
            settled = len(made)
    assert len(made) == settled <= 8


def test_a_buffer_that_is_too_small_is_replaced():
    pool = BufferPool(made := Allocator())
    for size in [10, 2**17 + 1, 20, 2**18]:
        pool.release(pool.acquire(size), Event(ended=True))
    assert [len(buffer) for buffer in made] == [2**16, 2**18]


class Stream:
    def __init__(self, name, log):
        self.name, self.log, self.events = name, log, []

    def record_event(self):
        self.events.append(Event())
        self.log.append(f"{self.name} records {len(self.events)}")
        return self.events[-1]

    def wait_event(self, event):
        self.log.append((f"{self.name} waits", event))


@pytest.fixture
def cuda(monkeypatch):
    log = []
    side, trainers = Stream("side", log), Stream("trainer", log)

    @contextlib.contextmanager
    def entered(stream):
        log.append(f"enter {stream.name}")
        yield
        log.append(f"leave {stream.name}")

    monkeypatch.setattr(torch.cuda, "Stream", lambda *_, **__: side)
    monkeypatch.setattr(torch.cuda, "stream", entered)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: trainers)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda _, stream: log.append(f"kept for {stream.name}"))
    return log, side


def test_the_trainer_waits_for_the_work_only_when_it_takes_the_results(cuda):
    log, side = cuda

    def work(copies):
        log.append("work")
        return [copy + 1 for copy in copies]

    wait = CudaTransfer(torch.device("cpu"), Allocator()).launch([np.arange(3, dtype=np.int16), np.ones((2, 2))], work)
    assert log == ["enter side", "side records 1", "work", "side records 2", "leave side"]
    log.clear()
    assert [result.tolist() for result in wait()] == [[1, 2, 3], [[2, 2], [2, 2]]]
    assert log == [("trainer waits", side.events[1]), "kept for trainer", "kept for trainer"]


def test_a_frame_is_not_overwritten_until_its_copy_has_ended(cuda):
    """On the CPU the copy is the buffer itself, as if it were still in flight."""
    _, side = cuda
    transfer = CudaTransfer(torch.device("cpu"), Allocator())
    first, second, third = (transfer.launch([np.full(5, number)], list)()[0] for number in range(3))
    assert [first[0], second[0], third[0]] == [0, 1, 2]
    side.events[0].ended = True
    transfer.launch([np.full(5, 3)], list)
    assert [first[0], second[0], third[0]] == [3, 1, 2]
