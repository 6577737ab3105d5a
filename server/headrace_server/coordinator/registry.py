"""The server's live runs and their trainers. It is used from the event loop alone, so it needs no lock.

A run is live while any call that opened it goes on. Nothing here has to survive a restart: trainers open again.
"""

import asyncio
import contextlib
import logging
import re
import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from headrace.errors import LimitError, UsageError
from headrace.job.values import MAX_STEPS
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.observers import logging_errors
from headrace_server.core.tasks import TaskRunner, Workers, in_background
from headrace_server.planning.schedule import Schedule
from headrace_server.runs.admission import OpenedRun, discard
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec

log = logging.getLogger("headrace")

# An endless run is planned this far ahead of its trainers, so that feeders find its plans in the cache.
STEPS_AHEAD = 8192


@dataclass(eq=False)
class Opening:
    """One attempt to open a job, which all ranks that come meanwhile share."""

    spec: RunSpec
    runner: TaskRunner
    future: Future[OpenedRun]
    began: float = field(default_factory=time.time)
    visitors: int = 0
    taken: bool = False


@dataclass(eq=False)
class LiveRun:
    admission: OpenedRun
    job_key: str
    began: float = field(default_factory=time.time)
    visitors: int = 0
    planning: Future[None] | None = None

    @property
    def name(self) -> str:
        return self.admission.run.job.name

    @property
    def fingerprint(self) -> str:
        return self.admission.run.record.fingerprint


@dataclass(eq=False)
class Trainer:
    name: str  # its own random one, which it keeps over reconnects
    run: LiveRun
    rank_spec: pb.Seat
    peer: str
    returning: bool  # it was reading before this call, here or from an earlier server
    step: int


class Observer(Protocol):
    """It is told on the event loop, so it must be quick. Whatever it raises is logged, and harms no job."""

    def opening_began(self, opening: Opening) -> None: ...
    def opening_ended(self, opening: Opening) -> None: ...
    def trainer_joined(self, trainer: Trainer) -> None: ...
    def trainer_reported(self, trainer: Trainer, report: pb.ReportRequest) -> None: ...
    def trainer_left(self, trainer: Trainer) -> None: ...


