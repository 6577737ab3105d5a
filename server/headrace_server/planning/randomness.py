"""Random orders that never change between machines or NumPy versions.

Only PCG64's raw stream is used: NumPy promises to keep that, and not what `Generator` makes of it.
Sort keys end in the row's position, so they are unique and any sorting algorithm gives the same order.
"""

import hashlib
import json

import numpy as np
from numpy.typing import NDArray

from headrace_server.arrays import Array, Ints

Key = tuple[int | str, ...]


def random_bits(key: Key, count: int) -> NDArray[np.uint64]:
    seed = int.from_bytes(hashlib.sha256(json.dumps(key).encode()).digest()[:16], "little")
    return np.random.PCG64(seed).random_raw(count)


def permutation(key: Key, count: int) -> Ints:
    return _order_of(random_bits(key, count))


def ascending(values: Array, ties: Key | None) -> Ints:
    """The order that sorts values of up to 31 bits. Equal values come at random, or stay in place without a key."""
    value_bits = np.uint64(max(1, int(values.max(initial=0)).bit_length()))
    keys = values.astype(np.uint64)
    keys <<= np.uint64(64) - value_bits
    if ties is not None:
        keys |= random_bits(ties, len(values)) >> value_bits
    return _order_of(keys)


def descending(values: Array, ties: Key | None) -> Ints:
    return ascending(values.max(initial=0) - values, ties)


def _order_of(keys: NDArray[np.uint64]) -> Ints:
    position_mask = np.uint64((1 << len(keys).bit_length()) - 1)
    keys &= ~position_mask
    keys |= np.arange(len(keys), dtype=np.uint64)
    keys.sort()
    keys &= position_mask
    return keys.view(np.int64)
