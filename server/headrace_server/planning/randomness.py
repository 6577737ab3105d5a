"""Random orders that never change between machines or NumPy versions.

Only PCG64's raw stream is used: NumPy promises to keep that, and not what `Generator` makes of it.
Every sort is stable, so it has one right answer. They go by 16-bit digits, for which NumPy has a radix sort that is
several times quicker than its sort of 64-bit keys.
"""

import hashlib
import json
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from headrace_server.core.arrays import Array, Ints, offsets_of

Key = tuple[int | str, ...]
Digits = NDArray[np.uint16]
DIGIT_BITS = 16
BAND_ROWS = 2**18


def random_digits(key: Key, count: int) -> Digits:
    seed = int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:16], "little")
    words = np.random.PCG64(seed).random_raw(-(-count // 4))
    return words.astype("<u8", copy=False).view("<u2")[:count]


def permutation(key: Key, count: int, band_rows: int = BAND_ROWS) -> Ints:
    return _order_by(list(random_digits(key, 2 * count).reshape(2, count)), band_rows)


def ascending(values: Array, ties: Key | None, band_rows: int = BAND_ROWS) -> Ints:
    """The order that sorts values of 0 or more. Equal values come at random, or stay in place without a key."""
    shifts = range(DIGIT_BITS, int(values.max(initial=0)).bit_length(), DIGIT_BITS)
    digits = [values.astype(np.uint16), *((values >> shift).astype(np.uint16) for shift in shifts)]
    return _order_by(digits if ties is None else [random_digits(ties, len(values)), *digits], band_rows)


def descending(values: Array, ties: Key | None) -> Ints:
    return ascending(values.max(initial=0) - values, ties)


def _order_by(digits: Sequence[Digits], band_rows: int) -> Ints:
    """The least significant digit comes first."""
    if (count := len(digits[-1])) < 4 * band_rows:
        return _radix_order(digits)
    # Split into bands by the leading digit, each of which is then sorted within the processor's cache.
    counts = np.bincount(digits[-1])
    band_of = (offsets_of(counts)[:-1] * min(256, count // band_rows) // count).astype(np.uint8)
    order = band_of[digits[-1]].argsort(kind="stable")
    for band in np.split(order, np.cumsum(np.bincount(band_of, counts), dtype=np.int64)[:-1]):
        band[:] = band.take(_radix_order([digit.take(band) for digit in digits]))
    return order


def _radix_order(digits: Sequence[Digits]) -> Ints:
    first, *others = digits
    order = first.argsort(kind="stable")
    for digit in others:
        order = order.take(digit.take(order).argsort(kind="stable"))
    return order
