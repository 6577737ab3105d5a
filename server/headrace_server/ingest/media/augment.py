"""The built-in processors. Each changes a row's audio columns, and leaves evaluation sets as they are.

They work on 16-bit samples, as a file would hold them, so the result is sent in half the bytes.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace._wire.frames import PCM_SCALE
from headrace_server.core.arrays import Array
from headrace_server.ingest.media.audio import as_floats
from headrace_server.ingest.media.speeds import at_speed

SPEEDS = 0.9, 1.0, 1.1
HEADROOM = 1.12  # for the slowest of those
NOISE_SAMPLES = 2**20


class Row(dict[str, Any]):
    """What `process` gets: the row's columns, and two facts about them."""

    rates: Mapping[str, int]  # of the audio columns
    training: bool


def augment(
    row: dict[str, Any],
    rng: np.random.Generator,
    speeds: Sequence[float] = SPEEDS,
    gain_db: tuple[float, float] = (-6, 6),
    snr_db: tuple[float, float] = (10, 40),
    noise_share: float = 0.5,
) -> dict[str, Any]:
    """Changes the speed and the gain, and adds white noise to a share of the rows."""
    factor, gain = speeds[int(rng.integers(len(speeds)))], 10 ** (rng.uniform(*gain_db) / 20)
    noise = 10 ** (-rng.uniform(*snr_db) / 20) * (rng.random() < noise_share)

    def change(samples: Array) -> Array:
        samples = samples.astype(np.float32) if factor == 1 else at_speed(samples, factor)
        if noise and len(samples):
            # Drawing a number for each sample would cost as much as decoding it.
            first, level = int(rng.integers(NOISE_SAMPLES)), math.sqrt(np.square(samples).mean())
            part = _noise()[first : first + len(samples)]
            part = part if len(part) == len(samples) else np.resize(np.roll(_noise(), -first), len(samples))
            samples += part * np.float32(noise * level)
        return _in_16_bits(samples, gain)

    return _changed(row, change)


def speed(row: dict[str, Any], rng: np.random.Generator, speeds: Sequence[float] = SPEEDS) -> dict[str, Any]:
    """Kaldi's speed perturbation, which changes both tempo and pitch."""
    factor = speeds[int(rng.integers(len(speeds)))]
    return _changed(row, lambda samples: samples if factor == 1 else _in_16_bits(at_speed(samples, factor), 1))


def _changed(row: dict[str, Any], change: Callable[[Array], Array]) -> dict[str, Any]:
    """Audio comes back as int16 if it came so, and else as float32."""
    if not isinstance(row, Row):  # as when a user's own processor has made a new dict
        names = [name for name, own in row.items() if getattr(own, "dtype", None) == np.float32 and own.ndim == 1]
    else:
        names = list(row.rates) if row.training else []
    made = dict(row)
    for name in names:
        if (samples := row[name]).dtype == np.int16:
            made[name] = change(samples)
        else:
            made[name] = as_floats(change(_in_16_bits(samples.astype(np.float32), 1 / PCM_SCALE)))
    return made


def _in_16_bits(samples: Array, gain: float) -> Array:
    """Overwrites the samples. The gain stops short of clipping."""
    peak = max(float(samples.max(initial=0)), -float(samples.min(initial=0)), 1e-9)
    if (gain := min(gain, (2**15 - 1) / peak)) != 1:
        samples *= np.float32(gain)
    narrow: Array = np.rint(samples, out=samples).astype(np.int16)
    return narrow


@functools.cache
def _noise() -> Array:
    # NumPy never changes the numbers of this generator, so all feeders have the same.
    return np.random.RandomState(0).standard_normal(NOISE_SAMPLES).astype(np.float32)
