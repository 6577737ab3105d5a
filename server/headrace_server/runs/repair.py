"""Decides whether to try an open again after the cache lost something. A new attempt rebuilds whatever is missing."""

import contextlib
import functools
from collections.abc import Iterable, Iterator

from headrace.errors import CacheError, DataError, StaleRunError
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.files import StatusChangedError
from headrace_server.storage.blocks import Block, remove_damaged
from headrace_server.storage.cache import Cache

# Attempts that lose only what was lost and made again before. Those that find new damage are not counted.
MOST_FUTILE_ATTEMPTS = 8
BLOCKS_PER_CHECK = 64


class Repair:
    """`damaged_jobs` holds the keys of the jobs that have lost something before, and outlives one open."""

    def __init__(self, cache: Cache, runner: TaskRunner, job_key: str, damaged_jobs: set[str]) -> None:
        self._cache, self._runner, self._job_key, self._damaged_jobs = cache, runner, job_key, damaged_jobs
        self._lost: set[str] = set()
        self._futile = 0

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
                return
            if isinstance(error, StatusChangedError):
                raise DataError(str(error)) from None
            remedy = "check its disk, and that all machines share it"
            raise CacheError(f"the cache keeps losing data ({error}); {remedy}") from None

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
