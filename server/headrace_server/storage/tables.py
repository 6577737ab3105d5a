"""Many blocks as one table: rows, and each column's elements, are numbered through all of them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of, reduce_pieces
from headrace_server.core.columns import BROKEN, Column, ColumnType
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache
from headrace_server.storage.mapped import MappedBlocks, join_ranges
from headrace_server.storage.paged import PagedBlocks
from headrace_server.storage.s3.bucket import Bucket

OFFSET = np.dtype("<i8")
GUIDES_PER_BLOCK = 32
# A search reads about this many offsets at a time, as a read of a few costs as much.
PROBES = 2**12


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


class RowParts(NamedTuple):
    """Ranges of elements, cut where rows end. No part is empty."""

    counts: Ints  # by range; the rest is by part
    rows: Ints
    offsets: Ints  # in the row
    lengths: Ints


class Table:
    def __init__(self, cache: Cache, blocks: Sequence[Block]) -> None:
        self.blocks = blocks
        self.first_rows = offsets_of([block.rows for block in blocks])
        self.mapped: MappedBlocks | PagedBlocks = (
            PagedBlocks(cache.backend, blocks) if isinstance(cache.backend, Bucket) else MappedBlocks(cache, blocks)
        )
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
            return self._gather(column, placed.dtypes[present[0]], numbers, starts, sizes)
        groups = [np.flatnonzero(kinds == kind) for kind in present]
        parts = [self._gather(column, placed.dtypes[kinds[at[0]]], numbers[at], starts[at], sizes[at]) for at in groups]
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

    def rows_at(self, column: str, elements: Ints) -> Ints:
        """The row that holds each of these elements, which are numbered through all blocks."""
        placed = self._placed(column)
        numbers = _owners(placed.first_elements, elements)
        wanted, at = elements - placed.first_elements[numbers], placed.offsets_at[numbers]
        low, spans = np.zeros_like(numbers), np.diff(self.first_rows)[numbers]
        ways = max(2, PROBES // max(1, len(elements)))
        steps, owners = np.arange(1, ways)[:, None], np.tile(numbers, ways - 1)
        with self.mapped.reading():
            while spans.max(initial=0) > 1:
                probes = at + (low + spans * steps // ways) * OFFSET.itemsize
                below = (self.mapped.pick(owners, probes.ravel(), OFFSET).reshape(probes.shape) <= wanted).sum(axis=0)
                low, spans = low + spans * below // ways, spans * (below + 1) // ways - spans * below // ways
        return self.first_rows[numbers] + low

    def parts(self, column: str, starts: Ints, sizes: Ints) -> RowParts:
        """For ranges that are numbered through all blocks, and are not empty."""
        with self.mapped.reading():
            first, last = self.rows_at(column, np.concatenate([starts, starts + sizes - 1])).reshape(2, -1)
            counts = last - first + 1
            located = self.locate(rows := expand_ranges(first, counts))
            begins, lengths = self.extents(column, located)
        begins = begins + self.first_elements(column)[located.numbers]
        offsets = np.maximum(np.repeat(starts, counts) - begins, 0)
        lengths = np.minimum(np.repeat(starts + sizes, counts) - begins, lengths) - offsets
        filled = lengths > 0
        return RowParts(reduce_pieces(np.add, filled, counts), rows[filled], offsets[filled], lengths[filled])

    def _gather(self, column: str, dtype: np.dtype[np.generic], numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        placed = self._placed(column)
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
