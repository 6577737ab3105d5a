"""Stored masks. An attention mask must say no more than the lengths do, and a loss mask decides the labels."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace._wire.protocol import IGNORED_LABEL
from headrace.job.roles import ATTENTION_MASK, beside, is_ids
from headrace_server.core.columns import Column, ColumnType
from headrace_server.ingest.conversion import arrays
from headrace_server.ingest.raw_batch import ColumnError, RawBatch, RowError, Values

_SPELT_ZERO = re.compile(r"[\[\s,](0(\.0*)?|[Ff]alse)[\]\s,]")


def drop_masks(columns: dict[str, Column]) -> None:
    for name in [beside(ids, ATTENTION_MASK) for ids in columns if is_ids(ids)]:
        if (mask := columns.pop(name, None)) and mask.type.kind == "list" and not mask.values.all():
            raise _padded(name)


def is_stored(mask: Values | None) -> bool:
    """A typed column counts even where all its rows are null, so that it does not matter how the file is cut."""
    return mask is not None and (
        any(own is not None for own in mask) if isinstance(mask, list) else mask.type != pa.null()
    )


def count_unlike(labels: Column, ids: Column) -> int:
    """The rows in which a label is neither ignored nor the id at its place."""
    if labels.lengths is None or labels.values.shape != ids.values.shape:
        return 0
    differs = (labels.values != ids.values) & (labels.values != np.int16(IGNORED_LABEL))
    return len(arrays.rows_of(np.flatnonzero(differs), labels.lengths))


def masked_labels(labels: Column, mask: Column | None) -> Column:
    if mask is None or mask.lengths is None or labels.lengths is None or mask.type.features or labels.type.features:
        raise ColumnError("must hold a 0 or a 1 for each token; correct it, or give the ids `train_on: all`")
    if len(wrong := np.flatnonzero(mask.lengths != labels.lengths)):
        counts = f"{mask.lengths[wrong[0]]} values for {labels.lengths[wrong[0]]} tokens"
        raise RowError(wrong, f"has {counts}; correct it, or give the ids `train_on: all`")
    if len(wrong := np.flatnonzero((mask.values != 0) & (mask.values != 1))):
        raise RowError(arrays.rows_of(wrong, mask.lengths), f"holds {mask.values[wrong[0]]}; write 0 or 1")
    values = np.where(mask.values, labels.values.astype(np.int64, copy=False), IGNORED_LABEL)
    return Column(ColumnType("list", "int64"), values, labels.lengths)


def check_masks(rows: RawBatch, names: Iterable[str]) -> None:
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
