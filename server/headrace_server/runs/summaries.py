"""Summarizes passes on the workers, and keeps large summaries in the cache for feeders and restarts."""

import functools
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from headrace_server.core.arrays import Array
from headrace_server.core.digests import key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.dataset import Dataset
from headrace_server.planning.passes import Index, Pass
from headrace_server.planning.summary import PassSummary, join_windows, summarize_pass, summarize_window
from headrace_server.planning.windows import count_buckets, needs_bucket_counts
from headrace_server.storage.cache import Cache

# A smaller pass is summarized faster than its file is found and read.
SMALLEST_KEPT_ROWS = 2**13
# A smaller pass is summarized faster than a worker starts.
SMALLEST_SPREAD_ROWS = 2**19
TASK_ROWS = 2**22


def _for_windows(work: Callable[..., Array], plan: Pass, opener: Callable[[], Index], windows: range) -> list[Array]:
    index = opener()
    return [work(plan, index, window) for window in windows]


class CachedSummarizer:
    def __init__(self, cache: Cache, order: int, datasets: Mapping[str, Dataset], runner: TaskRunner) -> None:
        self._cache, self._order, self._datasets, self._runner = cache, order, datasets, runner
        self._passes = 0

    def __call__(self, plans: Sequence[Pass]) -> list[PassSummary]:
        return [self._kept(plan) if plan.shard.rows >= SMALLEST_KEPT_ROWS else self._make(plan) for plan in plans]

    def keep(self, parts: tuple[Any, ...], make: Callable[[], Array]) -> Array:
        """For what a change leaves of a pass, so that no feeder has to work that out again."""
        if content := self._cache.load_bytes("plans", key := key_of(self._order, *parts)):
            found: Array = np.load(io.BytesIO(content))
            return found
        np.save(stream := io.BytesIO(), found := make())
        if not self._cache.is_read_only:
            self._cache.save_bytes("plans", key, stream.getvalue())
        return found

    def _kept(self, plan: Pass) -> PassSummary:
        key = key_of(self._order, self._datasets[plan.source].source.index_digest, plan)
        if content := self._cache.load_bytes("plans", key):
            stream = io.BytesIO(content)
            rounds = np.load(stream)
            return PassSummary(rounds, np.load(stream) if stream.tell() < len(content) else None)
        summary, stream = self._make(plan), io.BytesIO()
        for array in summary.rounds, summary.bucket_counts:
            if array is not None:
                np.save(stream, array)
        if not self._cache.is_read_only:
            self._cache.save_bytes("plans", key, stream.getvalue())
        return summary

    def _make(self, plan: Pass) -> PassSummary:
        dataset, runner = self._datasets[plan.source], self._runner
        self._passes += 1
        if plan.shard.rows < SMALLEST_SPREAD_ROWS or runner.workers is None:
            runner.announce("planning", self._passes)
            return summarize_pass(plan, dataset.index)
        windows = range(plan.windows)
        size = max(1, min(TASK_ROWS // plan.window_rows, plan.windows // max(1, runner.workers.width())))

        def spread(function: Callable[..., Array]) -> list[Array]:
            task = functools.partial(_for_windows, function, plan, dataset.open_index)
            parts = runner.map(f"planning {plan.source}", task, [windows[at : at + size] for at in windows[::size]])
            return [window for part in parts for window in part]

        counts = np.stack(spread(count_buckets)) if needs_bucket_counts(plan) else None
        return join_windows(plan, spread(functools.partial(summarize_window, bucket_counts=counts)), counts)
