"""Decides how many feeders there should be. It does no I/O, and is told the time."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Below the 5% that users are promised, so that a run does not settle just above it.
GROW_ABOVE = 0.03
# Trainers may wait for the network or for their own padding, which more feeders would not mend.
LEAST_BUSY = 0.25
# Feeders go only if the others would be no busier than this.
WANTED_BUSY = 0.6


class Usage(NamedTuple):
    """Totals so far, in seconds."""

    building: float  # that feeders spent on frames
    jobs: Mapping[Any, tuple[float, float]]  # that each job's trainers waited, and that they were in their loops


class Periods(NamedTuple):
    settle: float = 3  # trainers must learn of new feeders, and those must load the run
    measure: float = 4
    calm: float = 30  # so long without need, and feeders go


class Scaler:
    def __init__(self, least: int, most: int, usage: Callable[[], Usage], periods: Periods | None = None) -> None:
        self.wanted, self.least, self._most = least, least, most
        self._usage, self._periods = usage, periods or Periods()
        self._unsettled: float | None = None
        self._before: tuple[float, Usage] | None = None
        self._needs: list[int] = []  # in each of the last periods of measuring

    def observe(self, now: float, listening: int) -> None:
        """To be called every second or two. `listening` is the number of feeders that trainers are sent to."""
        if listening < self.wanted or self._unsettled is None:
            self._unsettled, self._before = now, None
        elif self._before is None:
            self._before = (now, self._usage()) if now - self._unsettled >= self._periods.settle else None
        elif (seconds := now - self._before[0]) >= self._periods.measure:
            before, usage = self._before[1], self._usage()
            self._before = now, usage
            need = self._need((usage.building - before.building) / seconds, _worst_wait(before, usage, seconds))
            count = math.ceil(self._periods.calm / seconds)
            self._needs = [*self._needs, need][-count:]
            if need > self.wanted or (len(self._needs) == count and max(self._needs) < self.wanted):
                self.wanted, self._needs, self._unsettled = max(self._needs), [], None

    def _need(self, busy: float, wait: float) -> int:
        """`busy` is how many feeders were at work, on average."""
        serving = max(1, self.wanted)  # without feeders, the server itself serves
        if wait > GROW_ABOVE and busy > LEAST_BUSY * serving:
            need = math.ceil(serving / max(0.5, 1 - wait))
        else:
            need = min(self.wanted, math.ceil(busy / WANTED_BUSY))
        return min(max(need, self.least), self._most)


def _worst_wait(before: Usage, after: Usage, seconds: float) -> float:
    """Of any one job, so that many jobs that are served well do not hide one that is not."""
    shares = [0.0]
    for job, (waited, active) in after.jobs.items():
        earlier_waited, earlier_active = before.jobs.get(job, (0, 0))
        shares.append((waited - earlier_waited) / max(active - earlier_active, seconds))
    return max(shares)
