"""The entries that a source has had over a run's changes, as one sequence that only grows."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of
from headrace_server.core.columns import Column
from headrace_server.datasets.serving import Taken
from headrace_server.planning.passes import Entries, Index
from headrace_server.storage.tables import RowParts


class Readable(Protocol):
    """What a `Dataset` can tell of given entries."""

    index: Index
    open_index: Callable[[], Index]

    def take(self, rows: Entries) -> Taken: ...
    def column_lengths(self, rows: Entries) -> dict[str, Array]: ...
    def identify(self, entries: Ints) -> tuple[Ints, Ints]: ...
    def origin(self, entries: Ints) -> Ints: ...
    def documents(self, rows: Entries) -> RowParts: ...
    def refresh(self) -> None: ...


class Part(NamedTuple):
    dataset: Readable
    first: int  # its first entry among all
    first_id: int  # these are added to its ids, and to the rows of its files
    first_row: int
    is_chunked: bool


class _JoinedIndex:
    def __init__(self, bounds: list[int], openers: Sequence[Callable[[], Index]]) -> None:
        self._bounds, self._open = bounds, functools.cache(lambda number: openers[number]())

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        if len(self._bounds) == 2:
            return self._open(0).read(starts, sizes)
        bounds = np.array(self._bounds)
        first = bounds.searchsorted(starts, "right") - 1
        counts = bounds.searchsorted(starts + sizes) - first
        owners = expand_ranges(first, counts)
        begins = np.maximum(np.repeat(starts, counts), bounds[owners])
        sizes = np.minimum(np.repeat(starts + sizes, counts), bounds[owners + 1]) - begins
        places, found = offsets_of(sizes), np.empty((2, int(sizes.sum())), np.int32)
        for number in np.unique(owners).tolist():
            own = np.flatnonzero(owners == number)
            at = slice(None) if len(own) == len(owners) else expand_ranges(places[own], sizes[own])
            found[0, at], found[1, at] = self._open(number).read(begins[own] - bounds[number], sizes[own])
        return found[0], found[1]


class Joined:
    """Entries that are asked for together must have the same columns, as those of one step do."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self._bounds, self._indexes = [0], list[Callable[[], Index]]()
        self.index: Index = _JoinedIndex(self._bounds, self._indexes)

    @property
    def open_index(self) -> Callable[[], Index]:
        return functools.partial(_JoinedIndex, list(self._bounds), [own.dataset.open_index for own in self.parts])

    def add(self, dataset: Readable, count: int, first_id: int, first_row: int, is_chunked: bool) -> Part:
        self.parts.append(Part(dataset, self._bounds[-1], first_id, first_row, is_chunked))
        self._bounds.append(self._bounds[-1] + count)
        self._indexes.append(lambda: dataset.index)
        return self.parts[-1]

    def take(self, rows: Entries) -> Taken:
        groups, order = self._by_part(rows.entries)
        taken = [part.dataset.take(_local(part, rows.at(at))) for part, at in groups]
        ids = np.concatenate([own[0] + part.first_id for own, (part, _) in zip(taken, groups)])
        columns = {name: _in_order([own[2][name] for own in taken], order) for name in taken[0][2]}
        return ids[order], np.concatenate([own[1] for own in taken])[order], columns

    def column_lengths(self, rows: Entries) -> dict[str, Array]:
        groups, order = self._by_part(rows.entries)
        found = [part.dataset.column_lengths(_local(part, rows.at(at))) for part, at in groups]
        return {name: np.concatenate([own[name] for own in found])[order] for name in found[0]}

    def identify(self, entries: Ints) -> tuple[Ints, Ints]:
        ids, offsets = np.zeros((2, len(entries)), np.int64)
        for part, at in self._by_part(entries)[0]:
            ids[at], offsets[at] = part.dataset.identify(entries[at] - part.first)
            ids[at] += part.first_id
        return ids, offsets

    def origin(self, entries: Ints) -> Ints:
        rows = np.zeros(len(entries), np.int64)
        for part, at in self._by_part(entries)[0]:
            rows[at] = part.dataset.origin(entries[at] - part.first) + part.first_row
        return rows

    def documents(self, rows: Entries) -> RowParts:
        (groups, order), found = self._by_part(rows.entries), []
        for part, at in groups:
            own = _local(part, rows.at(at))
            if part.is_chunked:
                parts = part.dataset.documents(own)
            else:
                ones = np.ones(len(own.entries), np.int64)
                parts = RowParts(ones, *part.dataset.identify(own.entries), own.lengths * ones)
            found.append(parts._replace(rows=parts.rows + part.first_row))
        counts, *others = map(np.concatenate, zip(*found))
        places = expand_ranges(offsets_of(counts)[:-1][order], counts[order])
        return RowParts(counts[order], *(own[places] for own in others))

    def refresh(self) -> None:
        for part in self.parts:
            part.dataset.refresh()

    def _by_part(self, entries: Ints) -> tuple[list[tuple[Part, Array | slice]], Array | slice]:
        """Each part with the places of its entries, and the order that puts those back as they were."""
        owners = np.searchsorted(self._bounds, entries, "right") - 1
        if len(numbers := np.unique(owners).tolist()) < 2:
            return [(self.parts[own], slice(None)) for own in numbers], slice(None)
        places = [np.flatnonzero(owners == own) for own in numbers]
        return [(self.parts[own], at) for own, at in zip(numbers, places)], np.argsort(np.concatenate(places))


def _local(part: Part, rows: Entries) -> Entries:
    return rows._replace(entries=rows.entries.astype(np.int64) - part.first)


def _in_order(parts: list[Column], order: Array | slice) -> Column:
    if len(parts) == 1:
        return parts[0]
    values = np.concatenate([own.values for own in parts])
    if parts[0].lengths is None:
        return Column(parts[0].type, values[order])
    lengths = np.concatenate([own.lengths for own in parts if own.lengths is not None])
    return sliced(Column(parts[0].type, values, lengths), offsets_of(lengths)[:-1][order], lengths[order])


def sliced(column: Column, starts: Ints, lengths: Array) -> Column:
    """The rows that these ranges of its elements make."""
    width = column.type.features or 1
    return Column(column.type, column.values[expand_ranges(starts * width, lengths * width)], lengths)
