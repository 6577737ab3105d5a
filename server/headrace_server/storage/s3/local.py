"""What a machine has read from S3, in one file that its processes share.

The file is a ring: new pages overwrite the oldest. So it cannot outgrow its size, there are no partial files, and
nothing has to be scanned or deleted. Before the pages lie a header and a second ring, of extents, which says where
each run of pages went. Writers take turns. Readers take no lock, as they check every page, and whatever a crash, a
race or a full disk leaves behind is just a miss.
"""

import contextlib
import errno
import fcntl
import functools
import os
import secrets
import struct
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from headrace.errors import CacheError, UsageError
from headrace_server.core.arrays import Array, Ints
from headrace_server.storage.s3.client import tally
from headrace_server.storage.s3.extents import EXTENT, Extents
from headrace_server.storage.s3.pages import PAGE, SEALED, checksums_in, checksums_of, hashes_of, runs_of

DEFAULT_SIZE, SMALLEST_SIZE = 20 * 10**9, 10**5
FILE_NAME = "pages-1"
# A frozen process may hold the lock. Its pages are not worth waiting for.
LOCK_SECONDS = 0.5
_HEADER = struct.Struct("<6q")


class _Header(NamedTuple):
    serial: int  # new whenever the file is laid out anew
    slots: int  # of either ring
    pages: int = 0  # ever written, which is the next one's position
    extents: int = 0
    filled: int = 0  # slots that have held a page
    full_disk: int = 0  # 1 if the ring turned early, the last time

    @property
    def pages_at(self) -> int:
        return PAGE + self.slots * EXTENT.itemsize

    @property
    def file_size(self) -> int:
        return self.pages_at + self.filled * SEALED


class LocalCache:
    """It can be sent to another machine, where it stands for that machine's folder."""

    def __init__(self, folder: str | os.PathLike[str], size: int | None = None) -> None:
        self.folder, self.size = os.fspath(folder), DEFAULT_SIZE if size is None else size
        if not self.folder.startswith("~"):
            self.folder = str(Path(folder).absolute())
        if self.size < SMALLEST_SIZE:
            raise UsageError(f"a local cache of {self.size:,} bytes would hold next to nothing; give a size like 20GB")

    @property
    def ring(self) -> "Ring":
        return _ring(self.folder, self.size, os.getpid())


@functools.lru_cache(16)
def _ring(folder: str, size: int, process: int) -> "Ring":
    return Ring(Path(folder).expanduser() / FILE_NAME, size)


