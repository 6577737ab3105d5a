"""A sequence of numbers held as its runs. What is left of a pass is few of those, however many rows it has."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash

from headrace_server.core.arrays import Array, Ints, expand_ranges, int32_if_fits, offsets_of

BEYOND = 2**62


class Ranges:
    """No range is empty, and none begins where the one before it ends. They need not ascend."""

    def __init__(self, starts: Array, sizes: Array) -> None:
        starts, sizes = (np.asarray(own, np.int64)[np.asarray(sizes) > 0] for own in (starts, sizes))
        is_first = np.ones(len(starts), bool)
        is_first[1:] = starts[1:] != (starts + sizes)[:-1]
        self._starts = int32_if_fits(starts[is_first])
        self._bounds = int32_if_fits(offsets_of(sizes)[np.append(is_first, True)])
        self.count = int(self._bounds[-1])

    @classmethod
    def span(cls, first: int, count: int) -> "Ranges":
        return cls(np.array([first]), np.array([count]))

    @classmethod
    def of(cls, values: Array) -> "Ranges":
        return cls(values, np.ones(len(values), np.int64))

    @classmethod
    def joined(cls, parts: Iterable["Ranges"]) -> "Ranges":
        pairs = [(np.zeros(0, np.int64),) * 2, *((own.starts, own.sizes) for own in parts)]
        return cls(*map(np.concatenate, zip(*pairs)))

    @property
    def starts(self) -> Ints:
        return self._starts.astype(np.int64)

    @property
    def sizes(self) -> Ints:
        return np.diff(self._bounds).astype(np.int64)

    @property
    def stops(self) -> Ints:
        return self.starts + self.sizes

    @property
    def nbytes(self) -> int:
        return self._starts.nbytes + self._bounds.nbytes

    def values(self) -> Ints:
        return expand_ranges(self.starts, self.sizes)

    def in_parts(self, size: int) -> Iterator["Ranges"]:
        for first in range(0, self.count, size):
            yield self.at(Ranges.span(first, min(size, self.count - first)))

    def shifted(self, by: int) -> "Ranges":
        return Ranges(self.starts + by, self.sizes)

    def locate(self, starts: Ints, sizes: Ints) -> tuple[Ints, Ints, Ints]:
        """What lies at these ranges of places in the sequence: how many pieces each has, their starts and sizes."""
        bounds, stops = self._bounds, starts + sizes
        first = bounds.searchsorted(starts.astype(bounds.dtype), "right") - 1
        counts = (bounds.searchsorted(stops.astype(bounds.dtype)) - first) * (sizes > 0)
        own = expand_ranges(first, counts)
        begins = np.maximum(np.repeat(starts, counts), bounds[own])
        ends = np.minimum(np.repeat(stops, counts), bounds[own + 1])
        return counts, begins - bounds[own] + self._starts[own], ends - begins

    def at(self, places: "Ranges") -> "Ranges":
        return Ranges(*self.locate(places.starts, places.sizes)[1:])

    def sorted(self) -> "Ranges":
        """Each number once, in ascending order."""
        order = np.argsort(self._starts, kind="stable")
        starts, stops = self.starts[order], np.maximum.accumulate(self.stops[order])
        starts[1:] = np.maximum(starts[1:], stops[:-1])
        return Ranges(starts, stops - starts)

    def within(self, other: "Ranges") -> "Ranges":
        """The numbers that the other has too, in the order of these."""
        other = other.sorted()
        lows, highs, starts, stops = other.starts, other.stops, self.starts, self.stops
        first = highs.searchsorted(starts, "right")
        counts = lows.searchsorted(stops) - first
        own = expand_ranges(first, counts)
        begins = np.maximum(np.repeat(starts, counts), lows[own])
        return Ranges(begins, np.minimum(np.repeat(stops, counts), highs[own]) - begins)

    def without(self, other: "Ranges") -> "Ranges":
        other = other.sorted()
        starts = np.append(0, other.stops)
        return self.within(Ranges(starts, np.append(other.starts, BEYOND) - starts))

    def count_below(self, values: Ints) -> Ints:
        """For ranges that ascend: how many of their numbers lie below each value."""
        own = (self.starts.searchsorted(values, "right") - 1).clip(0)
        counts: Ints = self._bounds[own] + (values - self.starts[own]).clip(0, self.sizes[own])
        return counts

    def to_array(self) -> Array:
        """`Ranges(*array)` reads it back."""
        return int32_if_fits(np.stack([self.starts, self.sizes]))

    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(np.concatenate([self.starts, self.sizes]).astype("<i8").tobytes())


NOTHING = Ranges.span(0, 0)


@dataclass(frozen=True, init=False)
class Selection:
    """The entries of a pass that does not cover one stretch of an index. Keys and comparisons go by their digest."""

    digest: str
    is_shuffled: bool  # they come in the order of an earlier pass's windows, which the new windows follow

    def __init__(self, entries: Ranges, is_shuffled: bool = False) -> None:
        self.entries: Ranges
        vars(self).update(digest=entries.digest(), is_shuffled=is_shuffled, entries=entries)
