"""What a cache needs of the place where it is kept."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from typing_extensions import Self

from headrace_server.core.counters import Counts

CACHE_VERSION = "v1"
# A file is written in seconds. One that is still unfinished after this long was left by a process that died.
ABANDONED_SECONDS = 600


class FileStatus(NamedTuple):
    size: int
    changed: float  # by this machine's clock


class Lock(Protocol):
    """It is held until it is closed, or until its process ends."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: Any) -> None: ...

    def close(self) -> None: ...

    def pulse(self) -> None:
        """Lets those who wait see that the holder is not frozen."""

    def confirm(self) -> None:
        """Raises StaleRunError if another process may have had the lock meanwhile."""


class Backend(Protocol):
    """Files of several kinds, by key. Each appears whole or not at all. A failure is raised as CacheError."""

    @property
    def root(self) -> Path | str: ...

    @property
    def is_read_only(self) -> bool: ...

    def exists(self) -> bool: ...

    def check(self) -> None:
        """Refuses at once a place that cannot hold a cache."""

    def read(self, kind: str, key: str) -> bytes | None: ...

    def write(self, kind: str, key: str, *parts: Any) -> None: ...

    def has(self, kind: str, key: str) -> bool: ...

    def touch(self, kind: str, key: str) -> None: ...

    def remove(self, kind: str, keys: Collection[str], under: Lock | None = None) -> None:
        """It stops if the lock `under` is lost."""

    def files(self, kind: str) -> dict[str, FileStatus]: ...

    def size(self) -> int: ...

    def write_block(self, name: str, *parts: Any) -> None: ...

    def read_block(self, name: str, size: int) -> bytes | None:
        """None if it is missing. Damage shows as other bytes."""

    def has_blocks(self, sizes: Mapping[str, int]) -> bool: ...

    def lock(self, key: str, shared: bool, wait: bool) -> Lock:
        """Without `wait`, it raises BlockingIOError."""

    def last_pulse(self, key: str) -> object:
        """Something that changes with each pulse of the lock's holder."""

    def pin(self, job_key: str, fingerprint: str) -> Lock: ...

    def pinned(self, job_key: str | None) -> list[str]: ...

    def surely_pinned(self) -> list[str]:
        """For a prune. It gives runs that were cut off from the cache the time to show that they are live."""

    def remove_leftovers(self, dry_run: bool) -> int: ...

    def report(self, counts: Counts) -> None: ...
