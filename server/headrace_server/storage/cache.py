"""A folder that all jobs and all server machines share.

Every file appears whole or not at all, and carries a checksum, so a crash or a full disk leaves the cache valid.
A process that may only read it saves no records, as they can be worked out again, and is refused when it needs a block.
"""

import contextlib
import errno
import fcntl
import functools
import io
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import xxhash
from pydantic import TypeAdapter, ValidationError

from headrace.errors import CacheError
from headrace_server.core.tasks import TaskRunner

CACHE_VERSION = "v1"
SEAL_BYTES = 32
# Held shared while a job is opened, and alone by a prune, which would take blocks that are not pinned yet.
OPENING = "opening"
# A file is written in seconds. One that is still unfinished after this long was left by a process that died.
ABANDONED_SECONDS = 600

Record = TypeVar("Record")


class FileStatus(NamedTuple):
    size: int
    changed: float


def default_root() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("HEADRACE_CACHE") or home / "headrace")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


class Cache:
    def __init__(self, root: str | os.PathLike[str] | None = None) -> None:
        self.root = Path(root or default_root()).expanduser().absolute()
        self.folder = self.root / CACHE_VERSION

    def path(self, kind: str, key: str) -> Path:
        """Only `storage` may rely on a record being a file."""
        return self.folder / f"{kind}/{key[:2]}/{key}"

    @property
    def is_read_only(self) -> bool:
        return not os.access(self.folder, os.W_OK, effective_ids=True) and os.path.isdir(self.folder)  # noqa: PTH112

    def check_writable(self, consequence: str) -> None:
        if self.is_read_only:
            raise CacheError(
                f"the cache at {self.root} is read-only, so {consequence}; do this as a user who may write to it"
            )

    def write(self, path: Path, *parts: Any) -> None:
        partial = self.folder / "partial" / uuid.uuid4().hex
        try:
            with self.explained():
                for folder in (partial.parent, path.parent):
                    folder.mkdir(parents=True, exist_ok=True)
                with partial.open("wb") as file:
                    file.writelines(parts)
                partial.replace(path)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()

    def save_bytes(self, kind: str, key: str, content: bytes) -> None:
        if not (self.is_read_only and self.load_bytes(kind, key) == content):
            self.write(self.path(kind, key), xxhash.xxh3_128_hexdigest(content).encode(), content)

    def load_bytes(self, kind: str, key: str) -> bytes | None:
        """None if it is missing or damaged: either way it is made again."""
        with self.explained(), contextlib.suppress(FileNotFoundError):
            sealed = self.path(kind, key).read_bytes()
            if sealed[:SEAL_BYTES] == xxhash.xxh3_128_hexdigest(content := sealed[SEAL_BYTES:]).encode():
                return content
        return None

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
        return self.path(kind, key).exists()

    def touch(self, kind: str, key: str) -> None:
        """Notes a use, for pruning by age."""
        with contextlib.suppress(OSError):
            os.utime(self.path(kind, key))

    def remove(self, kind: str, key: str) -> None:
        with self.explained():
            self.path(kind, key).unlink(missing_ok=True)

    def lock(self, key: str, shared: bool = False, wait: bool = True) -> IO[bytes]:
        """Locks until the file is closed or the process ends. Without `wait`, it raises BlockingIOError."""
        return self._lock(self.path("locks", key), shared, wait, touch=False)

    @contextlib.contextmanager
    def holding(self, key: str, runner: TaskRunner, shared: bool = False) -> Iterator[None]:
        """A lock for long work. Its holder keeps touching it, so that those who wait can tell it is not frozen."""
        touched, lock = 0, None
        while lock is None:
            try:
                lock = self.lock(key, shared, wait=False)
            except BlockingIOError:
                with contextlib.suppress(OSError):
                    before, touched = touched, self.path("locks", key).stat().st_mtime_ns
                    runner.announce("waiting for another process that is using the cache", blocked=touched == before)
                time.sleep(0.02)
        with lock:
            if not shared and not self.is_read_only:
                runner.on_pulse = lambda: os.utime(lock.fileno())
            try:
                yield
            finally:
                runner.on_pulse = lambda: None

    def pin(self, job_key: str, fingerprint: str) -> IO[bytes]:
        """Marks a run as live until the file is closed: later ranks join it, and no prune takes its blocks."""
        return self._lock(self.folder / "pins" / f"{job_key}-{fingerprint}", shared=True, wait=True)

    def pinned(self, job_key: str = "*") -> list[str]:
        """The fingerprints of live runs, the most recently opened first."""
        if self.is_read_only:  # a probe is an exclusive lock
            return []
        live, paths = [], list((self.folder / "pins").glob(f"{job_key}-*"))
        with self.lock("probing") if paths else contextlib.nullcontext():  # another's probe would look like a pin
            for path in paths:
                try:
                    self._lock(path, shared=False, wait=False, touch=False).close()
                except BlockingIOError:
                    with contextlib.suppress(FileNotFoundError):  # a prune held it, to remove it
                        live.append((path.stat().st_mtime_ns, path.name.partition("-")[2]))
        return [fingerprint for _, fingerprint in sorted(live, reverse=True)]

    def files(self, kind: str) -> dict[str, FileStatus]:
        """All of one kind, by key."""
        return _statuses((self.folder / kind).glob("??/*"))

    def size(self) -> int:
        files = (Path(parent, name) for parent, _, names in os.walk(self.folder) for name in names)
        return sum(own.size for file in files for own in _statuses([file]).values())

    def remove_leftovers(self, dry_run: bool) -> int:
        """Removes what dead processes left behind, and gives its size."""
        partial = _statuses((self.folder / "partial").glob("*"))
        abandoned = {name: own for name, own in partial.items() if own.changed < time.time() - ABANDONED_SECONDS}
        if not dry_run:
            for name in abandoned:
                (self.folder / "partial" / name).unlink(missing_ok=True)
            for path in [*(self.folder / "locks").glob("??/*"), *(self.folder / "pins").glob("*")]:
                with contextlib.suppress(BlockingIOError), self._lock(path, shared=False, wait=False, touch=False):
                    path.unlink()
        return sum(own.size for own in abandoned.values())

    def _lock(self, path: Path, shared: bool, wait: bool, touch: bool = True) -> IO[bytes]:
        with self.explained():
            return lock_as_reader(path, wait) if self.is_read_only else lock_file(path, shared, wait, touch)

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except BlockingIOError:
            raise
        except OSError as error:
            raise CacheError(
                f"cannot use the cache at {self.root} ({error.strerror or error}); {self._remedy(error)}, "
                "or choose another folder with --cache or HEADRACE_CACHE"
            ) from None

    def _remedy(self, error: OSError) -> str:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return "free space with `headrace cache prune`"
        if error.errno not in (errno.EROFS, errno.EACCES, errno.EPERM):
            return "check the folder and its disk"
        if error.filename and os.path.isfile(error.filename) and not os.access(error.filename, os.R_OK):  # noqa: PTH113
            return f"let this user read {error.filename}"
        return (
            "it is read-only for this user and lacks what the job needs, so first run `headrace plan` on the job "
            "as a user who may write to it"
        )


