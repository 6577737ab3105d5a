"""Where files live: on disk, or in object storage, which is reached with this process's own credentials."""

import abc
import contextlib
import errno
import functools
import os
import re
import stat
from collections.abc import Iterator
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from headrace.errors import AccessError, DataError, JobError
from headrace.job import memory
from headrace_server.ingest import hub
from headrace_server.storage.s3 import access

# Each read of an object is one request.
READ_AHEAD_BYTES = 8 * 2**20
# Their pauses double, and come to 13 seconds in all.
S3_RETRIES = 9

_URL = re.compile(r"([\w+.-]+)://([\w.-]+)(?:/(.*))?", re.DOTALL)


class DirEntry(NamedTuple):
    location: str  # with links resolved
    is_folder: bool


class Store(Protocol):
    """Files under one scheme of URLs. To add a store, write a class with these methods, and add a line to STORES.

    If pyarrow has a filesystem for it, extend `_ArrowStore`. A location is an absolute path, or `scheme://bucket/path`.
    Threads share a store. It raises OSError for a failure, and the caller checks the data roots and words the error.
    """

    def resolve(self, location: str) -> str:
        """The location with its links resolved. This is what must lie under a data root."""

    def look_up(self, location: str) -> DirEntry | None:
        """None if there is neither a file nor a folder."""

    def entries(self, folder: str) -> dict[str, DirEntry]:
        """What lies directly in a folder, by name."""

    def describe(self, location: str) -> tuple[int, str]:
        """A file's size, and a version that changes whenever its content does.

        What follows a space in the version may also change while the content stays.
        """

    def open(self, location: str) -> pa.NativeFile:
        """For random access. `pa.PythonFile` wraps any file that can seek."""


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("/")


def store_of(location: str) -> Store:
    return STORES[location.partition("://")[0]] if is_url(location) else _Disk()


def has_become_link(location: str) -> bool:
    """Of a location that was resolved. Its end was never checked against the roots, so no error may tell of it."""
    return not is_url(location) and os.path.realpath(location) != location


def normalized_url(url: str) -> str:
    found = _URL.fullmatch(url)
    scheme = url.partition("://")[0].lower()
    scheme = {"s3a": "s3", "gcs": "gs"}.get(scheme, scheme)
    if scheme not in STORES:
        known = " or ".join(f"{each}://" for each in STORES if each != "memory")
        raise JobError(f"{scheme}:// cannot be read; download the data, or use an {known} URL")
    if not found:
        raise JobError(f"a URL starts with a bucket's name, as in {scheme}://bucket/data, and has no user or port")
    parts = [part for part in (found[3] or "").split("/") if part]
    if {".", ".."} & set(parts):
        raise AccessError(f"{url} has `.` or `..` in its path; write the path out")
    return "/".join([f"{scheme}://{found[2]}", *parts])


class _Disk:
    def resolve(self, location: str) -> str:
        # The kernel resolves a path that exists in a tenth of the time, which counts for each row of audio.
        with contextlib.suppress(OSError, AttributeError):
            descriptor = os.open(location, os.O_PATH)
            try:
                if (real := os.readlink(f"/proc/self/fd/{descriptor}")).startswith("/"):  # noqa: PTH115
                    return real
            finally:
                os.close(descriptor)
        # At a loop of links `realpath` gives up, and leaves the links after it as they are.
        if (real := os.path.realpath(location)) != location and os.path.realpath(real) != real:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        return real

    def look_up(self, location: str) -> DirEntry | None:
        try:
            return DirEntry(location, stat.S_ISDIR(os.stat(location).st_mode))  # noqa: PTH116 (a Path costs more)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, folder: str) -> dict[str, DirEntry]:
        with os.scandir(folder) as found:
            paths = ((each, self.resolve(each.path) if each.is_symlink() else each.path) for each in found)
            return {each.name: DirEntry(path, _may_be_folder(each)) for each, path in paths}

    def describe(self, location: str) -> tuple[int, str]:
        status = os.stat(location)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{location} is a pipe or a device, which cannot be read twice; save its content to a file")
        # `cp -p`, rsync and tar set the modification time, but nothing can set the change time. NFS gives all its
        # clients the same one. The inode's number is left out, as FUSE mounts make theirs up.
        return status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}"

    def open(self, location: str) -> pa.NativeFile:
        return pa.OSFile(location)


def _may_be_folder(entry: os.DirEntry[str]) -> bool:
    """Why a link cannot be followed is told only once its end is known to lie under the data roots."""
    try:
        return entry.is_dir()
    except OSError:
        return True


