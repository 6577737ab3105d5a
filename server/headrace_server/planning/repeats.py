"""Under weighted mixing, a source smaller than a round repeats its rows to fill one.

In a large world such a round is millions of copies, and every round is a pass of its own. So what does not depend on
the order of the copies is worked out from their counts, and only a round that is served is laid out row by row.
"""

import bisect
import functools
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.planning.buckets import bucket_of, count_by_bucket
from headrace_server.planning.cutting import cut_greedily, cut_runs
from headrace_server.planning.limits import Limits, cost_of
from headrace_server.planning.packing import pack
from headrace_server.planning.passes import Entries, Pass
from headrace_server.planning.randomness import Key
from headrace_server.planning.rounds import cut_rows, spread_tail


class RepeatedRound(NamedTuple):
    """A round, without the order of its rows."""

    copies: Ints  # of each row of the source
    slots: int
    largest: int  # the slots of the largest batch
    costliest: int  # the cost of the costliest batch


class _Histogram(NamedTuple):
    """Descending lengths and the rows of each, as bytes so that they can be a key."""

    lengths: bytes
    counts: bytes

    @classmethod
    def of(cls, lengths: Array, copies: Ints | None = None) -> "_Histogram":
        distinct, inverse = np.unique(-lengths, return_inverse=True)
        return cls((-distinct).astype(np.int32).tobytes(), np.bincount(inverse, copies).astype(np.int64).tobytes())

    def arrays(self) -> tuple[Array, Ints]:
        return np.frombuffer(self.lengths, np.int32), np.frombuffer(self.counts, np.int64)


def may_repeat(plan: Pass) -> bool:
    return plan.repeat is not None and plan.windows == 1


def filling(plan: Pass, lengths: Array, key: Key) -> range:
    """The positions, modulo the source's rows, that fill a round. It is empty if the source is larger than that.

    No row gets more than one serving ahead of another.
    """
    count, limits = len(lengths), plan.limits
    if limits.buckets:
        found = count_by_bucket(lengths, limits).tolist()
        return range(count * min(plan.ranks * size // own for (_, size), own in zip(limits.buckets, found) if own))
    if limits.fix_row_count(lengths):
        full = plan.ranks * limits.full_rows
        first = (plan.repeat or 0) * full % count
        return range(first, first + full if count < full else first)
    most = plan.ranks * plan.rows_per_batch // count
    if most and _is_sorted(plan):
        return range(count * _copies_when_sorted(_Histogram.of(lengths), limits, plan.ranks, most))

    def overflows(copies: int) -> bool:
        return len(cut_rows(plan, np.tile(lengths, copies), key)[1]) > plan.ranks

    return range(count * bisect.bisect(range(1, most + 1), False, key=overflows))


def repeated(rows: Entries, positions: range) -> Entries:
    return Entries(*(np.resize(np.roll(field, -positions.start), len(positions)) for field in rows))


def repeated_rounds(plan: Pass, rows: Entries, key: Key) -> list[RepeatedRound] | None:
    """The rounds of a pass in the order served, or None if only laying out their rows can tell."""
    if plan.stratified:
        return None  # its copies fill only one batch
    if not (plan.limits.buckets or _is_sorted(plan)) or not (positions := filling(plan, rows.lengths, key)):
        return None
    whole, rest = divmod(len(positions), count := len(rows.lengths))
    copies = whole + ((np.arange(count) - positions.start) % count < rest)
    if not plan.limits.buckets:
        return [RepeatedRound(copies, *_measure_sorted(_Histogram.of(rows.lengths, copies), plan.limits, plan.ranks))]
    membership, full, short = bucket_of(rows.lengths, plan.limits), [], []
    for bucket, (bound, size) in enumerate(plan.limits.buckets):
        slots = size * bound
        own = RepeatedRound(copies * (membership == bucket), plan.ranks * slots, slots, size * cost_of(bound))
        if own.copies.sum() == plan.ranks * size:
            full.append(own)
        elif own.copies.any() and not plan.drop_remainder:
            short.append(own)
    return full + short if len(full) < 2 else None  # full rounds come in the order that they filled


def _is_sorted(plan: Pass) -> bool:
    return plan.pool is None and not plan.curriculum


@functools.lru_cache(maxsize=1024)
def _copies_when_sorted(histogram: _Histogram, limits: Limits, ranks: int, most: int) -> int:
    lengths, counts = histogram.arrays()

    def overflows(copies: int) -> bool:
        if limits.packed:
            return len(pack(np.repeat(lengths, counts * copies), limits, ranks)[1]) > ranks
        return len(cut_runs(lengths, offsets_of(counts * copies), limits)) > ranks

    return bisect.bisect(range(1, most + 1), False, key=overflows)


@functools.lru_cache(maxsize=1024)
def _measure_sorted(histogram: _Histogram, limits: Limits, ranks: int) -> tuple[int, int, int]:
    lengths = np.repeat(*histogram.arrays())
    if limits.packed:
        order, sizes = pack(lengths, limits, ranks)
        lengths = lengths.take(order)
    else:
        sizes = cut_greedily(lengths, limits)
    sizes, _ = spread_tail(lengths, sizes, limits, ranks)
    slots = limits.slots(lengths, sizes)
    return int(slots.sum()), int(slots.max()), int(limits.costs(lengths, sizes).max())
