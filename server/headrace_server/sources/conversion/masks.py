"""Masks are made from lengths, so a stored one must say nothing more."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from headrace_server.sources.conversion import arrays
from headrace_server.sources.rows import ColumnError, Rows, Values
from headrace_server.storage.columns import Column

_SPELT_ZERO = re.compile(r"[\[\s,](0(\.0*)?|[Ff]alse)[\]\s,]")


def drop_masks(columns: dict[str, Column]) -> None:
    for ids in [name for name in columns if name.endswith("input_ids")]:
        name = ids.removesuffix("input_ids") + "attention_mask"
        if (mask := columns.pop(name, None)) and mask.type.kind == "list" and not mask.values.all():
            raise _padded(name)


def check_masks(rows: Rows, names: Iterable[str]) -> None:
    """The job need not have named these fields, so they may be absent or hold anything."""
    for name in names:
        if (values := rows.get(name)) is not None and _has_zeros(values):
            raise _padded(name)


def _has_zeros(values: Values) -> bool:
    if not isinstance(values, list):
        array = arrays.unwrapped(values)
        if arrays.is_list(array.type):
            flat = array.flatten()
            is_numeric = pa.types.is_integer(flat.type) or pa.types.is_floating(flat.type) or flat.type == pa.bool_()
            flat = flat.cast(pa.float32()) if flat.type == pa.float16() else flat
            return is_numeric and not pc.all(flat.cast(pa.bool_()), min_count=0).as_py()
        values = array.to_pylist() if arrays.is_text(array.type) else []
    return any(
        0 in own if isinstance(own, list) else isinstance(own, str) and _SPELT_ZERO.search(own) for own in values
    )


def _padded(name: str) -> ColumnError:
    return ColumnError(f"column {name!r} has zeros, so the rows are already padded; store them without padding")
