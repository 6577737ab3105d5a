"""Each source as an endless stream of rounds, pass after pass."""

import bisect
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import DataError, LimitError
from headrace.job import Job
from headrace.job.values import MAX_EPOCHS
from headrace_server.core.arrays import Array, Floats, round_up
from headrace_server.planning.limits import Limits
from headrace_server.planning.passes import Index, Pass, Shard
from headrace_server.planning.ramps import ramp_value
from headrace_server.planning.ranges import Ranges, Selection
from headrace_server.planning.rounds import Rounds
from headrace_server.planning.summary import AMOUNTS, ROUND, PassSummary, Summarizer
from headrace_server.planning.unserved import unserved_entries
from headrace_server.planning.windows import cut_window

# Which round of which pass, and how many passes over the same rows came before. Passes may share an order.
# A dummy stands where a round lacks a batch, and names the one that it borrows a row from.
REFERENCE = np.dtype([("pass", "<i4"), ("round", "<i4"), ("earlier", "<i4"), ("dummy", "?")])

# A weighted source reuses its orders after this many passes, so a tiny one need not be planned a million times.
WEIGHTED_PASSES = 128


class PlannedPass(NamedTuple):
    source: int
    plan: Pass
    summary: PassSummary


class RowSize(NamedTuple):
    """The bytes that a source's rows are sent in. They decide nothing about the order."""

    per_row: float = 0
    per_token: float = 0
    longest: int = 0  # in tokens

    def of(self, rounds: Array) -> Floats:
        sizes: Floats = rounds["rows"] * self.per_row + rounds["tokens"] * self.per_token
        return sizes


class IndexedSource(NamedTuple):
    """All that the planner knows of a source."""

    index: Index  # type: ignore[assignment]
    shards: Sequence[Shard]
    key: Hashable  # sources with equal keys share the windows that are kept in memory
    row_size: RowSize = RowSize()
    longest: int = 0
    columns: Hashable = None  # equal for sources whose batches have the same keys and types
    # After a change of its rows: the entries of each shard, of which some may have none, and a name for the index.
    selections: Sequence[Selection] = ()
    revision: str = ""


# Gives the array that is stored under a key, or else makes them. The key is a tuple that `key_of` takes.
Keep = Callable[[tuple[Any, ...], Callable[[], Array]], Array]


@dataclass
class Passes:
    """What the catalogs of one run share, so that a reference means the same in all of them."""

    summarizer: Summarizer
    keep: Keep
    has_epochs: bool
    smallest_window: int
    planned: list[PlannedPass] = field(default_factory=list)
    numbers: dict[Pass, int] = field(default_factory=dict)

    def forget_from(self, number: int) -> None:
        for own in self.planned[number:]:
            del self.numbers[own.plan]
        del self.planned[number:]


