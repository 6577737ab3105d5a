"""Makes a column from a field that is not tokenized: numbers, lists of them, classes or strings."""

from typing import Any

import numpy as np
import pyarrow as pa

from headrace.job.roles import IDS, LABELS, is_ids, names_a_label
from headrace_server.core.columns import Column
from headrace_server.ingest.conversion import arrays, cells, objects
from headrace_server.ingest.conversion.verbatim import object_column
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.raw_batch import ColumnError, RawBatch, RowError, Values, listed
from headrace_server.ingest.recipe import ANY_NUMBER, ColumnRecipe, Recipe

NUMERIC = (LABELS, IDS)


def read_column(
    name: str, values: Values, column: ColumnRecipe, recipe: Recipe, rows: RawBatch
) -> tuple[Column | None, int]:
    """The column, unless it cannot be served; and by how many its numbers outnumber its strings."""
    if column.dtype == "object":
        return object_column(values), 0
    array, margin = _parsed(name, values, column, recipe, rows)
    return _to_column(name, array, column, recipe), margin


def _parsed(name: str, values: Values, column: ColumnRecipe, recipe: Recipe, rows: RawBatch) -> tuple[Any, int]:
    """The values as an Arrow array, with what its strings stand for."""
    dtype, decimal = column.dtype or recipe.settled.get(name), recipe.reading.decimal
    if rows.dot_is_unsure and decimal == "." and not recipe.reading.dot_is_stated:
        decimal = cells.UNSURE
    are_cells, is_quoted = rows.are_cells, False
    if isinstance(values, list):
        values, spelt = objects.to_arrow(values, as_text=dtype == "string" or bool(column.classes))
        # A number in quotes is text, but nobody means a label so.
        is_quoted = not (are_cells or spelt) and (names_a_label(name) or is_ids(name))
        are_cells |= spelt or is_quoted
    if values is None:
        return None, 0
    array = arrays.unwrapped(values)
    count = len(array) - array.null_count
    if column.classes:
        return cells.class_numbers(array, column.classes, are_cells), count
    if dtype == "string":
        return arrays.as_text(array), -count
    if arrays.is_list(array.type) and arrays.is_text(array.type.value_type) and (column.dtype or name == IDS):
        return cells.in_lists(array, lambda own: cells.parsed(own, decimal)), count
    if not arrays.is_text(array.type):
        return array, count
    if is_quoted and not column.dtype and cells.has_fractions(array):  # "1.10" and "1.1" may be two classes
        if dtype:
            raise ColumnError("holds both numbers and fractions in quotes; give it a `dtype`, or list its `classes`")
        return array, -count
    if dtype:
        return cells.parsed(array, decimal, allow_codes=bool(column.dtype)), count
    guess, margin = cells.guessed(array, decimal) if are_cells else (array, -count)
    # These are never served as strings, so their faults need not wait for the rest of the source.
    return cells.parsed(array, decimal) if guess is array and margin > 0 and name in NUMERIC else guess, margin


def _to_column(name: str, values: pa.Array | None, column: ColumnRecipe, recipe: Recipe) -> Column | None:
    dtype = column.dtype or recipe.settled.get(name)
    if dtype == ANY_NUMBER:
        dtype = "int64" if values is not None and values.type == pa.null() else None
    if values is None or not arrays.can_serve(values.type):
        if not recipe.columns:
            return None
        raise ColumnError(_why_not_served(None if values is None else values.type))
    if arrays.is_text(values.type) and dtype != "string" and name in NUMERIC:
        remedy = "list its `classes`, or tokenize" if name == LABELS else "tokenize"
        raise ColumnError(f"holds strings; {remedy} it with `text`, or give it a `dtype`")
    # Ids that passed through floats, as in pandas, are still ids.
    has_floats = arrays.is_list(values.type) and pa.types.is_floating(values.type.value_type)
    made = arrays.to_column(values, dtype or ("int64" if is_ids(name) and has_floats else None))
    if made.lengths is not None and made.values.nbytes > (most := SIZES.max_row_bytes):
        sizes = made.lengths.astype(np.int64) * made.values.itemsize * (made.type.features or 1)
        if len(large := np.flatnonzero(sizes > most)):
            raise RowError(large, f"has {sizes[large[0]]:,} bytes, above the limit of {most:,}; split the row")
    return made


def _why_not_served(kind: pa.DataType | None) -> str:
    inner = kind.value_type if kind is not None and arrays.is_list(kind) else None
    if inner is not None and arrays.is_text(inner):
        return "holds lists of strings; list their `classes`, tokenize them with `words`, or give them `dtype: object`"
    if inner is not None and pa.types.is_struct(inner):
        return "holds lists of objects; if they are messages, read them with `chat`, and else with `dtype: object`"
    if kind in (pa.binary(), pa.large_binary()) or (pa.types.is_struct(kind or pa.null()) and "bytes: " in str(kind)):
        return "holds files; decode them with `audio`, hand them to `process` with `file`, or give them `dtype: object`"
    if kind is not None and pa.types.is_struct(kind):
        fields = listed(each.name for each in kind)
        return f"holds objects; reach one of their fields, {fields}, with `from: a.b`, or give them `dtype: object`"
    return (
        f"holds {kind or 'objects'}, and only numbers, lists of them, features of shape [frames, n] and strings "
        "can be served; give it `dtype: string` or `dtype: object`, or decode it with a `transform`"
    )
