"""Random orders that never change between machines or NumPy versions.

Only PCG64's raw stream is used: NumPy promises to keep that, and not what `Generator` makes of it.
Every sort is stable, so it has one right answer. Each value is joined with its place into one number, as NumPy sorts
those with vector instructions and in memory order, which is quicker than having it find the places.
"""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

from headrace_server.core.arrays import Array, Ints

Key = tuple[int | str, ...]
Digits = NDArray[np.uint16]
DIGIT_BITS = 16
PART_ROWS = 2**15  # few enough to stay in the processor's cache


def random_digits(key: Key, count: int) -> Digits:
    seed = int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:16], "little")
    words = np.random.PCG64(seed).random_raw(-(-count // 4))
    return words.astype("<u8", copy=False).view("<u2")[:count]


def permutation(key: Key, count: int) -> Ints:
    low, high = random_digits(key, 2 * count).reshape(2, count)
    return _order_by(high, low)


def ascending(values: Array, ties: Key | None) -> Ints:
    """The order that sorts values of 0 or more. Equal values come at random, or stay in place without a key."""
    return _order_by(values, None if ties is None else random_digits(ties, len(values)))


def descending(values: Array, ties: Key | None) -> Ints:
    return ascending(values.max(initial=0) - values, ties)


def _order_by(values: Array, ties: Digits | None) -> Ints:
    place_bits, tie_bits = len(values).bit_length(), 0 if ties is None else DIGIT_BITS
    if int(values.max(initial=0)).bit_length() + tie_bits + place_bits > 63:
        return np.lexsort([values] if ties is None else [ties, values])
    keys = np.empty(len(values), np.int64)
    for start in range(0, len(keys), PART_ROWS):
        part = keys[start : (stop := start + PART_ROWS)]
        part[:] = values[start:stop]
        if ties is not None:
            part <<= tie_bits
            part |= ties[start:stop]
        part <<= place_bits
        part |= np.arange(start, start + len(part))
    keys.sort()
    keys &= (1 << place_bits) - 1
    return keys
