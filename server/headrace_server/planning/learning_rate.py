"""The factor by which each step's learning rate is multiplied."""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from headrace.errors import JobError
from headrace.job import LearningRate
from headrace.job.schedules import DECAYING
from headrace_server.core.arrays import Array, Floats

DEFAULT_TIMESCALE = 10_000


class Curve(NamedTuple):
    """Where a phase's steps lie on the rate's curve. What is left of that is stretched over the steps that are left."""

    start: int = 0  # the phase's first step
    position: float = 0  # where that lies
    total: int | None = None  # the curve's length, which is the run's as it began
    length: int | None = None  # the run's length as this phase plans it

    def positions(self, steps: Array) -> Array:
        if self.total is None or self.length is None or (self.start, self.length) == (self.position, self.total):
            return steps
        covered: Array = (steps - self.start) * (self.total - self.position) / max(1, self.length - self.start)
        return self.position + covered

    def factors(self, lr: LearningRate, steps: Array) -> Floats:
        return lr_factors(lr, self.total, self.positions(steps))

    def stretched(self, start: int, length: int | None) -> "Curve":
        """From a step on, for a run that now has this length."""
        return Curve(start, float(self.positions(np.array(start))), self.total if start else length, length)


def warmup_steps(lr: LearningRate, total: int) -> int:
    if lr.schedule == "constant":
        return 0
    return _steps_of(lr.warmup_ratio, total) or lr.warmup_steps or 0


def decay_start(lr: LearningRate, total: int) -> int:
    is_wsd = lr.schedule == "wsd"
    return total - (lr.decay_steps or _steps_of(lr.decay_ratio, total)) if is_wsd else warmup_steps(lr, total)


def _steps_of(ratio: float | None, total: int) -> int:
    return int(Fraction(str(ratio or 0)) * total)  # as a decimal: in floats, 0.29 of 100 steps rounds down to 28


def lr_factors(lr: LearningRate, run_steps: int | None, steps: Array) -> Floats:
    total = lr.steps or run_steps or 0
    warmup = warmup_steps(lr, total)
    # `wsd` stays at 1 until its decay, and as in `transformers` its warm-up starts where the decay ends.
    is_wsd, start = lr.schedule == "wsd", decay_start(lr, total)
    if start < warmup:
        raise JobError(
            f"lr: {warmup:,} steps of warm-up and {total - start:,} of decay do not fit in {total:,}; shorten one"
        )
    since, first = np.maximum(steps - start, 0), lr.end_ratio * is_wsd
    factors = np.ones(len(steps))
    if lr.schedule in DECAYING:
        progress = np.where(steps >= total, 1.0, since / max(1, total - start))
        factors = lr.end_ratio + (1 - lr.end_ratio) * _decay(lr, progress)
    elif lr.schedule == "inverse_sqrt":
        timescale = lr.timescale or warmup or DEFAULT_TIMESCALE
        factors = np.sqrt(timescale / (since + timescale))
    return np.where(steps < warmup, first + (1 - first) * steps / max(1, warmup), factors)


def _decay(lr: LearningRate, progress: Floats) -> Floats:
    shape = lr.decay if lr.schedule == "wsd" else lr.schedule
    if shape == "sqrt":
        return 1 - np.sqrt(progress)
    if shape == "cosine":
        wave: Floats = np.cos(2 * np.pi * (lr.cycles or 0.5) * progress)
        return (1 + wave) / 2
    if shape == "cosine_with_restarts":
        return np.where(progress < 1, (1 + np.cos(np.pi * ((lr.cycles or 1) * progress % 1))) / 2, 0.0)
    return (1 - progress) ** lr.power


def ramp_scale(lr: LearningRate, growth: Floats) -> Floats:
    """`growth` is the ramp's value over its first value."""
    return np.sqrt(growth) if lr.scale == "sqrt" else growth if lr.scale == "linear" else np.ones_like(growth)
