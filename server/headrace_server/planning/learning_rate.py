"""The factor by which each step's learning rate is multiplied."""

from fractions import Fraction

import numpy as np

from headrace.job import LearningRate
from headrace.job.schedules import DECAYING
from headrace_server.core.arrays import Array, Floats

DEFAULT_TIMESCALE = 10_000


def warmup_steps(lr: LearningRate, total: int) -> int:
    if lr.schedule == "constant":
        return 0
    # As a decimal: in floats, 0.29 of 100 steps rounds down to 28.
    return int(Fraction(str(lr.warmup_ratio)) * total) if lr.warmup_ratio else lr.warmup_steps or 0


def lr_factors(lr: LearningRate, run_steps: int | None, steps: Array) -> Floats:
    total = lr.steps or run_steps or 0
    warmup = warmup_steps(lr, total)
    since = np.maximum(steps - warmup, 0)
    factors = np.ones(len(steps))
    if lr.schedule in DECAYING:
        progress = np.where(steps >= total, 1.0, since / max(1, total - warmup))
        factors = lr.end_ratio + (1 - lr.end_ratio) * _decay(lr, progress)
    elif lr.schedule == "inverse_sqrt":
        timescale = lr.timescale or warmup or DEFAULT_TIMESCALE
        factors = np.sqrt(timescale / (since + timescale))
    return np.where(steps < warmup, steps / max(1, warmup), factors)


def _decay(lr: LearningRate, progress: Floats) -> Floats:
    if lr.schedule == "cosine":
        wave: Floats = np.cos(2 * np.pi * (lr.cycles or 0.5) * progress)
        return (1 + wave) / 2
    if lr.schedule == "cosine_with_restarts":
        return np.where(progress < 1, (1 + np.cos(np.pi * ((lr.cycles or 1) * progress % 1))) / 2, 0.0)
    return (1 - progress) ** lr.power


def ramp_scale(lr: LearningRate, growth: Floats) -> Floats:
    """`growth` is the ramp's value over its first value."""
    return np.sqrt(growth) if lr.scale == "sqrt" else growth if lr.scale == "linear" else np.ones_like(growth)
