"""Finds a source's files, and keeps every read under the data roots.

A folder is checked before it is listed, so an answer never tells what exists outside the roots.
"""

import fnmatch
import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from headrace.errors import AccessError, DataError, LimitError

MAX_FILES = 1_000_000


@dataclass(frozen=True)
class File:
    name: str  # as the job reached it: this gives the order and the format
    location: str  # with links resolved
    size: int
    version: str

    def open(self) -> pa.NativeFile:
        return pa.OSFile(self.location)

    def check_unchanged(self) -> None:
        if _describe(Path(self.name), Path(self.location)) != self:
            raise DataError(f"{self.name} changed while the job was using it; let the writer finish, and start again")


class Roots:
    """Where a job may read. Without roots that is anywhere, as for a loader with no server."""

    def __init__(self, roots: Sequence[str] | None = None) -> None:
        self.folders = None if roots is None else [Path(root).expanduser().resolve() for root in roots]
        here = Path.cwd()
        self.base = here if not self.folders or self._holds(here) else self.folders[0]

    def check(self, location: str) -> None:
        self.resolve(Path(location))

    def resolve(self, path: Path) -> Path:
        real = Path(os.path.realpath(path))
        if not self._holds(real):
            raise AccessError(f"{path} lies outside the server's data roots; move the data, or add a --data-root")
        return real

    def find(self, paths: Sequence[str]) -> list[File]:
        """The files that these paths name, each once, in sorted order."""
        found: dict[str, File] = {}
        for path in paths:
            whole = self.base / (os.path.expanduser(path) if self.folders is None else path)  # noqa: PTH111
            files = 0
            for files, match in enumerate(self._matches(whole), 1):
                file = _describe(match, self.resolve(match))
                found.setdefault(file.name, file)
                if len(found) > MAX_FILES:
                    raise LimitError(f"{path} names more than the limit of {MAX_FILES:,} files; join the small ones")
            if not files:
                raise DataError(f"no data file was found at {whole}; check the path")
        return [found[name] for name in sorted(found)]

    def _holds(self, real: Path) -> bool:
        return self.folders is None or any(real.is_relative_to(folder) for folder in self.folders)

    def _matches(self, path: Path) -> Iterator[Path]:
        plain = next((number for number, part in enumerate(path.parts) if glob.has_magic(part)), len(path.parts))
        start = Path(*path.parts[:plain])
        self.resolve(start)
        try:
            yield from self._expand(start, path.parts[plain:], ())
        except OSError as error:
            raise DataError(f"cannot read {error.filename} ({error.strerror}); check the path") from None

    def _expand(self, path: Path, pattern: tuple[str, ...], above: tuple[Path, ...]) -> Iterator[Path]:
        real = self.resolve(path)
        if not real.is_dir():
            if not pattern and (above or real.exists()):
                yield path
            return
        if real in above:  # a link back to a folder that is being walked
            return
        part, rest = (pattern[0], pattern[1:]) if pattern else ("*", ())
        if part == "**":
            yield from self._expand(path, rest, above)
            part, rest = "*", pattern
        if not glob.has_magic(part) or os.path.lexists(real / part):  # a name may itself hold brackets
            names = [part] if os.path.lexists(real / part) else []
        else:
            names = [name for name in fnmatch.filter(os.listdir(real), part) if not _is_clutter(name)]  # noqa: PTH208
        for name in names:
            yield from self._expand(path / name, rest, (*above, real))


def _is_clutter(name: str) -> bool:
    return name.startswith((".", "_")) or name.lower().startswith(("readme", "license"))


def _describe(name: Path, real: Path) -> File:
    try:
        status = real.stat()
    except OSError as error:
        raise DataError(f"cannot read {name} ({error.strerror}); check the path") from None
    if not real.is_file():
        raise DataError(f"{name} is a pipe or a device, which cannot be read twice; save its content to a file")
    return File(os.path.normpath(name), str(real), status.st_size, str(status.st_mtime_ns))
