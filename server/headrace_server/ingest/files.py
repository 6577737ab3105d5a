"""Finds a source's files, and keeps every read under the data roots.

A folder is checked before it is listed, so an answer never tells what exists outside the roots.
"""

import contextlib
import fnmatch
import glob
import json
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from headrace.errors import AccessError, DataError, JobError, LimitError
from headrace_server.ingest.ignore_rules import is_hidden, is_ignored
from headrace_server.ingest.stores import OBJECT_SCHEMES, Entry, is_url, store_of

MAX_FILES = 1_000_000
MAX_STATE_BYTES = 64 * 2**20
PARALLEL_REQUESTS = 32

_URL = re.compile(r"(\w+)://([\w.-]+)(?:/(.*))?", re.DOTALL)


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
        with _explained(self.name), self.open() as stream:
            return bytes(stream.read())

    def check_unchanged(self) -> None:
        for file in self, *self.beside:
            now = _describe(file.name, file.location)
            if (now.size, now.version.partition(" ")[0]) != (file.size, file.version.partition(" ")[0]):
                raise DataError(
                    f"{file.name} changed while the job was using it; let the writer finish, and start again"
                )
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
        urls = [_plain_url(root) for root in given if is_url(root)]
        self._prefixes = None if roots is None else tuple(f"{root}".rstrip("/") + "/" for root in (*folders, *urls))
        here = Path.cwd()
        self.base = here if not folders or self._holds(str(here)) else folders[0]

    def check(self, location: str) -> None:
        self._admitted(location, location)

    def look_up(self, path: str) -> File | None:
        """The file of just this name, if there is one."""
        entry = self._entry(name := self._absolute(path))
        return _describe(name, entry.location) if entry and not entry.is_folder else None

    def has(self, path: str) -> bool:
        with contextlib.suppress(AccessError):
            return self._entry(self._absolute(path)) is not None
        return False

    def find(
        self, paths: Sequence[str], ignored: set[str] | None = None, matches: dict[str, list[str]] | None = None
    ) -> list[File]:
        """The files that these paths name, each once, in sorted order.

        Those passed over are added to `clutter`, and the names that each path gave to `matches`.
        """
        ignored = set() if ignored is None else ignored
        found: dict[str, str] = {}
        for path in paths:
            whole, files = self._absolute(path), []
            for name, location in self._matches(whole, ignored):
                files.append(name if is_url(name) else os.path.normpath(name))
                found[files[-1]] = location
                if len(found) > MAX_FILES:
                    raise LimitError(f"{path} names more than the limit of {MAX_FILES:,} files; join the small ones")
            if not files:
                start = f", which is relative and so starts at {self.base}" * _is_relative(path)
                server = " on the server" if start and self._prefixes is not None else ""
                raise DataError(f"no data file was found at {whole}; check the path{start}{server}")
            if matches is not None:
                matches[path] = files
        names = sorted(found)
        if not any(map(is_url, names)):
            return [_describe(name, found[name]) for name in names]
        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return list(pool.map(_describe, names, map(found.__getitem__, names)))

    def _absolute(self, path: str) -> str:
        path = path.removeprefix("file://")
        if is_url(path):
            return _plain_url(path)
        return str(self.base / (os.path.expanduser(path) if self._prefixes is None else path))  # noqa: PTH111

    def _holds(self, real: str) -> bool:
        return self._prefixes is None or f"{real}/".startswith(self._prefixes)

    def _admit(self, name: str, real: str) -> None:
        if not self._holds(real):
            raise AccessError(f"{name} lies outside the server's data roots; move the data, or add a --data-root")

    def _admitted(self, name: str, location: str) -> str:
        """The location with its links resolved."""
        try:
            real = store_of(name).resolve(location)
        except OSError:
            raise AccessError(f"{name} leads through a loop of links; write the path without it") from None
        self._admit(name, real)
        return real

    def _entry(self, name: str, location: str | None = None) -> Entry | None:
        real = self._admitted(name, location or name)
        with _explained(name):
            return store_of(name).look_up(real)

    def _matches(self, whole: str, ignored: set[str]) -> Iterator[tuple[str, str]]:
        parts = whole.split("/")
        # The folder that paths are relative to is no pattern, whatever its name holds.
        fixed = len(self.base.parts) if whole.startswith(f"{self.base}/") else 0
        plain = next((at for at in range(fixed, len(parts)) if glob.has_magic(parts[at])), len(parts))
        start = "/".join(parts[:plain]) or "/"
        if entry := self._entry(start):
            rest = parts[plain:]
            pattern = [part for at, part in enumerate(rest) if not (at and part == rest[at - 1] == "**")]
            yield from self._expand(start, entry, pattern, ignored)

    def _expand(self, name: str, entry: Entry, pattern: list[str], ignored: set[str]) -> Iterator[tuple[str, str]]:
        waiting: list[tuple[str, Entry, list[str], tuple[str, ...]]] = [(name, entry, pattern, ())]
        # Several `**` reach one folder in very many ways.
        walked: set[tuple[str, int]] = set()
        while waiting:
            name, entry, pattern, above = waiting.pop()
            self._admit(name, entry.location)
            if not entry.is_folder:
                if not pattern:
                    yield name, entry.location
            elif entry.location not in above and (name, len(pattern)) not in walked:  # above: a link that leads back
                walked.add((name, len(pattern)))
                name, above = name.rstrip("/"), (*above, entry.location)
                children = self._children(name, entry.location, pattern, ignored)
                waiting += ((f"{name}/{child}", found, rest, above) for child, found, rest in children)

    def _children(
        self, name: str, folder: str, pattern: list[str], ignored: set[str]
    ) -> Iterator[tuple[str, Entry, list[str]]]:
        """What matches in one folder, each with the rest of the pattern."""
        part, *rest = pattern or ["*"]
        if not glob.has_magic(part):
            if entry := self._entry(f"{name}/{part}", f"{folder}/{part}"):
                yield part, entry, rest
            return
        with _explained(name):
            entries = store_of(folder).entries(folder)
        if part in entries:  # a name may itself hold brackets
            yield part, entries[part], rest
        elif part == "**":
            yield from self._children(name, folder, rest, ignored)
            below = [child for child, entry in entries.items() if entry.is_folder and not is_hidden(child)]
            yield from ((child, entries[child], pattern) for child in below if rest)
        else:
            for child in entries if is_hidden(part) else self._data_in(name, entries, whole=not pattern):
                if not _fits(child, part):
                    continue
                if not is_ignored(child, entries[child].is_folder, part):
                    yield child, entries[child], rest
                elif not rest and not entries[child].is_folder:
                    ignored.add(f"{name}/{child}")

    def _data_in(self, name: str, entries: dict[str, Entry], whole: bool) -> list[str]:
        if "_delta_log" in entries and whole:
            raise DataError(f"{name} is a Delta table, whose folder also holds old versions of rows; list its files")
        if "dataset_dict.json" in entries:
            splits = sorted(child for child, entry in entries.items() if entry.is_folder and not is_hidden(child))
            if whole and len(splits) > 1:
                raise DataError(f"{name} holds the splits {', '.join(splits)}; name one, as in {name}/{splits[-1]}")
            return splits
        if "dataset_info.json" in entries and "state.json" in entries:
            # From `datasets.save_to_disk`. Its `map` leaves other Arrow files beside those of the data set.
            return self._saved_files(name, entries)
        return list(entries)

    def _saved_files(self, name: str, entries: dict[str, Entry]) -> list[str]:
        self._admit(state := f"{name}/state.json", location := entries["state.json"].location)
        try:
            listed = json.loads(_describe(state, location).read(MAX_STATE_BYTES))["_data_files"]
            saved = [str(each["filename"]) for each in listed]
        except (ValueError, LookupError, TypeError):
            raise DataError(f"{state} does not list the data set's files; save the data set again") from None
        for missing in sorted(set(saved) - entries.keys()):
            raise DataError(f"{state} lists {missing}, which is missing; copy the whole folder")
        return saved


