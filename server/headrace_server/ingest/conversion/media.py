"""Makes the columns that stand for an `audio` or a `file` column in a block."""

import io
import math
from collections import Counter
from typing import Any

import numpy as np

from headrace_server.core.columns import Column, ColumnType
from headrace_server.ingest.conversion import objects
from headrace_server.ingest.conversion.untokenized import read_column
from headrace_server.ingest.media import audio, cuts
from headrace_server.ingest.media.references import (
    COPIED,
    UNMEASURED,
    BrokenFileError,
    Reference,
    digest_of,
    places_of,
    samples_of,
)
from headrace_server.ingest.raw_batch import RawBatch, RowError, brief
from headrace_server.ingest.recipe import ColumnRecipe, MediaRecipe, Recipe
from headrace_server.ingest.stores import is_url

BYTES, INTEGER = ColumnType("string", "uint8"), ColumnType("scalar", "int64")
LONGEST_SECONDS = 10**7


def media_columns(name: str, rows: RawBatch, recipe: Recipe, remarks: Counter[str]) -> dict[str, Column]:
    """Files are not opened here. Bytes that the rows hold are at hand, so their headers are read."""
    column = (recipe.columns or {})[name]
    how = recipe.media[name]
    values = _values(rows, column.fields[0])
    parts = zip(_seconds(rows, how.offset, recipe), _seconds(rows, how.duration, recipe))
    cut_fields = cuts.FIELDS if how.is_cut else ()
    of_cuts = zip(*(_values(rows, field) for field in cut_fields)) if cut_fields else [()] * len(rows)
    supervised = [own.split(".") for own in recipe.named_fields if own.startswith("supervisions")]
    reads_first = any(own[1:2] == ["0"] for own in supervised)
    reads_text = any(len(own) < 3 or own[2] not in cuts.OF_SPEAKER for own in supervised)
    references, places, samples, faults = [], [], [], {}
    for at, (value, (offset, duration), of_cut) in enumerate(zip(values, parts, of_cuts)):
        try:
            channels, cut = None, dict(zip(cut_fields, of_cut))
            if cuts.is_recording(cut.get(cuts.RECORDING)):
                cuts.check_supervisions(cut, reads_first, reads_text)
                value, channels = cuts.source_of(cut)
                offset, duration = offset if how.offset else cut["start"], duration if how.duration else cut["duration"]
            _check_part(offset, duration)
            reference, content = _reference(value, Reference(None, None, offset, duration, channels), how.prefix)
            samples.append(_samples(reference, content, how))
        except BrokenFileError as error:
            faults[at] = f"cannot be served: {error}"
            continue
        references.append(reference.encode())
        place = rows.place_of(reference.digest) if reference.digest else None
        places.append(place.encode() if place else b"" if content is None else COPIED + content)
    if faults:
        raise RowError(list(faults), next(iter(faults.values())))
    if rows.why_copied and (copied := sum(place.startswith(COPIED) for place in places)):
        remarks[f"the cache holds a copy of the files in {column.fields[0]!r}, as {rows.why_copied}"] = copied
    made = {name: Column.of_bytes(BYTES, references), places_of(name): Column.of_bytes(BYTES, places)}
    return made | ({samples_of(name): Column(INTEGER, np.array(samples, np.int64))} if how.rate else {})


def _values(rows: RawBatch, field: str) -> list[Any]:
    return [None] * len(rows) if (found := rows.get(field)) is None else objects.python_values(found)


def _seconds(rows: RawBatch, field: str | None, recipe: Recipe) -> list[Any]:
    """Numbers may be spelt as in any other column, and rows may lack them."""
    values = _values(rows, field) if field else [None] * len(rows)
    values = [None if own == "" or own != own else own for own in values]
    if not (spelt := [at for at, own in enumerate(values) if isinstance(own, str)]):
        return values
    try:
        column, _ = read_column("", [values[at] for at in spelt], ColumnRecipe([""], "float64"), recipe, rows)
    except RowError as error:
        reason = error.reason.replace("give the column `dtype: string`", "leave it empty")
        raise RowError(np.array(spelt)[error.rows], f"has a field {field!r} that {reason}") from None
    assert column
    for at, number in zip(spelt, column.values.tolist() if column.lengths is None else ()):
        values[at] = number
    return values


def _check_part(offset: Any, duration: Any) -> None:
    for key, value, least in ("offset", offset, 0), ("duration", duration, math.ulp(0)):
        if value is not None and not (type(value) in (int, float) and least <= value <= LONGEST_SECONDS):
            remedy = "leave it empty to have the header read" if least else "leave it empty"
            raise BrokenFileError(f"its `{key}` is {brief(value)}; give it in seconds, or {remedy}")


def _reference(value: Any, part: Reference, prefix: str) -> tuple[Reference, bytes | None]:
    """Also gives the bytes, if the row holds them."""
    if isinstance(value, dict) and value.keys() & {"bytes", "path"}:
        if "array" in value and not value.get("bytes"):
            raise BrokenFileError("it holds decoded samples; serve those with `from`, or name the field with the path")
        value = value.get("bytes") or value.get("path")
    # 3 and 3.0 are the same row.
    offset, duration = (None if own is None else float(own) for own in (part.offset, part.duration))
    if isinstance(value, bytes):
        return Reference(None, digest_of(value), offset, duration, part.channels), value
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise BrokenFileError(f"it holds {brief(value)}; give it a path, a file's bytes, or `{{bytes, path}}`")
    return Reference(
        value if value.startswith("/") or is_url(value) else prefix + value, None, offset, duration, part.channels
    ), None


def _samples(reference: Reference, content: bytes | None, how: MediaRecipe) -> int:
    if how.rate and content is not None:
        return audio.measure(io.BytesIO(content), reference, how.rate, how.is_divided)
    if not how.rate or reference.duration is None:
        return UNMEASURED
    if not how.is_divided:
        audio.check_size(
            reference.duration * how.rate, f"give its `duration` of {reference.duration:g} in seconds, or "
        )
    return max(1, round(reference.duration * how.rate))
