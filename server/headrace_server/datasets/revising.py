"""Takes a source through the changes of its rows, and works out what each pass under way has yet to serve.

What a change leaves out is held as row ids, or with `chunk` as tokens, so that it stays out however rows are cut later.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from headrace.errors import JobError
from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.core.digests import key_of
from headrace_server.datasets.dataset import Dataset
from headrace_server.datasets.joined import Joined
from headrace_server.datasets.leftovers import LeftoverChunks, LeftoverPieces
from headrace_server.datasets.revised import Group, RevisedDataset
from headrace_server.datasets.stretches import Stretch, holding, tokens_of
from headrace_server.ingest.tokens.table import table_of
from headrace_server.planning.catalog import Keep
from headrace_server.planning.passes import Entries, Shard
from headrace_server.planning.phases import Rests
from headrace_server.planning.ranges import NOTHING, Ranges, Selection
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table

PART_ENTRIES = 2**21


class _Before(NamedTuple):
    stretches: list[Stretch]
    whole: dict[int, Ranges]
    groups: int
    removed: Ranges


class Reviser:
    def __init__(self, cache: Cache, dataset: Dataset, rotates: bool, keep: Keep) -> None:
        self._cache, self._rotates, self._keep = cache, rotates, keep
        self.joined, self._digest = Joined(), ""  # of all entries so far
        self._groups: list[Group] = []
        self._stretches: list[Stretch] = []  # those that passes can still serve
        self._excluded, self._excluded_count, self._removed = NOTHING, 0, NOTHING  # the last are rows
        self._served: dict[tuple[int, int], Ranges] = {}  # by shard and pass: ids, as of the last new index
        self._has_split = False  # some row, under any settings so far
        self._add_group(dataset)
        self._whole = self._entries_of(self._groups)  # the entries of a pass over each shard

    def revise(
        self, datasets: Sequence[Dataset], removed_files: Sequence[int], exclude: Sequence[int], rests: Rests
    ) -> tuple[RevisedDataset, list[Selection], dict[int, Selection]]:
        """`datasets` has one for each group of files. Also gives the entries of each shard, and of each pass's rest."""
        before = _Before(self._stretches, self._whole, len(self._groups), self._removed)
        ids, was_chunked, count = Ranges.of(np.unique(exclude)), self._chunk, self._id_count
        excluded = Ranges.joined(own.tokens_of_ids(ids) for own in self._stretches) if was_chunked else ids
        self._excluded_count += ids.count if excluded.without(self._excluded).count else 0
        self._excluded = Ranges.joined([self._excluded, excluded]).sorted()
        if is_recut := any(new is not old.dataset for new, old in zip(datasets, self._groups)):
            self._groups, self._stretches = [], []
        for dataset in datasets[len(self._groups) :]:
            self._add_group(dataset)
        if ids.count and max(exclude) >= (count := count if was_chunked else self._first_rows[-1]):
            what = "chunks" if was_chunked else "rows"
            raise JobError(
                f"`exclude` names {max(exclude):,}, and it has {count:,} {what}, counted from 0; check the id"
            )
        if self._chunk and not was_chunked:
            self._excluded = self._tokens_of_rows(self._excluded)
        firsts, files = self._first_rows, np.array(removed_files, np.int64)
        self._removed = Ranges(firsts[files], firsts[files + 1] - firsts[files])
        removed = self._tokens_of_rows(self._removed) if self._chunk else self._removed
        out = Ranges.joined([self._excluded, removed]).sorted()

        added = self._entries_of(self._groups[before.groups :])
        if is_recut or before.removed.without(self._removed).count:
            whole = self._entries_of(self._groups)
        else:
            whole = {own: Ranges.joined([before.whole.get(own, NOTHING), added[own]]) for own in added}
        self._whole = {shard: self._without(own, out) for shard, own in whole.items()}
        left = {}
        for shard, (number, rest) in rests.items():
            entries = self._carried(before, shard, number, rest.entries, out) if is_recut else rest.entries
            entries = self._without(Ranges.joined([entries, added[shard]]), out)
            left[shard] = Selection(entries, rest.is_shuffled and not is_recut and not added[shard].count)

        reasons = {"removed": removed, "excluded": self._excluded}
        counts = {
            "removed": self._removed.count,
            "excluded": self._excluded_count if self._chunk else self._excluded.count,
        }
        revised = RevisedDataset(self.joined, self._groups, self._stretches, self._shards(), reasons, counts)
        return revised, list(map(Selection, self._whole.values())), left

    @property
    def revision(self) -> str:
        return self._digest if len(self.joined.parts) > 1 else ""

    @property
    def _chunk(self) -> int:
        return self._groups[0].dataset.source.rules.chunk or 0

    @property
    def _id_count(self) -> int:
        return max((int(own.ids.stops[0]) for own in self._stretches), default=0)

    @property
    def _first_rows(self) -> Ints:
        """Of each file."""
        return offsets_of([rows for own in self._groups for rows in own.dataset.source.contents.file_rows])

    def _table(self) -> Table:
        return table_of(self._cache, [block for own in self._groups for block in own.dataset.source.contents.blocks])

    def _add_group(self, dataset: Dataset) -> None:
        source, chunk, first_id = dataset.source, dataset.source.rules.chunk or 0, self._id_count
        part = self.joined.add(dataset, source.entry_count, first_id, int(self._first_rows[-1]), bool(chunk))
        first_token = sum(own.tokens.count for group in self._groups for own in group.shards.values())
        first_shard, stretches = sum(len(own.shards) for own in self._groups) * self._rotates, {}
        sizes = [
            own.columns[source.stored_rules.measured[0]].elements if chunk else own.rows
            for own in source.contents.blocks
        ]
        by_shard = np.diff(offsets_of(sizes)[offsets_of(source.contents.shard_blocks)]).tolist()
        for number, (shard, size) in enumerate(zip(source.shards, by_shard), first_shard):
            entries, ids = (
                Ranges.span(part.first + shard.first, shard.rows),
                Ranges.span(first_id, -(-size // (chunk or 1))),
            )
            stretches[number] = Stretch(self.joined, entries, ids, Ranges.span(first_token, size * bool(chunk)), chunk)
            first_id, first_token = first_id + ids.count, first_token + size
        self._groups = [*self._groups, Group(dataset, part, stretches)]
        self._stretches = [*self._stretches, *stretches.values()]
        self._has_split |= "split" in source.counts
        self._digest = key_of(self._digest, _identity(dataset))

    def _entries_of(self, groups: Sequence[Group]) -> dict[int, Ranges]:
        """For each of the source's shards, their own entries there."""
        shards = dict.fromkeys(shard for own in self._groups for shard in own.shards)
        return {
            shard: Ranges.joined(own.shards[shard].entries for own in groups if shard in own.shards) for shard in shards
        }

    def _shards(self) -> list[Shard]:
        """The tokens of the entries that are left are estimated."""
        rows, tokens = [0] * len(self._whole), [0] * len(self._whole)
        for group in self._groups:
            for number, own in zip(group.shards, group.dataset.source.shards):
                rows[number], tokens[number] = rows[number] + own.rows, tokens[number] + own.tokens
        return [Shard(0, own.count, tokens[at] * own.count // rows[at]) for at, own in self._whole.items()]

    def _without(self, entries: Ranges, out: Ranges) -> Ranges:
        """Chunks that lose only some of their tokens are joined again."""
        touched = holding(self._stretches, out)
        saved = tokens_of(self._stretches, entries.within(touched)).without(out) if self._chunk else NOTHING
        return Ranges.joined([entries.without(touched), self._chunks_of(saved)])

    def _carried(self, before: _Before, shard: int, number: int, rest: Ranges, out: Ranges) -> Ranges:
        """What a pass has not served, as entries of a new index. It includes rows that the old index left out."""
        if before.stretches[0].chunk:
            return self._chunks_of(tokens_of(before.stretches, rest).without(out))
        # A file that returns waits for the next pass, as this one may have served its rows before it was removed.
        earlier = self._served.get((shard, number), NOTHING), before.removed
        served = Ranges.joined([*earlier, self._ids_of(before.whole[shard].without(rest))]).sorted()
        self._served[shard, number] = served
        own = [group.shards[shard] for group in self._groups[: before.groups] if shard in group.shards]
        pieces = rest.within(holding(before.stretches, served)) if self._has_split else NOTHING
        if self._chunk:
            tokens = Ranges.joined(each.tokens for each in own).without(self._tokens_of_rows(served))
            if pieces.count:
                rows = Entries.read(self.joined.index, pieces.values())
                ids, offsets = self.joined.identify(rows.entries)
                tokens = Ranges.joined([tokens, Ranges(self._first_tokens(ids) + offsets, rows.lengths)])
            return self._chunks_of(tokens.sorted().without(out))
        entries = Ranges.joined(each.entries for each in own).without(holding(own, served))
        return Ranges.joined([self._pieces_of(pieces), entries])

    def _ids_of(self, entries: Ranges) -> Ranges:
        def find() -> Array:
            parts = (np.unique(self.joined.identify(own.values())[0]) for own in entries.in_parts(PART_ENTRIES))
            return Ranges.joined(map(Ranges.of, parts)).sorted().to_array()

        return Ranges(*self._kept("ids", entries, find))

    def _chunks_of(self, tokens: Ranges) -> Ranges:
        if not tokens.count:
            return NOTHING
        source = self._groups[0].dataset.source
        kept = functools.partial(self._kept, "chunks", tokens)
        made = LeftoverChunks(self._table(), source.stored_rules, source.stored_types, tokens, kept)
        first_id = self._id_count
        part = self.joined.add(made, made.count, first_id, 0, is_chunked=True)
        entries, ids = Ranges.span(part.first, made.count), Ranges.span(first_id, made.count)
        self._stretches = [*self._stretches, Stretch(self.joined, entries, ids, tokens, self._chunk)]
        self._digest = key_of(self._digest, tokens.digest())
        return entries.without(made.untargeted.shifted(part.first))

    def _pieces_of(self, earlier: Ranges) -> Ranges:
        if not earlier.count:
            return NOTHING
        source = self._groups[0].dataset.source
        if source.work:
            raise JobError(
                "rows that are split for `process` cannot be cut anew within a pass; keep their `max_length`"
            )
        made = LeftoverPieces(
            self.joined, source.rules, earlier.values(), functools.partial(self._kept, "pieces", earlier)
        )
        part = self.joined.add(made, made.count, 0, 0, is_chunked=False)
        entries = Ranges.span(part.first, made.count)
        self._stretches = [*self._stretches, Stretch(self.joined, entries, Ranges.span(0, int(self._first_rows[-1])))]
        self._digest = key_of(self._digest, earlier.digest())
        return entries.without(made.untargeted.shifted(part.first))

    def _kept(self, what: str, of: Ranges, make: Callable[[], Array]) -> Array:
        return self._keep((what, self._digest, of.digest()), make)

    def _tokens_of_rows(self, rows: Ranges) -> Ranges:
        starts, stops = self._first_tokens(np.concatenate([rows.starts, rows.stops])).reshape(2, -1)
        return Ranges(starts, stops - starts)

    def _first_tokens(self, rows: Ints) -> Ints:
        """The row after the last begins where that ends."""
        if not len(rows):
            return rows
        table, column = self._table(), self._groups[0].dataset.source.stored_rules.measured[0]
        located = table.locate(np.minimum(rows, last := table.first_rows[-1] - 1))
        starts, lengths = table.extents(column, located)
        found: Ints = table.first_elements(column)[located.numbers] + starts + lengths * (rows > last)
        return found


def _identity(dataset: Dataset) -> str:
    source = dataset.source
    return key_of(source.data_digest, source.index_digest, source.rules, source.contents.shard_blocks)
