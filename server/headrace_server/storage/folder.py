"""A cache in a folder, which all of a server's machines must see. Its locks are `flock`s."""

import contextlib
import errno
import fcntl
import io
import os
import time
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from headrace.errors import CacheError
from headrace_server.core.counters import Counts
from headrace_server.storage.backend import ABANDONED_SECONDS, CACHE_VERSION, FileStatus, Lock


class Folder:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).expanduser().absolute()
        self.folder = self.root / CACHE_VERSION

    def path(self, kind: str, key: str) -> Path:
        return self.folder / f"{kind}/{key[:2]}/{key}"

    @property
    def is_read_only(self) -> bool:
        return not os.access(self.folder, os.W_OK, effective_ids=True) and os.path.isdir(self.folder)  # noqa: PTH112

    def exists(self) -> bool:
        return self.folder.is_dir()

    def check(self) -> None:
        self.lock("start", shared=False, wait=True).close()

    def read(self, kind: str, key: str) -> bytes | None:
        with self.explained(), contextlib.suppress(FileNotFoundError):
            return self.path(kind, key).read_bytes()
        return None

    def write(self, kind: str, key: str, *parts: Any) -> None:
        path, partial = self.path(kind, key), self.folder / "partial" / uuid.uuid4().hex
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

    def has(self, kind: str, key: str) -> bool:
        return self.path(kind, key).exists()

    def touch(self, kind: str, key: str) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.path(kind, key))

    def remove(self, kind: str, keys: Collection[str], under: Lock | None = None) -> None:
        with self.explained():
            for key in keys:
                self.path(kind, key).unlink(missing_ok=True)

    def write_block(self, name: str, *parts: Any) -> None:
        self.write("blocks", name, *parts)

    def read_block(self, name: str, size: int) -> bytes | None:
        with contextlib.suppress(OSError):
            return self.path("blocks", name).read_bytes()
        return None

    def has_blocks(self, sizes: Mapping[str, int]) -> bool:
        try:
            return all(self.path("blocks", name).stat().st_size == size for name, size in sizes.items())
        except OSError:
            return False

    def lock(self, key: str, shared: bool, wait: bool) -> Lock:
        return self._lock(self.path("locks", key), shared, wait, touch=False)

    def last_pulse(self, key: str) -> object:
        with contextlib.suppress(OSError):
            return self.path("locks", key).stat().st_mtime_ns
        return None

    def pin(self, job_key: str, fingerprint: str) -> Lock:
        return self._lock(self.folder / "pins" / f"{job_key}-{fingerprint}", shared=True, wait=True)

    def pinned(self, job_key: str | None) -> list[str]:
        if self.is_read_only:  # a probe is an exclusive lock
            return []
        live, paths = [], list((self.folder / "pins").glob(f"{job_key or '*'}-*"))
        # Another's probe would look like a pin.
        with self.lock("probing", shared=False, wait=True) if paths else contextlib.nullcontext():
            for path in paths:
                try:
                    self._lock(path, shared=False, wait=False, touch=False).close()
                except BlockingIOError:
                    with contextlib.suppress(FileNotFoundError):  # a prune held it, to remove it
                        live.append((path.stat().st_mtime_ns, path.name.partition("-")[2]))
        return [fingerprint for _, fingerprint in sorted(live, reverse=True)]

    def surely_pinned(self) -> list[str]:
        return self.pinned(None)

    def report(self, counts: Counts) -> None:
        """The system's page cache keeps what is read, and tells nothing."""

    def files(self, kind: str) -> dict[str, FileStatus]:
        with self.explained():
            return _statuses((self.folder / kind).glob("??/*"))

    def size(self) -> int:
        files = (Path(parent, name) for parent, _, names in os.walk(self.folder) for name in names)
        return sum(own.size for file in files for own in _statuses([file]).values())

    def remove_leftovers(self, dry_run: bool) -> int:
        with self.explained():
            return self._remove_leftovers(dry_run)

    def _remove_leftovers(self, dry_run: bool) -> int:
        partial = _statuses((self.folder / "partial").glob("*"))
        abandoned = {name: own for name, own in partial.items() if own.changed < time.time() - ABANDONED_SECONDS}
        if not dry_run:
            for name in abandoned:
                (self.folder / "partial" / name).unlink(missing_ok=True)
            for path in [*(self.folder / "locks").glob("??/*"), *(self.folder / "pins").glob("*")]:
                with contextlib.suppress(BlockingIOError), self._lock(path, shared=False, wait=False, touch=False):
                    path.unlink()
        return sum(own.size for own in abandoned.values())

    def _lock(self, path: Path, shared: bool, wait: bool, touch: bool = True) -> Lock:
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


def lock_file(path: Path, shared: bool, wait: bool, touch: bool) -> Lock:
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


def lock_as_reader(path: Path, wait: bool) -> Lock:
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
        return _LockFile(Path(os.devnull), "rb", is_lock=False)


class _LockFile(io.FileIO):
    """A forked child shares the lock, and would keep it after its owner closed the file. So the owner unlocks."""

    def __init__(self, path: Path, mode: str, is_lock: bool = True) -> None:
        self._owner = os.getpid() if is_lock else None
        super().__init__(path, mode)

    def pulse(self) -> None:
        os.utime(self.fileno())

    def confirm(self) -> None:
        """It does not expire."""

    def close(self) -> None:
        if not self.closed and self._owner == os.getpid():
            with contextlib.suppress(OSError):
                fcntl.flock(self, fcntl.LOCK_UN)
        super().close()
