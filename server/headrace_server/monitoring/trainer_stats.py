"""The counters of each job and the rates of its trainers.

The event loop writes them, in time that does not grow with the ranks, and other threads take copies.
"""

import copy
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from urllib.parse import unquote

from headrace.job.values import MAX_STEPS
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.registry import Trainer
from headrace_server.monitoring.rates import ReportedTotals, StepTimes, TrainerRates, seconds_or_zero, zero_totals
from headrace_server.runs.run import Run

# A job that has ended stays for the last scrapes.
ENDED_SECONDS, MAX_ENDED = 900, 256
# A trainer that left without closing may come back, and must not be counted again.
LOST_SECONDS, MAX_LOST = 3600, 2**16
# A job may have a thousand sources. Those after the first few are shown as one.
NAMED_SOURCES, OTHERS = 64, "(others)"


def source_labels(run: Run) -> dict[str, str]:
    return {name: name if number < NAMED_SOURCES else OTHERS for number, name in enumerate(run.job.sources)}


@dataclass
class RunCounters:
    """The counters of all runs of one name."""

    totals: dict[str, float] = field(default_factory=zero_totals)
    source_tokens: Counter[str] = field(default_factory=Counter)


class TrainerGroup:
    """The trainers that read one run at one world size, from the first that joins to the last that leaves."""

    def __init__(self, run: Run, world_size: int) -> None:
        self.run: Run | None = run  # let go once the group has ended and its final status is built
        self.name, self.world_size = run.job.name, world_size
        self.began, self.ended = time.time(), 0.0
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


class TrainerStats:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        self._counters: dict[str, RunCounters] = {}
        self._live: dict[tuple[str, int], TrainerGroup] = {}
        self._ended: OrderedDict[tuple[str, int], tuple[TrainerGroup, float]] = OrderedDict()
        self._connected: dict[str, tuple[TrainerGroup, ReportedTotals]] = {}
        self._leaving: set[str] = set()  # those whose last report said so
        self._lost: OrderedDict[str, tuple[ReportedTotals, float]] = OrderedDict()

    def join(self, trainer: Trainer) -> None:
        key, rank = _key_of(trainer), trainer.rank_spec.rank
        host = unquote(trainer.peer).partition(":")[2].rpartition(":")[0]
        with self._lock:
            if (group := self._live.get(key)) is None:
                group = self._live[key] = TrainerGroup(trainer.run.opened.run, trainer.rank_spec.world_size)
                self._ended.pop(key, None)
                counters = self._counters.setdefault(group.name, RunCounters())
                counters.source_tokens.update(dict.fromkeys(group.labels.values(), 0))
            reported, _ = self._lost.pop(trainer.name, None) or (ReportedTotals(from_zero=not trainer.returning), 0)
            self._connected[trainer.name] = group, reported
            group.trainers_at[rank] += 1
            group.left.pop(rank, None)
            earlier = group.lost.pop(rank, None)
            # The state of a trainer that comes back is not its position.
            step = earlier.step if earlier and trainer.returning else min(trainer.step, group.last_step)
            group.present[trainer.name] = TrainerRates(rank, host, step, self._clock())
            if not trainer.returning:
                group.step_times.reset()  # the job may be starting again from a checkpoint

    def report(self, trainer: Trainer, report: pb.ReportRequest) -> None:
        (group, reported), now = self._connected[trainer.name], self._clock()
        (increase, by_source), step = reported.increase(report, group.known), min(report.step, group.last_step)
        if report.leaving:
            self._leaving.add(trainer.name)
        with self._lock:
            counters, rates = self._counters[group.name], group.present[trainer.name]
            for name, amount in increase.items():
                counters.totals[name] += amount
                group.totals[name] += amount
            for source, new in by_source.items():
                counters.source_tokens[group.labels[source]] += new["tokens"]
                group.mixture[group.labels[source]] += new[group.unit]
            if step < rates.step:
                group.step_times.reset()
            group.step_times.record(step, now)
            lag, blocked = group.step_times.lag_of(step, now), seconds_or_zero(report.waiting_for)
            group.present[trainer.name] = rates.updated(increase, step, lag, blocked, now)

    def leave(self, trainer: Trainer) -> None:
        key, now, closed = _key_of(trainer), self._clock(), trainer.name in self._leaving
        self._leaving.discard(trainer.name)
        with self._lock:
            group, reported = self._connected.pop(trainer.name)
            rates = group.present.pop(trainer.name)
            group.trainers_at[rates.rank] -= 1
            if group.trainers_at[rates.rank]:  # it may have been a notebook, far ahead of the run
                group.step_times.reset()
            else:
                (group.left if closed or rates.step == group.last_step else group.lost)[rates.rank] = rates
            if not closed:
                self._lost[trainer.name] = reported, now
                if len(self._lost) > MAX_LOST:
                    self._lost.popitem(last=False)
            if not group.present:
                group.ended = time.time()
                self._ended[key] = self._live.pop(key), now
                if len(self._ended) > MAX_ENDED:
                    self._ended.popitem(last=False)

    def forget_old(self) -> None:
        now = self._clock()
        with self._lock:
            while self._ended and next(iter(self._ended.values()))[1] < now - ENDED_SECONDS:
                self._ended.popitem(last=False)
            while self._lost and next(iter(self._lost.values()))[1] < now - LOST_SECONDS:
                self._lost.popitem(last=False)
            self._counters = {group.name: self._counters[group.name] for group in self.groups()}

    def groups(self) -> list[TrainerGroup]:
        """Live ones first, and among both kinds the newest first."""
        with self._lock:
            return [*reversed(self._live.values()), *(group for group, _ in reversed(self._ended.values()))]

    def snapshot(self, group: TrainerGroup) -> TrainerGroup:
        with self._lock:
            own = copy.copy(group)
            own.present, own.left, own.lost = group.present.copy(), group.left.copy(), group.lost.copy()
            own.totals, own.mixture = group.totals.copy(), group.mixture.copy()
            return own

    def counters(self) -> dict[str, RunCounters]:
        with self._lock:
            return {name: RunCounters(c.totals.copy(), c.source_tokens.copy()) for name, c in self._counters.items()}

    def __len__(self) -> int:
        return len(self._connected)


def _key_of(trainer: Trainer) -> tuple[str, int]:
    return trainer.run.fingerprint, trainer.rank_spec.world_size
