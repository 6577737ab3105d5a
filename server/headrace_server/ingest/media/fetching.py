"""Reads the bytes that a row refers to, and tells a missing file from storage that fails.

Only the first may count as a broken row: a retry, here or on another feeder, must give the same batch.
"""

import contextlib
import errno
import functools
import io
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import pyarrow as pa

from headrace.errors import DataError, JobError
from headrace.job.memory import MEMORY
from headrace_server.core.row_process import untimed
from headrace_server.ingest.failures import RETRY_SECONDS, is_transient
from headrace_server.ingest.files import SIZES, File, Roots, explained
from headrace_server.ingest.media.references import COPIED, BrokenFileError, Place, Reference, digest_of
from headrace_server.ingest.stores import has_become_link, is_url, store_of

Result = TypeVar("Result")

# Of a larger file only a part may be wanted, so it is read as the decoder asks, this much at a time.
WHOLE_BYTES, REMOTE_BYTES, LOCAL_BYTES = 4 * 2**20, 2**18, 2**14
_ABSENT = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG


def location_of(path: str, holder: File, roots: Roots) -> str:
    """A relative path starts in the folder of the file that holds the row, or for rows in memory where the job does."""
    path = path.removeprefix("file://")
    if not (is_url(path) or path.startswith("/") or holder.name.startswith(MEMORY)):
        folder = holder.name.rpartition("/")[0]
        if is_url(folder):
            scheme, _, inner = folder.partition("://")
            bucket, _, inner = inner.partition("/")
            path = f"{scheme}://{bucket}{os.path.normpath(f'/{inner}/{path}')}"
        else:
            path = f"{folder}/{path}"
    if path.startswith("/"):
        return path
    try:
        if path.lower().startswith(MEMORY):
            raise JobError(f"{MEMORY} cannot be read; name a file")
        return roots.absolute(path)
    except JobError as error:
        raise BrokenFileError(str(error)) from None


def version_of(path: str, holder: File, roots: Roots) -> tuple[int, str] | None:
    """What changes with a file's content, or None if there is no such file."""
    try:
        real = roots.admitted(location_of(path, holder, roots))
        return _patiently(real, holder, lambda: store_of(real).describe(real) if is_url(real) else _status(real))
    except BrokenFileError:
        return None


def check_any_exists(locations: list[str], holder: File, roots: Roots) -> None:
    """A machine that lacks the disk or the bucket of the files would take each row for a broken one."""
    if not any(version_of(location, holder, roots) for location in locations):
        raise DataError(
            f"{locations[0]} and the other files that were tried when the job was opened are all gone; "
            "check that their disk is mounted on every machine, or restore them"
        )


def is_remote(reference: Reference, holder: File) -> bool:
    path = reference.path or ""
    location = path if path.startswith("/") or is_url(path) else holder.location
    return is_url(location) and not location.startswith((MEMORY, "file://"))


def copied_place(reference: Reference, place: bytes, holder: File, roots: Roots) -> bytes:
    """A place that holds the bytes themselves, if they are there and few enough to be read whole."""
    with contextlib.suppress(BrokenFileError), opened(reference, place, holder, roots) as stream:
        if isinstance(stream, io.BytesIO):
            return COPIED + stream.getvalue()
    return place


def content_of(reference: Reference, place: bytes, holder: File, roots: Roots) -> bytes:
    with opened(reference, place, holder, roots, SIZES.max_row_bytes) as stream:
        if not isinstance(stream, io.BytesIO):
            raise BrokenFileError(f"it has more than the limit of {SIZES.max_row_bytes:,} bytes; split or shrink it")
        return stream.getvalue()


@contextlib.contextmanager
def opened(
    reference: Reference, place: bytes, holder: File, roots: Roots, whole_bytes: int = WHOLE_BYTES
) -> Iterator[IO[bytes]]:
    """`place` is the stored one, and `holder` the file that holds the row."""
    if reference.path is None or place.startswith(COPIED):
        yield io.BytesIO(place[1:] if place.startswith(COPIED) else _embedded(reference, Place.decode(place), holder))
        return
    real = roots.admitted(location_of(reference.path, holder, roots))
    if isinstance(file := _patiently(real, holder, lambda: _read_or_open(real, whole_bytes)), bytes):
        yield io.BytesIO(file)
        return
    with file:
        raw = _Ranges(file.size(), lambda count, start: _patiently(real, holder, lambda: file.read_at(count, start)))
        try:
            yield io.BufferedReader(raw, REMOTE_BYTES if is_url(real) else LOCAL_BYTES)
        finally:
            if raw.failure:
                raise raw.failure


