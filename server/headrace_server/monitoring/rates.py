"""From one trainer's reports to its speed, its waiting, and how far it is behind the others.

Trainers report at different moments, so their last steps cannot be compared: at ten steps a second, ranks in perfect
lockstep would seem ten steps apart. A trainer is instead compared, as it reports, with the furthest step that was
reported before. Unless its report is held up on the way, it may truly be further behind than that, but never less.

Ranks in lockstep are never more than a step apart, so `lateness.py` tells which of them is slow.
"""

import bisect
import math
from collections.abc import Container
from typing import Any, NamedTuple

from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.monitoring.lateness import NO_COLLECTIVES, Collectives

BY_SOURCE = "tokens", "rows", "batches", "dummies", "slots"
SECONDS = "wait_seconds", "active_seconds", "pad_seconds"
COUNTS = "received_bytes", "reconnects", "broken_rows"
TOTALS = *BY_SOURCE, *SECONDS, *COUNTS
Totals = dict[str, float]
MAX_SECONDS = 1e9
# Recent figures are moving averages, in which the past decays by a factor of e in this time.
DECAY_SECONDS = 10
# The time that is left goes by a longer average, which takes in the pauses.
LONG_DECAY_SECONDS = 600
# A trainer that waits for this share of its time is starved.
STARVED_SHARE = 0.05
# With less recent time in a loop than this, the share of waiting decays to zero and does not stay where it was.
MIN_ACTIVE_SECONDS = 0.25
# A report counts for at most this long, so that one rare report does not make a rank habitually late.
MAX_REPORT_SECONDS = 2
MAX_STEP_TIMES = 1024
MAX_ERROR_CHARACTERS = 100


def seconds_or_zero(value: float) -> float:
    return value if 0 <= value <= MAX_SECONDS else 0.0


class ReportedTotals:
    """One trainer's highest totals so far. A total that goes down, or a time that is no time, adds nothing."""

    def __init__(self, from_zero: bool) -> None:
        """A trainer that read from an earlier server is not counted from zero, but from its first report."""
        self._counting = from_zero
        self._highest: dict[object, float] = {}

    def increase(self, report: pb.ReportRequest, known: Container[Any]) -> tuple[Totals, dict[str, dict[str, int]]]:
        """What is new in a report, in all and by training source. `known` has the job's (eval, source) pairs."""
        totals, by_source = zero_totals(), dict[str, dict[str, int]]()
        for name in SECONDS:
            totals[name] = self._increase(name, seconds_or_zero(getattr(report, name)))
        for name in COUNTS:
            totals[name] = self._increase(name, getattr(report, name))
        for received in report.received:
            if (key := (received.eval, received.source)) in known:
                new = {name: int(self._increase((key, name), getattr(received, name))) for name in BY_SOURCE}
                for name, amount in new.items():
                    totals[name] += amount
                if not received.eval:
                    by_source.setdefault(received.source, new)
        if not self._counting:
            self._counting = True
            return zero_totals() | {"reconnects": 1}, {}
        return totals, by_source

    def _increase(self, key: object, total: float) -> float:
        before = self._highest.get(key, 0)
        self._highest[key] = max(before, total)
        return self._highest[key] - before


def zero_totals() -> Totals:
    return dict.fromkeys(TOTALS, 0)


class StepLag(NamedTuple):
    steps: int = 0
    seconds: float = 0  # since another trainer first passed this one's step


class StepTimes:
    """When each step was first reported, by any trainer of a job."""

    def __init__(self) -> None:
        self._times: list[tuple[int, float]] = []

    def reset(self) -> None:
        self._times = []

    def record(self, step: int, now: float) -> None:
        if not self._times or step > self._times[-1][0]:
            if len(self._times) >= MAX_STEP_TIMES:
                self._times = self._times[: MAX_STEP_TIMES // 2 : 2] + self._times[MAX_STEP_TIMES // 2 :]
            self._times.append((step, now))

    def lag_of(self, step: int, now: float) -> StepLag:
        times = self._times
        if not times or times[-1][0] <= step:
            return StepLag()
        return StepLag(times[-1][0] - step, max(0.0, now - times[bisect.bisect(times, (step, math.inf))][1]))


class TrainerRates(NamedTuple):
    """One trainer as of its last report. It never changes, so other threads may read it."""

    rank: int
    host: str
    step: int
    reported_at: float
    lag: StepLag = StepLag()
    blocked: float = 0
    reconnects: int = 0
    error: str = ""
    steps_taken: int = 0
    in_loop: bool = False
    idle: float = 0  # since it last took a batch or began a collective
    starved: float = 0  # for how long it has been
    collectives: Collectives = NO_COLLECTIVES
    # Decaying sums
    seconds: float = 0
    active: float = 0
    waited: float = 0
    behind: float = 0
    steps: float = 0
    tokens: float = 0
    long_seconds: float = 0
    long_steps: float = 0

    def updated(
        self, report: pb.ReportRequest, increase: Totals, step: int, lag: StepLag, now: float
    ) -> "TrainerRates":
        elapsed = now - self.reported_at
        kept, long_kept = math.exp(-elapsed / DECAY_SECONDS), math.exp(-elapsed / LONG_DECAY_SECONDS)
        # A step has at least one batch, so a seek is not taken for speed.
        steps = int(min(max(0, step - self.step), increase["batches"]))
        collectives = self.collectives.updated(report.collectives, now, elapsed)
        has_moved = increase["batches"] or step != self.step or collectives.begun != self.collectives.begun
        # Loading the model comes before the first batch, and would pass for a slow start.
        has_begun = self.seconds or increase["batches"]
        rates = TrainerRates(
            self.rank,
            self.host,
            step,
            now,
            lag,
            blocked=seconds_or_zero(report.waiting_for),
            reconnects=self.reconnects + int(increase["reconnects"]),
            error=report.error[:MAX_ERROR_CHARACTERS] if report.leaving else "",
            steps_taken=self.steps_taken + steps,
            in_loop=increase["active_seconds"] > 0,
            idle=0 if has_moved else self.idle + elapsed,
            collectives=collectives,
            seconds=self.seconds * kept + elapsed if has_begun else 0,
            active=self.active * kept + increase["active_seconds"],
            waited=self.waited * kept + increase["wait_seconds"],
            behind=self.behind * kept + min(elapsed, MAX_REPORT_SECONDS) * (lag.steps > 0),
            steps=self.steps * kept + steps,
            tokens=self.tokens * kept + increase["tokens"],
            long_seconds=self.long_seconds * long_kept + elapsed * bool(self.steps_taken or steps),
            long_steps=self.long_steps * long_kept + steps,
        )
        if rates.wait_share < STARVED_SHARE:
            return rates
        # One long wait keeps the share high for a while, so only reports that waited again add to the time.
        waited_again = increase["wait_seconds"] >= STARVED_SHARE * increase["active_seconds"] > 0
        return rates._replace(starved=self.starved + min(elapsed, MAX_REPORT_SECONDS) * waited_again)

    @property
    def wait_share(self) -> float:
        return min(1.0, self.waited / max(self.active, MIN_ACTIVE_SECONDS))

    @property
    def behind_share(self) -> float:
        """Of its recent reports, those that found it behind. A few reports are not yet a habit."""
        return self.behind / max(self.seconds, DECAY_SECONDS)

    @property
    def usual_steps_per_second(self) -> float:
        return self.long_steps / max(self.long_seconds, MIN_ACTIVE_SECONDS)

    def per_second(self, amount: float) -> float:
        return amount / max(self.seconds, MIN_ACTIVE_SECONDS)
