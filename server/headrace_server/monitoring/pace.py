"""How fast each trainer goes, how long it waits, and how far it is behind the others.

Trainers report at different moments, so their last steps cannot be compared: at ten steps a second, ranks in perfect
lockstep would seem ten steps apart. A trainer is instead compared, as it reports, with the furthest step that was
reported before. Unless its report is held up on the way, it may truly be further behind than that, but never less.

Ranks in lockstep are never more than a step apart. One that holds the others up between two steps is one step behind
for a long time, or in many of its reports. One that is slow within a step cannot be seen from here.
"""

import bisect
import math
from typing import NamedTuple

from headrace_server.monitoring.reports import Gain

# Recent figures are averages in which the past fades by a factor of e in this time.
FADE_SECONDS = 10
# With less recent time in a loop than this, the share of waiting fades to zero and does not stay where it was.
LEAST_ACTIVE_SECONDS = 0.25
# However rare reports are, one of them does not make a rank habitually late.
LONGEST_VOTE_SECONDS = 2
MOST_MARKS = 1024


class Lag(NamedTuple):
    steps: int = 0
    seconds: float = 0  # since another trainer first passed this one's step


class Front:
    """The furthest step reported, and when each earlier one was."""

    def __init__(self) -> None:
        self._marks: list[tuple[int, float]] = []

    def reset(self) -> None:
        self._marks = []

    def note(self, step: int, now: float) -> None:
        if not self._marks or step > self._marks[-1][0]:
            if len(self._marks) >= MOST_MARKS:
                self._marks = self._marks[: MOST_MARKS // 2 : 2] + self._marks[MOST_MARKS // 2 :]
            self._marks.append((step, now))

    def lag_of(self, step: int, now: float) -> Lag:
        marks = self._marks
        if not marks or marks[-1][0] <= step:
            return Lag()
        return Lag(marks[-1][0] - step, max(0.0, now - marks[bisect.bisect(marks, (step, math.inf))][1]))


class Pace(NamedTuple):
    """One trainer as of its last report. It never changes, so other threads may read it."""

    rank: int
    peer: str
    step: int
    heard: float
    lag: Lag = Lag()
    blocked: float = 0
    reconnects: int = 0
    # Fading sums
    seconds: float = 0
    active: float = 0
    waited: float = 0
    behind: float = 0
    steps: float = 0
    tokens: float = 0

    def after(self, gain: Gain, step: int, lag: Lag, blocked: float, now: float) -> "Pace":
        elapsed, new = now - self.heard, gain.totals
        kept = math.exp(-elapsed / FADE_SECONDS)
        return Pace(
            self.rank,
            self.peer,
            step,
            now,
            lag,
            blocked,
            reconnects=self.reconnects + int(new["reconnects"]),
            seconds=self.seconds * kept + elapsed,
            active=self.active * kept + new["active_seconds"],
            waited=self.waited * kept + new["wait_seconds"],
            behind=self.behind * kept + min(elapsed, LONGEST_VOTE_SECONDS) * (lag.steps > 0),
            # A step has at least one batch, so a seek is not taken for speed.
            steps=self.steps * kept + min(max(0, step - self.step), new["batches"]),
            tokens=self.tokens * kept + new["tokens"],
        )

    @property
    def wait_share(self) -> float:
        return min(1.0, self.waited / max(self.active, LEAST_ACTIVE_SECONDS))

    @property
    def behind_share(self) -> float:
        """Of its recent reports, those that found it behind. A few reports are not yet a habit."""
        return self.behind / max(self.seconds, FADE_SECONDS)

    def per_second(self, amount: float) -> float:
        return amount / max(self.seconds, LEAST_ACTIVE_SECONDS)
