"""The counters of each job and the rates of its trainers.

The event loop writes them, in time that does not grow with the ranks, and other threads take copies.
"""

import copy
import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import unquote
from weakref import ref

from headrace.job.values import MAX_STEPS
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.registry import Trainer
from headrace_server.monitoring.rates import ReportedTotals, StepTimes, TrainerRates, zero_totals
from headrace_server.runs.run import Run

log = logging.getLogger("headrace")

# A job that has ended stays to be seen, and for the last scrapes. Of too many, those that failed stay longest.
ENDED_SECONDS, MAX_ENDED = 900, 256
# A trainer that left without closing may come back, and must not be counted again.
LOST_SECONDS, MAX_LOST = 3600, 2**16
# A job may have a thousand sources. Those after the first few are shown as one.
NAMED_SOURCES, OTHERS = 64, "(others)"

RunLabel = tuple[str, str]  # its user and its name


def source_labels(run: Run) -> dict[str, str]:
    return {name: name if number < NAMED_SOURCES else OTHERS for number, name in enumerate(run.job.sources)}


@dataclass
class RunCounters:
    """The counters of all runs of one user and name."""

    totals: dict[str, float] = field(default_factory=zero_totals)
    source_tokens: Counter[str] = field(default_factory=Counter)


class TrainerGroup:
    """The trainers that read one run at one world size, from the first that joins to the last that leaves."""

    def __init__(self, run: Run, world_size: int, now: float) -> None:
        self.run: Run | None = run  # let go once the group has ended and its final status is built
        self.user, self.name, self.world_size = run.record.user, run.job.name, world_size
        self.label = self.user, self.name
        self.began, self.ended = time.time(), 0.0
        self.opened_at = now
        self.first_step_at: float | None = None
        self.longest_pause = 0.0
        self.labels, self.unit = source_labels(run), run.job.mix.unit
        self.known = {("", name) for name in run.job.sources} | {(name, name) for name in run.job.eval}
        self.last_step = run.train.schedule.length or MAX_STEPS
        self.step_times = StepTimes()
        self.totals = zero_totals()
        self.mixture: Counter[str] = Counter()
        self.present: dict[str, TrainerRates] = {}
        self.trainers_at: Counter[int] = Counter()  # the trainers present at each rank
        self.left: dict[int, TrainerRates] = {}  # each empty rank's last trainer, if it closed
        self.lost: dict[int, TrainerRates] = {}  # and if it did not
        self.crashes: dict[int, TrainerRates] = {}  # each rank's last, also if a retry or a peer has that rank now

    @property
    def state(self) -> str:
        if self.present:
            return "running"
        if any(rates.error for rates in self.left.values()):
            return "failed"
        if self.lost:
            return "lost"
        return "finished" if all(rates.step == self.last_step for rates in self.left.values()) else "stopped"


