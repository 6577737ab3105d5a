"""Changes the speed of 16-bit audio with a polyphase filter, in half the time that libsoxr takes.

The taps are multiples of 2**-30, so every sum is exact in float64, and any CPU or BLAS gives the same samples.
"""

import functools
import math
from fractions import Fraction

import numpy as np

from headrace_server.core.arrays import Array

# A Kaiser window of so many taps passes 0.83 of the band, and leaves 70 dB less of what lies above it.
TAPS, CUTOFF, BETA = 48, 0.915, 6.8
SLOWEST, FASTEST = 0.1, 10
WINDOW_SAMPLES = 16  # made from one window, which fills the CPU's vectors and wastes few products on zeros
LONGEST_PERIOD = 2048  # or the weights of so many small windows would outgrow those of a large one
PART_SAMPLES = 2**14  # which stay in the CPU's cache


def at_speed(samples: Array, speed: float) -> Array:
    """From int16, to float32 of the same scale."""
    weights, stride = _filter(speed)
    turns, span, width = weights.shape
    count = int(len(samples) * turns * width / stride + 0.5)
    made = np.empty((-(-count // (turns * width)), turns, width), np.float32)
    padded = np.zeros((len(made) + 1) * stride + span, np.int16)
    padded[TAPS // 2 : TAPS // 2 + len(samples)] = samples
    size = min(len(made), PART_SAMPLES // stride) or 1
    part, sums = np.empty(size * stride + span), np.empty((size, turns, width))
    windows = np.ndarray((turns, size, span), np.float64, part, 0, (stride // turns * 8, stride * 8, 8))
    for first in range(0, len(made), size):
        lines = len(into := made[first : first + size])
        part[: lines * stride + span] = padded[first * stride : (first + lines) * stride + span]
        np.matmul(windows[:, :lines], weights, out=sums[:lines].swapaxes(0, 1))
        into[...] = sums[:lines]
    return made.ravel()[:count]


@functools.lru_cache(64)
def _filter(speed: float) -> tuple[Array, int]:
    """The weights of some evenly spaced windows, and the samples after which these repeat.

    Windows overlap, which BLAS cannot take within one matrix. So each has its own, whose lines are its repeats.
    """
    if not SLOWEST <= speed <= FASTEST:
        raise ValueError(f"a speed of {speed} cannot be played; give factors from {SLOWEST} to {FASTEST}, such as 0.9")
    ratio = Fraction(speed).limit_denominator(1000)
    width = WINDOW_SAMPLES if math.lcm(ratio.denominator, WINDOW_SAMPLES) <= LONGEST_PERIOD else ratio.denominator
    period = math.lcm(ratio.denominator, width)
    period *= math.ceil((TAPS + width * ratio) / (period * ratio))
    stride, turns, cutoff = int(period * ratio), period // width, CUTOFF / max(1, speed)
    places = np.arange(period).reshape(turns, 1, -1) * stride / period
    places -= np.arange(turns)[:, None, None] * (stride // turns)
    distances = np.arange(TAPS + int(places.max()) + 1)[:, None] - TAPS // 2 - places
    reach = 1 - np.square(distances / (TAPS // 2))
    weights = cutoff * np.sinc(cutoff * distances) * np.i0(BETA * np.sqrt(reach.clip(0))) / np.i0(BETA) * (reach > 0)
    return np.rint(weights * 2**30) / 2**30, stride
