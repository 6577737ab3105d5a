"""Between Python's values, as JSON and the tokenizers have them, and Arrow's."""

import json
from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from headrace_server.ingest.conversion import arrays
from headrace_server.ingest.raw_batch import ColumnError, RowError, Values, brief
from headrace_server.ingest.tokenizing.messages import parse_json

_NAMES = {str: "text", int: "a number", float: "a number", bool: "true or false", dict: "an object"}
_SCALARS = {_NAMES[kind] for kind in (str, int, bool)}
_HUGE = "an integer too large to be exact"


def to_arrow(values: list[Any], as_text: bool) -> tuple[pa.Array | None, bool]:
    """The array, or None for objects that have no common type; and whether numbers were spelt out as text."""
    try:
        return pa.array(values), False
    except (pa.ArrowException, OverflowError):
        shapes = [_shape(value) for value in values]
    if all(shape in _SCALARS or shape in (None, _HUGE) for shape in shapes):
        spelt = [value if value is None or isinstance(value, str) else json.dumps(value) for value in values]
        return pa.array(spelt, pa.large_string()), not as_text
    usual = Counter(shape for shape in shapes if shape).most_common(1)[0][0]
    if _NAMES[dict] in usual:
        return None, False
    wrong = [at for at, shape in enumerate(shapes) if shape and (shape != usual or "mixed" in shape or _HUGE in shape)]
    # An empty list fits any list.
    wrong = [at for at in wrong if values[at] != [] or not usual.startswith("a list")] or list(range(len(values)))
    others = "" if shapes[wrong[0]] == usual else f", where most rows hold {usual}"
    raise RowError(wrong, f"holds {shapes[wrong[0]]}, {brief(values[wrong[0]])}{others}; correct it")


def _shape(value: Any, depth: int = 0) -> str | None:
    if isinstance(value, list):
        inner = {_shape(each, depth + 1) for each in value} - {None} if depth < 3 else set()
        if _HUGE in inner or _NAMES[dict] in inner:
            inner &= {_HUGE, _NAMES[dict]}
        return "a list of mixed values" if len(inner) > 1 else f"a list, each {inner.pop() if inner else _NAMES[int]}"
    return _HUGE if type(value) is int and abs(value) > 2**53 else _NAMES.get(type(value))


def python_values(values: Values) -> list[Any]:
    """A struct has every field of any row, so those that are null are taken for absent."""
    if isinstance(values, list):
        return values
    try:
        return [_as_written(value, values.type) for value in values.to_pylist()]
    except UnicodeDecodeError:
        wrong = [at for at in range(len(values)) if not _decodes(values[at])]
        raise RowError(wrong, "is not UTF-8 text; repair it, or remove the row") from None


def _decodes(scalar: pa.Scalar) -> bool:
    try:
        scalar.as_py()
    except UnicodeDecodeError:
        return False
    return True


def _as_written(value: Any, kind: pa.DataType) -> Any:
    if value is None or not (kind.num_fields or isinstance(kind, pa.BaseExtensionType)):
        return value
    if isinstance(kind, pa.BaseExtensionType):
        return parse_json(value) if kind.extension_name == "arrow.json" else _as_written(value, kind.storage_type)
    if pa.types.is_struct(kind):
        return {key: _as_written(own, kind.field(key).type) for key, own in value.items() if own is not None}
    if pa.types.is_map(kind):
        return {key: _as_written(own, kind.item_type) for key, own in value}
    return [_as_written(own, kind.value_type) for own in value] if arrays.is_list(kind) else value


def count_filled(values: Values | None) -> int:
    """The rows in which a field, which may hold anything, is neither null nor an empty text."""
    if values is None or isinstance(values, list):
        return sum(value is not None and value != "" for value in values or ())
    is_text = values.type in (pa.string(), pa.large_string())
    return int(pc.binary_length(values).cast(pa.bool_()).true_count if is_text else len(values) - values.null_count)


def texts(values: Values) -> list[str]:
    """An integer has one spelling. Any other number has lost the way it was typed."""
    if not isinstance(values, list):
        values = arrays.unwrapped(values)
        if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type) or arrays.is_text(values.type):
            arrays.check_utf8(values := values.cast(pa.large_binary()))
            values = values.view(pa.large_string())
        elif not pa.types.is_integer(values.type) and values.type != pa.null():
            raise ColumnError(f"holds {values.type}, and `text` needs strings; name another field, or use `chat`")
        values = values.to_pylist()
    found: list[Any] = values
    if set(map(type, found)) == {str}:
        return found
    if wrong := [at for at, value in enumerate(found) if type(value) not in (str, int)]:
        first = found[wrong[0]]
        remedy = (
            "use `chat` for messages, and a.b for a field" if isinstance(first, list | dict) else "put it in quotes"
        )
        raise RowError(wrong, arrays.NULL if first is None else f"holds {brief(first)}, which is no string; {remedy}")
    return list(map(str, found))
