"""One process's index of the local cache: where each run of pages went."""

from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Array, Ints, expand_ranges

EXTENT = np.dtype([("id", "<i8"), ("count", "<i8"), ("position", "<i8")])
# A large cache has a million extents. New ones wait in a second list, so that all are seldom sorted again.
RECENT_SHARE = 1 / 64


class Extents(NamedTuple):
    """Each list is sorted by id, with a row for each of EXTENT's fields."""

    settled: Array = np.empty((3, 0), np.int64)
    recent: Array = np.empty((3, 0), np.int64)

    def positions_of(self, ids: Ints) -> Ints:
        """-1 for a page that is not known."""
        positions = np.full(len(ids), -1)
        for own in self:
            if own.size:
                starts, counts, firsts = own[:, np.maximum(own[0].searchsorted(ids, "right") - 1, 0)]
                positions = np.where((ids >= starts) & (ids < starts + counts), firsts + ids - starts, positions)
        return positions

    def with_more(self, records: Array, live: range) -> "Extents":
        """`live` has the positions that the ring holds. A record that lies outside them is old, or damaged."""
        _, counts, firsts = new = records.view("<i8").reshape(-1, 3).T
        is_sound = (counts > 0) & (counts <= len(live)) & (firsts <= live.stop - counts)
        recent = _merged(self.recent, new[:, is_sound], live.start)
        if recent.size <= RECENT_SHARE * self.settled.size:
            return Extents(self.settled, recent)
        return Extents(_merged(self.settled, recent, live.start))


def _merged(old: Array, new: Array, oldest: int) -> Array:
    """With one extent for each page: the newest that has it, as an older copy may be damaged or gone."""
    both = np.concatenate([old, new], axis=1)
    both = _sorted(both.compress(both[2] + both[1] > oldest, axis=1))
    starts, stops = both[0], both[0] + both[1]
    overlaps = np.append(False, starts[1:] < np.maximum.accumulate(stops)[:-1])
    if not overlaps.any():
        return both
    is_involved = overlaps | np.append(overlaps[1:], False)
    starts, counts, firsts = both[:, is_involved]
    # Cut at every bound, each extent is some parts, and each part goes to the extent that lies furthest on.
    bounds = np.unique([starts, starts + counts])
    begins = bounds.searchsorted(starts)
    sizes = bounds.searchsorted(starts + counts) - begins
    parts, positions = expand_ranges(begins, sizes), np.full(len(bounds) - 1, -1)
    np.maximum.at(positions, parts, np.repeat(firsts - starts, sizes) + bounds[parts])
    newest = np.stack([bounds[:-1], np.diff(bounds), positions]).compress(positions >= 0, axis=1)
    return _sorted(np.concatenate([both.compress(~is_involved, axis=1), newest], axis=1))


def _sorted(extents: Array) -> Array:
    return extents.take(np.argsort(extents[0], kind="stable"), axis=1)
