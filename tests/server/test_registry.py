"""Each call gets the result of its own opening, however the openings of one run overlap."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace
from unittest.mock import Mock

from headrace_server.coordinator.registry import Registry
from headrace_server.core.users import Users


class Opener:
    def __init__(self):
        self.may_end, self.open_results = {}, set()

    def job_key(self, spec):
        return "key"

    def open(self, spec, runner, live):
        if spec.label in self.may_end:
            self.may_end[spec.label].wait()
        self.open_results.add(spec.label)
        run = SimpleNamespace(record=SimpleNamespace(fingerprint="f"))
        return SimpleNamespace(label=spec.label, run=run, close=lambda: self.open_results.remove(spec.label))


def registry_of(opener):
    return Registry(lambda user: opener, lambda name: None, 4, Mock(), Users())


def hold(registry, stack, label, fingerprint=""):
    job = SimpleNamespace(name="job")
    spec = SimpleNamespace(job=job, ranks=2, order=1, fingerprint=fingerprint, alone=False, label=label)
    return stack.enter_context(registry.hold(spec))


async def enter(registry, handle):
    await asyncio.wrap_future(handle.lease.future)
    return registry.enter(handle).label


def test_an_opening_that_is_overtaken_keeps_its_result():
    async def run():
        registry = registry_of(opener := Opener())
        opener.may_end["slow"] = threading.Event()
        with contextlib.ExitStack() as calls:
            await enter(registry, hold(registry, calls, "first"))
            slow = hold(registry, calls, "slow")
            assert await enter(registry, hold(registry, calls, "reconnect", "f")) == "reconnect"
            opener.may_end["slow"].set()
            assert await enter(registry, slow) == "slow"
        assert not opener.open_results

    asyncio.run(run())


def test_a_repair_outlasts_the_run_that_it_repaired():
    async def run():
        registry = registry_of(opener := Opener())
        opener.may_end["repaired"] = threading.Event()
        with contextlib.ExitStack() as late:
            with contextlib.ExitStack() as early:
                await enter(registry, hold(registry, early, "damaged"))
                one, other = hold(registry, early, "repaired", "f"), hold(registry, late, "repaired", "f")
                opener.may_end["repaired"].set()
                await enter(registry, one)
            assert await enter(registry, other) == "repaired" and opener.open_results == {"repaired"}
        assert not opener.open_results

    asyncio.run(run())