def _is_relative(path: str) -> bool:
    return not (is_url(path) or path.startswith(("/", "~")))


def _fits(name: str, pattern: str) -> bool:
    """Letter case counts, except in the ending: `*.csv` matches A.CSV."""
    stem, dot, ending = name.rpartition(".")
    return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(stem + dot + ending.lower(), pattern)


def _plain_url(url: str) -> str:
    found = _URL.fullmatch(url)
    scheme = url.partition("://")[0].lower().replace("s3a", "s3").replace("gcs", "gs")
    if scheme not in OBJECT_SCHEMES:
        raise JobError(f"{scheme}:// cannot be read; download the data, or use an s3:// or gs:// URL")
    if not found:
        raise JobError(f"a URL starts with a bucket's name, as in {scheme}://bucket/data, and has no user or port")
    parts = [part for part in (found[3] or "").split("/") if part]
    if {".", ".."} & set(parts):
        raise AccessError(f"{url} has `.` or `..` in its path; write the path out")
    return "/".join([f"{scheme}://{found[2]}", *parts])


def _describe(name: str, location: str) -> File:
    if not name.isprintable() and name.encode(errors="replace").decode() != name:
        raise DataError(f"the name of {name!a} is not UTF-8; rename the file")
    with _explained(name):
        return File(name, location, *store_of(location).describe(location))


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        remedy = "the bucket, and the server's credentials and endpoint" if is_url(name) else "the path"
        reason = error.strerror if isinstance(error, OSError) and error.strerror else error
        raise DataError(f"cannot read {name} ({reason}); check {remedy}") from None
