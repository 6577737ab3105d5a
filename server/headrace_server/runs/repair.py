"""Decides whether to try an open again after the cache lost something. A new attempt rebuilds whatever is missing."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterable, Iterator

from headrace.errors import CacheError, DataError, StaleRunError
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.failures import is_transient
from headrace_server.ingest.files import StatusChangedError
from headrace_server.storage.blocks import DAMAGED, Block, remove_damaged
from headrace_server.storage.cache import Cache

# Attempts that lose only what was lost and made again before. Those that find new damage are not counted.
MOST_FUTILE_ATTEMPTS = 8
# NFS remembers for up to a minute that a file was not there. Pauses double from this, and together last longer.
FIRST_PAUSE = 0.5
MOST_OUTAGES = 3
BLOCKS_PER_CHECK = 64


class Repair:
    """`damaged_jobs` holds the keys of the jobs that have lost something before, and outlives one open."""

    def __init__(
        self,
        cache: Cache,
        runner: TaskRunner,
        job_key: str,
        damaged_jobs: set[str],
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        self._cache, self._runner, self._job_key, self._damaged_jobs = cache, runner, job_key, damaged_jobs
        self._lost: set[str] = set()
        self._futile, self._outages, self._sleep = 0, 0, sleep

    @contextlib.contextmanager
    def attempt(self) -> Iterator[None]:
        """Swallows a loss, unless attempts have stopped making progress."""
        known = len(self._lost)
        try:
            yield
        except (StaleRunError, StatusChangedError) as error:
            if len(self._lost) == known:  # no block is to blame, so the message tells one loss from another
                self._lost.add(str(error))
            self._futile += len(self._lost) == known
            if self._futile < MOST_FUTILE_ATTEMPTS:
                if len(self._lost) == known and isinstance(error, StaleRunError) and DAMAGED not in str(error):
                    self._pause(FIRST_PAUSE * 2 ** (self._futile - 1))
                return
            if isinstance(error, StatusChangedError):
                raise DataError(str(error)) from None
            remedy = "check its disk, and that all machines share it"
            raise CacheError(f"the cache keeps losing data ({error}); {remedy}") from None
        except DataError as error:
            # The data may lie in the cache's store. The next attempt then waits there for the outage to end.
            self._outages += 1
            if self._cache.is_folder or not is_transient(error) or self._outages >= MOST_OUTAGES:
                raise

    def _pause(self, seconds: float) -> None:
        for _ in range(round(seconds / FIRST_PAUSE)):
            self._runner.announce("waiting for the cache to show what was rebuilt")
            self._sleep(FIRST_PAUSE)

    @contextlib.contextmanager
    def checking_on_loss(self, blocks: Iterable[Block]) -> Iterator[None]:
        try:
            yield
        except StaleRunError:
            self.check(blocks)
            raise

    def check(self, blocks: Iterable[Block]) -> None:
        """Removes all damaged blocks at once. A job's first loss is only made good, as this takes long."""
        if self._job_key not in self._damaged_jobs:
            self._damaged_jobs.add(self._job_key)
            return
        own = list({block.name: block for block in blocks}.values())
        groups = [own[start : start + BLOCKS_PER_CHECK] for start in range(0, len(own), BLOCKS_PER_CHECK)]
        remove = functools.partial(remove_damaged, self._cache)
        self._lost.update(*self._runner.map("checking the cache", remove, groups, light=len(groups) == 1))