class Registry:
    def __init__(self, opener: Opener, workers: Workers, max_jobs: int, observer: Observer) -> None:
        self.cache = opener.cache
        self.runs: dict[str, LiveRun] = {}
        self.seated: dict[str, RunHandle] = {}  # by their trainers' names
        self._opener, self._workers, self._max_jobs, self._observer = opener, workers, max_jobs, observer
        self._openings: dict[tuple[str, str, bool], Opening] = {}

    @contextlib.contextmanager
    def visit(self, spec: RunSpec) -> Iterator["RunHandle"]:
        key = self._opener.job_key(spec), spec.fingerprint, spec.alone
        opening = self._openings.get(key)
        if opening is None or opening.future.done():
            opening = self._openings[key] = self._begin(spec, key[0])
        visit = RunHandle(self, opening, key[0])
        opening.visitors += 1
        try:
            yield visit
        finally:
            self._end(visit)
            if self._openings.get(key) is opening and (opening.future.done() or not opening.visitors):
                del self._openings[key]

    def report(self, report: pb.ReportRequest) -> bool:
        """False if the trainer is not known."""
        if not (visit := self.seated.get(report.trainer)) or not (trainer := visit.trainer):
            return False
        trainer.step = report.step
        with logging_errors():
            self._observer.trainer_reported(trainer, report)
        if report.leaving:
            self._end(visit)  # at once, so that the job's next start sees its files anew
        else:
            _plan_ahead(trainer.run, trainer.step)
        return True

    def dismiss_all(self) -> None:
        for visit in self.seated.values():
            visit.left.set()

    def _begin(self, spec: RunSpec, job_key: str) -> Opening:
        same_job = [run for run in self.runs.values() if run.job_key == job_key]
        jobs = {run.job_key for run in self.runs.values()} | {key[0] for key in self._openings}
        if job_key not in jobs and len(jobs) >= self._max_jobs:
            raise LimitError(f"the server has its limit of {self._max_jobs} jobs open; close one, or raise --max-jobs")
        wanted = [
            run for run in same_job if run.fingerprint == spec.fingerprint or not (spec.fingerprint or spec.alone)
        ]
        known, runner = wanted[-1].admission if wanted else None, TaskRunner(self._workers)

        def open_or_join() -> OpenedRun:
            if known and self._opener.is_whole(known.run.record):
                changed = not spec.fingerprint and self._opener.has_changed(spec, known.run.record)
                return known.shared(self.cache.pin(job_key, known.run.record.fingerprint), changed)
            return OpenedRun(self._opener.open(spec, runner))

        opening = Opening(spec, runner, in_background(open_or_join))
        if not known:
            loop = asyncio.get_running_loop()
            with logging_errors():
                self._observer.opening_began(opening)
            opening.future.add_done_callback(
                lambda _: loop.is_closed() or loop.call_soon_threadsafe(self._ended, opening)
            )
        return opening

    def _ended(self, opening: Opening) -> None:
        if error := opening.future.exception():
            log.warning("job %r was not opened: %r", opening.spec.job.name, str(error))
        with logging_errors():
            self._observer.opening_ended(opening)

    def _enter(self, visit: "RunHandle") -> LiveRun:
        opening, admission = visit.opening, visit.opening.future.result()
        fingerprint = admission.run.record.fingerprint
        live = self.runs.get(fingerprint)
        if live is None:
            if admission.opened.pin.closed:  # a quicker rank has come and gone
                admission = admission.shared(self.cache.pin(visit.job_key, fingerprint))
            live = self.runs[fingerprint] = LiveRun(admission, visit.job_key)
            log.info("job %r is live: run %s, %d ranks", live.name, fingerprint, admission.run.record.ranks)
        elif not opening.taken:
            live.admission.opened.close()
            live.admission = admission
        opening.taken = True
        live.visitors += 1
        return live

    def _rank_spec(self, visit: "RunHandle", trainer: Trainer) -> None:
        if earlier := self.seated.get(trainer.name):
            self._end(earlier)
        self.seated[trainer.name], visit.trainer = visit, trainer
        with logging_errors():
            self._observer.trainer_joined(trainer)

    def _end(self, visit: "RunHandle") -> None:
        if visit.ended:
            return
        visit.ended, opening = True, visit.opening
        if trainer := visit.trainer:
            del self.seated[trainer.name]
            visit.left.set()
            with logging_errors():
                self._observer.trainer_left(trainer)
        if live := visit.run:
            live.visitors -= 1
            if not live.visitors:
                del self.runs[live.fingerprint]
                live.admission.opened.close()
                log.info("job %r is released", live.name)
        opening.visitors -= 1
        if not opening.visitors and not opening.taken:
            opening.runner.cancelled = True
            opening.future.add_done_callback(discard)


class RunHandle:
    """One call's hold on a run: it waits for `opening`, enters the run, and may take a seat."""

    def __init__(self, registry: Registry, opening: Opening, job_key: str) -> None:
        self._registry, self.opening, self.job_key = registry, opening, job_key
        self.run: LiveRun | None = None
        self.trainer: Trainer | None = None
        self.ended = False
        self.left = asyncio.Event()  # its trainer has gone, or is asked to

    def enter(self) -> LiveRun:
        self.run = self._registry._enter(self)
        return self.run

    def add_trainer(self, request: pb.OpenRequest, peer: str) -> None:
        assert self.run
        if not re.fullmatch(r"[\w-]{1,64}", request.trainer, re.ASCII):
            raise UsageError("`trainer` must be 1 to 64 letters, digits and dashes; choose it at random")
        trainer = Trainer(request.trainer, self.run, request.seat, peer, bool(request.fingerprint), request.state.step)
        self._registry._rank_spec(self, trainer)


def _plan_ahead(live: LiveRun, step: int) -> None:
    schedule = live.admission.run.train.schedule
    if schedule.length is None and step < MAX_STEPS and (live.planning is None or live.planning.done()):
        live.planning = in_background(lambda: _plan_through_next_epoch(schedule, step))


def _plan_through_next_epoch(schedule: Schedule, step: int) -> None:
    stop = schedule.epoch_at(step)[1] or step
    schedule.through(min(stop + min(step, STEPS_AHEAD) + 1, MAX_STEPS))
