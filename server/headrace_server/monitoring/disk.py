"""The size of the cache. Walking a large one on a network disk takes minutes, so no scrape ever does."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from headrace_server.storage.cache import Cache

QUIET_SECONDS = 60
# A walk is followed by a rest this many times as long.
REST_PER_WALK = 100


class CacheGauge:
    def __init__(self, cache: Cache, clock: Callable[[], float]) -> None:
        self._cache, self._clock = cache, clock
        self._rested = self._due = 0.0
        self.figures: dict[str, int] = {}  # empty until they are first measured

    def expect_change(self) -> None:
        self._due = 0

    def measure(self) -> None:
        """To be called now and then, on a thread that nothing waits for."""
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._cache.root)
            self.figures = self.figures | {"disk_bytes": disk.total, "free_bytes": disk.free}
        if (start := self._clock()) >= max(self._rested, self._due):
            self._due = start + QUIET_SECONDS
            self.figures = self.figures | {"bytes": sum(_sizes(self._cache.folder))}
            self._rested = start + (self._clock() - start) * REST_PER_WALK


def _sizes(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):  # it was pruned meanwhile
                yield Path(parent, name).lstat().st_size
