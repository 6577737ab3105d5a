"""Runs the planner on bare lengths, with no files."""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import expand_ranges, offsets_of
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.dealing import Dealer, RankSpec
from headrace_server.planning.passes import WINDOW_ROWS, Shard
from headrace_server.planning.schedule import Schedule
from headrace_server.planning.summary import summarize_pass
from headrace_server.planning.windows import cut_window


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

    def __init__(self, lengths, *, ranks=1, window=WINDOW_ROWS, parts=None, sources=None, **job):
        lengths = lengths if isinstance(lengths, dict) else {"train": lengths}
        self.lengths = {name: np.asarray(own, np.int32) for name, own in lengths.items()}
        self.job = Job.load(
            {"sources": {name: {"path": name, **(sources or {}).get(name, {})} for name in lengths}} | job
        )
        self.ranks = ranks
        self.indexes, shards = {}, {}
        for name, own in self.lengths.items():
            targets = {"rows": np.ones_like(own), "tokens": own, "causal": own - 1}
            self.indexes[name] = ArrayIndex(own, targets[self.job.loss_of(self.job.sources[name])])
            bounds = offsets_of((parts or {}).get(name, [len(own)])).tolist()
            shards[name] = [Shard(a, b - a, int(own[a:b].sum())) for a, b in itertools.pairwise(bounds)]
        self.catalog = PassCatalog(self.job, ranks, shards, self._summarize, window)
        self.schedule = Schedule(self.catalog)
        recut = {}
        self.dealer = Dealer(
            self.schedule,
            functools.cache(self._cut),
            lambda key, make: recut[key] if key in recut else recut.setdefault(key, make()),
        )

    def _summarize(self, plans):
        return [summarize_pass(plan, self.indexes[plan.source]) for plan in plans]

    def _cut(self, number, window):
        _, plan, summary = self.catalog.passes[number]
        return cut_window(plan, self.indexes[plan.source], window, summary.bucket_counts)

    def __len__(self):
        return self.schedule.length

    @property
    def records(self):
        return self.schedule.through(1).steps

    def dealt_batches(self, rank_spec, first=0, stop=None):
        """A seat's batches, step by step."""
        dealt_batches = self.dealer.deal(first, len(self) if stop is None else stop, rank_spec)
        taken = dict.fromkeys(dealt_batches.rows, 0)
        batches = []
        for at, (source, size) in enumerate(zip(dealt_batches.sources.tolist(), dealt_batches.sizes.tolist())):
            rows = dealt_batches.rows[source].at(slice(taken[source], taken[source] + size))
            taken[source] += size
            entries = () if dealt_batches.dummies[at] else tuple(rows.entries.tolist())
            figures = (
                int(dealt_batches.targets[at]),
                int(dealt_batches.slots[at]),
                tuple(dealt_batches.shapes[at].tolist()),
                dealt_batches.weights[at],
            )
            batches.append(Dealt(self.catalog.names[source], entries, tuple(rows.lengths.tolist()), *figures))
        bounds = offsets_of(dealt_batches.counts)
        return [batches[a:b] for a, b in itertools.pairwise(bounds)]

    def steps(self, world_size=None, first=0, stop=None, infeed=1):
        """Batches by step, then rank, then position."""
        world_size = world_size or self.ranks
        return list(
            zip(*(self.dealt_batches(RankSpec(rank, world_size, infeed), first, stop) for rank in range(world_size)))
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
    return sorted((batch.source, row) for dealt_batches in step for batch in dealt_batches for row in batch.rows)


def skewed(count, longest=200, seed=0):
    """Lengths with a long tail, from a stream that NumPy promises to keep."""
    bits = np.random.PCG64(seed).random_raw(2 * count).reshape(2, count) % np.uint64(longest - 1)
    return (2 + bits[0] * bits[1] // np.uint64(longest)).astype(np.int32)
