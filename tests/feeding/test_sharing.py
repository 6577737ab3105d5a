"""What one user takes of a limit, a feeder or the workers leaves another their part."""

import asyncio
import itertools
import threading
from collections import Counter
from concurrent.futures import Future

import pytest

from headrace._wire.frames import WireFrame
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.api.callers import CALLER, Caller
from headrace_server.api.feeder import FeederService, SendLimits
from headrace_server.api.sharing import RecentUse
from headrace_server.core.counters import Counts
from headrace_server.core.quota import has_room
from headrace_server.core.user_workers import UserWorkers
from headrace_server.core.users import User, Users, digest_of
from tests.feeding.support import Call, until
from tests.support.servers import wait_until


@pytest.mark.parametrize(("limit", "users"), list(itertools.product([1, 2, 3, 8, 256], [1, 2, 3, 50])))
def test_the_first_user_gets_at_least_half_of_a_limit_and_the_others_their_part(limit, users):
    held = Counter()
    for user in map(str, range(users)):
        while has_room(limit, held, user, users):
            held[user] += 1
    assert held.total() == limit and 2 * held["0"] >= limit
    assert len(held) >= min(users, 1 + limit // 2)
    assert users * 2 > limit or min(held.values()) >= limit // (2 * users)


def test_only_the_heavier_user_rests_and_by_how_much_the_other_asks():
    now = [0]
    use = RecentUse(2, lambda: now[0])
    assert use.add("ana", 1) == 0 and not use.has_others("ana")
    assert use.add("bob", 0.001) == 0 and use.has_others("ana")
    assert 0 < use.add("ana", 0.1) < 0.001
    assert use.add("bob", 0.5) == 0
    assert use.add("ana", 0.1) == 0.1
    now[0] = 60
    assert use.add("ana", 0.1) == 0 and not use.has_others("ana")


class Frames:
    """Ana's frames take until `may_end` to build."""

    def __init__(self):
        self.building, self.may_end = [], threading.Event()

    def read(self, request, user):
        for step in range(3):
            self.building.append(user.name)
            assert user.name != "ana" or self.may_end.wait(60)
            yield WireFrame(pb.Frame(first_step=step + 1, steps=pb.Steps(rows=[1] * 1000)), [])


class Reader(Call):
    def __init__(self, service, users, name, run="", awake=True):
        CALLER.set(Caller(users, name))
        super().__init__(service, pb.ReadRequest(fingerprint=run))
        if awake:
            self.awake.set()

    async def result(self):
        await asyncio.wait_for(self.call, 30)
        return self.got


def served(scenario, max_streams=100, **limits):
    users, frames = Users({digest_of(name): User(name) for name in ("ana", "bob")}), Frames()
    slow = {"read_seconds": 600, "place_seconds": 600, "user_turn_seconds": 600, "recent_seconds": 600}
    service = FeederService(frames, max_streams, Counts(), SendLimits(**slow | limits))
    try:
        asyncio.run(
            asyncio.wait_for(scenario(lambda *own, **more: Reader(service, users, *own, **more), frames, users), 60)
        )
    finally:
        frames.may_end.set()


@pytest.mark.parametrize(
    ("company", "limits", "threads"),
    [(0, {}, 10), (1, {}, 1), (1, {"user_turn_seconds": 0.01, "user_place_seconds": 0.01}, 10)],
)
def test_beside_another_user_many_runs_get_one_thread_unless_they_are_stuck(company, limits, threads):
    async def scenario(read, frames, _):
        if company:
            await read("bob").result()
        hers = [read("ana", f"run-{number}") for number in range(10)]
        await until(lambda: frames.building.count("ana") >= threads)
        assert frames.building.count("ana") == threads
        assert await read("bob", "run-0").result() == [1, 2, 3]
        frames.may_end.set()
        assert [await each.result() for each in hers] == [[1, 2, 3]] * 10

    served(scenario, **limits)


def test_stalled_readers_fill_only_their_own_users_part_of_the_memory():
    async def scenario(read, frames, _):
        frames.may_end.set()
        stalled = [read("ana", f"run-{number}", awake=False) for number in range(4)]
        await until(lambda: len(frames.building) >= 4)
        assert await read("ana", "another").result() == ["UNAVAILABLE"]
        assert await read("bob").result() == [1, 2, 3] and stalled

    served(scenario, sending_bytes=3500, congested_bytes=0)


def test_streams_are_kept_for_another_user():
    async def scenario(read, frames, _):
        hers = [read("ana") for _ in range(8)]
        await until(lambda: frames.building)
        assert [each.got for each in hers] == [[]] * 6 + [["RESOURCE_EXHAUSTED"]] * 2
        assert await read("bob").result() == [1, 2, 3]

    served(scenario, max_streams=8)


def test_a_read_that_is_open_ends_when_its_token_is_revoked():
    async def scenario(read, frames, users):
        reader = read("bob", awake=False)
        await until(lambda: len(frames.building) == 2)
        users.replace({})
        reader.awake.set()
        assert await reader.result() == [1, "UNAUTHENTICATED"]

    served(scenario)


class Queue:
    """Workers whose tasks end when the test says."""

    def __init__(self):
        self.tasks = []

    def width(self):
        return 3

    def submit(self, function, item):
        if item == "refused":
            raise OSError("no cache")
        self.tasks.append((item, future := Future()))
        return future


def test_a_users_tasks_wait_among_themselves_and_not_before_anothers():
    queue, counts = Queue(), Counts()
    ana, bob = (UserWorkers(queue, name, counts) for name in ("ana", "bob"))
    assert ana.width() == bob.width() == 3
    results = [ana.submit(str, number) for number in range(30)]
    wait_until(lambda: len(queue.tasks) == 3)
    with pytest.raises(OSError, match="no cache"):
        bob.submit(str, "refused").result(30)
    bob.submit(str, "his")
    wait_until(lambda: len(queue.tasks) == 4)
    assert [item for item, _ in queue.tasks] == [0, 1, 2, "his"]
    assert counts.snapshot().gauges == {"tasks/ana": 3, "tasks/bob": 1}
    for number in range(31):
        item, future = wait_until(lambda: queue.tasks[number:])[0]  # noqa: B023
        future.set_result(item)
    assert [each.result(30) for each in results] == list(range(30))
