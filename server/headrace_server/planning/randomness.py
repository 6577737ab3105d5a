"""Random orders that never change between machines or NumPy versions.

Only PCG64's raw stream is used: NumPy promises to keep that, and not what `Generator` makes of it.
Every sort is stable, so it has one right answer. They go by 16-bit digits, for which NumPy has a radix sort that is
several times quicker than its sort of 64-bit keys.
"""

import hashlib
import json
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from headrace_server.arrays import Array, Ints

Key = tuple[int | str, ...]
Digits = NDArray[np.uint16]
DIGIT_BITS = 16


def random_digits(key: Key, count: int) -> Digits:
    seed = int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:16], "little")
    words = np.random.PCG64(seed).random_raw(-(-count // 4))
    return words.astype("<u8", copy=False).view("<u2")[:count]


def permutation(key: Key, count: int) -> Ints:
    return _order_by(random_digits(key, 2 * count).reshape(2, count))


def ascending(values: Array, ties: Key | None) -> Ints:
    """The order that sorts values of 0 or more. Equal values come at random, or stay in place without a key."""
    shifts = range(DIGIT_BITS, int(values.max(initial=0)).bit_length(), DIGIT_BITS)
    digits = [values.astype(np.uint16), *((values >> shift).astype(np.uint16) for shift in shifts)]
    return _order_by(digits if ties is None else [random_digits(ties, len(values)), *digits])


def descending(values: Array, ties: Key | None) -> Ints:
    return ascending(values.max(initial=0) - values, ties)


def _order_by(digits: Iterable[Digits]) -> Ints:
    """The least significant digit comes first."""
    first, *others = digits
    order = first.argsort(kind="stable")
    for digit in others:
        order = order.take(digit.take(order).argsort(kind="stable"))
    return order