class _Ranges(io.RawIOBase):
    """Keeps a failure for later, as a decoder would take it for the end of the file."""

    def __init__(self, size: int, read_at: Callable[[int, int], bytes]) -> None:
        self._size, self._read_at, self._position = size, read_at, 0
        self.failure: Exception | None = None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, into: Any) -> int:
        if self.failure or (count := min(len(into), self._size - self._position)) <= 0:
            return 0
        try:
            content = self._read_at(count, self._position)
        except Exception as error:
            self.failure = error
            return 0
        into[: len(content)] = content
        self._position += len(content)
        return len(content)


def _status(location: str) -> tuple[int, str]:
    status = os.stat(location)  # noqa: PTH116
    if not stat.S_ISREG(status.st_mode):
        raise BrokenFileError("it is a folder, a pipe or a device; name a file")
    return status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}"


def _read_or_open(location: str, whole_bytes: int) -> Any:
    """The content of a file of up to so many bytes, and else the open file."""
    # The status comes first, as opening a pipe would wait for ever.
    if not is_url(location) and _status(location)[0] <= whole_bytes:
        with io.FileIO(location) as small:
            return small.readall()
    file = store_of(location).open(location)
    if (size := file.size()) > whole_bytes:
        return file
    with file:
        return file.read_at(size, 0) if size else b""


def _embedded(reference: Reference, place: Place, holder: File) -> bytes:
    def read() -> bytes:
        if is_url(holder.location):
            return bytes(_kept_open(holder, os.getpid()).read_at(place.size, place.start))
        with holder.open() as file:
            return bytes(file.read_at(place.size, place.start))

    content = b""
    with contextlib.suppress(BrokenFileError, OSError, pa.ArrowException):
        content = _patiently(holder.location, holder, read)
        if place.codec:
            decoded = pa.decompress(_framed(content, place), place.decoded_size, place.codec)
            content = decoded[place.skip : place.skip + place.length].to_pybytes()
    if digest_of(content) != reference.digest:
        raise _changed(holder)
    return content


def _changed(holder: File) -> DataError:
    return DataError(f"{holder.name} changed while the job was reading it in place; restore it, or start a new run")


def _framed(content: bytes, place: Place) -> bytes:
    """A Snappy stream starts with its decoded size, which a part from its middle lacks."""
    if place.codec != "snappy":
        return content
    count = max(1, -(-place.decoded_size.bit_length() // 7))
    return bytes(place.decoded_size >> 7 * at & 0x7F | 0x80 * (at < count - 1) for at in range(count)) + content


@functools.lru_cache(4096)
def _kept_open(holder: File, process: int) -> pa.NativeFile:
    """Opening an object costs a request. The run's own files were checked against its roots."""
    return holder.open()


def _patiently(location: str, holder: File, action: Callable[[], Result]) -> Result:
    """Waits out an outage. Raises BrokenFileError only if the file is absent."""
    with untimed():
        for seconds in (*RETRY_SECONDS, None):
            try:
                return action()
            except (OSError, pa.ArrowException) as error:
                if has_become_link(holder.location):
                    raise _changed(holder) from None
                if isinstance(error, FileNotFoundError) or getattr(error, "errno", None) in _ABSENT:
                    _check_reachable(holder)
                    raise BrokenFileError(f"there is no file {location}; restore it, or correct the path") from None
                if seconds is None or not is_transient(error):
                    with explained(location):
                        raise
            time.sleep(seconds or 0)
    raise AssertionError


def _check_reachable(holder: File) -> None:
    """Where a disk is not mounted, every file seems absent."""
    with explained(holder.name):
        if store_of(holder.location).look_up(holder.location) is None:
            raise FileNotFoundError(errno.ENOENT, "it is gone, and so are the files that it names")
