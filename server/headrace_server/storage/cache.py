"""What all jobs and all server machines share: a folder, or a prefix in S3.

Every file appears whole or not at all, and carries a checksum, so a crash or a full disk leaves the cache valid.
A process that may only read it saves no records, as they can be worked out again, and is refused when it needs a block.
"""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import xxhash
from pydantic import TypeAdapter, ValidationError

from headrace.errors import CacheError, UsageError
from headrace_server.core.counters import Counts
from headrace_server.core.tasks import TaskRunner
from headrace_server.storage.backend import Backend, FileStatus, Lock
from headrace_server.storage.folder import Folder
from headrace_server.storage.s3.bucket import Bucket
from headrace_server.storage.s3.client import stop_waiting
from headrace_server.storage.s3.local import LocalCache

SEAL_BYTES = 32
# Held shared while a job is opened, and alone by a prune, which would take blocks that are not pinned yet.
OPENING = "opening"

Record = TypeVar("Record")
Location = str | os.PathLike[str]


def default_root() -> Location:
    return os.environ.get("HEADRACE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "headrace"


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _backend_at(root: str, local_folder: Location | None, local_size: int | None) -> Backend:
    if local_size is not None and not local_folder:
        raise UsageError("--local-cache-size is the size of a folder; name that with --local-cache")
    if "://" in root and not root.startswith("/"):
        return Bucket(root, LocalCache(local_folder, local_size) if local_folder else None)
    if local_folder:
        raise UsageError("--local-cache keeps what is read from S3; give --cache s3://bucket/prefix, or leave it out")
    return Folder(root)


class Cache:
    def __init__(
        self, root: Location | None = None, local_folder: Location | None = None, local_size: int | None = None
    ) -> None:
        """With a `root` in S3, each machine keeps up to `local_size` bytes of what it reads in `local_folder`."""
        self.backend = _backend_at(os.fspath(root or default_root()), local_folder, local_size)
        self.root = self.backend.root
        if root is None and not self.is_folder:  # no server has checked it, and a mistake would look like an outage
            self.check()

    @property
    def is_folder(self) -> bool:
        return isinstance(self.backend, Folder)

    @property
    def folder(self) -> Path:
        assert isinstance(self.backend, Folder)
        return self.backend.folder

    def path(self, kind: str, key: str) -> Path:
        """Only `storage` may rely on a record being a file."""
        assert isinstance(self.backend, Folder)
        return self.backend.path(kind, key)

    @property
    def is_read_only(self) -> bool:
        return self.backend.is_read_only

    def check(self) -> None:
        """Refuses at once a place that cannot hold a cache. Other calls wait for a store that does not answer."""
        self.backend.check()

    def stop_waiting(self) -> None:
        """For a process that is ending, which an outage of S3 must not hold up."""
        if not self.is_folder:
            stop_waiting()

    def check_writable(self, consequence: str) -> None:
        if self.is_read_only:
            raise CacheError(
                f"the cache at {self.root} is read-only, so {consequence}; do this as a user who may write to it"
            )

    def save_bytes(self, kind: str, key: str, content: bytes) -> None:
        if not (self.is_read_only and self.load_bytes(kind, key) == content):
            self.backend.write(kind, key, xxhash.xxh3_128_hexdigest(content).encode(), content)

    def load_bytes(self, kind: str, key: str) -> bytes | None:
        """None if it is missing or damaged: either way it is made again."""
        sealed = self.backend.read(kind, key) or b""
        content = sealed[SEAL_BYTES:]
        return content if sealed[:SEAL_BYTES] == xxhash.xxh3_128_hexdigest(content).encode() else None

    def save(self, kind: str, key: str, record: Any) -> None:
        if not self.is_read_only:
            self.save_bytes(kind, key, _adapter(type(record)).dump_json(record))  # type: ignore[arg-type]

    def load(self, kind: str, key: str, schema: type[Record]) -> Record | None:
        """None also if another version wrote it in a form that this one cannot read."""
        content = self.load_bytes(kind, key)
        try:
            record: Record | None = None if content is None else _adapter(schema).validate_json(content)  # type: ignore[arg-type]
        except ValidationError:
            return None
        return record

    def has(self, kind: str, key: str) -> bool:
        return self.backend.has(kind, key)

    def touch(self, kind: str, key: str) -> None:
        """Notes a use, for pruning by age."""
        self.backend.touch(kind, key)

    def remove(self, kind: str, key: str) -> None:
        self.backend.remove(kind, [key])

    def lock(self, key: str, shared: bool = False, wait: bool = True) -> Lock:
        """Locks until it is closed or the process ends. Without `wait`, it raises BlockingIOError."""
        return self.backend.lock(key, shared, wait)

    @contextlib.contextmanager
    def holding(self, key: str, runner: TaskRunner, shared: bool = False) -> Iterator[None]:
        """A lock for long work. Its holder keeps touching it, so that those who wait can tell it is not frozen."""
        touched, lock, pause = object(), None, 0.02
        while lock is None:
            try:
                lock = self.lock(key, shared, wait=False)
            except BlockingIOError:
                before, touched = touched, self.backend.last_pulse(key)
                runner.announce("waiting for another process that is using the cache", blocked=touched == before)
                time.sleep(pause := min(1.1 * pause, 0.25))
        with lock:
            if not shared and not self.is_read_only:
                runner.on_pulse = lock.pulse
            try:
                yield
            finally:
                runner.on_pulse = lambda: None
            lock.confirm()

    def pin(self, job_key: str, fingerprint: str) -> Lock:
        """Marks a run as live until the pin is closed: later ranks join it, and no prune takes its blocks."""
        return self.backend.pin(job_key, fingerprint)

    def pinned(self, job_key: str | None = None) -> list[str]:
        """The fingerprints of live runs, the most recently opened first."""
        return self.backend.pinned(job_key)

    def files(self, kind: str) -> dict[str, FileStatus]:
        """All of one kind, by key."""
        return self.backend.files(kind)

    def size(self) -> int:
        return self.backend.size()

    def remove_leftovers(self, dry_run: bool) -> int:
        """Removes what dead processes left behind, and gives its size."""
        return self.backend.remove_leftovers(dry_run)

    def report(self, counts: Counts) -> None:
        """Adds what this process has read and kept since the last report. It does no I/O."""
        self.backend.report(counts)
