"""Keys that name stored records, and digests of content. Both are stored formats, and no defence against forgery.

A sequence's digest is the polynomial sum(value[i] * BASE**i) mod 2**64, so the digests of its parts combine, however
it was cut into files and blocks. A key hashes the names of a dataclass's fields, so none may be renamed.
"""

import dataclasses
import functools
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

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


def key_of(*parts: Any) -> str:
    """A name for whatever these values decide. They may be dataclasses or anything that JSON holds."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=_fields_of).encode())


def _fields_of(record: Any) -> dict[str, Any]:
    """Fields at an empty default are left out, so a release that adds one still finds what is in the cache."""
    empty = _empty_defaults(type(record))  # type: ignore[arg-type]
    own = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: value for name, value in own.items() if name not in empty or value != empty[name]}


@functools.cache
def _empty_defaults(kind: Any) -> dict[str, Any]:
    factories = {field.name: field.default_factory for field in dataclasses.fields(kind)}
    made = {name: factory() for name, factory in factories.items() if factory is not dataclasses.MISSING}
    defaults = {field.name: field.default for field in dataclasses.fields(kind)} | made
    return {name: default for name, default in defaults.items() if not default}
