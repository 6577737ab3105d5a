"""Rounds of fixed shapes. A row joins the first bucket that fits it, and a full round of a bucket is emitted.

What a window leaves in a bucket carries over to the next, so only the end of a pass has short rounds.
"""

import functools
from collections.abc import Callable

import numpy as np

from headrace_server.core.arrays import Array, Ints
from headrace_server.planning.cutting import even_sizes
from headrace_server.planning.limits import Limits
from headrace_server.planning.passes import Entries, Pass
from headrace_server.planning.randomness import permutation
from headrace_server.planning.rounds import Rounds


def bucket_of(lengths: Array, limits: Limits) -> Ints:
    return np.searchsorted([bound for bound, _ in limits.buckets], lengths)


def count_by_bucket(lengths: Array, limits: Limits) -> Ints:
    return np.bincount(bucket_of(lengths, limits), minlength=len(limits.buckets))


def arrange_buckets(plan: Pass, window: int, arrivals: Callable[[int], Entries], bucket_counts: Ints | None) -> Rounds:
    """`arrivals` gives a window's rows in the order they arrive, and `bucket_counts` every window's counts."""
    rows = arrivals(window)
    membership = bucket_of(rows.lengths, plan.limits)
    last = window == plan.windows - 1
    parts: list[Entries] = [rows.at(slice(0))]
    sizes: list[Ints] = [np.zeros(0, np.int64)]
    buckets: list[int] = []
    completed: list[int] = []  # when each round became full; a short round never did
    for bucket, (_, batch_rows) in enumerate(plan.limits.buckets):
        full = batch_rows * plan.ranks
        own = np.flatnonzero(membership == bucket)
        before = np.zeros(0, np.int64) if bucket_counts is None else bucket_counts[:window, bucket]
        carried = int(before.sum()) % full
        count, left = divmod(carried + len(own), full)
        flush = last and left > 0 and not plan.drop_remainder
        if not count and not flush:
            continue
        earlier = _carried_rows(plan, bucket, carried, arrivals, before)
        members = Entries.joined([*earlier, rows.at(own)])
        if last and plan.drop_remainder:
            members = members.at(np.sort(permutation((*plan.key, "drop", bucket), len(members.entries))[left:]))
        parts.append(members.at(slice(None if flush else count * full)))
        sizes += [np.full(count * plan.ranks, batch_rows)] + [even_sizes(left, plan.ranks)] * flush
        buckets += [bucket] * (count + flush)
        completed += own[full - carried - 1 :: full].tolist() + [len(membership)] * flush
    order = np.argsort(completed, kind="stable")
    if plan.shuffle:
        free = len(completed) - completed.count(len(membership))
        order[:free] = order[permutation((*plan.key, window, "rounds"), free)]
    grid = np.arange(len(buckets) * plan.ranks).reshape(-1, plan.ranks)[order]
    shapes = np.repeat(np.array(buckets, np.int64), plan.ranks)
    return Rounds.of(Entries.joined(parts), np.concatenate(sizes), grid, plan.limits, shapes)


def carried_into(plan: Pass, window: int, arrivals: Callable[[int], Entries], bucket_counts: Ints) -> Ints:
    """The entries of earlier windows that wait in their buckets, in ascending order."""
    parts, arrivals = [np.zeros(0, np.int64)], functools.lru_cache(maxsize=4)(arrivals)
    for bucket, (_, batch_rows) in enumerate(plan.limits.buckets):
        before = bucket_counts[:window, bucket]
        count = int(before.sum()) % (batch_rows * plan.ranks)
        parts += [own.entries for own in _carried_rows(plan, bucket, count, arrivals, before)]
    return np.sort(np.concatenate(parts))


def _carried_rows(
    plan: Pass, bucket: int, count: int, arrivals: Callable[[int], Entries], before: Ints
) -> list[Entries]:
    """The last rows to join a bucket in the windows before."""
    parts: list[Entries] = []
    for window in np.flatnonzero(before)[::-1].tolist():
        if count == 0:
            break
        rows = arrivals(window)
        parts.insert(0, rows.at(np.flatnonzero(bucket_of(rows.lengths, plan.limits) == bucket)[-count:]))
        count -= len(parts[0].entries)
    return parts
