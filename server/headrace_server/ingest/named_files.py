"""Notes the files that rows name, as a transform may open them, and its results are stale once they change.

What it really opens cannot be seen, as decoders do that in C. So a field counts if most of its values are files here.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from headrace.errors import DataError
from headrace_server.ingest.files import File
from headrace_server.ingest.media.references import AUDIO_ENDINGS
from headrace_server.ingest.raw_batch import RawBatch, Values
from headrace_server.ingest.stores import store_of

SAMPLED_ROWS = 8
# It begins a remark whose files were found. Only a server's users get that, or they would learn which files exist.
FOUND = "\x00"
_PATH = re.compile(r"[^\n\0\ud800-\udfff]{1,1024}\.[A-Za-z]\w{0,7}")
_MEDIA_PATH = re.compile(rf".*\.({AUDIO_ENDINGS}|jpe?g|png|webp|tiff?|mp4|np[yz])", re.I)

Versions = dict[str, str]  # by location; empty for a file that is absent


def versions_of_named(rows: RawBatch, holder: File) -> tuple[Versions, dict[str, int]]:
    """Also gives remarks on the fields whose files cannot be found, as in object storage."""
    folders = dict.fromkeys([*[Path(holder.name).parent] * holder.name.startswith("/"), Path.cwd()])
    versions, remarks = Versions(), dict[str, int]()
    for name, values in rows.fields.items():
        sample = list(_paths_in(values, -(-len(rows) // SAMPLED_ROWS)))
        used = [folder for folder in folders if sample and 2 * _count_files(folder, sample) >= len(sample)]
        locations = {str(folder / path) for folder in used for path in _paths_in(values, 1)}
        versions |= {location: _version(location) for location in sorted(locations)}
        if any(map(_MEDIA_PATH.fullmatch, sample)):
            remark = (
                f"if the transform reads the files in {name!r}, the cache may keep what it made of them, also once "
                "they are replaced; to read them as they are served, use an `audio` or `file` column and `process`"
            )
            remarks[FOUND * bool(used) + remark] = len(rows)
    return versions, remarks


def are_unchanged(versions: Versions) -> bool:
    return all(_version(location) == version for location, version in versions.items())


def _paths_in(values: Values, step: int) -> Iterator[str]:
    """What looks like a path, at any depth of every so many rows."""
    if isinstance(values, list):
        return _paths(values[::step])
    if isinstance(values, pa.StructArray):  # its other fields may be large, or more than Python can hold
        return (path for inner in values.flatten() for path in _paths_in(inner, step))
    found = []
    for at in range(0, len(values), step) if "string" in str(values.type) else ():
        with contextlib.suppress(ValueError, OverflowError, KeyError):
            found.append(values[at].as_py())
    return _paths(found)


def _paths(value: Any) -> Iterator[str]:
    if isinstance(value, str) and _PATH.fullmatch(value):
        yield value.removeprefix("file://")
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            if isinstance(inner, str | dict | list):
                yield from _paths(inner)


def _count_files(folder: Path, paths: list[str]) -> int:
    return sum(bool(_version(str(folder / path))) for path in paths)


def _version(location: str) -> str:
    try:
        return str(store_of(location).describe(location))
    except (OSError, ValueError, DataError):
        return ""
