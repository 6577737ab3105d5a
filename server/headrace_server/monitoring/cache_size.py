"""The size of the cache. Walking a large one on a network disk takes minutes, so no scrape ever does."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace_server.monitoring.status import CacheStatus
from headrace_server.storage.cache import Cache

WALK_INTERVAL_SECONDS = 60
# A walk is followed by a rest this many times as long.
REST_PER_WALK = 100


class CacheSize:
    def __init__(self, cache: Cache, clock: Callable[[], float]) -> None:
        self._cache, self._clock = cache, clock
        self._not_before = self._due = 0.0
        self.status: CacheStatus = {"folder": str(cache.root)}  # replaced whole, as other threads read it

    def expect_change(self) -> None:
        self._due = 0

    def measure(self) -> None:
        """To be called now and then, on a thread that nothing waits for."""
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._cache.root)
            self.status = self.status | {"disk_bytes": disk.total, "free_bytes": disk.free}
        if (start := self._clock()) >= max(self._not_before, self._due):
            self._due = start + WALK_INTERVAL_SECONDS
            self.status = self.status | {"bytes": sum(_sizes(self._cache.folder))}
            self._not_before = start + (self._clock() - start) * REST_PER_WALK


def _sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # it was pruned meanwhile
                yield Path(parent, name).lstat().st_size
