"""Surveys passes on the workers, and keeps large surveys in the cache for feeders and restarts."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace_server.arrays import Array, Ints
from headrace_server.feeding.rows import SourceReader, StoredIndex
from headrace_server.planning import ORDER_VERSION
from headrace_server.planning.passes import Pass
from headrace_server.planning.survey import Survey, join_windows, survey_pass, survey_window
from headrace_server.planning.windows import needs_census, take_census
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache, key_of
from headrace_server.storage.tables import Table
from headrace_server.work import Work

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
    census: Ints | None = None

    @property
    def index(self) -> StoredIndex:
        return StoredIndex(Table(self.cache, self.entries))


def _count(task: _Task) -> list[Ints]:
    index = task.index
    return [take_census(task.plan, index, window) for window in task.windows]


def _survey(task: _Task) -> list[Array]:
    index = task.index
    return [survey_window(task.plan, index, window, task.census) for window in task.windows]


class CachedSurveyor:
    def __init__(self, cache: Cache, readers: Mapping[str, SourceReader], work: Work) -> None:
        self._cache, self._readers, self._work = cache, readers, work
        self._passes = 0

    def __call__(self, plans: Sequence[Pass]) -> list[Survey]:
        return [self._kept(plan) if plan.shard.rows >= SMALLEST_KEPT_ROWS else self._make(plan) for plan in plans]

    def _kept(self, plan: Pass) -> Survey:
        key = key_of(ORDER_VERSION, self._readers[plan.source].source.index_digest, plan)
        if content := self._cache.load_bytes("plans", key):
            stream = io.BytesIO(content)
            rounds = np.load(stream)
            return Survey(rounds, np.load(stream) if stream.tell() < len(content) else None)
        survey, stream = self._make(plan), io.BytesIO()
        for array in survey.rounds, survey.census:
            if array is not None:
                np.save(stream, array)
        if not self._cache.is_read_only:
            self._cache.save_bytes("plans", key, stream.getvalue())
        return survey

    def _make(self, plan: Pass) -> Survey:
        reader, work = self._readers[plan.source], self._work
        self._passes += 1
        if plan.shard.rows < SMALLEST_SPREAD_ROWS or work.workers is None:
            work.announce("planning", self._passes)
            return survey_pass(plan, reader.index)
        stage, windows = f"planning {plan.source}", range(plan.windows)
        size = max(1, min(TASK_ROWS // plan.window_rows, plan.windows // max(1, work.workers.width())))
        tasks = [_Task(self._cache, reader.source.entries, plan, windows[at : at + size]) for at in windows[::size]]
        census = np.concatenate(work.map(stage, _count, tasks)) if needs_census(plan) else None
        surveyed = work.map(stage, _survey, [replace(task, census=census) for task in tasks])
        return join_windows(plan, [window for part in surveyed for window in part], census)
