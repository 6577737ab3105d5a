"""Runs the planner on bare lengths, with no files."""

import itertools
from dataclasses import dataclass

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import expand_ranges, offsets_of
from headrace_server.core.lru import SizedLruCache
from headrace_server.planning import ORDERS
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.dealing import RankSpec
from headrace_server.planning.passes import WINDOW_ROWS, Shard


@dataclass
class ArrayIndex:
    lengths: np.ndarray
    targets: np.ndarray

    def read(self, starts, sizes):
        entries = expand_ranges(starts, sizes)
        return self.lengths[entries], self.targets[entries]


@dataclass(frozen=True)
class Dealt:
    """One rank's batch."""

    source: str
    rows: tuple  # empty for a dummy
    lengths: tuple
    targets: int
    slots: int
    shape: tuple
    weight: float


class Planned:
    """A job over sources given as lengths, or one source as a bare list. `parts` gives the rows of rotating shards."""

    def __init__(self, lengths, *, ranks=1, order=1, window=WINDOW_ROWS, parts=None, sources=None, columns=None, **job):
        lengths = lengths if isinstance(lengths, dict) else {"train": lengths}
        self.lengths = {name: np.asarray(own, np.int32) for name, own in lengths.items()}
        self.job = Job.load(
            {"sources": {name: {"path": name, **(sources or {}).get(name, {})} for name in lengths}} | job
        )
        self.ranks, self.columns = ranks, columns or dict.fromkeys(lengths)
        self.indexes, indexed = {}, {}
        for name, own in self.lengths.items():
            targets = {"rows": np.ones_like(own), "tokens": own, "causal": own - 1}
            self.indexes[name] = ArrayIndex(own, targets[self.job.loss_of(self.job.sources[name])])
            bounds = offsets_of((parts or {}).get(name, [len(own)])).tolist()
            shards = [Shard(a, b - a, int(own[a:b].sum())) for a, b in itertools.pairwise(bounds)]
            indexed[name] = IndexedSource(
                self.indexes[name], shards, key=name, longest=int(own.max(initial=0)), columns=self.columns[name]
            )
        self.plan = ORDERS[order](self.job, ranks, indexed, memoize=SizedLruCache(2**30).get, smallest_window=window)
        self.catalog, self.schedule = self.plan.catalog, self.plan.schedule

    def __len__(self):
        return self.plan.length

    @property
    def records(self):
        return self.schedule.through(1).steps

    def batches_of(self, rank_spec, first=0, stop=None):
        """A rank's batches, step by step."""
        dealt = self.plan.deal(first, len(self) if stop is None else stop, rank_spec)
        taken = dict.fromkeys(dealt.rows, 0)
        batches = []
        for at, (source, size) in enumerate(zip(dealt.sources.tolist(), dealt.sizes.tolist())):
            rows = dealt.rows[source].at(slice(taken[source], taken[source] + size))
            taken[source] += size
            entries = () if dealt.dummies[at] else tuple(rows.entries.tolist())
            figures = int(dealt.targets[at]), int(dealt.slots[at]), tuple(dealt.shapes[at].tolist()), dealt.weights[at]
            batches.append(Dealt(self.catalog.names[source], entries, tuple(rows.lengths.tolist()), *figures))
        bounds = offsets_of(dealt.counts)
        return [batches[a:b] for a, b in itertools.pairwise(bounds)]

    def steps(self, world_size=None, first=0, stop=None, infeed=1):
        """Batches by step, then rank, then position."""
        world_size = world_size or self.ranks
        return list(
            zip(*(self.batches_of(RankSpec(rank, world_size, infeed), first, stop) for rank in range(world_size)))
        )

    def batches(self, stop=None):
        """Every batch of the run as planned: round by round, and rank by rank within a round."""
        return [batch for step in self.steps(stop=stop) for turn in zip(*step) for batch in turn]

    def epochs(self):
        """Every batch, by epoch."""
        found = {}
        for epoch, step in zip(self.records["epoch"].tolist(), self.steps()):
            found.setdefault(epoch, []).extend(batch for turn in zip(*step) for batch in turn)
        return list(found.values())


def rows_of(batches, source=None):
    return [row for batch in batches if source in (None, batch.source) for row in batch.rows]


def contents(step):
    """What a step holds, whichever rank has it."""
    return sorted((batch.source, row) for own in step for batch in own for row in batch.rows)


def skewed(count, longest=200, seed=0):
    """Lengths with a long tail, from a stream that NumPy promises to keep."""
    bits = np.random.PCG64(seed).random_raw(2 * count).reshape(2, count) % np.uint64(longest - 1)
    return (2 + bits[0] * bits[1] // np.uint64(longest)).astype(np.int32)
