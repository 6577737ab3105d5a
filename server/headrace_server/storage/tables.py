"""Many blocks as one table: rows, and each column's elements, are numbered through all of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of
from headrace_server.core.columns import BROKEN, Column, ColumnType
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache
from headrace_server.storage.mapped import MappedBlocks, join_ranges

OFFSET = np.dtype("<i8")
GUIDES_PER_BLOCK = 32


class _Placed(NamedTuple):
    """One column, by block."""

    first_elements: Ints
    values_at: Ints
    offsets_at: Ints
    features: int
    dtypes: list[np.dtype[np.generic]]
    dtype_numbers: Ints


class Located(NamedTuple):
    """Rows, each as its block's number and its position there."""

    numbers: Ints
    positions: Ints


class Table:
    def __init__(self, cache: Cache, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.first_rows = offsets_of([block.rows for block in blocks])
        self.mapped = MappedBlocks(cache, blocks)
        self._columns: dict[str, _Placed] = {}
        # The block of every so many rows. A binary search for shuffled rows mispredicts each of its branches.
        self._guide_shift = (int(self.first_rows[-1]) // (GUIDES_PER_BLOCK * len(blocks) or 1)).bit_length()
        self._guide = _owners(self.first_rows, np.arange(0, self.first_rows[-1], 1 << self._guide_shift))

    def locate(self, rows: Ints) -> Located:
        if len(self.blocks) == 1:
            return Located(np.zeros(len(rows), np.int64), rows.astype(np.int64, copy=False))
        numbers = self._guide.take(rows >> self._guide_shift)
        beyond = np.flatnonzero(rows >= self.first_rows[1:].take(numbers))
        numbers[beyond] = _owners(self.first_rows, rows[beyond])
        return Located(numbers, rows - self.first_rows.take(numbers))

    def first_elements(self, column: str) -> Ints:
        return self._placed(column).first_elements

    def extents(self, column: str, rows: Located) -> tuple[Ints, Ints]:
        """Where each row's list starts within its block, and its length."""
        at = self._placed(column).offsets_at[rows.numbers] + rows.positions * OFFSET.itemsize
        starts, stops = self.mapped.pick(rows.numbers, at, OFFSET, 2)
        return starts, stops - starts

    def scalars(self, column: str, rows: Located) -> Array:
        placed = self._placed(column)
        if len(placed.dtypes) > 1:
            return self.elements(column, rows.numbers, rows.positions, np.ones_like(rows.numbers))
        at = placed.values_at[rows.numbers] + rows.positions * placed.dtypes[0].itemsize
        values: Array = self.mapped.pick(rows.numbers, at, placed.dtypes[0])[0]
        return values

    def elements(self, column: str, numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        """The values of these ranges of elements, each within one block, in a type that holds them all."""
        placed = self._placed(column)
        kinds = placed.dtype_numbers[numbers] if len(placed.dtypes) > 1 else np.zeros(1, np.int64)
        if len(present := np.flatnonzero(np.bincount(kinds)).tolist()) == 1:
            return self._gather(placed, placed.dtypes[present[0]], numbers, starts, sizes)
        groups = [np.flatnonzero(kinds == kind) for kind in present]
        parts = [self._gather(placed, placed.dtypes[kinds[at[0]]], numbers[at], starts[at], sizes[at]) for at in groups]
        values, order = np.concatenate(parts), np.concatenate(groups)
        places, width = np.empty_like(sizes), placed.features * values.itemsize
        places[order] = offsets_of(sizes[order])[:-1]
        return join_ranges(pa.py_buffer(values), places * width, sizes * width).view(values.dtype)

    def spans(self, column: str, starts: Ints, sizes: Ints) -> Array:
        """The same, for ranges that are numbered through all blocks and may cross from one to the next."""
        bounds = self._placed(column).first_elements
        first = _owners(bounds, starts)
        counts = np.maximum(_owners(bounds, starts + sizes - 1) - first, 0) + 1
        numbers = expand_ranges(first, counts)
        begins = np.maximum(np.repeat(starts, counts), bounds[numbers])
        ends = np.minimum(np.repeat(starts + sizes, counts), bounds[numbers + 1])
        return self.elements(column, numbers, begins - bounds[numbers], ends - begins)

    def _gather(self, placed: _Placed, dtype: np.dtype[np.generic], numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        width = placed.features * dtype.itemsize
        return self.mapped.gather(numbers, placed.values_at[numbers] + starts * width, sizes * width).view(dtype)

    def _placed(self, column: str) -> _Placed:
        if column not in self._columns:
            stored = [block.columns[column] for block in self.blocks]
            names, dtype_numbers = np.unique([each.dtype for each in stored], return_inverse=True)
            self._columns[column] = _Placed(
                offsets_of([each.elements for each in stored]),
                np.array([each.values_at for each in stored]),
                np.array([each.offsets_at for each in stored]),
                max(each.type.features for each in stored) or 1,
                [np.dtype(name) for name in names],
                dtype_numbers,
            )
        return self._columns[column]


def columns_at(table: Table, types: Mapping[str, ColumnType], rows: Ints) -> dict[str, Column]:
    """These rows, whole."""
    located, columns = table.locate(rows), {}
    for name, own in types.items():
        if own.kind == "scalar":
            columns[name] = Column(own, table.scalars(name, located))
        else:
            starts, lengths = table.extents(name, located)
            columns[name] = Column(own, table.elements(name, located.numbers, starts, lengths), lengths)
    return columns


def absences_in(cache: Cache, block: Block) -> Array:
    """For each row, 0 or a number of ABSENCES."""
    if not block.broken:
        return np.zeros(block.rows, np.uint8)
    table = Table(cache, [block])
    return table.scalars(BROKEN, table.locate(np.arange(block.rows))).astype(np.uint8)


def _owners(bounds: Ints, positions: Ints) -> Ints:
    return bounds[1:-1].searchsorted(positions, "right")
