"""Fetches a rank's rows from object storage before it asks for them, many frames at a time.

The plan knows every row that will be wanted. Fetching many together keeps requests in flight, and lets those for
nearby rows merge. What is served is the same either way, so any feeder can still answer any request.
"""

import threading
import time
import weakref
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Ints, offsets_of
from headrace_server.core.columns import Column
from headrace_server.core.tasks import in_background
from headrace_server.datasets.serving import Taken
from headrace_server.planning.dealing import RankSpec
from headrace_server.runs.run import Split


class AheadLimits(NamedTuple):
    first_bytes: int = 2**20  # the first step should come soon
    most_bytes: int = 64 * 2**20  # of one fetch
    total_bytes: int = 256 * 2**20  # of all ranks, each of which has two fetches
    slow_seconds: float = 3  # a frame waits for its whole fetch, and a client only so long for a frame
    idle_seconds: float = 900


class _Fetched(NamedTuple):
    rows: dict[int, Taken]  # by source
    bounds: dict[int, Ints]  # where each step's rows begin in those
    seconds: float


class _Fetch(NamedTuple):
    steps: range
    size: float  # that it was allowed
    result: Future[_Fetched]


class _Reader(NamedTuple):
    fetches: list[_Fetch]
    used: float


class ReadAhead:
    def __init__(self, limits: AheadLimits | None = None) -> None:
        self._limits = limits or AheadLimits()
        self._readers: weakref.WeakKeyDictionary[Split, dict[RankSpec, _Reader]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def take(self, split: Split, rank_spec: RankSpec, frame: range, stop: int) -> tuple[int, dict[int, Taken]]:
        """Where the frame must end, and its rows of the sources that are remote. Nothing is fetched from `stop` on."""
        if not any(dataset.is_remote for dataset in split.datasets):
            return frame.stop, {}
        with self._lock:
            known = self._readers.setdefault(split, {}).get(rank_spec)
        fetches = [each for each in (known.fetches if known else ()) if frame.start < each.steps.stop]
        if not fetches or frame.start not in fetches[0].steps:
            fetches = [self._begin(split, rank_spec, frame.start, stop, self._limits.first_bytes)]
        current, until = fetches[0], min(frame.stop, fetches[0].steps.stop)
        self._keep(split, rank_spec, fetches)  # a retry then waits for the same fetch
        try:
            fetched = current.result.result()
        except BaseException:
            self._keep(split, rank_spec, [])
            raise
        if len(fetches) == 1 and current.steps.stop < stop:
            size = current.size * min(4, self._limits.slow_seconds / max(fetched.seconds, 1e-3))
            fetches.append(self._begin(split, rank_spec, current.steps.stop, stop, size))
        self._keep(split, rank_spec, [each for each in fetches if until < each.steps.stop])
        first, last = frame.start - current.steps.start, until - current.steps.start
        bounds = fetched.bounds
        return until, {at: _between(rows, bounds[at][first], bounds[at][last]) for at, rows in fetched.rows.items()}

    def _begin(self, split: Split, rank_spec: RankSpec, first: int, stop: int, size: float) -> _Fetch:
        limits = self._limits
        with self._lock:
            readers = sum(map(len, self._readers.values()))
        size = min(size, limits.most_bytes, limits.total_bytes / 2 / max(1, readers))
        sizes = split.schedule.through(first + 2).steps["bytes"][first : min(stop, first + 2**16)]
        steps = range(first, first + max(1, int(np.cumsum(sizes).searchsorted(size * rank_spec.world_size, "right"))))
        return _Fetch(steps, size, in_background(lambda: _fetch(split, rank_spec, steps)))

    def _keep(self, split: Split, rank_spec: RankSpec, fetches: list[_Fetch]) -> None:
        now = time.monotonic()
        with self._lock:
            self._readers[split][rank_spec] = _Reader(fetches, now)
            for readers in self._readers.values():
                for key, reader in list(readers.items()):
                    if not reader.fetches or reader.used < now - self._limits.idle_seconds:
                        del readers[key]


def _fetch(split: Split, rank_spec: RankSpec, steps: range) -> _Fetched:
    began, dealt = time.monotonic(), split.plan.deal(steps.start, steps.stop, rank_spec)
    rows = {at: split.datasets[at].take(own) for at, own in dealt.rows.items() if split.datasets[at].is_remote}
    bounds = {at: offsets_of(dealt.sizes * (dealt.sources == at))[offsets_of(dealt.counts)] for at in rows}
    return _Fetched(rows, bounds, time.monotonic() - began)


def _between(rows: Taken, first: int, stop: int) -> Taken:
    ids, offsets, columns = rows

    def part(column: Column) -> Column:
        assert column.lengths is not None
        start, lengths = int(column.lengths[:first].sum()), column.lengths[first:stop]
        return Column(column.type, column.values[start : start + int(lengths.sum())], lengths)

    return ids[first:stop], offsets[first:stop], {name: part(column) for name, column in columns.items()}
