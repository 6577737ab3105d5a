"""JSON: an object on each line, or objects of any layout, in one array or one after another.

Values stay as JSON has them until a column wants them, so fields that the job does not use may hold anything.
"""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from pydantic_core import from_json

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.formats.base import BATCH_ROWS, Piece, Pieces, in_groups
from headrace_server.ingest.formats.json_arrays import Elements, marked_in, with_marks
from headrace_server.ingest.formats.streams import NOT_UTF8, TextFile, lines_of
from headrace_server.ingest.raw_batch import RawBatch, brief, listed
from headrace_server.ingest.recipe import Recipe

IS_TEXT = True
MAX_FIELDS = 1_000
# `start` of a piece whose content is an array's elements, one on each line.
ELEMENTS = -1

_SPREAD_OUT = re.compile(rb"\s*(\[|\{[ \t\r]*\n)")
_OPENS_AN_ARRAY = re.compile(rb"\s*\[\s*(\{\s*|\{.*\}\s*,\s*)?")
_POSITION = re.compile(r" at line \d+ (column \d+)")


def split(file: File, recipe: Recipe) -> Pieces:
    text = TextFile(file, recipe.reading)
    if not _SPREAD_OUT.match(text.head()):
        yield from text.split()
        return
    before = 0
    for elements in in_groups(Elements(text), len, recipe.reading.piece_bytes):
        yield Piece(ELEMENTS, None, before, spooled=True), b"\n".join(elements)
        before += len(elements)


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    text = TextFile(file, recipe.reading)
    if piece.start == ELEMENTS or (piece == Piece() and _SPREAD_OUT.match(text.head())):
        before = piece.before
        for batch in in_groups(copy.split(b"\n") if copy else Elements(text), len, SIZES.batch_bytes, BATCH_ROWS):
            yield _rows(file, recipe, batch, range(before, before + len(batch)), "row")
            before += len(batch)
        return
    for chunk in text.chunks(piece, copy):
        lines = lines_of(chunk)
        filled = [at for at, line in enumerate(lines) if line and not line.isspace()]
        for start in range(0, len(filled), BATCH_ROWS):
            own = filled[start : start + BATCH_ROWS]
            yield _rows(file, recipe, [lines[at] for at in own], np.add(own, chunk.before + 1), "line")


def _rows(file: File, recipe: Recipe, lines: Sequence[bytes], places: Any, unit: str) -> RawBatch:
    objects: list[dict[str, Any]] = []
    unread, marked = {}, []
    for line in lines:
        try:
            parsed = from_json(line, cache_strings="keys")
        except ValueError as error:
            if _OPENS_AN_ARRAY.fullmatch(line):  # skipping it would lose every element that a comma follows
                where = f"{file.name}, line {places[len(objects)]}"
                raise DataError(f"{where}: an array begins here; remove the text above it") from None
            if (parsed := _marked_object(line)) is None:
                unread[len(objects)], parsed = _why_not_json(line, error), {}
            else:
                marked.append(len(objects))
        if not isinstance(parsed, dict):
            unread[len(objects)], parsed = f"it holds {brief(parsed)}; make each row an object with named fields", {}
        objects.append(parsed)
    for at in marked:
        row = RawBatch({name: [value] for name, value in objects[at].items()}, np.zeros(1))
        for name in objects[at] if recipe.fields is None else recipe.fields + recipe.optional:
            if what := marked_in([name, row.get(name)]):
                field = "a field's name" if marked_in(name) else f"field {name!r}"
                unread[at], objects[at] = f"{field} holds {what}; repair it, or leave the field out of `columns`", {}
                break
    if recipe.fields is None:
        names = list(dict.fromkeys(itertools.chain.from_iterable(objects)))
        if len(names) > MAX_FIELDS:
            raise DataError(f"{file.name} has over {MAX_FIELDS:,} fields; name those to serve in `columns`")
    else:
        wanted = recipe.fields + recipe.optional
        names = list({name.rsplit(".", dots)[0]: 0 for name in wanted for dots in range(name.count(".") + 1)})
        names = [name for name in names if "." not in name or any(name in each for each in objects)]
    fields = {name: [each.get(name) for each in objects] for name in names}
    rows = RawBatch(fields, np.asarray(places), unit, unread=unread, is_sparse=True)
    for name in recipe.fields or ():
        values = rows.get(name) or []
        if None in values and not recipe.may_lack(name):
            for at in (at for at, value in enumerate(values) if value is None and at not in unread):
                if name not in (found := list(_paths_in(objects[at]))):
                    reason = f"it has no field {name!r}, only {listed(found)}; add it, or correct `columns`"
                    (rows.incomplete if recipe.where else unread).setdefault(at, reason)
    return rows


def _marked_object(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        if isinstance(parsed := from_json(with_marks(line.decode())), dict):
            return parsed
    return None


def _paths_in(value: dict[str, Any], outer: str = "") -> Iterator[str]:
    for name, inner in value.items():
        yield outer + name
        if isinstance(inner, dict):
            yield from _paths_in(inner, f"{outer}{name}.")


def _why_not_json(line: bytes, error: ValueError) -> str:
    if line.decode(errors="replace").encode() != line:
        return f"it {NOT_UTF8}"
    reason = _POSITION.sub(r" at \1", str(error))
    return f"it is not valid JSON ({reason}); repair or remove {brief(line.decode())}"
