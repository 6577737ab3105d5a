"""A pass serves every row of a source once. This file says which rows fall in which of its windows."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np

from headrace_server.core.arrays import Array, Ints, round_up
from headrace_server.planning.limits import UNLIMITED, Limits
from headrace_server.planning.randomness import Key, permutation
from headrace_server.planning.ranges import Ranges, Selection

WINDOW_ROWS = 2**18
WINDOW_ROUNDS = 32
# A window draws this many spans of consecutive rows from all over the source: many enough to mix well,
# and few enough that reads stay sequential.
WINDOW_SPANS = 128


class Index(Protocol):
    """What the planner may know of a source."""

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        """The lengths and the targets of these ranges of entries."""


class Entries(NamedTuple):
    """Entries of an index. An entry is a row, or a piece of one."""

    entries: Array  # int32 where that holds them, as windows are kept in memory
    lengths: Array
    targets: Array

    def at(self, positions: Array | slice) -> "Entries":
        if isinstance(positions, slice) or positions.dtype == bool:
            return Entries(self.entries[positions], self.lengths[positions], self.targets[positions])
        return Entries(self.entries.take(positions), self.lengths.take(positions), self.targets.take(positions))

    @classmethod
    def read(cls, index: Index, entries: Ints) -> "Entries":
        return cls(entries, *index.read(entries, np.ones_like(entries)))

    @staticmethod
    def joined(parts: list["Entries"]) -> "Entries":
        return parts[0] if len(parts) == 1 else Entries(*map(np.concatenate, zip(*parts)))


@dataclass(frozen=True)
class Shard:
    """The entries that one pass covers: a whole source, or one of the parts that it rotates through."""

    first: int
    rows: int
    tokens: int


@dataclass(frozen=True)
class Pass:
    source: str
    shard: Shard
    key: Key
    ranks: int
    limits: Limits
    pool: int | None = None  # None sorts the whole window
    shuffle: bool = True
    curriculum: bool = False
    drop_remainder: bool = False
    repeat: int | None = None  # set when a source smaller than a round repeats to fill it: the passes before this one
    smallest_window: int = WINDOW_ROWS
    # With `stratify`, the job's ranks. Each of the pass's rounds is then a single batch, of which a mixer makes whole
    # rounds, and `ranks` only says what their number is a multiple of.
    stratified: int = 0
    selection: Selection | None = None  # the entries, if they are not the shard's own stretch of the index
    revision: str = ""  # names the index, once a change has added entries to it

    @property
    def settings(self) -> "Pass":
        """Equal for passes that would cut the same entries alike."""
        return replace(self, shard=Shard(0, 0, 0), repeat=None, selection=None, revision="")

    def over(self, left: Selection) -> "Pass":
        """The same for only these entries. Their tokens just size the windows, so an estimate will do."""
        rows = left.entries.count
        shard = Shard(0, rows, self.shard.tokens * rows // self.shard.rows)
        return replace(self, shard=shard, repeat=None, selection=left)

    @property
    def rows_per_batch(self) -> int:
        """Enough rows to fill a typical batch."""
        limits = self.limits
        if limits.buckets:
            return max(rows for _, rows in limits.buckets)
        if limits.max_tokens is None:
            return limits.full_rows
        return min(limits.full_rows, -(-limits.max_tokens * self.shard.rows // max(self.shard.tokens, self.shard.rows)))

    @property
    def window_rows(self) -> int:
        batches = max(WINDOW_ROUNDS * (self.stratified or self.ranks), self.pool or 0)
        rows = max(self.smallest_window, batches * self.rows_per_batch)
        full_round = self.ranks * self.limits.full_rows if self.limits.max_rows else UNLIMITED
        # Whole rounds of a fixed row count leave no short round between windows.
        return int(round_up(rows, full_round)) if full_round <= rows else rows

    @property
    def windows(self) -> int:
        """A short last window joins the one before it."""
        return max(1, self.shard.rows // self.window_rows)

    def ranges(self, window: int) -> tuple[Ints, Ints]:
        """The starts and sizes of a window's ranges of entries."""
        start = window * self.window_rows
        stop = self.shard.rows if window == self.windows - 1 else start + self.window_rows
        entries = self.between(start, stop)
        return entries.starts, entries.sizes

    def between(self, start: int, stop: int) -> Ranges:
        """The entries at these places of the sequence that the windows divide."""
        places = Ranges.span(start, stop - start)
        if self.windows > 1 and self.shuffle and not (self.selection and self.selection.is_shuffled):
            places = _shuffled_spans(self.key, self.shard.rows, max(1, self.window_rows // WINDOW_SPANS)).at(places)
        return self.selection.entries.at(places) if self.selection else places.shifted(self.shard.first)


@functools.lru_cache(maxsize=8)
def _shuffled_spans(key: Key, rows: int, span: int) -> Ranges:
    starts = permutation((*key, "spans"), -(-rows // span)) * span
    return Ranges(starts, np.minimum(span, rows - starts))
