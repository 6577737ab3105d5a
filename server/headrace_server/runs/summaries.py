"""Surveys passes on the workers, and keeps large surveys in the cache for feeders and restarts."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace_server.core.arrays import Array, Ints
from headrace_server.core.keys import key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.reader import SourceReader, StoredIndex
from headrace_server.planning import ORDER_VERSION
from headrace_server.planning.passes import Pass
from headrace_server.planning.summary import PassSummary, join_windows, summarize_pass, summarize_window
from headrace_server.planning.windows import count_buckets, needs_bucket_counts
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table

# A smaller pass is surveyed faster than its file is found and read.
SMALLEST_KEPT_ROWS = 2**13
# A smaller pass is surveyed faster than a worker starts.
SMALLEST_SPREAD_ROWS = 2**19
TASK_ROWS = 2**22


@dataclass(frozen=True)
class _Task:
    cache: Cache
    entries: list[Block]
    plan: Pass
    windows: range
    bucket_counts: Ints | None = None

    @property
    def index(self) -> StoredIndex:
        return StoredIndex(Table(self.cache, self.entries))


def _count(task: _Task) -> list[Ints]:
    index = task.index
    return [count_buckets(task.plan, index, window) for window in task.windows]


def _summarize(task: _Task) -> list[Array]:
    index = task.index
    return [summarize_window(task.plan, index, window, task.bucket_counts) for window in task.windows]


class CachedSummarizer:
    def __init__(self, cache: Cache, readers: Mapping[str, SourceReader], runner: TaskRunner) -> None:
        self._cache, self._readers, self._runner = cache, readers, runner
        self._passes = 0

    def __call__(self, plans: Sequence[Pass]) -> list[PassSummary]:
        return [self._kept(plan) if plan.shard.rows >= SMALLEST_KEPT_ROWS else self._make(plan) for plan in plans]

    def _kept(self, plan: Pass) -> PassSummary:
        key = key_of(ORDER_VERSION, self._readers[plan.source].source.index_digest, plan)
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
        reader, runner = self._readers[plan.source], self._runner
        self._passes += 1
        if plan.shard.rows < SMALLEST_SPREAD_ROWS or runner.workers is None:
            runner.announce("planning", self._passes)
            return summarize_pass(plan, reader.index)
        stage, windows = f"planning {plan.source}", range(plan.windows)
        size = max(1, min(TASK_ROWS // plan.window_rows, plan.windows // max(1, runner.workers.width())))
        tasks = [_Task(self._cache, reader.source.entries, plan, windows[at : at + size]) for at in windows[::size]]
        bucket_counts = np.concatenate(runner.map(stage, _count, tasks)) if needs_bucket_counts(plan) else None
        summarized = runner.map(stage, _summarize, [replace(task, bucket_counts=bucket_counts) for task in tasks])
        return join_windows(plan, [window for part in summarized for window in part], bucket_counts)
