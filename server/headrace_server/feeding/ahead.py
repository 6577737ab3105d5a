"""Fetches a rank's rows from object storage before it asks for them, many frames at a time.

The plan knows every row that will be wanted. Fetching many together keeps requests in flight, and lets those for
nearby rows merge. What is served is the same either way, so any feeder can still answer any request.
"""

import threading
import time
import weakref
from concurrent.futures import Future
from dataclasses import dataclass, field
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
    total_bytes: int = 256 * 2**20  # of all ranks, each of which has two fetches or more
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


@dataclass
class _Reader:
    fetches: list[_Fetch] = field(default_factory=list)  # the one that was wanted last comes last
    used: float = 0
    reached: int = 0
    is_shared: bool = False  # steps were asked for again, as the peers of tensor or context parallelism do


class ReadAhead:
    def __init__(self, limits: AheadLimits | None = None) -> None:
        self._limits = limits or AheadLimits()
        self._readers: weakref.WeakKeyDictionary[Split, dict[RankSpec, _Reader]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def take(self, split: Split, rank_spec: RankSpec, frame: range, stop: int) -> tuple[int, dict[int, Taken]]:
        """Where the frame must end, and its rows of the sources that are remote. Nothing is fetched from `stop` on."""
        if not any(dataset.is_remote for dataset in split.datasets):
            return frame.stop, {}
        current = self._fetch_of(split, rank_spec, frame.start, stop, self._limits.first_bytes)
        try:
            fetched = current.result.result()
        except BaseException:
            with self._lock:
                self._readers[split].pop(rank_spec, None)
            raise
        if current.steps.stop < stop:
            size = current.size * min(4, self._limits.slow_seconds / max(fetched.seconds, 1e-3))
            self._fetch_of(split, rank_spec, current.steps.stop, stop, size)
        until = min(frame.stop, current.steps.stop)
        self._release(split, rank_spec, range(frame.start, until), is_last=until == stop)
        first, last = frame.start - current.steps.start, until - current.steps.start
        bounds = fetched.bounds
        return until, {at: _between(rows, bounds[at][first], bounds[at][last]) for at, rows in fetched.rows.items()}

    def _fetch_of(self, split: Split, rank_spec: RankSpec, first: int, stop: int, size: float) -> _Fetch:
        """The one with this step, so that a retry or a peer waits for the same. A new one has up to `size` bytes."""
        sizes = split.schedule.through(first + 2).steps["bytes"][first : min(stop, first + 2**16)]
        with self._lock:
            reader = self._readers.setdefault(split, {}).setdefault(rank_spec, _Reader())
            if not (found := next((own for own in reader.fetches if first in own.steps), None)):
                size = min(size, self._limits.most_bytes, self._share() / 2)
                count = max(1, int(np.cumsum(sizes).searchsorted(size * rank_spec.world_size, "right")))
                later = [own.steps.start for own in reader.fetches if own.steps.start > first]
                steps = range(first, min([first + count, *later]))
                found = _Fetch(steps, size, in_background(lambda: _fetch(split, rank_spec, steps)))
            reader.fetches, reader.used = (
                [*(own for own in reader.fetches if own is not found), found],
                time.monotonic(),
            )
            return found

    def _release(self, split: Split, rank_spec: RankSpec, served: range, is_last: bool) -> None:
        with self._lock:
            if reader := self._readers[split].get(rank_spec):
                reader.is_shared |= served.start < reader.reached
                reader.reached = served.stop
                if not reader.is_shared:
                    reader.fetches = [own for own in reader.fetches if served.stop < own.steps.stop]
                while len(reader.fetches) > 2 and sum(own.size for own in reader.fetches) > self._share():
                    del reader.fetches[0]
                if is_last and not reader.fetches:
                    del self._readers[split][rank_spec]
            for readers in self._readers.values():
                for key in [
                    key for key, own in readers.items() if own.used < time.monotonic() - self._limits.idle_seconds
                ]:
                    del readers[key]

    def _share(self) -> float:
        return self._limits.total_bytes / max(1, sum(map(len, self._readers.values())))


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
