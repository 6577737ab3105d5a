"""Entries made of the tokens that a pass has not served, where a source's own entries would repeat some."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from headrace._wire.protocol import IGNORED_LABEL
from headrace.job.roles import is_ids
from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of, reduce_pieces
from headrace_server.core.columns import Column, ColumnType
from headrace_server.datasets.joined import Joined, sliced
from headrace_server.datasets.rules import RowRules
from headrace_server.datasets.serving import Taken
from headrace_server.planning.passes import Entries, Index
from headrace_server.planning.ranges import Ranges
from headrace_server.storage.tables import RowParts, Table

# Targets are counted in about so many tokens at a time.
PART_TOKENS = 2**24

Kept = Callable[[Callable[[], Array]], Array]  # gives what the function makes, perhaps from the cache


class _ChunkIndex(NamedTuple):
    tokens: int
    chunk: int
    targets: Array | None  # or else all tokens but so many are targets
    untargeted: int | None  # None: a chunk is one target

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        entries = expand_ranges(starts, sizes)
        lengths = np.minimum(self.tokens - entries * self.chunk, self.chunk).astype(np.int32)
        if self.targets is not None:
            return lengths, self.targets[entries]
        return lengths, np.ones_like(lengths) if self.untargeted is None else lengths - self.untargeted


class LeftoverChunks:
    """Joins ranges of a table's tokens, and cuts them into chunks. Entry n is chunk n, even if it has no target."""

    def __init__(
        self, table: Table, rules: RowRules, types: Mapping[str, ColumnType], tokens: Ranges, kept: Kept
    ) -> None:
        self._table, self._rules, self._types, self._tokens, self._chunk = table, rules, types, tokens, rules.chunk or 1
        self.count = -(-tokens.count // self._chunk)
        names, targets = rules.targets_from, None
        if names and (rules.masking or rules.boundaries or len(names) > 1 or not is_ids(names[0])):
            targets = kept(self._count_targets)
        figures = tokens.count, self._chunk, targets, int(rules.skips_first(names[0])) if names else None
        self.open_index: Callable[[], Index] = functools.partial(_ChunkIndex, *figures)
        self.index: Index = self.open_index()
        first = self.count - 1 if targets is None else 0
        found = self.index.read(np.array([first]), np.array([self.count - first]))[1]
        self.untargeted = Ranges.of(first + np.flatnonzero(found == 0))

    def take(self, rows: Entries) -> Taken:
        _, starts, sizes = self._pieces(rows)
        with self._table.mapped.reading():
            values = {name: self._table.spans(name, starts, sizes) for name in self._types}
        columns = {name: Column(own, values[name], rows.lengths) for name, own in self._types.items()}
        return *self.identify(rows.entries), columns

    def column_lengths(self, rows: Entries) -> dict[str, Array]:
        return dict.fromkeys(self._rules.groups, rows.lengths)

    def identify(self, entries: Ints) -> tuple[Ints, Ints]:
        return entries.astype(np.int64), np.zeros(len(entries), np.int64)

    def origin(self, entries: Ints) -> Ints:
        starts = self._tokens.locate(entries.astype(np.int64) * self._chunk, np.ones(len(entries), np.int64))[1]
        return self._table.rows_at(self._rules.measured[0], starts)

    def documents(self, rows: Entries) -> RowParts:
        counts, starts, sizes = self._pieces(rows)
        parts = self._table.parts(self._rules.measured[0], starts, sizes)
        return parts._replace(counts=reduce_pieces(np.add, parts.counts, counts))

    def refresh(self) -> None:
        self._table.mapped.refresh()

    def _pieces(self, rows: Entries) -> tuple[Ints, Ints, Ints]:
        return self._tokens.locate(rows.entries.astype(np.int64) * self._chunk, rows.lengths.astype(np.int64))

    def _count_targets(self) -> Array:
        rules, found = self._rules, []
        for part in Ranges.span(0, self.count).in_parts(max(1, PART_TOKENS // self._chunk)):
            lengths = np.minimum(self._tokens.count - part.values() * self._chunk, self._chunk)
            rows = Entries(part.values(), lengths, lengths)
            _, starts, sizes = self._pieces(rows)
            values = functools.partial(self._table.spans, starts=starts, sizes=sizes)
            found.append(
                _targets(rules, values, lengths, self.documents(rows).lengths if rules.boundaries else lengths)
            )
        return np.concatenate(found).astype(np.int32)


class _StoredIndex(NamedTuple):
    lengths: Array
    targets: Array

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        entries = expand_ranges(starts, sizes)
        return self.lengths[entries], self.targets[entries]


class LeftoverPieces:
    """The pieces of split rows whose other pieces were served, cut to the length that rows now have."""

    def __init__(self, earlier: Joined, rules: RowRules, entries: Ints, kept: Kept) -> None:
        ids, offsets = earlier.identify(entries)
        whole = Entries.read(earlier.index, entries[np.lexsort((offsets, ids))])
        size = rules.piece_length or int(whole.lengths.max())
        counts = -(-whole.lengths.astype(np.int64) // size)
        self._earlier, self._rules = earlier, rules
        self._wholes = whole.at(np.repeat(np.arange(len(counts)), counts))
        self._skips = expand_ranges(np.zeros_like(counts), counts) * size
        self._lengths, self.count = np.minimum(self._wholes.lengths - self._skips, size), len(self._skips)
        targets = kept(functools.partial(self._count_targets, size))
        self.open_index: Callable[[], Index] = functools.partial(_StoredIndex, self._lengths, targets)
        self.index: Index = self.open_index()
        self.untargeted = Ranges.of(np.flatnonzero(targets == 0))

    def take(self, rows: Entries) -> Taken:
        ids, offsets, columns = self._earlier.take(self._wholes.at(rows.entries))
        skips, cut = self._skips[rows.entries], {}
        for name in filter(self._rules.lines_up, self._rules.groups):
            cut[name] = sliced(columns[name], offsets_of(columns[name].lengths)[:-1] + skips, rows.lengths)
        return ids, offsets + skips, columns | cut

    def column_lengths(self, rows: Entries) -> dict[str, Array]:
        lengths = self._earlier.column_lengths(self._wholes.at(rows.entries))
        return {name: rows.lengths if self._rules.lines_up(name) else own for name, own in lengths.items()}

    def identify(self, entries: Ints) -> tuple[Ints, Ints]:
        ids, offsets = self._earlier.identify(self._wholes.entries[entries])
        return ids, offsets + self._skips[entries]

    def origin(self, entries: Ints) -> Ints:
        return self.identify(entries)[0]

    def documents(self, rows: Entries) -> RowParts:
        return RowParts(np.ones(len(rows.entries), np.int64), *self.identify(rows.entries), rows.lengths)

    def refresh(self) -> None:
        pass

    def _count_targets(self, size: int) -> Array:
        rules, found = self._rules, []
        for part in Ranges.span(0, self.count).in_parts(max(1, PART_TOKENS // size)):
            lengths = self._lengths[part.values()]
            columns, targets = self.take(Entries(part.values(), lengths, lengths))[2], np.zeros_like(lengths)
            for name in rules.targets_from:
                values, own = columns[name].values, np.asarray(columns[name].lengths)
                targets += _targets_in(rules, name, lambda _, values=values: values, own, own)  # type: ignore[misc]
            found.append(targets + (not rules.targets_from))
        return np.concatenate(found).astype(np.int32)


def _targets(rules: RowRules, values: Callable[[str], Array], lengths: Ints, documents: Ints) -> Ints:
    return sum((_targets_in(rules, name, values, lengths, documents) for name in rules.targets_from), lengths * 0)


def _targets_in(rules: RowRules, name: str, values: Callable[[str], Array], lengths: Ints, documents: Ints) -> Ints:
    """As the index counts them. `documents` has the lengths of the stretches that no prediction crosses."""
    if rules.masking:
        return rules.masking.targets(values(name), lengths)
    counted = np.ones(int(lengths.sum()), bool)
    if not is_ids(name) and len(counted):
        labels = values(name)
        counted = labels[:: len(labels) // len(counted)] != np.int16(IGNORED_LABEL)
    if rules.skips_first(name):
        counted[offsets_of(documents)[:-1][documents > 0]] = False
    return reduce_pieces(np.add, counted, lengths)
