"""Small array operations that several layers share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
Array = NDArray[Any]


def offsets_of(sizes: Any) -> Ints:
    """Where each of consecutive pieces starts, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, out=offsets[1:])
    return offsets


def expand_ranges(starts: Array, sizes: Array, dtype: type = np.int64) -> Array:
    """Every position of every range, in order."""
    offsets = offsets_of(sizes)
    positions: Array = np.arange(offsets[-1], dtype=dtype)
    positions += np.repeat((starts - offsets[:-1]).astype(dtype, copy=False), sizes)
    return positions


def reduce_pieces(operation: np.ufunc, values: Array, sizes: Array) -> Array:
    """The sum or maximum of each consecutive piece. An empty piece gives 0, which `reduceat` alone gets wrong."""
    result = np.zeros(len(sizes), np.result_type(values, np.int64))
    filled = sizes > 0
    if filled.any():
        dtype = result.dtype if operation is np.add else values.dtype  # widening copies all the values
        result[filled] = operation.reduceat(values, offsets_of(sizes)[:-1][filled], dtype=dtype)
    return result


def int32_if_fits(values: Array) -> Array:
    """For counts and offsets. A token file that is one row may have more than 2**31."""
    return values.astype(np.int32 if values.max(initial=0) < 2**31 else np.int64)


def round_up(values: Any, multiple: int) -> Any:
    return values if multiple == 1 else -(-values // multiple) * multiple
