"""For `stratify`: cuts the batches of each round to the cost of those that hold its longest rows.

A batch of a few long rows can fall well short of the common cost, as one more row would pass it. Where a source has
whole rounds to itself, the other batches of that round can be made as small, and then no rank waits.
"""

import itertools
from collections.abc import Callable

import numpy as np

from headrace_server.core.arrays import Array, Ints, offsets_of, round_up
from headrace_server.planning.cutting import bounds_of_runs
from headrace_server.planning.limits import Limits, cost_of, total

# A round shrinks to no less than this share of the common cost, and only if that saves this share of the time.
SMALLEST_ROUND, SMALLEST_GAIN = 0.8, 0.005
# About this share of what a round's first batch falls short by is made up by later ones. It starts the search.
REGAINED = 0.42
ATTEMPTS = 5
# The search ends when the batches are too few by at most one and this share.
CLOSE_ENOUGH = 0.006


def match_rounds(widest: Array, sizes: Ints, limits: Limits, ranks: int, places: Callable[[int], Ints]) -> Ints:
    """A cut of descending lengths into whole rounds that wait less, or else `sizes`.

    `places` gives where in the stream each of so many batches goes, longest first.
    """

    def costs_of(sizes: Ints) -> Ints:
        costs: Ints = sizes * cost_of(limits.widths(widest[offsets_of(sizes)[:-1]]).astype(np.int64))
        return costs

    def paid(sizes: Ints) -> float:
        by_round = np.zeros(-(-len(sizes) // ranks))
        np.maximum.at(by_round, places(len(sizes)) // ranks, costs_of(sizes))
        return total(by_round) * len(sizes) / len(by_round)

    leaders = np.unique(places(len(sizes)) // ranks, return_index=True)[1]
    kept = total((costs_of(sizes)[leaders] / limits.max_cost).clip(SMALLEST_ROUND, 1)) / len(leaders)
    count = int(len(sizes) / (kept + (1 - kept) * REGAINED)) // ranks * ranks
    if (1 - kept) / ranks < SMALLEST_GAIN or count <= round_up(len(sizes), ranks):
        return sizes
    matched = _cut_into(count, widest, limits, (places(count) // ranks).tolist(), len(sizes))
    return matched if len(matched) == count and paid(matched) < paid(sizes) else sizes


def _cut_into(count: int, widest: Array, limits: Limits, rounds: list[int], fewest: int) -> Ints:
    """Searches for the smallest cost of a round at which the rows make `count` batches."""
    bounds = bounds_of_runs(widest)
    widths = limits.widths(widest[bounds[:-1]]).astype(np.int64)
    runs = list(zip(bounds[1:].tolist(), cost_of(widths).tolist(), limits.rows_that_fit(widths).tolist()))
    best, share, known = list[int](), SMALLEST_ROUND, (1.0, fewest)
    for _ in range(ATTEMPTS):
        cut = _cut(runs, rounds, limits, int(share * limits.max_cost))
        if len(best) < len(cut) <= count:
            best = cut
        if count - len(best) <= 1 + CLOSE_ENOUGH * count or len(cut) == known[1]:
            break
        slope = (share - known[0]) / (len(cut) - known[1])
        share, known = share + slope * (count * (1 - CLOSE_ENOUGH / 2) - len(cut)), (share, len(cut))
        share = min(1.0, max(share, SMALLEST_ROUND / 2))
    # The last batches, which have the shortest rows, are halved to fill the places that are left.
    kept = max(0, 2 * len(best) - count)
    halves = [(half := limits.round_rows(size // 2), size - half) for size in best[kept:] if size > 1]
    return np.array(best[:kept] + [size for pair in halves for size in pair], np.int64)


def _cut(runs: list[tuple[int, int, int]], rounds: list[int], limits: Limits, smallest: int) -> list[int]:
    """`runs` has each length's end, the cost of a row and the most rows in a batch. `rounds` has each batch's round."""
    sizes: list[int] = []
    budgets, members = [smallest] * len(rounds), [0] * len(rounds)
    start, stop, rows, multiple, coming = 0, 0, runs[-1][0], limits.rows_multiple, iter(runs)
    for own in itertools.chain(rounds, itertools.repeat(-1)):
        if start >= rows:
            break
        while start >= stop:
            stop, cost, room = next(coming)
        budget, before = budgets[own], members[own]
        size = budget // cost if before else room
        # One more row makes the batches before this one wait, and one fewer makes this one wait.
        if (cost - (short := budget - size * cost)) * before < short or not size:
            size += 1
        if size > room:
            size = room
        if multiple > 1:
            size = limits.round_rows(min(size, rows - start))
        if size * cost > budget:
            budgets[own] = size * cost
        members[own] = before + 1
        sizes.append(size)
        start += size
    sizes[-1] -= start - rows
    return sizes