def _statuses(paths: Iterable[Path]) -> dict[str, FileStatus]:
    found = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # a listing takes no lock
            status = os.lstat(path)
            found[path.name] = FileStatus(status.st_size, status.st_mtime)
    return found


def lock_file(path: Path, shared: bool, wait: bool, touch: bool) -> IO[bytes]:
    """Locks until the result is closed. Without `wait`, it raises BlockingIOError."""
    while True:
        with contextlib.ExitStack() as on_failure:
            path.parent.mkdir(parents=True, exist_ok=True)
            file = on_failure.enter_context(_LockFile(path, "wb+" if touch else "ab+"))
            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
            # A prune may have removed the file meanwhile, and nobody would see a lock on that.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                    on_failure.pop_all()
                    return file


def lock_as_reader(path: Path, wait: bool) -> IO[bytes]:
    """A reader cannot make a lock's file, and NFS gives it only shared locks. Those still keep writers out."""
    try:
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(_LockFile(path, "rb"))
            fcntl.flock(file, fcntl.LOCK_SH | (0 if wait else fcntl.LOCK_NB))
            on_failure.pop_all()
            return file
    except BlockingIOError:
        raise
    except OSError:
        return io.BytesIO()


class _LockFile(io.FileIO):
    """A forked child shares the lock, and would keep it after its owner closed the file. So the owner unlocks."""

    def __init__(self, path: Path, mode: str) -> None:
        self._owner = os.getpid()
        super().__init__(path, mode)

    def close(self) -> None:
        if not self.closed and self._owner == os.getpid():
            with contextlib.suppress(OSError):
                fcntl.flock(self, fcntl.LOCK_UN)
        super().close()
