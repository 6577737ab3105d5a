"""Rows on their way from a file to a block, and what can be wrong with one."""

import contextlib
import functools
import json
import reprlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.job.memory import FEATURES
from headrace_server.core.arrays import Array
from headrace_server.core.digests import key_of
from headrace_server.ingest.media.references import Place

# One field's values: an Arrow array, or a list of what JSON holds.
Values = Any

_brief = reprlib.Repr()
_brief.maxstring = 60
brief = _brief.repr


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The stored records of pieces and contents inherit these fields, so their names are a stored format."""

    left_out: list[str] = field(default_factory=list)  # fields that nobody asked for, and that cannot be served
    filled: list[str] = field(default_factory=list)  # the optional fields in which some row has a value
    remarks: dict[str, int] = field(default_factory=dict)  # warnings, each with the number of rows that it is about
    truncated: int = 0  # rows that the tokenizer cut
    truncated_tokens: int = 0  # what it cut from them
    first_fault: str = ""  # why the first broken row was skipped
    repeated_headers: int = 0  # lines of tables that were passed over as they equal their header
    first_repeat: str = ""  # where, and the remedy
    is_corrected: bool = False  # the first release may have tokenized or masked these rows otherwise
    named_files: str = ""  # a digest of the versions of the files that a transform may have opened


def merge(parts: Sequence[Findings]) -> Findings:
    """The parts come in the order of their rows."""
    return Findings(
        left_out=sorted({name for part in parts for name in part.left_out}),
        filled=sorted({name for part in parts for name in part.filled}),
        remarks=dict(sum((Counter(part.remarks) for part in parts), Counter())),
        truncated=sum(part.truncated for part in parts),
        truncated_tokens=sum(part.truncated_tokens for part in parts),
        first_fault=next((part.first_fault for part in parts if part.first_fault), ""),
        repeated_headers=sum(part.repeated_headers for part in parts),
        first_repeat=next((part.first_repeat for part in parts if part.first_repeat), ""),
        is_corrected=any(part.is_corrected for part in parts),
        named_files=key_of(named) if (named := [part.named_files for part in parts if part.named_files]) else "",
    )


class RowError(Exception):
    """One kind of fault, with every row of a batch that has it. The reason describes the first."""

    def __init__(self, rows: Sequence[int] | Array, reason: str) -> None:
        super().__init__(rows, reason)
        self.rows, self.reason = np.asarray(rows, np.int64), reason


class ColumnError(Exception):
    """A fault of a whole column, which skipping rows would not cure."""


@dataclass(frozen=True)
class RawBatch:
    fields: dict[str, Values]
    places: Array  # of each row in its file
    unit: str = "row"  # rows count from 0, and lines from 1
    are_cells: bool = False  # the format has only text, so a string may spell a number or a list
    unread: dict[int, str] = field(default_factory=dict)  # why, by position; their values mean nothing
    dot_is_unsure: bool = False  # semicolons or decimal commas suggest that a dot separates thousands
    findings: Findings = field(default_factory=Findings)  # what the format saw besides rows
    is_sparse: bool = False  # the format has no schema, so a field that these rows lack may be in others
    incomplete: dict[int, str] = field(default_factory=dict)  # rows that lack a field, and are broken unless filtered
    is_filtered: bool = False  # the file's statistics show that no row meets `where`, so none was read
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of the fields that are a `ClassLabel`
    # Where in the file the bytes with this digest lie, for a format that can tell; and else what to say of a copy.
    place_of: Callable[[str], Place | None] = dict[str, Place]().get
    why_copied: str = ""

    def __len__(self) -> int:
        return len(self.places)

    @classmethod
    def of(cls, batch: pa.RecordBatch, first_row: int) -> "RawBatch":
        fields, places = dict(zip(batch.schema.names, batch.columns)), np.arange(first_row, first_row + batch.num_rows)
        return cls(fields, places, class_names=_class_names((batch.schema.metadata or {}).get(FEATURES)))

    def place(self, position: int) -> str:
        return f"{self.unit} {self.places[position]}"

    def only(self, positions: Array) -> "RawBatch":
        """These rows, all of which could be read."""
        if len(positions) == len(self):
            return self
        wanted = positions.tolist()
        fields = {
            name: [values[at] for at in wanted] if isinstance(values, list) else _take(values, positions)
            for name, values in self.fields.items()
        }
        return replace(self, fields=fields, places=self.places[positions], unread={})

    def get(self, name: str) -> Values | None:
        """A field. `a.b` reaches into a struct and `a.0` into a list, unless a field has just that name."""
        if name in self.fields:
            return self.fields[name]
        outer, _, inner = name.rpartition(".")
        values = self.get(outer) if outer else None
        if isinstance(values, list):
            return [_reach(value, inner) for value in values]
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        if isinstance(values, pa.StructArray) and (number := values.type.get_field_index(inner)) >= 0:
            return values.flatten()[number]
        if inner.isdecimal() and isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
            return [_reach(value, inner) for value in values.to_pylist()]
        return None


def _reach(value: Any, key: str) -> Any:
    if isinstance(value, list):
        return value[int(key)] if key.isdecimal() and len(key) < 10 and int(key) < len(value) else None
    return value.get(key) if isinstance(value, dict) else None


@functools.lru_cache(8)
def _class_names(metadata: bytes | None) -> dict[str, list[str]]:
    found = {}
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):  # the rows can be read without
        for name, feature in json.loads(metadata or "")["info"]["features"].items():
            inner = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            # Names that are all numbers could not be told from the ids.
            if inner.get("_type") == "ClassLabel" and not all(own.isdigit() for own in inner["names"]):
                found[name] = inner["names"]
    return found


def _take(array: pa.Array, positions: Array) -> pa.Array:
    if array.type == pa.string_view():  # which has no `take`
        array = array.cast(pa.large_string())
    return array.take(pa.Array.from_buffers(pa.int64(), len(positions), [None, pa.py_buffer(positions)]))


def paths_in(fields: Iterable[pa.Field], outer: str = "") -> Iterator[str]:
    """Every name that reaches a field, also within structs."""
    for each in fields:
        yield outer + each.name
        if isinstance(kind := getattr(each.type, "storage_type", each.type), pa.StructType):
            yield from paths_in(kind, f"{outer}{each.name}.")


def listed(names: Iterable[str], most: int = 30) -> str:
    shown = [brief(name) for name in names]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "") or "none"
