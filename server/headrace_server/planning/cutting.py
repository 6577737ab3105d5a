"""Cuts a sequence of rows into consecutive batches. Every function returns the batches' sizes."""

import bisect
import functools
import heapq
from collections.abc import Callable

import numpy as np

from headrace_server.core.arrays import Array, Ints, offsets_of, reduce_pieces
from headrace_server.planning.limits import UNLIMITED, Limits, cost_of

# The search for the smallest budget stops within this share of it.
BUDGET_PRECISION = 1024


def cut_greedily(lengths: Array, limits: Limits) -> Ints:
    """Each batch is the longest prefix of the remaining rows that fits, rounded down to `rows_multiple`."""
    if limits.packed:
        return cut_by_total(offsets_of(limits.widths(lengths)), limits.capacity, limits.max_rows or UNLIMITED)
    return cut_runs(*_runs(lengths), limits)


def cut_runs(lengths: Array, bounds: Ints | None, limits: Limits) -> Ints:
    """The same for padded rows. With `bounds`, the lengths descend, and each stands for the rows between two bounds."""
    return _cut_by_room(limits.rows_that_fit(limits.widths(lengths)), bounds, limits)


def _runs(lengths: Array) -> tuple[Array, Ints | None]:
    """Rows that come longest first are cut by their runs of equal length, which are far fewer."""
    if not len(lengths) or (lengths[1:] > lengths[:-1]).any():
        return lengths, None
    bounds = bounds_of_runs(lengths)
    return lengths[bounds[:-1]], bounds


def bounds_of_runs(values: Array) -> Ints:
    return np.concatenate([[0], np.flatnonzero(values[1:] != values[:-1]) + 1, [len(values)]])


def cut_by_total(totals: Ints, most_tokens: int, most_rows: int) -> Ints:
    """Cuts on running totals of tokens. A row above the limit stands alone."""
    sizes, start, count = [], 0, len(totals) - 1
    while start < count:
        fitting = int(totals.searchsorted(totals[start] + most_tokens, "right")) - 1 - start
        sizes.append(min(max(fitting, 1), most_rows))
        start += sizes[-1]
    return np.array(sizes, np.int64)


def _cut_by_room(room: Array, bounds: Ints | None, limits: Limits) -> Ints:
    """`room` holds, for each row or run, the most rows that a batch with it in it may have."""
    if not len(room):
        return np.zeros(0, np.int64)
    if (room[1:] >= room[:-1]).all():
        equal = bounds_of_runs(room)
        return _cut_longest_first(room[equal[:-1]], equal if bounds is None else bounds[equal], limits)
    sizes, start = [], 0
    counting = np.arange(1, min(int(room.max()), len(room)) + 1)
    reach = 64
    while start < len(room):
        ahead = np.minimum.accumulate(room[start : start + min(reach, int(room[start]))])
        fitting = int(np.count_nonzero(ahead >= counting[: len(ahead)]))
        if fitting == reach:
            reach *= 4
            continue
        sizes.append(limits.round_rows(fitting))
        start += sizes[-1]
        reach = max(64, 4 * fitting)
    return np.array(sizes, np.int64)


def _cut_longest_first(room: Array, bounds: Ints, limits: Limits) -> Ints:
    """A batch's first row decides its size, so a whole run of equal batches is one turn of the loop."""
    sizes, repeats, start, count = [], [], 0, int(bounds[-1])
    rooms, stops = room.tolist(), bounds[1:].tolist()
    while start < count:
        run = bisect.bisect(stops, start)
        size = limits.round_rows(min(rooms[run], count - start))
        sizes.append(size)
        repeats.append(min(-(-(stops[run] - start) // size), (count - start) // size))
        start += size * repeats[-1]
    return np.repeat(np.array(sizes, np.int64), np.array(repeats, np.int64))


def share_out(lengths: Array, limits: Limits, count: int, known: Ints) -> Ints:
    """Exactly `count` batches, as equal as the limits allow, given a known cut into no more than that.

    A batch is empty only if there are fewer rows than batches.
    """
    if len(known) == count == 1:
        return known
    by_rows = limits.fix_row_count(lengths)
    if by_rows and (limits.rows_multiple == 1 or len(lengths) <= count * limits.rows_multiple):
        return even_sizes(len(lengths), count)

    def cost(lengths: Array) -> Ints:
        widths = limits.widths(lengths).astype(np.int64)
        return np.ones_like(widths) if by_rows else widths if limits.packed else cost_of(widths)

    if limits.packed:
        totals, most_rows = offsets_of(limits.widths(lengths)), limits.max_rows or UNLIMITED
        sizes = _cheapest_cut(lambda budget: cut_by_total(totals, budget, most_rows), limits.capacity, count, known)
    else:
        distinct, bounds = _runs(lengths)
        costs, room = cost(distinct), limits.rows_that_fit(limits.widths(distinct).astype(np.int64))
        exact = costs.astype(object if costs.max() > 2**32 else np.int64, copy=False)
        sizes = _cheapest_cut(
            lambda budget: _cut_by_room(np.clip(budget // costs, 1, room), bounds, limits),
            int((np.minimum(room, len(lengths)) * costs).max()),
            count,
            known,
            lowest=int((exact if bounds is None else exact * np.diff(bounds)).sum()) // count,
        )
    return _split_until(sizes, lengths, cost, limits, count)


def even_sizes(rows: int, count: int) -> Ints:
    sizes: Ints = rows // count + (np.arange(count) < rows % count)
    return sizes


def _cheapest_cut(cut: Callable[[int], Ints], highest: int, count: int, best: Ints, lowest: int = 0) -> Ints:
    """Bisects for the smallest budget per batch at which the rows still fit in `count` batches."""
    low, high = lowest - 1, highest + 1
    while high - low > max(1, high // BUDGET_PRECISION):
        middle = (low + high) // 2
        sizes = cut(middle)
        if len(sizes) <= count:
            best, high = sizes, middle
        else:
            low = middle
    return best


def _split_until(sizes: Ints, lengths: Array, cost: Callable[[Array], Ints], limits: Limits, count: int) -> Ints:
    """Halves the costliest batches until there are enough, and adds empty ones if the rows run out."""
    if len(sizes) == count:
        return sizes
    bounds = offsets_of(sizes).tolist()

    cost_at = functools.cache(lambda length: int(cost(np.array([length]))[0]))

    def entry(start: int, size: int, longest: int | None = None) -> tuple[int, int, int]:
        longest = int(lengths[start : start + size].max()) if longest is None else longest
        return -size * cost_at(longest) if size > 1 else 0, start, size

    heap = list(map(entry, bounds, sizes.tolist(), reduce_pieces(np.maximum, lengths, sizes).tolist()))
    heapq.heapify(heap)
    while len(bounds) - 1 < count and heap[0][2] > 1:
        _, start, size = heapq.heappop(heap)
        first = limits.round_rows(size // 2)
        heapq.heappush(heap, entry(start, first))
        heapq.heappush(heap, entry(start + first, size - first))
        bounds.append(start + first)
    filled = np.diff(sorted(bounds))
    return np.concatenate([filled, np.zeros(count - len(filled), np.int64)])
