"""Names for stored records. A key hashes the names of a dataclass's fields, so renaming one changes a stored format."""

import dataclasses
import functools
import json
from typing import Any

import xxhash


def key_of(*parts: Any) -> str:
    """A name for whatever these values decide. They may be dataclasses or anything that JSON holds."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts, default=_fields_of).encode())


def _fields_of(record: Any) -> dict[str, Any]:
    """Fields at an empty default are left out, so a release that adds one still finds what is in the cache."""
    empty = _empty_defaults(type(record))  # type: ignore[arg-type]
    own = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: value for name, value in own.items() if name not in empty or value != empty[name]}


@functools.cache
def _empty_defaults(kind: Any) -> dict[str, Any]:
    factories = {field.name: field.default_factory for field in dataclasses.fields(kind)}
    made = {name: factory() for name, factory in factories.items() if factory is not dataclasses.MISSING}
    defaults = {field.name: field.default for field in dataclasses.fields(kind)} | made
    return {name: default for name, default in defaults.items() if not default}
