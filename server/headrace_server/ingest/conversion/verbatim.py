"""Makes a `dtype: object` column, whose values reach the trainer as the file holds them."""

from types import MappingProxyType
from typing import Any

import pyarrow as pa
from pydantic_core import from_json

from headrace._wire.objects import encode_object
from headrace_server.core.columns import Column, ColumnType
from headrace_server.ingest.conversion.arrays import is_list
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.raw_batch import RowError, Values

OBJECTS = ColumnType("object", "uint8")


def object_column(values: Values) -> Column:
    kind = None if isinstance(values, list) or _is_plain(values.type) else values.type
    encoded, errors = [], {}
    for at, value in enumerate(values):
        try:
            value = value if isinstance(values, list) else value.as_py()
            encoded.append(encode_object(value if kind is None else _unwrapped(value, kind)))
            if (size := len(encoded[-1])) > SIZES.max_row_bytes:
                raise ValueError(f"{size:,} bytes, above the limit of {SIZES.max_row_bytes:,}")
        except (ValueError, OverflowError) as error:
            errors[at] = f"holds what cannot be passed on ({str(error)[:200]}); repair it, or remove the row"
    if errors:
        raise RowError(list(errors), next(iter(errors.values())))
    return Column.of_bytes(OBJECTS, encoded)


def _is_plain(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.BaseExtensionType) or pa.types.is_map(kind):
        return False
    return all(_is_plain(kind.field(at).type) for at in range(kind.num_fields))


def _unwrapped(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives a map as a list of pairs, and a value of its JSON type as text."""
    if value is None:
        return None
    if isinstance(kind, pa.BaseExtensionType):
        return from_json(value) if kind.extension_name == "arrow.json" else _unwrapped(value, kind.storage_type)
    if pa.types.is_struct(kind):
        return {key: _unwrapped(own, kind.field(key).type) for key, own in value.items()}
    if pa.types.is_map(kind):
        if pa.types.is_nested(kind.key_type) or len({key for key, _ in value}) < len(value):
            raise ValueError("a map whose keys are nested or repeated")
        mapping = {key: _unwrapped(own, kind.item_type) for key, own in value}
        return mapping if all(isinstance(key, str) for key in mapping) else MappingProxyType(mapping)
    return [_unwrapped(own, kind.value_type) for own in value] if is_list(kind) else value
