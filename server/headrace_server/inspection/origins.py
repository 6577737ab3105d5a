"""Where an entry of a source's index comes from, and what it holds, in a form for people."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace._wire.objects import TAGGED
from headrace.errors import LimitError, UsageError
from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.core.columns import NULL_STRING, Column
from headrace_server.datasets.revised import RevisedDataset
from headrace_server.datasets.serving import transformed
from headrace_server.ingest.media.references import HIDDEN
from headrace_server.ingest.tokenizing import decoder_of
from headrace_server.inspection.options import Budget
from headrace_server.inspection.spans import ELLIPSIS, Decoder, label_columns, spans_of, trained_tokens
from headrace_server.planning.cutting import cut_by_total
from headrace_server.planning.limits import UNLIMITED
from headrace_server.planning.passes import Entries
from headrace_server.runs.run import Split
from headrace_server.storage.cache import Cache

CHARS_PER_NUMBER = 8

# A row's description, the entries that hold it unless it is skipped, and where in the row each entry's part begins.
Found = tuple[dict[str, Any], Entries | None, dict[int, int]]


class TextCounter:
    """Refuses an answer whose text grows past a limit."""

    def __init__(self, limit: float) -> None:
        self._limit, self._characters = limit, 0

    def add(self, characters: int) -> None:
        self._characters += characters
        if self._characters > self._limit:
            raise LimitError(f"the text is past the limit of {self._limit:,} characters; lower --limit or --chars")


class RowDescriber:
    def __init__(self, split: Split, number: int, cache: Cache, budget: Budget, text: TextCounter) -> None:
        self._name, self._roles = split.plan.catalog.names[number], split.roles[number]
        self._dataset, self._seed = split.datasets[number], split.job.seed
        self._source, self._cache, self._budget, self._text = self._dataset.source, cache, budget, text
        self._files, self._first_rows = self._source.listing.files, offsets_of(self._source.contents.file_rows)
        self._token_columns = [
            name
            for name, own in self._source.kept_types.items()
            if own.kind == "list" and "int" in own.dtype and not own.features and self._roles[name].has_tokens
        ]
        self._labels = label_columns(self._source.rules, self._token_columns)

    def describe(self, rows: Entries, chars: int, passes: Ints | None = None) -> list[dict[str, Any]]:
        """Targets that change from pass to pass are those of the first, unless `passes` says otherwise."""
        ids, offsets = self._dataset.identify(rows.entries)
        places = self._places(self._dataset.origin(rows.entries))
        facts = zip(ids.tolist(), places, offsets.tolist(), rows.lengths.tolist(), rows.targets.tolist())
        described = [
            {"source": self._name, "id": row, **place, "offset": offset, "length": length, "targets": targets}
            for row, place, offset, length, targets in facts
        ]
        if self._source.rules.chunk:
            self._add_documents(described, rows)
        if chars:
            self._add_contents(described, rows, np.zeros_like(ids) if passes is None else passes, chars)
        return described

    def samples(self, count: int, chars: int) -> list[dict[str, Any]]:
        """Entries from all over the source, as its files may differ."""
        entries = np.unique(np.linspace(0, self._source.entry_count - 1, count).astype(np.int64))
        return self.describe(Entries.read(self._dataset.index, entries), chars)

    def has(self, row: int, is_document: bool) -> bool:
        return bool(row < (self._first_rows[-1] if is_document else self._dataset.id_count))

    def row(self, row: int, chars: int) -> Found:
        if row >= (count := self._dataset.id_count):
            what = "chunks" if self._source.rules.chunk else "rows"
            raise UsageError(f"source {self._name!r} has no row {row:,}; it has {count:,} {what}, counted from 0")
        if not len(entries := self._dataset.entries_of(row)):
            reason, length = self._dataset.why_skipped(row)
            place = {} if length is None else self._places(np.array([row]))[0] | {"length": length}
            return {"source": self._name, "id": row, **place, "skipped": reason}, None, {}
        found = Entries.read(self._dataset.index, entries)
        whole = {"length": int(found.lengths.sum()), "targets": int(found.targets.sum())}
        offsets = dict(zip(entries.tolist(), self._dataset.identify(entries)[1].tolist()))
        return self.describe(found.at(slice(1)), chars)[0] | whole, found, offsets

    def document(self, row: int) -> Found:
        """For one of the rows that `chunk` joins."""
        if row >= (count := int(self._first_rows[-1])):
            raise UsageError(f"source {self._name!r} has no document {row:,}; it has {count:,}, counted from 0")
        ids, start, length = self._dataset.chunks_of(row)
        described = {"source": self._name, "id": row, **self._places(np.array([row]))[0], "length": length}
        if ids and isinstance(self._dataset, RevisedDataset):
            return self._changed_document(self._dataset, described)
        if not ids or not len(entries := self._dataset.entries_of(ids.start, len(ids))):
            return described | {"skipped": "no_target" if ids else self._dataset.why_empty(row)}, None, {}
        offsets = np.maximum(
            (self._dataset.identify(entries)[0] - ids.start) * (self._source.rules.chunk or 1) - start, 0
        )
        return described, Entries.read(self._dataset.index, entries), dict(zip(entries.tolist(), offsets.tolist()))

    def _changed_document(self, dataset: RevisedDataset, described: dict[str, Any]) -> Found:
        """A change joins a pass's last tokens into chunks of its own, in which a document may lie anywhere."""
        entries, reason = dataset.entries_holding(described["id"])
        if not len(entries):
            return described | {"skipped": reason or "no_target"}, None, {}
        parts = dataset.documents(found := Entries.read(self._dataset.index, entries))
        own = np.flatnonzero(parts.rows == described["id"])[::-1]
        offsets = dict(zip(np.repeat(entries, parts.counts)[own].tolist(), parts.offsets[own].tolist()))
        return described | {"skipped": reason}, found, offsets

    def _add_documents(self, into: list[dict[str, Any]], rows: Entries) -> None:
        size = max(1, self._budget.read_bytes // (self._source.rules.chunk or 1))
        for first in range(0, len(into), size):
            parts = self._dataset.documents(rows.at(slice(first, first + size)))
            self._text.add(CHARS_PER_NUMBER * len(parts.rows))
            facts = zip(parts.rows.tolist(), self._places(parts.rows), parts.offsets.tolist(), parts.lengths.tolist())
            found = ({"id": row, **place, "offset": offset, "length": length} for row, place, offset, length in facts)
            for described, count in zip(into[first:], parts.counts.tolist()):
                described["documents"] = list(itertools.islice(found, count))

    def _places(self, source_rows: Ints) -> list[dict[str, Any]]:
        numbers = self._first_rows.searchsorted(source_rows, "right") - 1
        in_file = (source_rows - self._first_rows[numbers]).tolist()
        return [{"file": self._files[number].name, "file_row": row} for number, row in zip(numbers.tolist(), in_file)]

    def _add_contents(self, into: list[dict[str, Any]], rows: Entries, passes: Ints, chars: int) -> None:
        decode = decoder_of(self._cache, self._source.listing.recipe) if self._labels else None
        strings = [name for name, own in self._source.kept_types.items() if own.kind == "string"]
        main = next(iter((decode and self._token_columns) or strings), None)
        size = self._dataset.row_size
        totals = offsets_of((size.per_row + size.per_token * rows.lengths).astype(np.int64))
        bounds = offsets_of(cut_by_total(totals, self._budget.read_bytes, UNLIMITED)).tolist()
        for start, stop in itertools.pairwise(bounds):
            _, _, columns = taken = self._dataset.take(rows.at(slice(start, stop)))
            shown = {
                name: _previews(column, chars, decode if name in self._token_columns else None, self._text)
                for name, column in columns.items()
                if not name.startswith(HIDDEN)
            }
            # The text is shown as it is stored, with the targets that the feeder makes of it.
            served = transformed(self._source.rules, taken, self._seed, self._name, passes[start:stop]) | columns
            by_row = {name: _by_row(own) for name, own in served.items() if own.type.kind == "list"}
            for number, described in enumerate(into[start:stop]):
                row = {name: own[number] for name, own in by_row.items()}
                starts = offsets_of([part["length"] for part in described.get("documents", ())])[:-1].tolist()
                described["spans"] = list(self._spans(row, starts, decode, chars))
                self._text.add(sum(len(span["text"]) for span in described["spans"]))
                described["text"] = shown[main][number] if main else None
                described["columns"] = {name: own[number] for name, own in shown.items() if name != main}

    def _spans(
        self, row: dict[str, Array], starts: list[int], decode: Decoder | None, chars: int
    ) -> Iterator[dict[str, Any]]:
        for name, labels in self._labels.items():
            own, is_tag = self._source.types[name], self._roles[name].is_tag and name not in self._token_columns
            is_text = decode and not is_tag and "int" in own.dtype and not own.features
            trained = trained_tokens(self._source.rules, {each: row[each] for each in labels}, len(row[name]), starts)
            for span in spans_of(row[name], trained, decode if is_text else None, chars):
                yield {"column": name, **span, "decoded": bool(is_text)}


def _by_row(column: Column) -> list[Array]:
    """Of an element with features, only the first, which is the one that the index counts."""
    return np.split(column.values[:: column.type.features or 1], offsets_of(column.lengths)[1:-1])


def _previews(column: Column, chars: int, decode: Decoder | None, text: TextCounter) -> list[Any]:
    if column.lengths is None:
        text.add(CHARS_PER_NUMBER * len(column.values))
        return _numbers(column.values)
    bounds, previews = (offsets_of(column.lengths) * (column.type.features or 1)).tolist(), []
    for start, stop in itertools.pairwise(bounds):
        values = column.values[start:stop]
        if column.type.kind != "list":
            values = values[1:] if column.type.kind == "object" and values[0] == TAGGED[0] else values
            head = values[: 4 * chars].tobytes()
            preview: Any = (
                None if head == NULL_STRING else _cut(head.decode(errors="replace"), chars, len(values) > len(head))
            )
        elif decode:
            preview = _cut(decode(values[:chars].tolist()), chars, len(values) > chars)
        else:
            preview = _numbers(values[: -(-chars // CHARS_PER_NUMBER)])
        text.add(len(preview or "") * (CHARS_PER_NUMBER if isinstance(preview, list) else 1))
        previews.append(preview)
    return previews


def _cut(text: str, chars: int, has_more: bool) -> str:
    return text[:chars] + ELLIPSIS * (has_more or len(text) > chars)


def _numbers(values: Array) -> list[Any]:
    """JSON has no NaN, and a NaN is just what a loss spike may be about."""
    if np.isfinite(values).all():
        return list(values.tolist())
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]
