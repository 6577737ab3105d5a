"""Values that change over a run, in exact arithmetic."""

import bisect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Generic, TypeVar

from headrace.job import Job, Ramp

Value = TypeVar("Value")
NEVER = 2**62


@dataclass(frozen=True)
class Stages(Generic[Value]):
    """A value from each position on. The first position is 0, and no stage repeats the one before it."""

    starts: tuple[int, ...]
    values: tuple[Value, ...]

    @classmethod
    def of(cls, stages: Mapping[int, Value]) -> "Stages[Value]":
        ordered = sorted(stages.items(), key=lambda stage: stage[0])
        kept = [stage for number, stage in enumerate(ordered) if number == 0 or stage[1] != ordered[number - 1][1]]
        return cls(tuple(start for start, _ in kept), tuple(value for _, value in kept))

    def at(self, position: int) -> Value:
        return self.values[bisect.bisect(self.starts, position) - 1]

    def next_change(self, position: int) -> int:
        following = bisect.bisect(self.starts, position)
        return self.starts[following] if following < len(self.starts) else NEVER

    def through(self, position: int) -> dict[int, Value]:
        """The stages that have begun by a position."""
        return {start: value for start, value in zip(self.starts, self.values) if start <= position}


def ramp_value(ramp: Ramp, position: int) -> int:
    if ramp.stages:
        return ramp.stages[max(start for start in ramp.stages if start <= position)]
    changes = position // ramp.every
    if ramp.kind == "linear":
        if position >= ramp.period:
            return ramp.end
        return ramp.start + -(-(ramp.end - ramp.start) * changes * ramp.every // ramp.period)
    if position > ramp.period or changes > math.log(ramp.end / ramp.start, ramp.gamma) + 1:
        return ramp.end
    return min(ramp.end, math.ceil(ramp.start * Fraction(str(ramp.gamma)) ** changes))


def ramp_stages(ramp: Ramp, until: int = NEVER) -> Stages[int]:
    """The ramp's stages that begin by a position. They are found by bisection, as a period may be 1e12 tokens."""
    if ramp.stages:
        return Stages.of(Stages.of(ramp.stages).through(until))
    stages, position = {}, 0
    while position <= min(until, ramp.period + 1):
        value = stages[position] = ramp_value(ramp, position)
        later = range(position, ramp.period + 2)
        position += bisect.bisect(later, False, key=lambda at, value=value: ramp_value(ramp, at) != value)  # type: ignore[misc]
    return Stages.of(stages)


Accumulation = tuple[Stages[int], str]


def accumulation(job: Job) -> Accumulation:
    """Rounds per step over the run, and the unit of its positions."""
    if job.ramp and job.ramp.of == "accumulate":
        return ramp_stages(job.ramp), job.ramp.unit
    return Stages.of({0: job.accumulate}), "steps"
