"""The values of a `dtype: object` column, as they are stored and sent.

A value that JSON can hold is its JSON. Any other starts with TAGGED, and each object in it is `{type: content}`.
Decoding makes only the types listed here, so a file or a server cannot have a trainer run code.
"""

import base64
import datetime
import decimal
import json
import uuid
from collections.abc import Callable, Mapping
from typing import Any

TAGGED = b"!"
MICROSECOND = datetime.timedelta(microseconds=1)

# By tag: the type, how it is written and how it is read. A datetime is a date too, so it comes first.
_TYPES: dict[str, tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "mapping": (Mapping, lambda own: [_tagged(list(item)) for item in own.items()], dict),
    "bytes": (bytes, lambda own: base64.b64encode(own).decode(), base64.b64decode),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "time": (datetime.time, datetime.time.isoformat, datetime.time.fromisoformat),
    "duration": (datetime.timedelta, lambda own: own // MICROSECOND, lambda count: count * MICROSECOND),
    "decimal": (decimal.Decimal, str, decimal.Decimal),
    "uuid": (uuid.UUID, str, uuid.UUID),
}
_dumps = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def encode_object(value: Any) -> bytes:
    """Raises ValueError for what would not come back equal. A mapping with keys other than strings must be no dict."""
    try:
        return _dumps(value).encode()
    except TypeError:
        return TAGGED + _dumps(_tagged(value)).encode()


def decode_object(content: bytes) -> Any:
    text = content.removeprefix(TAGGED).decode()
    return json.loads(text, object_hook=_untagged if content.startswith(TAGGED) else None)


def _tagged(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_tagged, value))
    if getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):  # as pandas has them
        raise ValueError("a time finer than the microseconds that Python holds")
    for tag, (kind, write, _) in _TYPES.items():
        if isinstance(value, kind):
            return {tag: write(value)}
    raise ValueError(f"a value of the type {type(value).__name__}")


def _untagged(tagged: dict[str, Any]) -> Any:
    ((tag, content),) = tagged.items()
    return _TYPES[tag][2](content)
