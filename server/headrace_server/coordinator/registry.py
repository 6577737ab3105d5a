"""The server's live runs and their trainers. It is used from the event loop alone, so it needs no lock.

A run is live while any call holds its lease. Nothing here has to survive a restart: trainers open again.
"""

import asyncio
import contextlib
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from headrace.errors import LimitError
from headrace.job.values import MAX_STEPS
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.errors import logging_errors
from headrace_server.core.quota import has_room
from headrace_server.core.tasks import TaskRunner, Workers, in_background
from headrace_server.core.users import OPERATOR, User, Users
from headrace_server.planning.schedule import Schedule
from headrace_server.runs.opening import OpenedRun, Opener
from headrace_server.runs.requests import RunSpec

log = logging.getLogger("headrace")

# An endless run is planned this far ahead of its trainers, so that feeders find its plans in the cache.
STEPS_AHEAD = 8192


@dataclass(eq=False)
class Lease:
    """One opening of a job, shared by the calls that want it. When the last has gone, it is cancelled or closed."""

    spec: RunSpec
    runner: TaskRunner
    future: Future[OpenedRun]
    job_key: str = ""
    user: User = OPERATOR
    began: float = field(default_factory=time.time)
    holders: int = 0
    latest: "Lease | None" = None  # a later opening of this live run, which may have repaired it
    planning: Future[None] | None = None

    @property
    def opened(self) -> OpenedRun:
        return (self.latest or self).future.result()

    @property
    def name(self) -> str:
        return self.spec.job.name

    @property
    def title(self) -> str:
        """For the log."""
        return f"{self.user.name}'s " * bool(self.user.name) + f"job {self.name!r}"

    @property
    def fingerprint(self) -> str:
        return self.opened.run.record.fingerprint


@dataclass(eq=False)
class Trainer:
    name: str  # its user's, and its own random one, which it keeps over reconnects
    run: Lease
    rank_spec: pb.Seat
    peer: str
    returning: bool  # it was reading before this call, here or from an earlier server
    step: int


class Observer(Protocol):
    """It is told on the event loop, so it must be quick. Whatever it raises is logged, and harms no job."""

    def opening_began(self, opening: Lease) -> None: ...
    def opening_ended(self, opening: Lease) -> None: ...
    def trainer_joined(self, trainer: Trainer) -> None: ...
    def trainer_reported(self, trainer: Trainer, report: pb.ReportRequest) -> None: ...
    def trainer_left(self, trainer: Trainer) -> None: ...


@dataclass(eq=False)
class RunHandle:
    """What one call holds."""

    lease: Lease | None  # None once it is released
    trainer: Trainer | None = None
    released: asyncio.Event = field(default_factory=asyncio.Event)  # or its trainer is asked to leave


