"""Locks on files, which end with their process."""

import contextlib
import fcntl
import io
import os
from pathlib import Path
from typing import IO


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