class Ring:
    def __init__(self, path: Path, size: int) -> None:
        self._path = path
        # The folder itself and the file system's notes on the file take room too.
        self._slots = (size - size // 500 - 4 * PAGE) // (SEALED + EXTENT.itemsize)
        self._header, self._has_written, self._is_failing = _Header(0, 0), False, False
        self._extents = Extents()
        self._lock = threading.Lock()

    @property
    def bytes(self) -> int:
        """As this process last saw it."""
        return self._header.file_size if self._header.filled else 0

    @property
    def capacity(self) -> int:
        header = self._header
        return 0 if self._is_failing else (header.filled if header.full_disk else self._slots) * PAGE

    def check(self) -> None:
        """A full disk only slows a run. A folder that cannot be used at all is a mistake."""
        try:
            with self._opened(create=True):
                pass
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                reason = f"cannot use the local cache {self._path.parent} ({error.strerror})"
                raise CacheError(f"{reason}; choose another folder with --local-cache") from None

    def read(self, ids: Ints, salts: Ints, into: Array) -> Array:
        """Which of these pages were found, and are sound."""
        found = np.zeros(len(ids), bool)
        with contextlib.suppress(OSError), self._opened(create=False) as file:
            header, extents = self._catch_up(file)
            if header.slots > self._slots:  # left from a larger size; the write that follows a miss shrinks it
                return found
            positions = extents.positions_of(ids)
            held = np.flatnonzero(positions >= max(0, header.pages - header.slots))
            slots = positions[held] % max(1, header.slots)
            rows, places, hashes = held.tolist(), (header.pages_at + slots * SEALED).tolist(), list[int]()
            for first, stop in runs_of(held, slots):
                # What a short read leaves in the buffer fails the check, unless it is this very page.
                os.preadv(file, [(run := into[rows[first] : rows[first] + stop - first]).data], places[first])
                hashes += hashes_of(run)  # while the run is in the CPU's cache
            found[held] = checksums_in(into)[held] == checksums_of(hashes, salts[held])
        return found

    def write(self, ids: Ints, pages: Array) -> None:
        try:
            with self._opened(create=True) as file:
                if _take_turn(file):
                    try:
                        self._append(file, ids, pages)
                    finally:
                        fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may share the descriptor
            self._is_failing = False
        except OSError as error:
            self._is_failing = not self._header.filled or error.errno not in (errno.ENOSPC, errno.EDQUOT)
            reason = f"cannot write to the local cache {self._path.parent} ({error.strerror})"
            tally.fault("local_cache_failed_writes", f"{reason}, so more is read from S3")

    def _append(self, file: int, ids: Ints, pages: Array) -> None:
        header = _header_of(file)
        # Where servers disagree on the size, the smallest wins.
        if not header or header.slots > self._slots or (header.slots != self._slots and not self._has_written):
            os.ftruncate(file, 0)
            header = _save(file, _Header(secrets.randbits(62) + 1, self._slots))
        self._has_written = True
        ids, pages = ids[: header.slots], pages[: header.slots]
        while len(ids):
            slot = header.pages % header.slots
            count = min(len(ids), header.slots - slot)
            try:
                count = os.pwrite(file, pages[:count].data, header.pages_at + slot * SEALED) // SEALED
                if not count:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
                runs = np.array(runs_of(ids[:count]))
                extents = np.stack([ids[runs[:, 0]], runs[:, 1] - runs[:, 0], header.pages + runs[:, 0]], axis=1)
                at = header.extents % header.slots
                os.pwrite(file, extents[: header.slots - at].tobytes(), PAGE + at * EXTENT.itemsize)
                os.pwrite(file, extents[header.slots - at :].tobytes(), PAGE)
            except OSError:
                # The ring turns here, and goes on in the room that the disk has given it.
                _save(file, header._replace(pages=header.pages + -slot % header.slots, full_disk=1))
                raise
            tally.add("local_cache_evicted_bytes", max(0, min(count, header.filled - slot)) * SEALED)
            header = header._replace(
                pages=header.pages + count,
                extents=header.extents + len(extents),
                filled=max(header.filled, slot + count),
                full_disk=header.full_disk * (slot + count <= header.filled < header.slots),
            )
            _save(file, header)
            ids, pages = ids[count:], pages[count:]
        self._catch_up(file)

    def _catch_up(self, file: int) -> tuple[_Header, Extents]:
        """Learns of the extents that were written since this process last looked."""
        with self._lock:
            known, header = self._header, _header_of(file) or _Header(0, 0)
            if header.serial != known.serial or header.extents < known.extents:
                known, self._extents = _Header(0, 0), Extents()
            if count := min(header.extents - known.extents, header.slots):
                at = (header.extents - count) % header.slots
                content = os.pread(file, min(count, header.slots - at) * EXTENT.itemsize, PAGE + at * EXTENT.itemsize)
                content += os.pread(file, max(0, at + count - header.slots) * EXTENT.itemsize, PAGE)
                new = np.frombuffer(content, EXTENT, len(content) // EXTENT.itemsize)
                self._extents = self._extents.with_more(new, range(header.pages - header.slots, header.pages))
            self._header = header
            return header, self._extents

    @contextlib.contextmanager
    def _opened(self, create: bool) -> Iterator[int]:
        """For each use, so that threads lock each other out, and a file that was removed gives its room back."""
        if create:
            self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        file = os.open(self._path, os.O_NOFOLLOW | (os.O_RDWR | os.O_CREAT if create else os.O_RDONLY), 0o600)
        try:
            yield file
        finally:
            os.close(file)


def _header_of(file: int) -> _Header | None:
    content = os.pread(file, 2 * _HEADER.size, 0)
    fields = content[: _HEADER.size]
    if len(content) < 2 * _HEADER.size or content != 2 * fields:  # two copies that differ were torn or damaged
        return None
    header = _Header(*_HEADER.unpack(fields))
    return header if header.slots > 0 and min(header) >= 0 else None


def _save(file: int, header: _Header) -> _Header:
    os.pwrite(file, 2 * _HEADER.pack(*header), 0)
    return header


def _take_turn(file: int) -> bool:
    end = time.monotonic() + LOCK_SECONDS
    while time.monotonic() < end:
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        time.sleep(0.002)
    return False
