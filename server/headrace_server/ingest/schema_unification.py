"""Gives each column one type in the whole source.

JSON and CSV state no types, so each batch shows its own: whole numbers here and fractions there, or a field that is
absent for a while. Files whose types differ from the source's are prepared again with the source's.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.errors import DataError
from headrace_server.core.columns import BROKEN, ColumnType
from headrace_server.ingest.files import File
from headrace_server.ingest.formats import format_of
from headrace_server.ingest.pieces import PreparedPiece
from headrace_server.ingest.recipe import ANY_NUMBER, Recipe
from headrace_server.storage.blocks import Block

Prepared = dict[File, list[PreparedPiece]]


class _Seen(NamedTuple):
    file: File
    type: ColumnType | None  # None: the block lacks the column
    is_blank: bool  # it holds only empty lists, which fit any list


def dtypes_to_unify(prepared: Prepared, recipe: Recipe, left_out: Sequence[str]) -> dict[File, dict[str, str]]:
    """For each file that must be prepared again, the dtypes to give its columns. A second call may refine them."""
    again: dict[File, dict[str, str]] = {}
    pieces = [piece for own in prepared.values() for piece in own]
    for name, seen in _columns(prepared, left_out).items():
        found = {_dtype_of(each.type) for each in seen if not each.is_blank}
        if found & {"string", None}:
            dtype = ANY_NUMBER if sum(piece.leanings.get(name, 0) for piece in pieces) > 0 else "string"
        else:
            dtype = np.result_type(*found or ["int64"]).name
        for each in seen:
            own = _dtype_of(each.type)
            differs = own in ("string", None) if dtype == ANY_NUMBER else own != dtype
            # A stated type is only ever widened within its kind, as float32 is to float64.
            is_same_kind = (own or "")[:3] == dtype[:3]
            if differs and not each.is_blank and (is_same_kind or format_of(each.file, recipe.reading).IS_TEXT):
                again.setdefault(each.file, {})[name] = dtype
    return again


def _dtype_of(own: ColumnType | None) -> str | None:
    return None if own is None else "string" if own.kind == "string" else own.dtype


def common_types(prepared: Prepared, left_out: Sequence[str]) -> dict[str, ColumnType]:
    types = {}
    for name, seen in _columns(prepared, left_out).items():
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
                can_cast = same_shape or "string" in (each.type.kind, first.type.kind)
                raise DataError(
                    f"column {name!r} holds {first.type} in {first.file.name}, and {each.type} {where}; "
                    f"{'give it a `dtype`' if can_cast else 'make them alike'}, or leave it out of `columns`"
                )
        types[name] = first.type
    return types


def _columns(prepared: Prepared, left_out: Sequence[str]) -> Mapping[str, list[_Seen]]:
    pieces = ((file, piece) for file, own in prepared.items() for piece in own)
    blocks = [(file, block) for file, piece in pieces for block in piece.blocks if block.broken < block.rows]
    names = dict.fromkeys(name for _, block in blocks for name in block.columns)
    return {name: [_seen(name, *each) for each in blocks] for name in names if name != BROKEN and name not in left_out}


def _seen(name: str, file: File, block: Block) -> _Seen:
    if (stored := block.columns.get(name)) is None:
        return _Seen(file, None, is_blank=False)
    return _Seen(file, stored.type, is_blank=stored.type.kind == "list" and not stored.elements)
