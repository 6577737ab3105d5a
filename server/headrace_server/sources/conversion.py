"""Turns a file's Arrow arrays into the columns of a block, and refuses what would be served wrongly."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace_server.arrays import Array
from headrace_server.sources.recipe import Recipe
from headrace_server.storage.columns import NULL_STRING, Column, ColumnType


class RowError(Exception):
    """A fault in one row of a batch. Whoever knows the file and the batch's place in it makes it a DataError."""

    def __init__(self, row: int, column: str, reason: str) -> None:
        super().__init__(row, column, reason)
        self.row, self.column, self.reason = row, column, reason


def convert(batch: pa.RecordBatch, recipe: Recipe) -> tuple[dict[str, Column], list[str]]:
    """The columns, and the fields that were left out because nobody asked for them and they cannot be served."""
    columns, left_out = {}, []
    if recipe.columns is None:
        for name, array in zip(batch.schema.names, batch.columns):
            if _can_serve(array.type):
                columns[name] = _column(name, array, None)
            else:
                left_out.append(name)
    else:
        columns = {name: _column(name, batch[each.field], each.dtype) for name, each in recipe.columns.items()}
    return _without_masks(columns), left_out


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _is_number(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))


def _is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _can_serve(kind: pa.DataType) -> bool:
    return _is_number(kind.value_type) if _is_list(kind) else _is_number(kind) or _is_text(kind)


def _column(name: str, array: pa.Array, dtype: str | None) -> Column:
    if not _can_serve(array.type):
        raise RowError(0, name, f"holds {array.type}, and only numbers, lists of them and strings can be served")
    if _is_text(array.type):
        return _strings(array)
    if array.null_count:
        raise RowError(pc.index(array.is_null(), True).as_py(), name, "is null; fill it in, or remove the row")
    if not _is_list(array.type):
        return Column(ColumnType("scalar", dtype or _served(array.type)), _numbers(array, dtype))
    values, lengths = array.flatten(), _numbers(pc.list_value_length(array), None)
    if values.null_count:
        row = int(np.cumsum(lengths).searchsorted(pc.index(values.is_null(), True).as_py(), "right"))
        raise RowError(row, name, "has a null in its list; fill it in, or remove the row")
    return Column(ColumnType("list", dtype or _served(values.type)), _numbers(values, dtype), lengths)


def _served(kind: pa.DataType) -> str:
    return "int64" if pa.types.is_integer(kind) else "bool" if kind == pa.bool_() else f"float{kind.bit_width}"


def _numbers(array: pa.Array, dtype: str | None) -> Array:
    if dtype or array.type == pa.uint64():
        array = array.cast(pa.from_numpy_dtype(np.dtype(dtype or "int64")))
    if array.type == pa.bool_():
        return _numbers(array.cast(pa.uint8()), None).view(bool)
    # Not `to_numpy`, which imports pandas if it is installed.
    return np.from_dlpack(array) if len(array) else np.empty(0, array.type.to_pandas_dtype())


def _strings(array: pa.Array) -> Column:
    filled = array.cast(pa.large_binary())
    if filled.null_count:
        filled = filled.fill_null(NULL_STRING)
    _, offsets, data = filled.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(filled) + 1, filled.offset * 8)
    values = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    return Column(ColumnType("string", "uint8"), values, np.diff(bounds))


def _without_masks(columns: dict[str, Column]) -> dict[str, Column]:
    """Masks are made from lengths, so a stored one must say nothing more."""
    for ids in [name for name in columns if name.endswith("input_ids")]:
        name = ids.removesuffix("input_ids") + "attention_mask"
        if (mask := columns.pop(name, None)) and mask.lengths is not None and not mask.values.all():
            row = int(np.cumsum(mask.lengths).searchsorted(np.argmin(mask.values != 0), "right"))
            raise RowError(row, name, "has zeros, so the rows are already padded; store them without padding")
    return columns