class TrainerStats:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._counters: dict[RunLabel, RunCounters] = {}
        self._live: dict[tuple[str, int], TrainerGroup] = {}
        self._ended: OrderedDict[TrainerGroup, tuple[float, bool]] = OrderedDict()  # when, and whether it went well
        self._connected: dict[str, tuple[TrainerGroup, ReportedTotals]] = {}
        self._leaving: set[str] = set()  # those whose last report said so
        self._lost: OrderedDict[str, tuple[ReportedTotals, float, ref[TrainerGroup]]] = OrderedDict()

    def join(self, trainer: Trainer) -> None:
        key, rank, now = _key_of(trainer), trainer.rank_spec.rank, self._clock()
        host = unquote(trainer.peer).partition(":")[2].rpartition(":")[0]
        with self._lock:
            if (group := self._live.get(key)) is None:
                group = self._live[key] = TrainerGroup(trainer.run.opened.run, trainer.rank_spec.world_size, now)
                counters = self._counters.setdefault(group.label, RunCounters())
                counters.source_tokens.update(dict.fromkeys(group.labels.values(), 0))
            reported = ReportedTotals(from_zero=not trainer.returning)
            if lost := self._lost.pop(trainer.name, None):
                reported = lost[0]
                before = lost[2]()
                if before is not None and before in self._ended:  # it was only cut off, so that was no ending
                    del self._ended[before]
            self._connected[trainer.name] = group, reported
            group.trainers_at[rank] += 1
            group.left.pop(rank, None)
            earlier = group.lost.pop(rank, None)
            # The state of a trainer that comes back is not its position.
            step = earlier.step if earlier and trainer.returning else min(trainer.step, group.last_step)
            group.present[trainer.name] = TrainerRates(rank, host, step, now)
            if not trainer.returning:
                group.step_times.reset()  # the job may be starting again from a checkpoint

    def report(self, trainer: Trainer, report: pb.ReportRequest) -> None:
        (group, reported), now = self._connected[trainer.name], self._clock()
        (increase, by_source), step = reported.increase(report, group.known), min(report.step, group.last_step)
        if report.leaving:
            self._leaving.add(trainer.name)
        with self._lock:
            counters, rates = self._counters[group.label], group.present[trainer.name]
            for name, amount in increase.items():
                counters.totals[name] += amount
                group.totals[name] += amount
            for source, new in by_source.items():
                counters.source_tokens[group.labels[source]] += new["tokens"]
                group.mixture[group.labels[source]] += new[group.unit]
            if step < rates.step:
                group.step_times.reset()
            group.step_times.record(step, now)
            updated = rates.updated(report, increase, step, group.step_times.lag_of(step, now), now)
            group.present[trainer.name] = updated
            if updated.steps_taken and group.first_step_at is None:
                group.first_step_at = now
            if not updated.idle and rates.steps_taken > 1 and not rates.blocked:
                group.longest_pause = max(group.longest_pause, rates.idle + now - rates.reported_at)

    def leave(self, trainer: Trainer) -> None:
        key, now, closed = _key_of(trainer), self._clock(), trainer.name in self._leaving
        self._leaving.discard(trainer.name)
        with self._lock:
            group, reported = self._connected.pop(trainer.name)
            rates = group.present.pop(trainer.name)
            group.trainers_at[rates.rank] -= 1
            if rates.error:
                group.crashes[rates.rank] = rates
                log.warning("job %r: rank %d raised %r at step %d", group.name, rates.rank, rates.error, rates.step)
            if group.trainers_at[rates.rank]:  # it may have been a notebook, far ahead of the run
                group.step_times.reset()
            else:
                gone = rates._replace(idle=rates.reported_at - now)  # so that it counts from this moment
                (group.left if closed or rates.step == group.last_step else group.lost)[rates.rank] = gone
            if not closed:
                self._lost[trainer.name] = reported, now, ref(group)
                if len(self._lost) > MAX_LOST:
                    self._lost.popitem(last=False)
            if not group.present:
                group.ended = time.time()
                self._ended[self._live.pop(key)] = now, not (group.crashes or group.lost)
                if len(self._ended) > MAX_ENDED:
                    del self._ended[max(self._ended, key=lambda own: self._ended[own][1])]

    def forget_old(self) -> None:
        now = self._clock()
        with self._lock:
            while self._ended and next(iter(self._ended.values()))[0] < now - ENDED_SECONDS:
                self._ended.popitem(last=False)
            while self._lost and next(iter(self._lost.values()))[1] < now - LOST_SECONDS:
                self._lost.popitem(last=False)
            self._counters = {group.label: self._counters[group.label] for group in self.groups()}

    def groups(self) -> list[TrainerGroup]:
        """Live ones first, and among both kinds the newest first."""
        with self._lock:
            return [*reversed(self._live.values()), *reversed(self._ended)]

    def snapshot(self, group: TrainerGroup) -> TrainerGroup:
        with self._lock:
            own = copy.copy(group)
            own.present, own.left, own.lost = group.present.copy(), group.left.copy(), group.lost.copy()
            own.totals, own.mixture, own.crashes = group.totals.copy(), group.mixture.copy(), group.crashes.copy()
            return own

    def counters(self) -> dict[RunLabel, RunCounters]:
        with self._lock:
            return {name: RunCounters(c.totals.copy(), c.source_tokens.copy()) for name, c in self._counters.items()}

    def __len__(self) -> int:
        return len(self._connected)


def _key_of(trainer: Trainer) -> tuple[str, int]:
    return trainer.run.fingerprint, trainer.rank_spec.world_size
