"""Where files live: on disk, or in object storage, which is reached with this process's own credentials."""

import errno
import functools
import os
import stat
from typing import Any, NamedTuple, Protocol

import pyarrow as pa

from headrace.errors import DataError

OBJECT_SCHEMES = ("s3", "gs")
# Each read of an object is one request.
READ_AHEAD_BYTES = 8 * 2**20


class Entry(NamedTuple):
    location: str  # with links resolved
    is_folder: bool


class Store(Protocol):
    """Any method may raise OSError."""

    def resolve(self, location: str) -> str: ...

    def look_up(self, location: str) -> Entry | None: ...

    def entries(self, folder: str) -> dict[str, Entry]:
        """By name."""

    def describe(self, location: str) -> tuple[int, str]:
        """A file's size, and a version that changes whenever its content does.

        What follows a space in the version may also change while the content stays.
        """

    def open(self, location: str) -> pa.NativeFile: ...


def is_url(location: str) -> bool:
    return "://" in location and not location.startswith("/")


def store_of(location: str) -> Store:
    return _Objects() if is_url(location) else _Disk()


class _Disk:
    def resolve(self, location: str) -> str:
        # At a loop of links `realpath` gives up, and leaves the links after it as they are.
        if (real := os.path.realpath(location)) != location and os.path.realpath(real) != real:
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP))
        return real

    def look_up(self, location: str) -> Entry | None:
        try:
            return Entry(location, stat.S_ISDIR(os.stat(location).st_mode))  # noqa: PTH116 (a Path costs more)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, folder: str) -> dict[str, Entry]:
        with os.scandir(folder) as found:
            return {
                each.name: Entry(self.resolve(each.path) if each.is_symlink() else each.path, each.is_dir())
                for each in found
            }

    def describe(self, location: str) -> tuple[int, str]:
        status = os.stat(location)  # noqa: PTH116
        if not stat.S_ISREG(status.st_mode):
            raise DataError(f"{location} is a pipe or a device, which cannot be read twice; save its content to a file")
        # `cp -p`, rsync and tar set the modification time, but nothing can set the change time. NFS gives all its
        # clients the same one. The inode's number is left out, as FUSE mounts make theirs up.
        return status.st_size, f"{status.st_mtime_ns} {status.st_ctime_ns}"

    def open(self, location: str) -> pa.NativeFile:
        return pa.OSFile(location)


class _Objects:
    def resolve(self, location: str) -> str:
        return location

    def look_up(self, location: str) -> Entry | None:
        system, path = _reach(location)
        kind = system.get_file_info(path).type.name
        return None if kind == "NotFound" else Entry(location, kind == "Directory")

    def entries(self, folder: str) -> dict[str, Entry]:
        from pyarrow.fs import FileSelector

        system, path = _reach(folder)
        found = system.get_file_info(FileSelector(path))
        return {each.base_name: Entry(f"{folder}/{each.base_name}", not each.is_file) for each in found}

    def describe(self, location: str) -> tuple[int, str]:
        # A listing gives only the time of change, in whole seconds.
        with self.open(location) as file:
            metadata = {key.lower(): value for key, value in file.metadata().items()}
            return file.size(), metadata.get("etag", b"").decode()

    def open(self, location: str) -> pa.NativeFile:
        system, path = _reach(location)
        return system.open_input_file(path)


def _reach(url: str) -> tuple[Any, str]:
    scheme, _, path = url.partition("://")
    settings = tuple(sorted(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_"))))
    return _filesystem(scheme, path.partition("/")[0], settings, os.getpid()), path


@functools.lru_cache(64)
def _filesystem(scheme: str, bucket: str, settings: tuple[tuple[str, str], ...], process: int) -> Any:
    from pyarrow import fs

    if scheme == "gs":
        return fs.GcsFileSystem()
    given = dict(settings)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    # Only Amazon's own service is asked where a bucket is, and only if nobody said.
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region,
        connect_timeout=10,
        request_timeout=60,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=4),
    )
