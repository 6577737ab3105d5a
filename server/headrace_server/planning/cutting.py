"""Cuts a sequence of rows into consecutive batches. Every function returns the batches' sizes."""

import heapq
from collections.abc import Callable

import numpy as np

from headrace_server.arrays import Array, Ints, offsets_of
from headrace_server.planning.limits import UNLIMITED, Limits, cost_of

# The search for the smallest budget stops within this share of it.
BUDGET_PRECISION = 1024


def cut_greedily(lengths: Array, limits: Limits) -> Ints:
    """Each batch is the longest prefix of the remaining rows that fits, rounded down to `rows_multiple`."""
    widths = limits.widths(lengths)
    if limits.packed:
        return cut_by_total(offsets_of(widths), limits.capacity, limits.max_rows or UNLIMITED)
    return _cut_by_room(limits.rows_that_fit(widths), limits)


def cut_by_total(totals: Ints, most_tokens: int, most_rows: int) -> Ints:
    """Cuts on running totals of tokens. A row above the limit stands alone."""
    sizes, start, count = [], 0, len(totals) - 1
    while start < count:
        fitting = int(totals.searchsorted(totals[start] + most_tokens, "right")) - 1 - start
        sizes.append(min(max(fitting, 1), most_rows))
        start += sizes[-1]
    return np.array(sizes, np.int64)


def _cut_by_room(room: Array, limits: Limits) -> Ints:
    """`room` holds, for each row, the most rows that a batch with this row in it may have."""
    if (room[1:] >= room[:-1]).all():
        return _cut_longest_first(room, limits)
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


def _cut_longest_first(room: Array, limits: Limits) -> Ints:
    """A batch's first row decides its size, so a whole stretch of equal batches is one turn of the loop."""
    sizes, repeats, start = [], [], 0
    while start < len(room):
        size = limits.round_rows(min(int(room[start]), len(room) - start))
        stretch = int(room.searchsorted(room[start], "right")) - start
        sizes.append(size)
        repeats.append(min(-(-stretch // size), (len(room) - start) // size))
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
    widths = limits.widths(lengths).astype(np.int64)
    costs = np.ones_like(widths) if by_rows else widths if limits.packed else cost_of(widths)
    if limits.packed:
        totals, most_rows = offsets_of(widths), limits.max_rows or UNLIMITED
        sizes = _cheapest_cut(lambda budget: cut_by_total(totals, budget, most_rows), limits.capacity, count, known)
    else:
        room = limits.rows_that_fit(widths)
        sizes = _cheapest_cut(
            lambda budget: _cut_by_room(np.clip(budget // costs, 1, room), limits),
            int((np.minimum(room, len(room)) * costs).max()),
            count,
            known,
            lowest=int(costs.sum(dtype=object if costs.max() > 2**32 else np.int64)) // count,
        )
    return _split_until(sizes, costs, limits, count)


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


def _split_until(sizes: Ints, row_costs: Ints, limits: Limits, count: int) -> Ints:
    """Halves the costliest batches until there are enough, and adds empty ones if the rows run out."""
    if len(sizes) == count:
        return sizes
    bounds = offsets_of(sizes).tolist()

    def entry(start: int, size: int) -> tuple[int, int, int]:
        return -size * int(row_costs[start : start + size].max()) if size > 1 else 0, start, size

    heap = [entry(start, size) for start, size in zip(bounds, sizes.tolist())]
    heapq.heapify(heap)
    while len(bounds) - 1 < count and heap[0][2] > 1:
        _, start, size = heapq.heappop(heap)
        first = limits.round_rows(size // 2)
        heapq.heappush(heap, entry(start, first))
        heapq.heappush(heap, entry(start + first, size - first))
        bounds.append(start + first)
    filled = np.diff(sorted(bounds))
    return np.concatenate([filled, np.zeros(count - len(filled), np.int64)])
