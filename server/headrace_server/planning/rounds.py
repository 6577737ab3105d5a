"""Arranges the rows of one window into rounds: sort, cut into batches, group by cost, shuffle."""

import itertools
from dataclasses import dataclass

import numpy as np

from headrace_server.core.arrays import Array, Ints, offsets_of, round_up
from headrace_server.planning.cutting import cut_by_total, cut_greedily, share_out
from headrace_server.planning.limits import UNLIMITED, Limits
from headrace_server.planning.packing import pack
from headrace_server.planning.passes import Entries, Pass
from headrace_server.planning.randomness import Key, ascending, descending, permutation


@dataclass(frozen=True)
class Rounds:
    """Rows in consecutive batches, and the batch that each rank takes in each round. An empty batch is a dummy."""

    rows: Entries
    sizes: Ints  # [batches]
    starts: Ints  # [batches]
    grid: Ints  # [rounds, ranks]
    limits: Limits
    buckets: Ints | None = None  # [batches]
    short: int = 0  # the last rounds that must stay last

    @classmethod
    def of(
        cls, rows: Entries, sizes: Ints, grid: Ints, limits: Limits, buckets: Ints | None = None, short: int = 0
    ) -> "Rounds":
        return cls(rows, sizes, offsets_of(sizes)[:-1], grid, limits, buckets, short)

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.rows) + 4 * self.sizes.nbytes


def arrange(plan: Pass, rows: Entries, key: Key) -> Rounds:
    order, sizes, lengths = cut_rows(plan, rows.lengths, key)
    rows = Entries(rows.entries.take(order), lengths, rows.targets.take(order))
    sizes, short = spread_tail(rows.lengths, sizes, plan.limits, plan.ranks)
    batches = np.arange(len(sizes))
    grid = batches.reshape(-1, plan.ranks)
    if plan.shuffle and not plan.curriculum:
        free = len(grid) - short
        if plan.ranks > 1:
            costs = plan.limits.costs(rows.lengths, sizes)[: free * plan.ranks]
            batches[: len(costs)] = np.argsort(-costs, kind="stable")
        grid[:free] = grid[permutation((*key, "rounds"), free)]
    return Rounds.of(rows, sizes, grid, plan.limits, short=short)


def cut_rows(plan: Pass, lengths: Array, key: Key) -> tuple[Ints, Ints, Array]:
    """The order of the rows, the sizes of the batches cut from it, and the lengths in that order."""
    ties = (*key, "rows") if plan.shuffle else None
    if plan.curriculum:
        return _cut_in_order(lengths, ascending(lengths, ties), plan.limits)
    if plan.pool is None:
        return cut_sorted(lengths, plan.limits, plan.ranks, ties)
    order = permutation(ties, len(lengths)) if ties else np.arange(len(lengths))
    if plan.pool == 0:
        return _cut_in_order(lengths, order, plan.limits)
    pooled, sizes, lengths = _cut_pools(lengths[order], plan.limits, plan.pool)
    return order[pooled], sizes, lengths


def _cut_in_order(lengths: Array, order: Ints, limits: Limits) -> tuple[Ints, Ints, Array]:
    lengths = lengths.take(order)
    return order, cut_greedily(lengths, limits), lengths


def cut_sorted(lengths: Array, limits: Limits, ranks: int, ties: Key | None) -> tuple[Ints, Ints, Array]:
    order = descending(lengths, ties)
    lengths = longest_first(lengths, order)
    if not limits.packed:
        return order, cut_greedily(lengths, limits), lengths
    packed, sizes = pack(lengths, limits, ranks)
    return order.take(packed), sizes, lengths.take(packed)


def longest_first(lengths: Array, order: Ints) -> Array:
    """Counting is quicker than following the order through a window that outgrows the processor's caches."""
    if (longest := int(lengths.max(initial=0))) * 1024 > len(lengths):
        return lengths.take(order)
    return np.repeat(np.arange(longest, -1, -1, dtype=lengths.dtype), np.bincount(lengths)[::-1])


def _cut_pools(lengths: Array, limits: Limits, pool: int) -> tuple[Ints, Ints, Array]:
    """Sorts and cuts each run of rows that would fill `pool` batches."""
    most_rows = pool * limits.full_rows if limits.max_rows else UNLIMITED
    if limits.fix_row_count(lengths):
        # Such pools end where batches do, so all can be cut at once.
        by_length = descending(lengths, None)
        return _cut_in_order(lengths, by_length[ascending(by_length // most_rows, None)], limits)
    bounds = offsets_of(cut_by_total(offsets_of(limits.widths(lengths)), pool * limits.capacity, most_rows)).tolist()
    cuts = [cut_sorted(lengths[start:stop], limits, 1, None) for start, stop in itertools.pairwise(bounds)]
    order = np.concatenate([start + inner for start, (inner, _, _) in zip(bounds, cuts)])
    return order, np.concatenate([sizes for _, sizes, _ in cuts]), lengths.take(order)


def spread_tail(lengths: Array, sizes: Ints, limits: Limits, ranks: int) -> tuple[Ints, int]:
    """Recuts the last batches to end on a whole round. Also returns how many rounds are short of a fixed row count."""
    fixed = limits.fix_row_count(lengths)
    if fixed:
        kept = len(lengths) // (ranks * limits.full_rows) * ranks
    elif len(sizes) % ranks:
        # The round before shares the tail, so that no step is a sliver with the weight of a whole one.
        kept = max(0, len(sizes) // ranks - 1) * ranks
    else:
        kept = len(sizes)
    if kept == len(sizes):
        return sizes, 0
    tail = sizes[kept:]
    if ranks > 1:
        tail = share_out(lengths[-int(tail.sum()) :], limits, round_up(len(tail), ranks), tail)
    return np.concatenate([sizes[:kept], tail]), len(tail) // ranks if fixed else 0
