"""Turns rows into the columns of a block, and refuses what would be served wrongly."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace_server.core.arrays import Ints
from headrace_server.core.columns import Column
from headrace_server.ingest.conversion import arrays, cells, masks, objects
from headrace_server.ingest.raw_batch import ColumnError, RawBatch, RowError, Values, listed
from headrace_server.ingest.recipe import ANY_NUMBER, TEMPLATE_VARIABLES, TOOLS, ColumnRecipe, Recipe
from headrace_server.ingest.tokenizing import Encoded, Encoder

MAX_ROW_BYTES = 256 * 2**20
NUMERIC = ("labels", "input_ids")
PANDAS_INDEX = "__index_level_0__"


class Converted(NamedTuple):
    columns: dict[str, Column]
    left_out: list[str]  # fields that nobody asked for, and that cannot be served
    truncated: Ints  # the tokens that the tokenizer cut from each row
    leanings: dict[str, int]  # by how many a column's numbers outnumber its strings
    remarks: Counter[str]  # warnings, each with the rows that it is about
    filled: list[str]  # the optional fields in which some row has a value
    is_corrected: bool  # the first reader may have tokenized or masked these rows otherwise


def convert(rows: RawBatch, recipe: Recipe, encoder: Encoder | None) -> Converted:
    masks.check_masks(rows, recipe.masks)
    columns, left_out, leanings = {}, [], {}
    stated = recipe.columns or {name: ColumnRecipe([name]) for name in (*rows.fields, *recipe.settled)}
    for name, column in stated.items():
        if column.is_tokenized or (name == PANDAS_INDEX and not recipe.columns):
            continue
        # Where nothing says that a field exists, rows that lack it have it as null.
        values = _field(rows, column.fields[0]) if recipe.columns else rows.fields.get(name, [None] * len(rows))
        with _about(column.fields, chosen=bool(recipe.columns)):
            array, leanings[name] = _as_meant(name, values, column, recipe, rows)
            if made := _plain(name, array, column, recipe):
                columns[name] = made
            else:
                left_out.append(name)
    remarks = Counter[str]()
    is_corrected = any([_obey_masks(name, columns, rows, recipe, remarks) for name in list(columns)])  # noqa: C419
    # Last, as a batch with a broken row is converted again without it.
    truncated = np.zeros(len(rows), np.int64)
    for name, column in stated.items():
        if column.is_tokenized and encoder:
            with _about(column.fields):
                encoded = _tokenized(rows, column, encoder)
                for ending, own in encoded.columns.items():
                    own_name = name if ending == "input_ids" else name.removesuffix("input_ids") + ending
                    if own_name == name or (name.endswith("input_ids") and own_name not in stated):
                        columns[own_name] = arrays.as_dtype(own, column.dtype if own_name == name else None)
            is_corrected |= encoded.is_corrected
            truncated[list(encoded.truncated)] += np.fromiter(encoded.truncated.values(), np.int64)
            remarks.update({f"column {name!r} {remark}": count for remark, count in encoded.remarks.items() if count})
    for name, remedy in recipe.unused.items():
        if count := objects.count_filled(rows.get(name)):
            remarks[f"the field {name!r} has a value that the job does not use; {remedy}"] = count
    filled = [name for own in stated.values() for name in own.optional if objects.count_filled(rows.get(name))]
    masks.drop_masks(columns)
    in_order = {name: columns[name] for name in (*stated, *columns) if name in columns}
    narrowed = {name: own.narrowed() for name, own in in_order.items()}
    return Converted(narrowed, left_out, truncated, leanings, remarks, filled, is_corrected)


def _tokenized(rows: RawBatch, column: ColumnRecipe, encoder: Encoder) -> Encoded:
    if column.text:
        return encoder.texts([objects.texts(_field(rows, name)) for name in column.fields], column.text)
    assert column.chat
    required = set(column.fields) - set(column.optional)
    names = [*column.fields, *([column.chat.tools] * 2 if column.chat.tools else TOOLS), TEMPLATE_VARIABLES]
    found = [_field(rows, name) if name in required else rows.get(name) for name in names]
    *fields, tools, functions, variables = (
        [None] * len(rows) if own is None else objects.python_values(own) for own in found
    )
    tools = [own or other for own, other in zip(tools, functions)]
    return encoder.chats(column.fields, list(zip(*fields)), tools, variables, column.chat, rows.are_cells)


def _obey_masks(name: str, columns: dict[str, Column], rows: RawBatch, recipe: Recipe, remarks: Counter[str]) -> bool:
    """Makes the labels of a column of stored ids from the masks beside it, and says whether there were any."""
    labels, fields = name.removesuffix("input_ids") + "labels", recipe.loss_masks(name)
    if fields and labels in columns and (count := masks.count_unlike(columns[labels], columns[name])):
        remarks[f"{labels!r} differ from their ids; if they are shifted, store them unshifted, as the model shifts"] = (
            count
        )
    found = [field for field in fields if masks.is_stored(rows.get(field))]
    if fields and not found and labels in recipe.settled and labels not in columns:
        raise RowError(
            range(len(rows)), "it lacks the mask that other rows have; add it, or give the ids `train_on: all`"
        )
    for field in found:
        with _about([field]):
            stored = ColumnRecipe([field], "int64")
            mask = _plain(field, _as_meant(field, rows.get(field), stored, recipe, rows)[0], stored, recipe)
            columns[labels] = masks.masked_labels(columns.get(labels, columns[name]), mask)
    return bool(found)


def _field(rows: RawBatch, name: str) -> Values:
    if (values := rows.get(name)) is None:  # readers check their files, so a transform dropped it
        raise ColumnError(f"the transform gave no column {name!r}, only {listed(rows.fields)}; correct `columns`")
    return values


def _as_meant(name: str, values: Values, column: ColumnRecipe, recipe: Recipe, rows: RawBatch) -> tuple[Any, int]:
    """The values as an Arrow array, with what its strings stand for; and the column's leaning."""
    dtype, decimal = column.dtype or recipe.settled.get(name), recipe.reading.decimal
    if rows.dot_is_unsure and decimal == "." and not recipe.reading.dot_is_stated:
        decimal = cells.UNSURE
    are_cells, is_quoted = rows.are_cells, False
    if isinstance(values, list):
        values, spelt = objects.to_arrow(values, as_text=dtype == "string" or bool(column.classes))
        # A number in quotes is text, but nobody means a label so.
        is_quoted = not (are_cells or spelt) and name.endswith(("label", "labels", "input_ids"))
        are_cells |= spelt or is_quoted
    if values is None:
        return None, 0
    array = arrays.unwrapped(values)
    count = len(array) - array.null_count
    if column.classes:
        return cells.class_numbers(array, column.classes, are_cells), count
    if dtype == "string":
        return arrays.as_text(array), -count
    if arrays.is_list(array.type) and arrays.is_text(array.type.value_type) and (column.dtype or name == "input_ids"):
        return cells.in_lists(array, lambda own: cells.parsed(own, decimal)), count
    if not arrays.is_text(array.type):
        return array, count
    if is_quoted and not column.dtype and cells.has_fractions(array):  # "1.10" and "1.1" may be two classes
        if dtype:
            raise ColumnError("holds both numbers and fractions in quotes; give it a `dtype`, or list its `classes`")
        return array, -count
    if dtype:
        return cells.parsed(array, decimal, allow_codes=bool(column.dtype)), count
    guess, leaning = cells.guessed(array, decimal) if are_cells else (array, -count)
    # These are never served as strings, so their faults need not wait for the rest of the source.
    return cells.parsed(array, decimal) if guess is array and leaning > 0 and name in NUMERIC else guess, leaning


