"""Reads a prepared source: lengths for the planner, and rows for frames."""

import numpy as np
import pyarrow as pa

from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.core.columns import NULL_STRING, Column, ColumnType
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.planning.catalog import RowSize
from headrace_server.planning.passes import Entries
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Located, Table

INTEGER = ColumnType("scalar", "int64")
SHORT_ROW_BYTES = 4096
# A row's id and offset, and the offset of each of its lists and strings.
HEAD_BYTES, OFFSET_BYTES = 12, 8


class StoredIndex:
    """The planner's view of a source."""

    def __init__(self, entries: Table) -> None:
        self._entries = entries

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        return self._entries.spans("length", starts, sizes), self._entries.spans("targets", starts, sizes)


class SourceReader:
    def __init__(self, cache: Cache, source: PreparedSource) -> None:
        self.source = source
        self._data = Table(cache, source.contents.blocks)
        self._entries = Table(cache, source.entries)
        self._entry_blocks, self._first_ids = np.array(source.entry_blocks), np.array(source.first_ids)
        self.index = StoredIndex(self._entries)
        self._in_pieces = bool(source.rules.chunk) or source.rules.too_long == "split"
        self._has_gaps = self._entries.first_rows[-1] < self._data.first_rows[-1]  # else entry n is row n
        blocks = source.contents.blocks
        tokens = [sum(block.columns[name].elements for block in blocks) for name in source.rules.measured]
        self.bytes_per_token = sum(block.size for block in blocks) / max([int(self._data.first_rows[-1]), *tokens])

    def expect_windows_of(self, rows: int) -> None:
        """Short rows share pages, so a window's batches come back to them. Mapping them again would be slow."""
        for table in self._data, self._entries:
            row_bytes = sum(block.size for block in table.blocks) / int(table.first_rows[-1])
            table.mapped.working_bytes = int(rows * row_bytes) if row_bytes < SHORT_ROW_BYTES else 0

    def refresh(self) -> None:
        self._data.mapped.refresh()
        self._entries.mapped.refresh()

    def identify(self, entries: Ints) -> tuple[Ints, Ints]:
        """Each entry's row id, and the offset of its piece in that row."""
        ids, _, offsets = self._place(entries)
        return ids, offsets * (not self.source.rules.chunk)

    def columns(self, rows: Entries) -> tuple[Ints, Ints, dict[str, Column]]:
        """The ids, the offsets and the values of these entries."""
        ids, located, offsets = self._place(rows.entries)
        data, rules, types = self._data, self.source.rules, self.source.types
        if rules.chunk:
            starts, lengths = data.first_elements(rules.measured[0])[located.numbers] + offsets, rows.lengths
            chunks = {name: Column(own, data.spans(name, starts, lengths), lengths) for name, own in types.items()}
            return ids, np.zeros_like(offsets), chunks
        extents = {name: data.extents(name, located) for name, own in types.items() if own.kind != "scalar"}
        for name, (passed, taken) in rules.kept({name: extents[name][1] for name in rules.groups}, offsets).items():
            extents[name] = extents[name][0] + passed, taken
        columns = {
            name: Column(own, data.scalars(name, located))
            if own.kind == "scalar"
            else Column(own, data.elements(name, located.numbers, *extents[name]), extents[name][1])
            for name, own in types.items()
        }
        return ids, offsets, columns

    def encode(self, rows: Entries) -> pa.RecordBatch:
        """The rows as the protocol sends them."""
        with self._data.mapped.reading():
            ids, offsets, columns = self.columns(rows)
        head = {"headrace:id": Column(INTEGER, ids), "headrace:offset": Column(INTEGER, offsets.astype(np.int32))}
        return pa.RecordBatch.from_arrays(list(map(_for_wire, (head | columns).values())), [*head, *columns])

    def _place(self, entries: Ints) -> tuple[Ints, Located, Ints]:
        at = self._entries.locate(entries)
        rows, offsets = at.positions, np.zeros(len(entries), np.int64)
        with self._entries.mapped.reading():
            if self._in_pieces or self._has_gaps:
                rows = self._entries.scalars("row", at).astype(np.int64)
            if self._in_pieces:
                offsets = self._entries.scalars("offset", at).astype(np.int64)
        return self._first_ids[at.numbers] + rows, Located(self._entry_blocks[at.numbers], rows), offsets


def row_size(source: PreparedSource) -> RowSize:
    """The columns that give rows their length count by the token, and the others by their mean size in a row."""
    blocks, rules = source.contents.blocks, source.rules
    rows = max(1, sum(block.rows - block.broken for block in blocks))
    elements = {name: sum(block.columns[name].elements for block in blocks) for name in source.types}
    leaders = rules.measured if rules.summed else sorted(rules.measured, key=elements.__getitem__)[-1:]
    tokens, groups = max(1, sum(elements[name] for name in leaders)), {rules.groups[name] for name in leaders}
    per_row, per_token = float(HEAD_BYTES), 0.0
    for name, own in source.types.items():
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


def _for_wire(column: Column) -> pa.Array:
    array = column.to_arrow()
    if column.type.kind != "string" or column.lengths is None:
        return array
    present = column.lengths != 1
    present[~present] = column.values[offsets_of(column.lengths)[:-1][~present]] != NULL_STRING[0]
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.large_string(), len(array), [validity, *array.buffers()[1:]])
