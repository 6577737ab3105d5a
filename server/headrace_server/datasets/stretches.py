"""Translates between a changed source's entries, their ids, and the tokens that chunks are made of."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Ints
from headrace_server.datasets.joined import Joined
from headrace_server.planning.ranges import NOTHING, Ranges


class Stretch(NamedTuple):
    """Consecutive entries whose ids ascend: one shard of some files, or a change's leftovers."""

    joined: Joined
    entries: Ranges
    ids: Ranges  # of those that are skipped too
    tokens: Ranges = NOTHING  # with `chunk`: those that its ids divide, in ascending order
    chunk: int = 0

    def entries_of(self, ids: Ranges) -> Ranges:
        ids = ids.within(self.ids)
        starts, stops = self._first_entries(np.concatenate([ids.starts, ids.stops])).reshape(2, -1)
        return Ranges(starts, stops - starts)

    def holding(self, units: Ranges) -> Ranges:
        """The entries with any of these ids, or with `chunk` of these tokens."""
        if not self.chunk:
            return self.entries_of(units)
        starts, stops = self.tokens.count_below(units.starts), self.tokens.count_below(units.stops)
        starts, stops = starts[stops > starts] // self.chunk, -(-stops[stops > starts] // self.chunk)
        return self.entries_of(Ranges(starts + self.ids.starts[0], stops - starts).sorted())

    def tokens_of_ids(self, ids: Ranges) -> Ranges:
        numbers = ids.within(self.ids).shifted(-int(self.ids.starts[0]))
        places = Ranges(numbers.starts * self.chunk, numbers.sizes * self.chunk)
        return self.tokens.at(places.within(Ranges.span(0, self.tokens.count)))

    def tokens_of(self, entries: Ranges) -> Ranges:
        own = entries.within(self.entries)
        first, last = self.joined.identify(np.concatenate([own.starts, own.stops - 1]))[0].reshape(2, -1)
        return self.tokens_of_ids(Ranges(first, last + 1 - first))

    def _first_entries(self, ids: Ints) -> Ints:
        """The first entry from each id on, by bisection."""
        low, high = np.full(len(ids), self.entries.starts[0]), np.full(len(ids), self.entries.stops[0])
        while len(open_ := np.flatnonzero(low < high)):
            middle = (low[open_] + high[open_]) // 2
            is_below = self.joined.identify(middle)[0] < ids[open_]
            low[open_], high[open_] = (
                np.where(is_below, middle + 1, low[open_]),
                np.where(is_below, high[open_], middle),
            )
        return low


def holding(stretches: Iterable[Stretch], units: Ranges) -> Ranges:
    return Ranges.joined(own.holding(units) for own in stretches) if units.count else NOTHING


def tokens_of(stretches: Iterable[Stretch], entries: Ranges) -> Ranges:
    return Ranges.joined(own.tokens_of(entries) for own in stretches).sorted()
