"""The dataset of token files under `chunk`. A chunk's place, length and targets are worked out, and never stored."""

import functools

import numpy as np

from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of
from headrace_server.datasets.cached import CachedDataset
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.datasets.rules import RowRules
from headrace_server.planning.passes import Shard
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Located, Table

# Finding the documents of a whole window at once would take too much memory if they are short.
PART_TOKENS = 2**25


class _ChunkIndex:
    """Entry n of a shard is its chunk n. Only its last chunk can be skipped, which leaves no gap."""

    def __init__(
        self, cache: Cache, blocks: list[Block], shard_blocks: list[int], shards: list[Shard], rules: RowRules
    ) -> None:
        self.table, self._rules, self._chunk = Table(cache, blocks), rules, rules.chunk or 1
        self._first_tokens = self.table.first_elements(rules.measured[0])[offsets_of(shard_blocks)]
        self._first_entries = offsets_of([shard.rows for shard in shards])
        self._first_ids = offsets_of(-(-np.diff(self._first_tokens) // self._chunk))

    def place(self, entries: Ints) -> tuple[Ints, Ints, Ints]:
        """Each entry's id, its first token among all of the source's, and its length."""
        shards = self._first_entries[1:-1].searchsorted(entries, "right")
        numbers = entries - self._first_entries[shards]
        starts = self._first_tokens[shards] + numbers * self._chunk
        lengths = np.minimum(self._first_tokens[shards + 1] - starts, self._chunk)
        return self._first_ids[shards] + numbers, starts, lengths

    def entries_of(self, first: int, count: int) -> Ints:
        shard = int(self._first_ids[1:-1].searchsorted(first, "right"))
        start = self._first_entries[shard] + first - self._first_ids[shard]
        return np.arange(start, min(start + count, self._first_entries[shard + 1]))

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        rules, (_, firsts, lengths) = self._rules, self.place(expand_ranges(starts, sizes))
        if not rules.targets_from:
            targets = np.ones_like(lengths)
        elif not rules.skips_first(rules.targets_from[0]):
            targets = lengths
        elif rules.boundaries and len(lengths):
            size = max(1, PART_TOKENS // self._chunk)
            parts = [slice(first, first + size) for first in range(0, len(lengths), size)]
            targets = lengths - np.concatenate([self._documents_in(firsts[part], lengths[part]) for part in parts])
        else:
            targets = lengths - 1
        return lengths.astype(np.int32), targets.astype(np.int32)

    def _documents_in(self, starts: Ints, lengths: Ints) -> Ints:
        """How many each chunk has a part of. Consecutive chunks are looked up as one range."""
        bounds = offsets_of(lengths)
        firsts = np.flatnonzero(np.append(True, starts[1:] != (starts + lengths)[:-1]))
        runs = self.table.parts(self._rules.measured[0], starts[firsts], np.add.reduceat(lengths, firsts))
        cuts = offsets_of(runs.lengths)
        return cuts.searchsorted(bounds[1:]) - cuts.searchsorted(bounds[:-1], "right") + 1


class TokenChunks(CachedDataset):
    def __init__(self, cache: Cache, source: PreparedSource) -> None:
        super().__init__(cache, source)
        contents = source.contents
        opener = functools.partial(
            _ChunkIndex, cache, contents.blocks, contents.shard_blocks, source.shards, source.rules
        )
        self.open_index = opener
        self.index = self._chunks = opener()

    def entries_of(self, row_id: int, count: int = 1) -> Ints:
        return self._chunks.entries_of(row_id, count)

    def refresh(self) -> None:
        super().refresh()
        self._chunks.table.mapped.refresh()

    def _place(self, entries: Ints) -> tuple[Ints, Located, Ints]:
        ids, starts, _ = self._chunks.place(entries)
        bounds = self._data.first_elements(self.source.rules.measured[0])
        blocks = bounds[1:-1].searchsorted(starts, "right")
        return ids, Located(blocks, np.zeros_like(blocks)), starts - bounds[blocks]
