"""Files, how much of one is read at a time, and the data roots under which a job may read them."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from headrace.errors import AccessError, DataError, LimitError, UsageError
from headrace_server.ingest.failures import is_transient
from headrace_server.ingest.hub import HUB, without_revision
from headrace_server.ingest.stores import DirEntry, is_url, normalized_url, store_of


@dataclass(slots=True)
class Sizes:
    """No cache key holds these. Tests lower them, so that a small file takes the paths of a huge one."""

    piece_bytes: int = 32 * 2**20  # one task reads about this much of a file,
    batch_bytes: int = 2 * 2**20  # and this much at a time
    # Compressed files are copied into the cache while they wait, so only this much is scanned for each worker.
    scanned_ahead_bytes: int = 512 * 2**20
    trailer_bytes: int = 16 * 2**20  # a footer, or the page indexes and Bloom filters before one
    max_line_bytes: int = 64 * 2**20
    max_row_bytes: int = 256 * 2**20
    max_text_characters: int = 2**25  # a tokenizer needs about a hundred bytes for each
    max_files: int = 1_000_000


SIZES = Sizes()


class StatusChangedError(DataError):
    """Only a file's change time moved, so no writer is at work, and it can be read again at once."""


@dataclass(frozen=True)
class File:
    name: str  # as the job reached it: this gives the order and the format
    location: str  # with links resolved
    size: int
    version: str
    beside: tuple["File", ...] = ()  # the files whose lines are aligned with this one's

    def open(self) -> pa.NativeFile:
        return store_of(self.location).open(self.location)

    def read(self, most: int) -> bytes:
        """The whole of a small file."""
        if self.size > most:
            raise LimitError(f"{self.name} has {self.size:,} bytes, above the limit of {most:,}; is it the right file?")
        with explained(self.name), self.open() as stream:
            return bytes(stream.read())

    def check_unchanged(self) -> None:
        for file in self, *self.beside:
            now = describe_file(file.name, file.location)
            if (now.size, now.version.partition(" ")[0]) != (file.size, file.version.partition(" ")[0]):
                raise DataError(f"{file.name} changed while the job was using it; start again once it is written")
            if now.version != file.version:
                raise StatusChangedError(
                    f"{file.name} keeps being replaced, or given other permissions or links, while it is read; "
                    "stop what does that, and start again"
                )


class Roots:
    """Where a job may read. Without roots that is anywhere, as for a loader with no server."""

    def __init__(self, roots: Sequence[str] | None = None) -> None:
        given = [os.fspath(root).removeprefix("file://") for root in roots or ()]
        folders = [Path(root).expanduser().resolve() for root in given if not is_url(root)]
        urls = [normalized_url(root) for root in given if is_url(root)]
        for url in urls:
            if url != without_revision(url):
                raise UsageError(f"a data root admits every revision, so write {url} as {without_revision(url)}")
        self.is_restricted = roots is not None
        self._prefixes = tuple(f"{root}".rstrip("/") + "/" for root in (*folders, *urls))
        here = Path.cwd()
        self.base = here if not folders or self._holds(str(here)) else folders[0]

    def check(self, location: str) -> None:
        self._admitted(location, location)

    def admitted(self, location: str) -> str:
        """What to open for a location."""
        return self._admitted(location, location) if self.is_restricted else location

    def look_up(self, path: str) -> File | None:
        """The file of just this name, if there is one."""
        entry = self.entry(name := self.absolute(path))
        return describe_file(name, entry.location) if entry and not entry.is_folder else None

    def has(self, path: str) -> bool:
        with contextlib.suppress(AccessError):
            return self.entry(self.absolute(path)) is not None
        return False

    def absolute(self, path: str) -> str:
        path = path.removeprefix("file://")
        if is_url(path):
            return normalized_url(path)
        return str(self.base / (path if self.is_restricted else os.path.expanduser(path)))  # noqa: PTH111

    def _holds(self, real: str) -> bool:
        return not self.is_restricted or f"{without_revision(real)}/".startswith(self._prefixes)

    def admit(self, name: str, real: str) -> None:
        """`real` is the location with its links resolved."""
        if not self._holds(real):
            raise AccessError(f"{name} lies outside the server's data roots; move the data, or add a --data-root")

    def screened(self, folder: str, entries: dict[str, DirEntry]) -> dict[str, DirEntry]:
        """A folder's entries, as far as a job may know them."""
        return entries

    def _admitted(self, name: str, location: str) -> str:
        """The location with its links resolved."""
        try:
            real = store_of(name).resolve(location)
        except OSError:
            raise AccessError(f"{name} leads through a loop of links; write the path without it") from None
        self.admit(name, real)
        return real

    def entry(self, name: str, location: str | None = None) -> DirEntry | None:
        real = self._admitted(name, location or name)
        with explained(name):
            return store_of(name).look_up(real)


def describe_file(name: str, location: str) -> File:
    if not name.isprintable() and name.encode(errors="replace").decode() != name:
        raise DataError(f"the name of {name!a} is not UTF-8; rename the file")
    with explained(name):
        return File(name, location, *store_of(location).describe(location))


@contextlib.contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        remedy = "the bucket, and the server's credentials and endpoint" if is_url(name) else "the path"
        remedy = "the name and the revision, and HF_TOKEN where the data is read" if name.startswith(HUB) else remedy
        if is_url(name) and is_transient(error):
            remedy = "the endpoint and any proxy, or try again later if the store is down or throttling"
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise DataError(f"cannot read {name} ({reason}); check {remedy}") from None
