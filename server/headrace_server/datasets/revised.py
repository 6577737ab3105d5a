"""A source as it stands between two changes, as a `Dataset`."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Ints
from headrace_server.datasets.dataset import Dataset
from headrace_server.datasets.joined import Joined, Part
from headrace_server.datasets.prepared import Amount, PreparedSource
from headrace_server.datasets.stretches import Stretch, holding
from headrace_server.planning.catalog import RowSize
from headrace_server.planning.passes import Shard
from headrace_server.planning.ranges import Ranges


class Group(NamedTuple):
    """Files that joined a source together."""

    dataset: Dataset
    part: Part
    shards: dict[int, Stretch]  # by the source's shard that each belongs to


class RevisedDataset:
    """It reads the entries of any step. What is asked by id is answered as between those two changes."""

    def __init__(
        self,
        joined: Joined,
        groups: Sequence[Group],
        stretches: Sequence[Stretch],
        shards: list[Shard],
        left_out: Mapping[str, Ranges],
        counts: Mapping[str, int],
    ) -> None:
        """`left_out` has ids, or with `chunk` tokens, by reason."""
        self._joined, self._groups, self._stretches, self._left_out = joined, list(groups), list(stretches), left_out
        self.source = _merged([own.dataset.source for own in groups], shards, counts)
        self.index, self.take, self.column_lengths = joined.index, joined.take, joined.column_lengths
        self.identify, self.origin, self.documents = joined.identify, joined.origin, joined.documents
        self.open_index, self.refresh = joined.open_index, joined.refresh
        per_row, per_token, _ = map(max, zip(*(own.dataset.row_size for own in groups)))
        self.row_size = RowSize(per_row, per_token, self.source.longest)
        self.id_count = max(int(own.ids.stops[0]) for own in stretches)
        self.is_remote = any(own.dataset.is_remote for own in groups)

    def chunks_of(self, document: int) -> tuple[range, int, int]:
        dataset, part, _ = self._group_of(document)
        ids, start, length = dataset.chunks_of(document - part.first_row)
        return range(ids.start + part.first_id, ids.stop + part.first_id) if ids else ids, start, length

    def entries_of(self, row_id: int, count: int = 1) -> Ints:
        regular = [own for group in self._groups for own in group.shards.values()]
        stretches = self._stretches if self.source.rules.chunk else regular
        found = Ranges.joined(own.entries_of(Ranges.span(row_id, count)) for own in stretches)
        return found.without(holding(stretches, Ranges.joined(self._left_out.values()))).values()

    def entries_holding(self, document: int) -> tuple[Ints, str | None]:
        """With `chunk`: those with tokens of a row of the files, and why any of its tokens are left out."""
        ids, start, length = self.chunks_of(document)
        first = Ranges.joined(own.tokens_of_ids(Ranges.span(ids.start, 1)) for own in self._stretches).starts[0]
        tokens, out = Ranges.span(int(first) + start, length), Ranges.joined(self._left_out.values())
        entries = holding(self._stretches, tokens).without(holding(self._stretches, out)).values()
        return entries, next((reason for reason, own in self._left_out.items() if tokens.within(own).count), None)

    def why_skipped(self, row_id: int) -> tuple[str, int | None]:
        units = Ranges.span(row_id, 1)
        if self.source.rules.chunk:
            units = Ranges.joined(own.tokens_of_ids(Ranges.span(row_id, 1)) for own in self._stretches)
        for reason, own in self._left_out.items():
            if units.within(own).count:
                return reason, None
        if self.source.rules.chunk:
            return "no_target", None
        dataset, part, _ = self._group_of(row_id)
        return dataset.why_skipped(row_id - part.first_id)

    def why_empty(self, document: int) -> str:
        dataset, part, _ = self._group_of(document)
        return dataset.why_empty(document - part.first_row)

    def expect_windows_of(self, rows: int) -> None:
        whole = sum(own.dataset.source.entry_count for own in self._groups)
        for own in self._groups:
            own.dataset.expect_windows_of(rows * own.dataset.source.entry_count // whole)

    def _group_of(self, row: int) -> Group:
        return self._groups[int(np.searchsorted([own.part.first_row for own in self._groups], row, "right")) - 1]


def _merged(sources: Sequence[PreparedSource], shards: list[Shard], counts: Mapping[str, int]) -> PreparedSource:
    """For messages and figures, with the files in the order of their rows. It keeps the first files' digests."""
    first, chain = sources[0], itertools.chain.from_iterable
    contents = replace(
        first.contents,
        blocks=list(chain(own.contents.blocks for own in sources)),
        file_rows=list(chain(own.contents.file_rows for own in sources)),
        shard_blocks=list(chain(own.contents.shard_blocks for own in sources)),
    )
    reasons = dict.fromkeys(chain(own.lost for own in sources))
    return replace(
        first,
        listing=replace(first.listing, shards=list(chain(own.listing.shards for own in sources))),
        contents=contents,
        entries=list(chain(own.entries for own in sources)),
        shards=shards,
        longest=max(own.longest for own in sources),
        counts=dict(sum((Counter(own.counts) for own in sources), Counter(counts))),
        served=sum((own.served or Amount() for own in sources), Amount()),
        lost={reason: sum((own.lost.get(reason, Amount()) for own in sources), Amount()) for reason in reasons},
        notes=list(dict.fromkeys(chain(own.notes for own in sources))),
    )