class _ArrowStore(abc.ABC):
    @abc.abstractmethod
    def connect(self, bucket: str) -> Any:
        """A pyarrow filesystem that reaches the bucket."""

    def resolve(self, location: str) -> str:
        return location

    def look_up(self, location: str) -> DirEntry | None:
        with self._reached(location) as (system, path):
            kind = system.get_file_info(path).type.name
        return None if kind == "NotFound" else DirEntry(location, kind == "Directory")

    def entries(self, folder: str) -> dict[str, DirEntry]:
        from pyarrow.fs import FileSelector

        with self._reached(folder) as (system, path):
            found = system.get_file_info(FileSelector(path))
        return {each.base_name: DirEntry(f"{folder}/{each.base_name}", not each.is_file) for each in found}

    def describe(self, location: str) -> tuple[int, str]:
        # A listing gives only the time of change, in whole seconds.
        with self.open(location) as file:
            metadata = {key.lower(): value for key, value in file.metadata().items()}
            size, etag = file.size(), metadata.get("etag", b"").decode()
        with self._reached(location) as (system, path):
            return size, etag or str(system.get_file_info(path).mtime_ns)

    def open(self, location: str) -> pa.NativeFile:
        with self._reached(location) as (system, path):
            return system.open_input_file(path)

    @contextlib.contextmanager
    def _reached(self, url: str) -> Iterator[tuple[Any, str]]:
        path = url.partition("://")[2]
        try:
            yield _connection(self, path.partition("/")[0], access.settings(), os.getpid()), path
        except OSError as error:
            if not isinstance(error, FileNotFoundError):  # the region may be a guess, made during an outage
                _connection.cache_clear()
            raise


@functools.lru_cache(64)
def _connection(store: _ArrowStore, bucket: str, settings: tuple[tuple[str, str], ...], process: int) -> Any:
    """It is made again when the settings change, and after a fork."""
    return store.connect(bucket)


class _Gcs(_ArrowStore):
    def connect(self, bucket: str) -> Any:
        from pyarrow import fs

        return fs.GcsFileSystem()

    def entries(self, folder: str) -> dict[str, DirEntry]:
        """Arrow lists only the folders that have a marker object, which most lack. So all below is listed."""
        from pyarrow.fs import FileSelector

        with self._reached(folder) as (system, path):
            found, is_folder = system.get_file_info(FileSelector(path, recursive=True)), dict[str, bool]()
        for each in found:
            name, below, _ = each.path.removeprefix(path).removeprefix("/").partition("/")
            is_folder[name] = is_folder.get(name) or bool(below) or not each.is_file
        return {name: DirEntry(f"{folder}/{name}", own) for name, own in is_folder.items() if name}


class _S3(_ArrowStore):
    def connect(self, bucket: str) -> Any:
        from pyarrow import fs

        endpoint, region = access.endpoint(), access.region_of(bucket)
        return fs.S3FileSystem(
            endpoint_override=endpoint,
            region=region,
            proxy_options=access.proxy_for(endpoint or f"https://{bucket}.s3.{region}.amazonaws.com"),
            connect_timeout=10,
            request_timeout=60,
            # The standard strategy has a quota of retries, which Arrow never refills.
            retry_strategy=fs.AwsDefaultS3RetryStrategy(max_attempts=S3_RETRIES),
        )


class _Hub:
    def resolve(self, location: str) -> str:
        return location

    def look_up(self, location: str) -> DirEntry | None:
        hub.HubPath.of(location)
        with contextlib.suppress(FileNotFoundError), hub.as_os_errors():
            return DirEntry(location, hub.file_system().info(location)["type"] == "directory")
        return None

    def entries(self, folder: str) -> dict[str, DirEntry]:
        with hub.as_os_errors():
            kinds = {each["name"].rpartition("/")[2]: each["type"] for each in hub.file_system().ls(folder)}
        return {name: DirEntry(f"{folder}/{name}", kind == "directory") for name, kind in kinds.items()}

    def describe(self, location: str) -> tuple[int, str]:
        with hub.as_os_errors():
            found = hub.file_system().info(location)
        return found["size"], found["blob_id"]

    def open(self, location: str) -> pa.NativeFile:
        return pa.PythonFile(hub.HubFile(location), "r")


class _Memory:
    """What a job holds as objects. Their URLs already tell their content."""

    def resolve(self, location: str) -> str:
        return location

    def look_up(self, location: str) -> DirEntry | None:
        key, _, name = location.removeprefix(memory.MEMORY).partition("/")
        folder = memory.folders.get(key, memory.Folder())
        return DirEntry(location, not name) if (name in folder if name else folder) else None

    def entries(self, folder: str) -> dict[str, DirEntry]:
        return {}

    def describe(self, location: str) -> tuple[int, str]:
        return held_at(location).size, ""

    def open(self, location: str) -> pa.NativeFile:
        return pa.BufferReader(held_at(location).content)


def held_at(location: str) -> memory.File:
    key, _, name = location.removeprefix(memory.MEMORY).partition("/")
    if name not in (folder := memory.folders.get(key, memory.Folder())):
        raise DataError(f"{location} is not in this process's memory; make the job again from its objects")
    return folder[name]


STORES: dict[str, Store] = {"s3": _S3(), "gs": _Gcs(), "hf": _Hub(), "memory": _Memory()}
