"""Stripes decide who is asked for which steps and when, and never what a step holds."""

import threading

import pytest

import headrace
from headrace._transport.retries import FeederRouter, feeder_number
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.local import LocalBackend
from tests.support.data import write_tokens
from tests.support.faults import digest_of
from tests.support.servers import wait_until


@pytest.fixture
def job(tmp_path):
    return {"sources": write_tokens(tmp_path / "a.parquet", range(1, 200)), "batch": {"max_rows": 2}, "epochs": 2}


class Watched(LocalBackend):
    feeders = 4

    def watch(self):
        self.requests, self.gate = [], threading.Event()
        return self

    def _read(self, request, cancel_token):
        self.requests.append((request.first_step, request.stop_step))
        self.gate.wait()
        return super()._read(request, cancel_token)


def striped(loader, **striping):
    session = loader._stream.open()
    session.opened.train.striping.CopyFrom(pb.Striping(**striping))
    session.backend.__class__ = Watched
    return session, session.backend.watch()


@pytest.mark.parametrize("costly", [False, True])
@pytest.mark.parametrize(("steps", "first"), [(1, 0), (7, 0), (7, 33), (100, 99), (1000, 5)])
def test_the_steps_are_the_same_and_no_read_crosses_a_stripe(job, steps, first, costly):
    with headrace.Loader(job) as loader:
        expected = list(map(digest_of, loader))
    with headrace.Loader(job) as loader:
        _, backend = striped(loader, steps=steps, bytes=1000, costly=costly)
        backend.gate.set()
        loader.seek(first)
        assert list(map(digest_of, loader)) == expected[first:]
    assert all(start // steps == (stop - 1) // steps for start, stop in backend.requests)


@pytest.mark.parametrize(("size", "at_once"), [(1000, 9), (2**25, 4), (2**30, 2)])
def test_costly_rows_keep_every_feeder_busy_as_far_as_memory_allows(job, size, at_once):
    with headrace.Loader(job) as loader:
        session, backend = striped(loader, steps=2, bytes=size, costly=True)
        cursor = session.cursor("", 0)
        wait_until(lambda: len(backend.requests) >= at_once)
        assert sorted(backend.requests) == [(2 * k, 2 * k + 2) for k in range(at_once)]
        backend.gate.set()
        cursor.close()


def test_the_next_stripe_is_not_asked_for_long_before_it_is_due(job):
    with headrace.Loader(job) as loader:
        session, backend = striped(loader, steps=100, bytes=1000)
        backend.gate.set()
        for first, stops in (0, {100}), (95, {100, 200}):
            cursor = session.cursor("", first)
            assert {stripe.stop for stripe in cursor._frames._stripes} == stops
            cursor.close()


def test_an_endless_run_of_few_rows_has_stripes_that_are_soon_planned(job):
    with headrace.Loader(job | {"epochs": "endless"}) as loader:
        assert loader._stream.open().opened.train.striping.steps == 1025


def test_ranks_share_a_feeder_for_short_rows_and_spread_for_others():
    router = FeederRouter()
    router.feeders = list("abcd")

    def feeders(step, **striping):
        numbers = (feeder_number("0000", pb.Striping(**striping), step, rank) for rank in range(4))
        return "".join(router.choose(number, 0) for number in numbers)

    assert [feeders(step, steps=10) for step in (0, 9, 10, 40)] == ["aaaa", "aaaa", "bbbb", "aaaa"]
    assert [feeders(step, steps=10, costly=True) for step in (0, 10)] == ["abcd", "bcda"]
    assert [feeders(step) for step in (0, 1000)] == ["abcd", "abcd"]
    router.answered("a")
    router.failed("b")
    assert len(set(feeders(10, steps=10))) == 1 and "b" not in feeders(10, steps=10)