class PassCatalog:
    """Makes the passes of a job's sources as they are needed, and numbers them. Each change makes a new catalog."""

    def __init__(self, job: Job, ranks: int, sources: Mapping[str, IndexedSource], shared: Passes) -> None:
        self.job, self.ranks, self.names = job, ranks, list(job.sources)
        self.indexed = [sources[name] for name in self.names]
        self.shards, self.sizes = [own.shards for own in self.indexed], [own.row_size for own in self.indexed]
        self._rotations = [[number for number, shard in enumerate(own) if shard.rows] for own in self.shards]
        for name, own, served in zip(self.names, self.indexed, self._rotations):
            for number, shard in enumerate(own.shards):
                if not shard.rows and not (own.selections and served):
                    part = f" in entry {number} of its `path`" if len(own.shards) > 1 else ""
                    raise DataError(f"source {name!r} has no rows to serve{part}; check its files, or remove it")
        # The first version of the order keeps its place in a recut pass as a share of it, and so misses rows.
        self.keeps_share = False
        self.parts = 1  # the references that make up one round of the run
        self.groups = np.arange(len(self.names))  # for each source, the first of those that it may share a round with
        self.shared, self.passes, self.summarizer = shared, shared.planned, shared.summarizer

    def followed_by(
        self, job: Job, ranks: int, sources: Mapping[str, IndexedSource], epoch: int, cuts_anew: bool
    ) -> "PassCatalog":
        """The catalog after a change in this epoch. A rotation goes on from the shard that it has come to."""
        later = type(self)(job, ranks, sources, self.shared)
        for source, own in enumerate(later._rotations[: len(self.names)]):
            turn = (bisect.bisect_left(own, self.shard_at(source, epoch)) - epoch) % len(own)
            later._rotations[source] = own[turn:] + own[:turn]
        return later

    def shard_at(self, source: int, epoch: int) -> int:
        return self._rotations[source][epoch % len(self._rotations[source])]

    @property
    def width(self) -> int:
        """The batches that one reference stands for."""
        return self.ranks // self.parts

    def plan(self, source: int, count: int, epoch: int) -> Pass:
        """The pass that follows `count` others over the same rows, with the settings of an epoch."""
        job, name = self.job, self.names[source]
        batch = job.batch_of(job.sources[name], ramp_value(job.ramp, epoch) if job.ramp else None)
        shard_number, indexed = self.shard_at(source, epoch), self.indexed[source]
        shard = indexed.shards[shard_number]
        if not self.shared.has_epochs:
            count %= round_up(WEIGHTED_PASSES, shard.rows) if shard.rows < WEIGHTED_PASSES else WEIGHTED_PASSES
        return Pass(
            name,
            shard,
            # By name, not by position: adding a source leaves the order of the others alone.
            key=(job.seed, name, shard_number, count),
            ranks=self.ranks,
            limits=Limits.of(batch),
            pool=batch.pool if batch.pool is not None or job.shuffle else 0,
            shuffle=job.shuffle,
            curriculum=epoch < job.curriculum,
            drop_remainder=batch.drop_remainder,
            repeat=None if self.shared.has_epochs else count,
            smallest_window=self.shared.smallest_window,
            selection=indexed.selections[shard_number] if indexed.selections else None,
            revision=indexed.revision,
        )

    def numbers(self, plans: Sequence[Pass], may_be_empty: bool = False) -> list[int]:
        """Each pass's position in `passes`. New ones are summarized together."""
        new = [plan for plan in dict.fromkeys(plans) if plan not in self.shared.numbers]
        for plan, summary in zip(new, self.summarizer(new) if new else []):
            if not len(summary.rounds) and not may_be_empty:
                raise DataError(
                    f"source {plan.source!r}: its {plan.shard.rows} rows do not fill one round for {plan.ranks} ranks, "
                    "so `drop_remainder` would drop them all; turn it off, or use smaller batches"
                )
            self.shared.numbers[plan] = len(self.passes)
            self.passes.append(PlannedPass(self.names.index(plan.source), plan, summary))
        return [self.shared.numbers[plan] for plan in plans]

    def summary_of(self, plan: Pass) -> PassSummary | None:
        """If the run has come to this pass."""
        return self.passes[self.shared.numbers[plan]].summary if plan in self.shared.numbers else None

    def check_repeats(self, counts: Sequence[int], quotas: Sequence[int]) -> None:
        """`counts` has the rounds in a pass over each source."""
        for name, count, quota in zip(self.names, counts, quotas):
            if (repeats := quota // count) > MAX_EPOCHS:
                raise LimitError(
                    f"source {name!r} would restart {repeats:,} times in an epoch, past the "
                    f"limit of {MAX_EPOCHS:,}; lower `rounds`, turn `fillup` off, or use `weighted` mixing"
                )

    def rounds(self, number: int) -> Array:
        return self.passes[number].summary.rounds

    def cut(self, number: int, window: int) -> Rounds:
        """Reads a window's lengths, and arranges its rows."""
        source, plan, summary = self.passes[number]
        return cut_window(plan, self.indexed[source].index, window, summary.bucket_counts)

    def unserved(self, number: int, rounds: int) -> Selection:
        """The entries that a pass has not served in its first rounds."""
        source, plan, summary = self.passes[number]
        find = functools.partial(unserved_entries, plan, summary, self.indexed[source].index, rounds)
        if plan.windows == 1:
            return Selection(find())
        left = self.shared.keep(("unserved", self.indexed[source].key, plan, rounds), lambda: find().to_array())
        return Selection(Ranges(*left), is_shuffled=True)

    def records(self, references: Array, field: str | None = None) -> Array:
        """The ROUND record of each reference, or one field of it."""
        found = np.empty(len(references), ROUND[field] if field else ROUND)
        order = np.argsort(references["pass"], kind="stable")
        numbers = references["pass"][order]
        for positions in np.split(order, np.flatnonzero(numbers[1:] != numbers[:-1]) + 1) if len(order) else []:
            rounds = self.rounds(int(references["pass"][positions[0]]))
            found[positions] = (rounds[field] if field else rounds)[references["round"][positions]]
        if len(dummies := np.flatnonzero(references["dummy"])):
            for name in AMOUNTS if field is None else AMOUNTS.intersection([field]):
                (found if field else found[name])[dummies] = 0
        return found

    def round_maxima(self, records: Array, field: str) -> Array:
        """For each record of whole rounds, the largest value in its round, which is what every rank waits for."""
        return np.repeat(records[field].reshape(-1, self.parts).max(axis=1), self.parts)

    def bytes_of(self, references: Array, records: Array) -> Floats:
        """The size of each of these rounds."""
        per_row, per_token, _ = np.array(self.sizes).T
        sources = self.sources(references) if len(self.sizes) > 1 else 0
        return RowSize(per_row[sources], per_token[sources]).of(records)

    def sources(self, references: Array) -> Array:
        numbers, inverse = np.unique(references["pass"], return_inverse=True)
        return np.array([self.passes[number].source for number in numbers.tolist()], np.int64)[inverse]


def references_to(number: int, earlier: int, start: int, stop: int) -> Array:
    references = np.zeros(stop - start, REFERENCE)
    references["pass"], references["earlier"] = number, earlier
    references["round"] = np.arange(start, stop)
    return references
