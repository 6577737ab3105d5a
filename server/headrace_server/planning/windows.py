"""Cuts one window of a pass, without looking at how any other was cut."""

import bisect
import functools
from collections.abc import Callable

import numpy as np

from headrace_server.core.arrays import Array, Ints, expand_ranges
from headrace_server.planning.buckets import arrange_buckets, count_by_bucket
from headrace_server.planning.passes import Entries, Index, Pass
from headrace_server.planning.randomness import Key, permutation
from headrace_server.planning.repeats import filling, may_repeat, repeated
from headrace_server.planning.rounds import Rounds, arrange
from headrace_server.planning.strata import arrange_alike, interleave_strata

Arrange = Callable[[Pass, Entries, Key], Rounds]
NO_BYTES = np.dtype([])


def cut_window(
    plan: Pass, index: Index, window: int, bucket_counts: Ints | None = None, numbered: bool = True
) -> Rounds:
    """Buckets over several windows need `bucket_counts`, which is `count_buckets` of every window.

    A summary need not know which entry is which, and moving their numbers takes a fifth of a large window's time.
    """
    cut = _cut(plan, index, window, bucket_counts, arrange_alike if plan.stratified else arrange, numbered)
    return interleave_strata(cut, (*plan.key, window)) if plan.stratified else cut


def _cut(plan: Pass, index: Index, window: int, bucket_counts: Ints | None, arrange: Arrange, numbered: bool) -> Rounds:
    if plan.limits.buckets:
        arrivals = functools.lru_cache(maxsize=4)(functools.partial(arrivals_of, plan, index))
        return arrange_buckets(plan, window, arrivals, bucket_counts)
    rows, key = read_window(plan, index, window, numbered or may_repeat(plan)), (*plan.key, window)
    if may_repeat(plan) and (positions := filling(plan, rows.lengths, key)):
        return arrange(plan, repeated(rows, positions), key)
    if plan.drop_remainder and window == plan.windows - 1:
        rows = _drop_remainder(plan, rows, key, arrange)
    if not len(rows.entries):
        return Rounds.of(rows, np.zeros(0, np.int64), np.zeros((0, plan.ranks), np.int64), plan.limits)
    return arrange(plan, rows, key)


def needs_bucket_counts(plan: Pass) -> bool:
    return bool(plan.limits.buckets) and plan.windows > 1


def count_buckets(plan: Pass, index: Index, window: int) -> Ints:
    """A window's rows by bucket, from which later windows learn what carries over to them."""
    return count_by_bucket(index.read(*plan.ranges(window))[0], plan.limits)


def read_window(plan: Pass, index: Index, window: int, numbered: bool = True) -> Entries:
    starts, sizes = plan.ranges(window)
    lengths, targets = index.read(starts, sizes)
    entries: Array = np.empty(len(lengths), NO_BYTES)
    if numbered:
        entries = expand_ranges(starts, sizes, np.int32 if (starts + sizes).max() < 2**31 else np.int64)
    # An index may store narrow or unsigned numbers, which the arithmetic on limits would overflow.
    return Entries(entries, lengths.astype(np.int32, copy=False), targets)


def arrivals_of(plan: Pass, index: Index, window: int) -> Entries:
    """A window's rows, in the order in which they join their buckets."""
    rows = read_window(plan, index, window)
    if may_repeat(plan) and (positions := filling(plan, rows.lengths, (*plan.key, window))):
        rows = repeated(rows, positions)
    return rows.at(permutation((*plan.key, window, "rows"), len(rows.entries))) if plan.shuffle else rows


def _drop_remainder(plan: Pass, rows: Entries, key: Key, arrange: Arrange) -> Entries:
    """Drops randomly chosen rows until no round has room for another."""
    count = len(rows.entries)
    candidates = permutation((*key, "drop"), count)

    def without(dropped: int) -> Entries:
        return rows.at(np.sort(candidates[dropped:]))

    if plan.limits.fix_row_count(rows.lengths):
        return without(count % (plan.ranks * plan.limits.full_rows))
    rounds = len(arrange(plan, rows, key).grid)
    one_more = rows.at(np.append(np.arange(count), rows.lengths.argmin()))
    if len(arrange(plan, one_more, key).grid) > rounds:
        return rows
    return without(bisect.bisect(range(count), False, key=lambda n: len(arrange(plan, without(n), key).grid) < rounds))
