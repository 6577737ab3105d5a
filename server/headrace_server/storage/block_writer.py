"""Joins converted batches into blocks."""

from collections.abc import Mapping

import numpy as np

from headrace_server.core.arrays import Array
from headrace_server.core.columns import BROKEN, Column, ColumnType
from headrace_server.storage.blocks import Block, write_block
from headrace_server.storage.cache import Cache

BLOCK_ROWS = 2**17
BLOCK_BYTES = 32 * 2**20
FLAGS = ColumnType("scalar", "bool")


class BlockWriter:
    """Batches whose types differ go into different blocks. Settling that is for whoever sees the whole source."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._blocks: list[Block] = []
        self._held: list[tuple[dict[str, Column], Array]] = []
        self._types: dict[str, ColumnType] = {}
        self._rows = self._bytes = 0

    def add(self, columns: dict[str, Column], broken: Array) -> None:
        """The columns hold the rows that are not broken. If all are, there are no columns."""
        types = {name: column.type for name, column in columns.items()}
        size = sum(column.values.nbytes for column in columns.values())
        differs = types and self._types and types != self._types
        if differs or self._rows + len(broken) > BLOCK_ROWS or self._bytes + size > BLOCK_BYTES:
            self._flush()
        self._held.append((columns, broken))
        self._types, self._rows, self._bytes = types or self._types, self._rows + len(broken), self._bytes + size

    def finish(self) -> list[Block]:
        self._flush()
        return self._blocks

    def _flush(self) -> None:
        if self._held:
            broken = np.concatenate([broken for _, broken in self._held])
            batches = [columns for columns, _ in self._held if columns]
            joined = {name: _joined([batch[name] for batch in batches]) for name in self._types}
            self._held, self._types, self._rows, self._bytes = [], {}, 0, 0
            del batches
            self._blocks.append(write_block(self._cache, _with_broken(joined, broken)))


def broken_block(cache: Cache, types: Mapping[str, ColumnType], rows: int) -> Block:
    """A block of broken rows alone, with the columns that they could not show."""
    none = np.empty(0, np.uint8)
    columns = {
        name: Column(own, np.empty(0, own.dtype), None if own.kind == "scalar" else none) for name, own in types.items()
    }
    return write_block(cache, _with_broken(columns, np.ones(rows, bool)))


def _joined(parts: list[Column]) -> Column:
    lengths = [part.lengths for part in parts if part.lengths is not None]
    values = np.concatenate([part.values for part in parts])
    return Column(parts[0].type, values, np.concatenate(lengths) if lengths else None)


def _with_broken(columns: dict[str, Column], broken: Array) -> dict[str, Column]:
    if not broken.any():
        return columns

    def spread(own: Array) -> Array:
        whole = np.zeros(len(broken), own.dtype)
        whole[~broken] = own
        return whole

    spread_out = {
        name: own._replace(values=spread(own.values))
        if own.lengths is None
        else own._replace(lengths=spread(own.lengths))
        for name, own in columns.items()
    }
    return spread_out | {BROKEN: Column(FLAGS, broken)}
