"""Digests of content that do not depend on how it was cut into files and blocks, or on how integers were stored.

A sequence's digest is the polynomial sum(value[i] * BASE**i) mod 2**64, so the digests of its parts combine.
Saved states hold these, so the method is a stored format. It detects accidents, and is no defence against forgery.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from headrace_server.core.arrays import Array

BASE = 0x9E3779B97F4A7C15
MODULUS = 2**64
TILE = 4096


@dataclass(frozen=True)
class Digest:
    count: int
    value: int

    @classmethod
    def of(cls, values: Array) -> "Digest":
        if values.dtype.kind == "f":
            # In halves for float64, where a sign is the top bit and two changed signs would cancel.
            values = np.ascontiguousarray(values).view(f"u{min(values.itemsize, 4)}")
        return cls(len(values), _polynomial(values, BASE))

    @classmethod
    def joined(cls, parts: Iterable["Digest"]) -> "Digest":
        count = value = 0
        for part in parts:
            count, value = count + part.count, (value + part.value * pow(BASE, count, MODULUS)) % MODULUS
        return cls(count, value)


@functools.cache
def _powers(base: int) -> Array:
    return np.cumprod(np.append(np.uint64(1), np.full(TILE - 1, base, np.uint64)))


def _polynomial(values: Array, base: int) -> int:
    powers, whole = _powers(base), len(values) // TILE * TILE
    tail = np.dot(values[whole:].astype(np.uint64), powers[: len(values) - whole])
    if not whole:
        return int(tail)
    tiles = np.einsum("ij,j->i", values[:whole].reshape(-1, TILE), powers, dtype=np.uint64, casting="unsafe")
    return _polynomial(np.append(tiles, tail), pow(base, TILE, MODULUS))
