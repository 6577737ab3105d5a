"""Where an entry of a source's index comes from, and what it holds, in a form for people."""

import bisect
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from headrace.errors import UsageError
from headrace.job import Source
from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.core.columns import BROKEN, NULL_STRING, Column
from headrace_server.datasets.reader import SourceReader
from headrace_server.ingest.tokenizing import decoder_of
from headrace_server.inspection.spans import ELLIPSIS, Decoder, label_columns, spans_of, trained_tokens
from headrace_server.planning.cutting import cut_by_total
from headrace_server.planning.limits import UNLIMITED
from headrace_server.planning.passes import Entries
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table

# Rows are read whole, so only about this many bytes of them at a time.
READ_BYTES = 2**25
CHARS_PER_NUMBER = 8


class Origins:
    def __init__(self, cache: Cache, name: str, stated: Source, reader: SourceReader) -> None:
        self.name, self._cache, self._reader, self._source = name, cache, reader, reader.source
        self._data, self._index = Table(cache, reader.source.contents.blocks), Table(cache, reader.source.entries)
        self._files, self._first_rows = reader.source.listing.files, offsets_of(reader.source.contents.file_rows)
        tokenized = {column for column, own in (stated.columns or {}).items() if own.is_tokenized}
        self._token_columns = [
            column
            for column, own in reader.source.types.items()
            if own.kind == "list"
            and "int" in own.dtype
            and not own.features
            and (column in tokenized or column.endswith("input_ids"))
        ]
        self._labels = label_columns(reader.source.rules, self._token_columns)
        classes = [column for column, own in (stated.columns or {}).items() if own.classes]
        self._not_text = {*classes, *stated.tasks.values()} - {*self._token_columns}

    def describe(self, rows: Entries, chars: int, spend: Callable[[int], None]) -> list[dict[str, Any]]:
        """`spend` is told the size of each row's text, and may refuse it."""
        ids, offsets = self._reader.identify(rows.entries)
        places = self.places(self._first_source_rows(rows.entries) if self._source.rules.chunk else ids)
        facts = zip(ids.tolist(), places, offsets.tolist(), rows.lengths.tolist(), rows.targets.tolist())
        described = [
            {"source": self.name, "id": row, **place, "offset": offset, "length": length, "targets": targets}
            for row, place, offset, length, targets in facts
        ]
        if chars:
            self._add_contents(described, rows, chars, spend)
        return described

    def samples(self, count: int, chars: int, spend: Callable[[int], None]) -> list[dict[str, Any]]:
        """Entries from all over the source, as its files may differ."""
        entries = np.unique(np.linspace(0, self._index.first_rows[-1] - 1, count).astype(np.int64))
        rows = Entries(entries, *self._reader.index.read(entries, np.ones_like(entries)))
        return self.describe(rows, chars, spend)

    def places(self, source_rows: Ints) -> list[dict[str, Any]]:
        numbers = self._first_rows.searchsorted(source_rows, "right") - 1
        in_file = (source_rows - self._first_rows[numbers]).tolist()
        return [{"file": self._files[number].name, "file_row": row} for number, row in zip(numbers.tolist(), in_file)]

    def entries_of(self, row: int) -> Entries:
        """One for most rows, several for one that is split, and none for one that is skipped."""
        source = self._source
        if row >= (count := self._ids()):
            what = "chunks" if source.rules.chunk else "rows"
            raise UsageError(f"source {self.name!r} has no row {row:,}; it has {count:,} {what}, counted from 0")
        number = max(0, bisect.bisect(source.first_ids, row) - 1)
        entries = np.arange(*self._index.first_rows[number : number + 2])
        entries = entries[self._reader.identify(entries)[0] == row]
        if not len(entries):
            return Entries(entries, entries, entries)
        return Entries(entries, *self._reader.index.read(entries[:1], np.array([len(entries)])))

    def skipped(self, row: int) -> dict[str, Any]:
        """Describes a row that has no entry."""
        rules, described = self._source.rules, {"source": self.name, "id": row}
        if rules.chunk:
            return described | {"skipped": "no_target"}
        at = self._data.locate(np.array([row]))
        block = Table(self._cache, [self._source.contents.blocks[at.numbers[0]]])
        lengths = {name: self._data.extents(name, at)[1] for name in rules.groups}
        length = int(rules.length_of(lengths, 1)[0])
        long = length > (rules.max_length or UNLIMITED) or any(lengths[n][0] > most for n, most in rules.limits.items())
        reason = "too_long" if long and rules.too_long == "skip" else "no_target"
        if block.blocks[0].broken and block.scalars(BROKEN, block.locate(at.positions))[0]:
            reason = "broken"
        return described | self.places(np.array([row]))[0] | {"length": length, "skipped": reason}

    def _ids(self) -> int:
        rules = self._source.rules
        if not rules.chunk:
            return int(self._data.first_rows[-1])
        elements = self._data.first_elements(rules.measured[0])[offsets_of(self._source.contents.shard_blocks)]
        return int((-(-np.diff(elements) // rules.chunk)).sum())

    def _first_source_rows(self, entries: Ints) -> Ints:
        """The row in which each chunk begins."""
        at, measured = self._index.locate(entries), self._source.rules.measured[0]
        blocks, offsets = np.array(self._source.entry_blocks)[at.numbers], self._index.scalars("offset", at)
        found = np.zeros(len(entries), np.int64)
        for block in np.unique(blocks).tolist():
            rows = np.arange(*self._data.first_rows[block : block + 2])
            starts = self._data.extents(measured, self._data.locate(rows))[0]
            found[blocks == block] = rows[starts.searchsorted(offsets[blocks == block], "right") - 1]
        return found

    def _add_contents(
        self, into: list[dict[str, Any]], rows: Entries, chars: int, spend: Callable[[int], None]
    ) -> None:
        decode = decoder_of(self._cache, self._source.listing.recipe) if self._labels else None
        strings = [name for name, own in self._source.types.items() if own.kind == "string"]
        main = next(iter((decode and self._token_columns) or strings), None)
        most_tokens = int(READ_BYTES / max(1.0, self._reader.bytes_per_token))
        bounds = offsets_of(cut_by_total(offsets_of(rows.lengths), most_tokens, UNLIMITED)).tolist()
        for start, stop in itertools.pairwise(bounds):
            columns = self._reader.columns(rows.at(slice(start, stop)))[2]
            shown = {
                name: _previews(column, chars, decode if name in self._token_columns else None, spend)
                for name, column in columns.items()
            }
            by_row = {name: _by_row(columns[name]) for name in self._source.rules.groups}
            for number, described in enumerate(into[start:stop]):
                described["spans"] = list(
                    self._spans({name: own[number] for name, own in by_row.items()}, decode, chars)
                )
                spend(sum(len(span["text"]) for span in described["spans"]))
                described["text"] = shown[main][number] if main else None
                described["columns"] = {name: own[number] for name, own in shown.items() if name != main}

    def _spans(self, row: dict[str, Array], decode: Decoder | None, chars: int) -> Iterator[dict[str, Any]]:
        for name, labels in self._labels.items():
            own = self._source.types[name]
            is_text = decode and name not in self._not_text and "int" in own.dtype and not own.features
            trained = trained_tokens(self._source.rules, {label: row[label] for label in labels}, len(row[name]))
            for span in spans_of(row[name], trained, decode if is_text else None, chars):
                yield {"column": name, **span, "decoded": bool(is_text)}


def _by_row(column: Column) -> list[Array]:
    """Of an element with features, only the first, which is the one that the index counts."""
    return np.split(column.values[:: column.type.features or 1], offsets_of(column.lengths)[1:-1])


def _previews(column: Column, chars: int, decode: Decoder | None, spend: Callable[[int], None]) -> list[Any]:
    if column.lengths is None:
        spend(CHARS_PER_NUMBER * len(column.values))
        return _numbers(column.values)
    bounds, previews = (offsets_of(column.lengths) * (column.type.features or 1)).tolist(), []
    for start, stop in itertools.pairwise(bounds):
        values = column.values[start:stop]
        if column.type.kind == "string":
            head = values[: 4 * chars].tobytes()
            preview: Any = (
                None if head == NULL_STRING else _cut(head.decode(errors="replace"), chars, len(values) > len(head))
            )
        elif decode:
            preview = _cut(decode(values[:chars].tolist()), chars, len(values) > chars)
        else:
            preview = _numbers(values[: -(-chars // CHARS_PER_NUMBER)])
        spend(len(preview or "") * (CHARS_PER_NUMBER if isinstance(preview, list) else 1))
        previews.append(preview)
    return previews


def _cut(text: str, chars: int, has_more: bool) -> str:
    return text[:chars] + ELLIPSIS * (has_more or len(text) > chars)


def _numbers(values: Array) -> list[Any]:
    """JSON has no NaN, and a NaN is just what a loss spike may be about."""
    if np.isfinite(values).all():
        return list(values.tolist())
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]