def _plain(name: str, values: pa.Array | None, column: ColumnRecipe, recipe: Recipe) -> Column | None:
    dtype = column.dtype or recipe.settled.get(name)
    if dtype == ANY_NUMBER:
        dtype = "int64" if values is not None and values.type == pa.null() else None
    if values is None or not arrays.can_serve(values.type):
        if not recipe.columns:
            return None
        raise ColumnError(_why_not_served(None if values is None else values.type))
    if arrays.is_text(values.type) and dtype != "string" and name in NUMERIC:
        remedy = "list its `classes`, or tokenize" if name == "labels" else "tokenize"
        raise ColumnError(f"holds strings; {remedy} it with `text`, or give it a `dtype`")
    # Ids that passed through floats, as in pandas, are still ids.
    made = arrays.to_column(values, dtype or ("int64" if name.endswith("input_ids") and _has_floats(values) else None))
    if made.lengths is not None and made.values.nbytes > MAX_ROW_BYTES:
        sizes = made.lengths.astype(np.int64) * made.values.itemsize * (made.type.features or 1)
        if len(large := np.flatnonzero(sizes > MAX_ROW_BYTES)):
            raise RowError(large, f"has {sizes[large[0]]:,} bytes, above the limit of {MAX_ROW_BYTES:,}; split the row")
    return made


def _has_floats(array: pa.Array) -> bool:
    return arrays.is_list(array.type) and bool(pa.types.is_floating(array.type.value_type))


def _why_not_served(kind: pa.DataType | None) -> str:
    inner = kind.value_type if kind is not None and arrays.is_list(kind) else None
    if inner is not None and arrays.is_text(inner):
        return "holds lists of strings; list their `classes`"
    if inner is not None and pa.types.is_struct(inner):
        return "holds lists of objects; if they are messages, read them with `chat`"
    if kind is not None and pa.types.is_struct(kind):
        return f"holds objects; reach one of their fields, {listed(each.name for each in kind)}, with `from: a.b`"
    return (
        f"holds {kind or 'objects'}, and only numbers, lists of them, features of shape [frames, n] and strings "
        "can be served; give it `dtype: string`, or decode it with a `transform`"
    )


@contextlib.contextmanager
def _about(fields: list[str], chosen: bool = True) -> Iterator[None]:
    subject = f"column {' with '.join(map(repr, fields))}"
    other_remedy = "" if chosen else ". If the job does not need this column, list the others in `columns`"
    try:
        yield
    except RowError as error:
        raise RowError(error.rows, f"{subject} {error.reason}{other_remedy}") from None
    except ColumnError as error:
        raise ColumnError(f"{subject} {error}{other_remedy}") from None
