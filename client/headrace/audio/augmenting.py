"""SpecAugment. The host draws where the masks lie, and the device only compares positions."""

import numpy as np
import torch
import xxhash

from headrace._wire.frames import Array
from headrace.audio.columns import FEATURES, signal_of, to_device
from headrace.batch import Batch
from headrace.errors import UsageError

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def spec_augment(
    batch: Batch,
    *,
    frequency_masks: int = 2,
    frequency_width: int = 27,
    time_masks: int = 10,
    time_share: float = 0.05,
    seed: int = 0,
    column: str | None = None,
) -> Batch:
    """Hides bands of at most `frequency_width` features, and spans of at most `time_share` of a row, behind its mean.

    The masks follow from the seed, the step and the row, so a resume repeats them on any number of ranks.
    A batch of an evaluation set comes back as it is.
    """
    if min(frequency_masks, frequency_width, time_masks) < 0 or not 0 <= time_share <= 1:
        raise UsageError("the counts and widths of masks cannot be negative, and `time_share` lies between 0 and 1")
    signal = signal_of(batch, column, (FEATURES,), (3,))
    if batch.split != "train":
        return batch
    (rows, frames, features), device = signal.values.shape, signal.values.device
    real = len(batch.row_ids)
    draws = np.zeros((rows, frequency_masks + time_masks, 2))  # which gives dummies and filler rows no mask
    draws[:real] = _uniform(batch, f"{seed}/{signal.name}", draws[0].size).reshape(real, *draws.shape[1:])
    lengths = signal.lengths[:, None]
    bands = _spans(draws[:, :frequency_masks], min(frequency_width, features), features)
    times = _spans(draws[:, frequency_masks:], (lengths * time_share).astype(np.int64), lengths)
    hidden = _covered(bands, features, device)[:, None] | _covered(times, frames, device)[:, :, None]
    mean = signal.mean(signal.values).mean(2, keepdim=True)
    return signal.put_into(batch, torch.where(hidden & signal.real, mean, signal.values))


def _uniform(batch: Batch, key: str, count: int) -> Array:
    """[rows, count] numbers in [0, 1). NumPy's generators may change between releases, and this may not."""
    state = np.uint64(xxhash.xxh3_64_intdigest(f"{key}/{batch.step}/{batch.source}".encode()))
    rows = _mixed(_mixed(state + batch.row_ids.astype(np.uint64) * _GOLDEN) + batch.offsets.astype(np.uint64))
    draws: Array = (_mixed(rows[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN) >> np.uint64(11)) / 2**53
    return draws


def _mixed(values: Array) -> Array:
    """SplitMix64's last stage."""
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        values = (values ^ values >> np.uint64(shift)) * np.uint64(factor)
    return values


def _spans(draws: Array, widest: Array | int, room: Array | int) -> Array:
    """[rows, masks, 2]: where each starts and stops."""
    widths = (draws[..., 0] * (widest + 1)).astype(np.int64)
    starts = (draws[..., 1] * (room - widths + 1)).astype(np.int64)
    return np.stack([starts, starts + widths], axis=2)


def _covered(spans: Array, size: int, device: torch.device) -> torch.Tensor:
    bounds, positions = to_device(spans, device), torch.arange(size, device=device)
    return ((positions >= bounds[..., :1]) & (positions < bounds[..., 1:])).any(1)