class Registry:
    def __init__(
        self,
        opener_of: Callable[[User], Opener],
        workers_of: Callable[[str], Workers],
        max_jobs: int,
        observer: Observer,
        users: Users,
    ) -> None:
        self.trainers: dict[str, RunHandle] = {}  # by name
        self._opener_of, self._workers_of = functools.cache(opener_of), functools.cache(workers_of)
        self._max_jobs, self._observer, self._users = max_jobs, observer, users
        self._live: dict[str, Lease] = {}  # by fingerprint
        self._leases: list[Lease] = []  # those too that are not live yet

    @contextlib.contextmanager
    def hold(self, spec: RunSpec, user: User = OPERATOR) -> Iterator[RunHandle]:
        """Begins to open the job, unless another call is at it. Once the lease's future is done, call `enter`."""
        job_key = self._opener_of(user).job_key(spec)
        pending = (each for each in self._leases if each.job_key == job_key and not each.future.done())
        lease = next((each for each in pending if (each.spec, each.user) == (spec, user)), None)
        lease = lease or self._begin(spec, job_key, user)
        lease.holders += 1
        handle = RunHandle(lease)
        try:
            yield handle
        finally:
            self._release(handle)

    def enter(self, handle: RunHandle) -> OpenedRun:
        """Moves the handle to the one lease that its run has while it is live."""
        own = handle.lease
        assert own
        if own.fingerprint not in self._live:
            log.info("%s is live: run %s, %d ranks", own.title, own.fingerprint, own.spec.ranks)
        live = self._live.setdefault(own.fingerprint, own)
        if own.began > (live.latest or live).began:
            own.holders += 1
            self._drop(live.latest)
            live.latest = own
        handle.lease = live
        live.holders += 1
        self._drop(own)
        return own.future.result()

    def add_trainer(self, handle: RunHandle, request: pb.OpenRequest, peer: str) -> None:
        assert handle.lease
        if earlier := self.trainers.get(request.trainer):
            self._release(earlier)
        returning = bool(request.fingerprint)
        handle.trainer = Trainer(request.trainer, handle.lease, request.seat, peer, returning, request.state.step)
        self.trainers[request.trainer] = handle
        with logging_errors():
            self._observer.trainer_joined(handle.trainer)

    def report(self, report: pb.ReportRequest) -> bool:
        """False if the trainer is not known."""
        if not (handle := self.trainers.get(report.trainer)) or not (trainer := handle.trainer):
            return False
        trainer.step = report.step
        with logging_errors():
            self._observer.trainer_reported(trainer, report)
        if report.leaving:
            self._release(handle)  # at once, so that the job's next start sees its files anew
        else:
            _plan_ahead(trainer.run, trainer.step)
        return True

    def dismiss_all(self) -> None:
        for handle in self.trainers.values():
            handle.released.set()

    def _begin(self, spec: RunSpec, job_key: str, user: User) -> Lease:
        owners, users = {lease.job_key: lease.user.name for lease in self._leases}, len(self._users.names)
        if job_key not in owners and not has_room(self._max_jobs, Counter(owners.values()), user.name, users):
            kept = ", with those kept for other users" * (users > 1)
            raise LimitError(
                f"the server has its limit of {self._max_jobs} jobs open{kept}; close one, or raise --max-jobs"
            )
        joins_any = not (spec.fingerprint or spec.alone)
        wanted = [
            lease
            for fingerprint, lease in self._live.items()
            if (lease.job_key, lease.spec.order) == (job_key, spec.order)
            and (lease.latest or lease).user == user  # or its files were checked against other roots
            and (joins_any or fingerprint == spec.fingerprint)
        ]
        live, runner = wanted[-1].opened if wanted else None, TaskRunner(self._workers_of(user.name))
        opener = self._opener_of(user)
        lease = Lease(spec, runner, in_background(lambda: opener.open(spec, runner, live)), job_key, user)
        self._leases.append(lease)
        if not live:
            loop = asyncio.get_running_loop()
            with logging_errors():
                self._observer.opening_began(lease)
            lease.future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(self._ended, lease))
        return lease

    def _ended(self, lease: Lease) -> None:
        if error := lease.future.exception():
            log.warning("%s was not opened: %r", lease.title, str(error))
        with logging_errors():
            self._observer.opening_ended(lease)

    def _release(self, handle: RunHandle) -> None:
        if not (lease := handle.lease):
            return
        handle.lease = None
        handle.released.set()
        if trainer := handle.trainer:
            del self.trainers[trainer.name]
            with logging_errors():
                self._observer.trainer_left(trainer)
        self._drop(lease)

    def _drop(self, lease: Lease | None) -> None:
        if lease is None:
            return
        lease.holders -= 1
        if lease.holders:
            return
        self._drop(lease.latest)
        self._leases.remove(lease)
        if lease in self._live.values():
            del self._live[lease.fingerprint]
            log.info("%s is released", lease.title)
        lease.runner.cancelled = not lease.future.done()  # a run that is open may still plan with it
        lease.future.add_done_callback(lambda done: None if done.exception() else done.result().close())


def _plan_ahead(live: Lease, step: int) -> None:
    schedule = live.opened.run.train.schedule
    if schedule.length is None and step < MAX_STEPS and (live.planning is None or live.planning.done()):
        live.planning = in_background(lambda: _plan_through_next_epoch(schedule, step))


def _plan_through_next_epoch(schedule: Schedule, step: int) -> None:
    stop = schedule.epoch_at(step)[1] or step
    schedule.through(min(stop + min(step, STEPS_AHEAD) + 1, MAX_STEPS))
