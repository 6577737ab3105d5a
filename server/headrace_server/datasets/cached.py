"""The dataset whose rows and index are blocks in the cache. The blocks of token files say where their values lie."""

import bisect
import functools
from collections.abc import Callable

import numpy as np

from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.core.columns import ABSENCES, Column
from headrace_server.datasets.indexing import Ranges, extents_of, skip_reason
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.datasets.serving import transforms_of
from headrace_server.ingest.stores import is_url
from headrace_server.ingest.tokens.table import table_of
from headrace_server.planning.catalog import RowSize
from headrace_server.planning.passes import Entries, Index
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Located, RowParts, Table, absences_in

# A row's id and offset, and the offset of each of its lists and strings.
HEAD_BYTES, OFFSET_BYTES = 12, 8


class _IndexTable(Table):
    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        return self.spans("length", starts, sizes), self.spans("targets", starts, sizes)


class CachedDataset:
    def __init__(self, cache: Cache, source: PreparedSource) -> None:
        self.source, self.row_size, self._cache, rules = source, _row_size(source), cache, source.rules
        # What `take` gives is what the blocks hold.
        self._rules, self._types = source.stored_rules, source.stored_types
        self._data, self._entries = table_of(cache, source.contents.blocks), _IndexTable(cache, source.entries)
        self.is_remote = any(block.origin and is_url(block.origin.location) for block in source.contents.blocks)
        self.index: Index = self._entries
        self.open_index: Callable[[], Index] = functools.partial(_IndexTable, cache, source.entries)
        self._entry_blocks, self._first_ids = np.array(source.entry_blocks), np.array(source.first_ids)
        self._in_pieces = bool(rules.chunk) or rules.too_long == "split"
        self._has_gaps = self._entries.first_rows[-1] < self._data.first_rows[-1]  # else entry n is row n
        self.id_count = int(self._data.first_rows[-1])
        if rules.chunk:
            self._first_tokens = self._data.first_elements(self._rules.measured[0])[
                offsets_of(source.contents.shard_blocks)
            ]
            self._first_chunks = offsets_of(-(-np.diff(self._first_tokens) // rules.chunk))
            self.id_count = int(self._first_chunks[-1])

    def take(self, rows: Entries) -> tuple[Ints, Ints, dict[str, Column]]:
        data, rules, types = self._data, self._rules, self._types
        with data.mapped.reading():
            ids, located, offsets = self._place(rows.entries)
            if rules.chunk:
                starts, lengths = data.first_elements(rules.measured[0])[located.numbers] + offsets, rows.lengths
                chunks = {name: Column(own, data.spans(name, starts, lengths), lengths) for name, own in types.items()}
                return ids, np.zeros_like(offsets), chunks
            ranges = self._ranges(located, offsets)
            ranges |= {
                name: data.extents(name, located) for name, own in types.items() if own.kind in ("string", "object")
            }
            columns = {
                name: Column(own, data.scalars(name, located))
                if own.kind == "scalar"
                else Column(own, data.elements(name, located.numbers, *ranges[name]), ranges[name][1])
                for name, own in types.items()
            }
        return ids, offsets, columns

    def column_lengths(self, rows: Entries) -> dict[str, Array]:
        rules, work = self.source.rules, self.source.work
        if rules.chunk:
            return dict.fromkeys(rules.groups, rows.lengths)
        lengths = {name: own for name, (_, own) in self._ranges(*self._place(rows.entries)[1:]).items()}
        for name, usual in work.usual_lengths.items() if work else ():
            lengths[name] = rows.lengths if rules.lines_up(name) else np.full(len(rows.lengths), usual)
        return {name: lengths[name] for name in rules.groups}

    def identify(self, entries: Ints) -> tuple[Ints, Ints]:
        ids, _, offsets = self._place(entries)
        return ids, offsets * (not self.source.rules.chunk)

    def origin(self, entries: Ints) -> Ints:
        if self.source.rules.chunk:
            return self._data.rows_at(self._rules.measured[0], self._chunk_starts(entries))
        return self._place(entries)[0]

    def documents(self, rows: Entries) -> RowParts:
        return self._data.parts(self._rules.measured[0], self._chunk_starts(rows.entries), rows.lengths)

    def chunks_of(self, document: int) -> tuple[range, int, int]:
        column, chunk = self._rules.measured[0], self.source.rules.chunk or 1
        (block,), _ = located = self._data.locate(np.array([document]))
        start, length = (int(own[0]) for own in self._data.extents(column, located))
        shard = offsets_of(self.source.contents.shard_blocks).searchsorted(block, "right") - 1
        start += int(self._data.first_elements(column)[block] - self._first_tokens[shard])
        first = int(self._first_chunks[shard])
        return (
            range(first + start // chunk, first - (-(start + length) // chunk) if length else 0),
            start % chunk,
            length,
        )

    def entries_of(self, row_id: int, count: int = 1) -> Ints:
        first, last = (max(0, bisect.bisect(self.source.first_ids, own) - 1) for own in (row_id, row_id + count - 1))
        entries: Ints = np.arange(self._entries.first_rows[first], self._entries.first_rows[last + 1])
        ids = self.identify(entries)[0]
        return entries[np.flatnonzero((ids >= row_id) & (ids < row_id + count))]

    def why_empty(self, document: int) -> str:
        (number,), (position,) = self._data.locate(np.array([document]))
        absence = absences_in(self._cache, self._data.blocks[number])[position]
        return next((reason for reason, own in ABSENCES.items() if own == absence), "empty")

    def why_skipped(self, row_id: int) -> tuple[str, int | None]:
        if self.source.rules.chunk:
            return "no_target", None
        (number,), position = self._data.locate(np.array([row_id]))
        return skip_reason(Table(self._cache, [self._data.blocks[number]]), self._rules, position)

    def expect_windows_of(self, rows: int) -> None:
        share = rows / max(1, int(self._entries.first_rows[-1]))
        for table in self._data, self._entries:
            table.mapped.expect_windows_of(int(share * sum(block.size for block in table.blocks)), rows)

    def refresh(self) -> None:
        self._data.mapped.refresh()
        self._entries.mapped.refresh()

    def _chunk_starts(self, entries: Ints) -> Ints:
        _, (blocks, _), offsets = self._place(entries)
        return self._data.first_elements(self._rules.measured[0])[blocks] + offsets

    def _place(self, entries: Ints) -> tuple[Ints, Located, Ints]:
        """Each entry's id, its row in the blocks, and its offset."""
        at = self._entries.locate(entries)
        rows, offsets = at.positions, np.zeros(len(entries), np.int64)
        with self._entries.mapped.reading():
            if self._in_pieces or self._has_gaps:
                rows = self._entries.scalars("row", at).astype(np.int64)
            if self._in_pieces:
                offsets = self._entries.scalars("offset", at).astype(np.int64)
        return self._first_ids[at.numbers] + rows, Located(self._entry_blocks[at.numbers], rows), offsets

    def _ranges(self, located: Located, offsets: Ints) -> Ranges:
        """The elements that are served of each list."""
        rules = self._rules
        ranges = {name: extents_of(self._data, rules, name, located) for name in rules.groups}
        for name, (passed, taken) in rules.kept({name: ranges[name][1] for name in rules.groups}, offsets).items():
            ranges[name] = ranges[name][0] + passed, taken
        return ranges


def _row_size(source: PreparedSource) -> RowSize:
    """The columns that give rows their length count by the token, and the others by their mean size in a row."""
    blocks, rules = source.contents.blocks, source.rules
    rows = max(1, sum(block.rows - block.broken for block in blocks))
    elements = {name: sum(block.columns[name].elements for block in blocks) for name in source.kept_types}
    measured = [name for name in rules.measured if name in elements]
    leaders = measured if rules.summed else sorted(measured, key=elements.__getitem__)[-1:]
    tokens, groups = max(1, sum(elements[name] for name in leaders)), {rules.groups[name] for name in leaders}
    per_row, per_token = float(HEAD_BYTES), sum((each.bytes_per_token for each in transforms_of(rules)), 0.0)
    if source.work:
        per_row += source.work.bytes_per_row + OFFSET_BYTES * (len(source.types) - len(elements))
        per_token += source.work.bytes_per_token
    for name, own in source.kept_types.items():
        # Blocks that are read together are sent in the widest of their types.
        dtype = np.result_type(*{block.columns[name].dtype for block in blocks})
        width, mean = dtype.itemsize * (own.features or 1), elements[name] / rows
        per_row += OFFSET_BYTES * (own.kind != "scalar")
        if rules.groups.get(name) in groups:
            per_token += width * elements[name] / tokens
        else:
            longest = source.longest if name in rules.groups and rules.lines_up(name) else mean
            per_row += width * min(mean, longest, rules.limits.get(name, mean))
    return RowSize(per_row, per_token, source.longest)
