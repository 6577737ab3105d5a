"""The books of jobs and their trainers.

The event loop writes them, in time that does not grow with the ranks, and other threads take copies.
"""

import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from headrace.job.values import MAX_STEPS
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.registry import Trainer
from headrace_server.inspection.sampling import mixture_unit
from headrace_server.monitoring.pace import Front, Pace
from headrace_server.monitoring.plan_progress import source_labels
from headrace_server.monitoring.reports import Marks, no_totals, seconds_or_zero
from headrace_server.runs.run import Run

# A job that has ended stays for the last scrapes.
ENDED_SECONDS, MOST_ENDED = 900, 256
# A trainer that left without a word may come back, and must not be counted again.
LOST_SECONDS, MOST_LOST = 3600, 2**16


@dataclass
class Account:
    """The counters of all runs of one name."""

    totals: dict[str, float] = field(default_factory=no_totals)
    source_tokens: Counter[str] = field(default_factory=Counter)

    def copy(self) -> "Account":
        return Account(self.totals.copy(), self.source_tokens.copy())


class TrainerGroup:
    """The trainers that read one run at one world size, from the first that joins to the last that leaves."""

    def __init__(self, run: Run, world_size: int) -> None:
        self.run: Run | None = run  # let go once the crew has ended and its last view is taken
        self.name, self.world_size = run.job.name, world_size
        self.began, self.ended = time.time(), 0.0
        self.labels, self.unit = source_labels(run), mixture_unit(run.job)
        self.known = {("", name) for name in run.job.sources} | {(name, name) for name in run.job.eval}
        self.last_step = run.train.schedule.length or MAX_STEPS
        self.front = Front()
        self.totals = no_totals()
        self.mixture: Counter[str] = Counter()
        self.present: dict[str, Pace] = {}
        self.seats: Counter[int] = Counter()  # the trainers present at each rank
        self.left: dict[int, Pace] = {}  # the last trainer of each empty seat; `lost` has those that gave no word
        self.lost: dict[int, Pace] = {}


@dataclass(frozen=True)
class GroupSnapshot:
    """A copy of a crew's books."""

    crew: TrainerGroup
    ended: float
    present: list[Pace]
    left: list[Pace]
    lost: list[Pace]
    totals: dict[str, float]
    mixture: Counter[str]


@dataclass
class _Member:
    crew: TrainerGroup
    marks: Marks
    leaving: bool = False


class Ledger:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.Lock()
        self._accounts: dict[str, Account] = {}
        self._live: dict[tuple[str, int], TrainerGroup] = {}
        self._ended: OrderedDict[tuple[str, int], tuple[TrainerGroup, float]] = OrderedDict()
        self._members: dict[str, _Member] = {}
        self._lost: OrderedDict[str, tuple[Marks, float]] = OrderedDict()

    def join(self, trainer: Trainer) -> None:
        key, rank = _key_of(trainer), trainer.rank_spec.rank
        with self._lock:
            if (crew := self._live.get(key)) is None:
                crew = self._live[key] = TrainerGroup(trainer.run.opened.run, trainer.rank_spec.world_size)
                self._ended.pop(key, None)
                account = self._accounts.setdefault(crew.name, Account())
                account.source_tokens.update(dict.fromkeys(crew.labels.values(), 0))
            marks, _ = self._lost.pop(trainer.name, None) or (Marks(from_zero=not trainer.returning), 0)
            self._members[trainer.name] = _Member(crew, marks)
            crew.seats[rank] += 1
            crew.left.pop(rank, None)
            earlier = crew.lost.pop(rank, None)
            # The state of a trainer that comes back is not its position.
            step = earlier.step if earlier and trainer.returning else min(trainer.step, crew.last_step)
            crew.present[trainer.name] = Pace(rank, trainer.peer, step, self._clock())
            if not trainer.returning:
                crew.front.reset()  # the job may be starting again from a checkpoint

    def report(self, trainer: Trainer, report: pb.ReportRequest) -> None:
        member, now = self._members[trainer.name], self._clock()
        crew, member.leaving = member.crew, report.leaving
        gain, step = member.marks.advance(report, crew.known), min(report.step, crew.last_step)
        with self._lock:
            account, pace = self._accounts[crew.name], crew.present[trainer.name]
            for name, amount in gain.totals.items():
                account.totals[name] += amount
                crew.totals[name] += amount
            for source, new in gain.training.items():
                account.source_tokens[crew.labels[source]] += new["tokens"]
                crew.mixture[crew.labels[source]] += new[crew.unit]
            if step < pace.step:
                crew.front.reset()
            crew.front.note(step, now)
            lag, blocked = crew.front.lag_of(step, now), seconds_or_zero(report.waiting_for)
            crew.present[trainer.name] = pace.after(gain, step, lag, blocked, now)

    def leave(self, trainer: Trainer) -> None:
        key, now = _key_of(trainer), self._clock()
        with self._lock:
            member = self._members.pop(trainer.name)
            crew = member.crew
            pace = crew.present.pop(trainer.name)
            crew.seats[pace.rank] -= 1
            if crew.seats[pace.rank]:  # it may have been a visitor, such as a notebook, far ahead of the run
                crew.front.reset()
            else:
                (crew.left if member.leaving or pace.step == crew.last_step else crew.lost)[pace.rank] = pace
            if not member.leaving:
                self._lost[trainer.name] = member.marks, now
                if len(self._lost) > MOST_LOST:
                    self._lost.popitem(last=False)
            if not crew.present:
                crew.ended = time.time()
                self._ended[key] = self._live.pop(key), now
                if len(self._ended) > MOST_ENDED:
                    self._ended.popitem(last=False)

    def forget_old(self) -> None:
        now = self._clock()
        with self._lock:
            while self._ended and next(iter(self._ended.values()))[1] < now - ENDED_SECONDS:
                self._ended.popitem(last=False)
            while self._lost and next(iter(self._lost.values()))[1] < now - LOST_SECONDS:
                self._lost.popitem(last=False)
            self._accounts = {crew.name: self._accounts[crew.name] for crew in self._crews()}

    def crews(self) -> list[TrainerGroup]:
        """Live ones first, and among both kinds the newest first."""
        with self._lock:
            return self._crews()

    def roll_of(self, crew: TrainerGroup) -> GroupSnapshot:
        with self._lock:
            present, left, lost = (list(paces.values()) for paces in (crew.present, crew.left, crew.lost))
            return GroupSnapshot(crew, crew.ended, present, left, lost, crew.totals.copy(), crew.mixture.copy())

    def accounts(self) -> dict[str, Account]:
        with self._lock:
            return {name: account.copy() for name, account in self._accounts.items()}

    @property
    def trainers(self) -> int:
        return len(self._members)

    def _crews(self) -> list[TrainerGroup]:
        return [*reversed(self._live.values()), *(crew for crew, _ in reversed(self._ended.values()))]


def _key_of(trainer: Trainer) -> tuple[str, int]:
    return trainer.run.fingerprint, trainer.rank_spec.world_size
