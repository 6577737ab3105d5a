"""Arrow arrays to columns. No value changes without a word."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace_server.core.arrays import Array
from headrace_server.core.columns import NULL_STRING, Column, ColumnType
from headrace_server.ingest.raw_batch import ColumnError, RowError

STRINGS = ColumnType("string", "uint8")
NULL = "is null; fill it in, or remove the row"
NULL_IN_LIST = "has a null in its list; fill it in, or remove the row"


def is_list(kind: pa.DataType) -> bool:
    views = pa.ListViewType | pa.LargeListViewType
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | views)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def can_serve(kind: pa.DataType) -> bool:
    if is_text(kind):
        return True
    for _ in range(2):
        kind = kind.value_type if is_list(kind) else kind
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind in (pa.bool_(), pa.null())


def unwrapped(array: pa.Array) -> pa.Array:
    """Without the encodings that say nothing about the values."""
    if isinstance(array.type, pa.FixedShapeTensorType) and len(array.type.shape) > 1:
        if len(array.type.shape) > 2 or array.type.permutation not in (None, [0, 1]) or array.null_count:
            raise ColumnError(f"holds tensors of shape {array.type.shape}; store them as [frames, n], with no nulls")
        frames, features = array.type.shape
        values = pa.FixedSizeListArray.from_arrays(array.storage.flatten(), features)
        return pa.FixedSizeListArray.from_arrays(values, frames)
    if isinstance(array, pa.ExtensionArray):
        return unwrapped(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return unwrapped(array.dictionary).take(array.indices)
    if is_list(array.type) and pa.types.is_dictionary(array.type.value_type):
        return array.cast(pa.large_list(array.type.value_type.value_type))
    return array.cast(pa.large_string()) if array.type == pa.string_view() else array


def as_text(array: pa.Array) -> pa.Array:
    try:
        return array.view(pa.string()) if array.type == pa.binary() else array.cast(pa.large_string())
    except pa.ArrowException:
        raise ColumnError(f"holds {array.type}, which has no one spelling as a string; remove its `dtype`") from None


def to_column(array: pa.Array, dtype: str | None) -> Column:
    if is_text(array.type) or (array.type == pa.null() and not dtype):
        return _strings(array)
    refuse_nulls(array)
    if not is_list(array.type):
        return as_dtype(Column(ColumnType("scalar", _served(array.type)), to_numpy(array)), dtype)
    values, lengths, features = array.flatten(), to_numpy(pc.list_value_length(array)), 0
    refuse_nulls(values, lengths)
    if is_list(values.type):
        features, values = _features(values, lengths), values.flatten()
        refuse_nulls(values, lengths * np.int64(features))
    return as_dtype(Column(ColumnType("list", _served(values.type), features), to_numpy(values), lengths), dtype)


def as_dtype(column: Column, dtype: str | None) -> Column:
    """Floats are rounded to a narrower float if the job says so. Any other change of a value is a fault."""
    values, wanted = column.values, np.dtype(dtype or column.type.dtype)
    served = column._replace(type=ColumnType(column.type.kind, wanted.name, column.type.features))
    if values.dtype == wanted or (values.dtype.kind in "iu" and wanted.kind == "i" and np.can_cast(values, wanted)):
        return served
    with np.errstate(all="ignore"):
        cast = values.astype(wanted)
        if values.dtype.kind == wanted.kind == "f":
            changed = np.isinf(cast) & np.isfinite(values)
        else:
            changed = (cast != values) | (cast.astype(values.dtype) != values)
    if len(wrong := np.flatnonzero(changed)):
        sizes = None if column.lengths is None else column.lengths * np.int64(column.type.features or 1)
        remedy = "choose another `dtype`, or correct the value" if dtype else "give the column `dtype: string`"
        raise RowError(rows_of(wrong, sizes), f"holds {values[wrong[0]]}, which is no {wanted.name}; {remedy}")
    return served._replace(values=cast)


def to_numpy(array: pa.Array) -> Array:
    """For an array with no nulls. Arrow's own method imports pandas if it is installed."""
    if array.type == pa.bool_():
        return to_numpy(array.cast(pa.uint8())).view(bool)
    if array.type == pa.null():  # the values of empty lists
        return np.empty(0, np.uint8)
    kind = "f" if pa.types.is_floating(array.type) else "i" if pa.types.is_signed_integer(array.type) else "u"
    dtype = np.dtype(f"{kind}{array.type.byte_width}")
    if not len(array):
        return np.empty(0, dtype)
    return np.frombuffer(array.buffers()[1], dtype, len(array), array.offset * dtype.itemsize)


def rows_of(positions: Array, sizes: Array | None) -> Array:
    """The rows that hold these values, where each row has so many."""
    return positions if sizes is None else np.unique(np.cumsum(sizes).searchsorted(positions, "right"))


def refuse(wrong: pa.Array, reason: Any, sizes: Array | None = None) -> None:
    """The reason may be a function of the first wrong value's position."""
    if len(positions := np.flatnonzero(to_numpy(wrong))):
        raise RowError(rows_of(positions, sizes), reason(int(positions[0])) if callable(reason) else reason)


def refuse_nulls(values: pa.Array, sizes: Array | None = None) -> None:
    """`sizes` is given if these are the values of lists."""
    if values.null_count:
        refuse(values.is_null(), NULL if sizes is None else NULL_IN_LIST, sizes)


def _features(frames: pa.Array, lengths: Array) -> int:
    if not len(widths := to_numpy(pc.list_value_length(frames))):
        return 0
    if widths.min() == widths.max() > 0:
        return int(widths[0])
    found, counts = np.unique(widths[widths > 0], return_counts=True)
    usual = int(found[counts.argmax()]) if len(found) else 1
    wrong = np.flatnonzero(widths != usual)
    raise RowError(
        rows_of(wrong, lengths),
        f"has a frame of {widths[wrong[0]]} values where most have {usual}; store features as [frames, n]",
    )


def _served(kind: pa.DataType) -> str:
    return f"float{kind.bit_width}" if pa.types.is_floating(kind) else "bool" if kind == pa.bool_() else "int64"


def _strings(array: pa.Array) -> Column:
    filled = array.cast(pa.large_binary())
    check_utf8(filled)
    if filled.null_count:
        # From buffers, as Arrow imports pandas to convert any Python value.
        mark = Column(STRINGS, np.frombuffer(NULL_STRING, np.uint8), np.array([len(NULL_STRING)])).to_arrow()
        filled = filled.fill_null(mark[0])
    _, offsets, data = filled.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(filled) + 1, filled.offset * 8)
    values = np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]]
    return Column(STRINGS, values, np.diff(bounds))


def check_utf8(binary: pa.Array) -> None:
    """Parquet's reader does not."""
    try:
        binary.cast(pa.large_string())
    except pa.ArrowInvalid:
        found = [value or b"" for value in binary.to_pylist()]
        wrong = [at for at, value in enumerate(found) if value.decode(errors="replace").encode() != value]
        raise RowError(wrong, "is not UTF-8 text; repair it, or remove the row") from None
