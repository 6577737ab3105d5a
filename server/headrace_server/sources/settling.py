"""Gives each column one type in the whole source.

JSON and CSV state no types, so each batch shows its own: whole numbers here and fractions there, or a field that is
absent for a while. Files that showed less than the whole are prepared again with the whole's types.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.errors import DataError
from headrace_server.sources.files import File
from headrace_server.sources.formats import is_typed
from headrace_server.sources.recipe import Recipe
from headrace_server.storage.blocks import Block
from headrace_server.storage.columns import BROKEN, ColumnType

Files = Sequence[tuple[File, Sequence[Block]]]


class _Seen(NamedTuple):
    file: File
    rows: int
    type: ColumnType | None  # None: the block lacks the column
    is_blank: bool  # it holds only empty lists, which fit any list


def dtypes_to_settle(files: Files, recipe: Recipe, left_out: Sequence[str]) -> dict[File, dict[str, str]]:
    """For each file that must be prepared again, the dtypes to give its columns."""
    again: dict[File, dict[str, str]] = {}
    for name, seen in _columns(files, left_out).items():
        shown = [(each.rows, each.type) for each in seen if each.type and not each.is_blank]
        if len(seen) == len(shown) and len({own for _, own in shown}) == 1:
            continue
        rows = Counter[bool]()
        for count, own in shown:
            rows[own.kind == "string"] += count
        numbers = [own.dtype for _, own in shown if own.kind != "string"]
        dtype = "string" if rows[True] > rows[False] else np.result_type(*numbers or ["int64"]).name
        for each in seen:
            found = each.type and ("string" if each.type.kind == "string" else each.type.dtype)
            # A stated type is only ever widened within its kind, as float32 is to float64.
            may_change = not is_typed(each.file, recipe.reading) or (found and found[:3] == dtype[:3])
            if found != dtype and not each.is_blank and may_change:
                again.setdefault(each.file, {})[name] = dtype
    return again


def common_types(files: Files, left_out: Sequence[str]) -> dict[str, ColumnType]:
    types = {}
    for name, seen in _columns(files, left_out).items():
        first = min(seen, key=lambda each: (each.type is None, each.is_blank))
        assert first.type
        for each in seen:
            if each.type is None:
                raise DataError(
                    f"{first.file.name} has the column {name!r} and {each.file.name} lacks it; "
                    "name those to serve in `columns`"
                )
            if each.type != first.type and not (each.is_blank and first.type.kind == "list"):
                where = "further on" if each.file == first.file else f"in {each.file.name}"
                same_shape = (each.type.kind, each.type.features) == (first.type.kind, first.type.features)
                fix = (
                    "give it a `dtype`"
                    if same_shape or "string" in (each.type.kind, first.type.kind)
                    else "make them alike"
                )
                raise DataError(
                    f"column {name!r} holds {first.type} in {first.file.name}, and {each.type} {where}; "
                    f"{fix}, or leave it out of `columns`"
                )
        types[name] = first.type
    return types


def _columns(files: Files, left_out: Sequence[str]) -> Mapping[str, list[_Seen]]:
    blocks = [(file, block) for file, own in files for block in own if block.broken < block.rows]
    names = dict.fromkeys(name for _, block in blocks for name in block.columns)
    return {name: list(_seen(name, blocks)) for name in names if name != BROKEN and name not in left_out}


def _seen(name: str, blocks: Sequence[tuple[File, Block]]) -> Iterator[_Seen]:
    for file, block in blocks:
        stored = block.columns.get(name)
        is_blank = stored is not None and stored.type.kind == "list" and not stored.elements
        yield _Seen(file, block.rows, stored.type if stored else None, is_blank)
