"""For `stratify`: cuts a window into batches of like cost, and orders them so that any few in a row span all lengths.

Neither depends on where steps begin, so a step is a fair sample under any ramp, and for any share of a mixture.
"""

import functools

import numpy as np

from headrace_server.core.arrays import Array, Ints, expand_ranges, reduce_pieces, round_up
from headrace_server.planning.cutting import bounds_of_runs, cut_greedily, share_out
from headrace_server.planning.limits import Limits
from headrace_server.planning.matching import match_rounds
from headrace_server.planning.packing import pack, pack_by_cost
from headrace_server.planning.passes import Entries, Pass
from headrace_server.planning.randomness import DIGIT_BITS, Key, ascending, descending, permutation, random_digits
from headrace_server.planning.rounds import Rounds, arrange, longest_first, spread_tail

# 2^32 over the golden ratio. Any run of its multiples, modulo 2^32, is spread about evenly.
GOLDEN_STRIDE = 2_654_435_769
# In the sorted order a row falls back by up to half a batch, or this many rows, or past those within this part of its
# length, whichever is most.
FEWEST_PASSED, LIKE_LENGTH = 6, 256


def arrange_alike(plan: Pass, rows: Entries, key: Key) -> Rounds:
    """Batches in no useful order, whose number is a multiple of `plan.ranks` if some may be empty."""
    limits, ranks, short = plan.limits, plan.ranks, 0
    if plan.pool is not None:
        return arrange(plan, rows, key)
    order, lengths = _roughly_sorted(rows.lengths, limits, key)
    if limits.packed:
        # On one rank nobody waits, so equal costs would only leave slots empty.
        packed, sizes = pack(lengths, limits, 1) if plan.stratified == 1 else pack_by_cost(lengths, limits, ranks)
        order, lengths = order.take(packed), lengths.take(packed)
    elif limits.fix_row_count(lengths):
        # The short round is a sample too, and not the shortest rows.
        left = np.zeros(len(order), bool)
        left[permutation((*key, "short"), len(order))[: len(order) % (ranks * limits.full_rows)]] = True
        order, lengths = (np.concatenate([own[~left], own[left]]) for own in (order, lengths))
        sizes, short = spread_tail(lengths, cut_greedily(lengths, limits), limits, ranks)
    else:
        # The longest of the rows from each on. These descend, so they are quick to cut.
        widest = np.ascontiguousarray(np.maximum.accumulate(lengths[::-1])[::-1])
        sizes = cut_greedily(widest, limits)
        # Dropping the remainder relies on fewer rows never making more rounds, which matching does not keep.
        if ranks > 1 and limits.max_cost and not plan.drop_remainder:
            sizes = match_rounds(widest, sizes, limits, ranks, functools.partial(_places, key))
        if len(sizes) % ranks:
            sizes = share_out(widest, limits, round_up(len(sizes), ranks), sizes)
    rows = Entries(rows.entries.take(order), lengths, rows.targets.take(order))
    return Rounds.of(rows, sizes, np.arange(len(sizes)).reshape(-1, ranks), limits, short=short)


def _roughly_sorted(lengths: Array, limits: Limits, key: Key) -> tuple[Ints, Array]:
    """The order, nearly longest first, and the lengths in it. Where ties do not vary a batch's rows, noise does."""
    order = descending(lengths, (*key, "rows"))
    ordered = longest_first(lengths, order)
    bounds = bounds_of_runs(ordered)
    starts, counts = bounds[:-1], np.diff(bounds)
    distinct = ordered[starts].astype(np.int64)
    sizes = np.full(len(starts), FEWEST_PASSED) if limits.packed else limits.rows_that_fit(limits.widths(distinct))
    alike = bounds[np.searchsorted(-distinct, distinct // LIKE_LENGTH - distinct, "right")] - starts
    fewest = FEWEST_PASSED * (1 + (sizes == 2))  # a pair is the likeliest to meet again
    reach, rare = np.maximum(np.maximum(sizes // 2, alike), fewest), counts < 2 * sizes
    places = expand_ranges(starts[rare], counts[rare])
    noise = random_digits((*key, "noise"), len(places)) * np.repeat(reach[rare], counts[rare])
    moved = places[np.argsort((places << DIGIT_BITS) + noise, kind="stable")]
    order[places], ordered[places] = order[moved], ordered[moved]
    return order, ordered


def interleave_strata(cut: Rounds, key: Key) -> Rounds:
    """The batches that have rows, one to a round. Those of short rounds stay last."""
    filled = cut.sizes > 0
    sizes, is_short = cut.sizes[filled], np.zeros(len(filled), bool)
    is_short[cut.grid[len(cut.grid) - cut.short :]] = True
    free, last = np.flatnonzero(~is_short[filled]), np.flatnonzero(is_short[filled])
    by_length = free[descending(reduce_pieces(np.maximum, cut.rows.lengths, sizes)[free], None)]
    free[_places(key, len(free))] = by_length
    buckets = None if cut.buckets is None else cut.buckets[filled]
    return Rounds.of(cut.rows, sizes, np.concatenate([free, last])[:, None], cut.limits, buckets, len(last))


def _places(key: Key, count: int) -> Ints:
    """Where in the stream each of so many batches goes, longest first."""
    start = int(random_digits((*key, "strata"), 1)[0]) << DIGIT_BITS
    return ascending((start + np.arange(count) * GOLDEN_STRIDE) % 2**32, None)
