"""One small record for each round of a pass. It is all that the schedule needs, so windows can be forgotten."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from headrace._wire.heap import keep_freed_memory
from headrace_server.core.arrays import Array, Ints, reduce_pieces
from headrace_server.planning.limits import cost_of, summed_costs
from headrace_server.planning.passes import Entries, Index, Pass
from headrace_server.planning.repeats import RepeatedRound, may_repeat, repeated_rounds
from headrace_server.planning.rounds import Rounds
from headrace_server.planning.windows import count_buckets, cut_window, needs_bucket_counts, read_window

ROUND = np.dtype(
    [
        ("window", "<i4"),
        ("position", "<i4"),  # within the window
        ("rows", "<i8"),
        ("tokens", "<i8"),
        ("targets", "<i8"),
        ("slots", "<i8"),  # tokens with padding
        ("largest", "<i8"),  # the slots of the largest batch
        ("useful", "<f4"),  # the cost of the real rows
        ("paid", "<f4"),  # the cost of the costliest batch, on every rank
        ("short", "?"),
    ]
)

AMOUNTS = frozenset(["rows", "tokens", "targets", "slots", "largest", "useful", "paid"])

# A curriculum over more windows than this goes through bands of length, so that feeders need not hop between windows.
CURRICULUM_BANDS = 16


@dataclass(frozen=True)
class PassSummary:
    rounds: Array  # of ROUND, in the order served
    bucket_counts: Ints | None = None


Summarizer = Callable[[Sequence[Pass]], list[PassSummary]]


def summarize_pass(plan: Pass, index: Index) -> PassSummary:
    """Summarizes a whole pass on this thread. The server spreads the same three calls over its workers."""
    windows = range(plan.windows)
    counts = np.stack([count_buckets(plan, index, window) for window in windows]) if needs_bucket_counts(plan) else None
    return join_windows(plan, [summarize_window(plan, index, window, counts) for window in windows], counts)


def summarize_window(plan: Pass, index: Index, window: int, bucket_counts: Ints | None) -> Array:
    if plan.windows > 1:
        keep_freed_memory()  # or page faults take a quarter of the time
    if may_repeat(plan) and (rounds := repeated_rounds(plan, rows := read_window(plan, index, 0), (*plan.key, 0))):
        return _summarize_repeated(plan, rows, rounds)
    return summarize_rounds(cut_window(plan, index, window, bucket_counts, numbered=False), window)


def summarize_rounds(cut: Rounds, window: int) -> Array:
    slots, costs = _slots_and_costs(cut)
    lengths = cut.rows.lengths
    records = np.zeros(len(cut.grid), ROUND)
    records["window"] = window
    records["position"] = np.arange(len(records))
    for name, by_batch in (
        ("rows", cut.sizes),
        ("tokens", reduce_pieces(np.add, lengths, cut.sizes)),
        ("targets", reduce_pieces(np.add, cut.rows.targets, cut.sizes)),
        ("slots", slots),
        ("useful", summed_costs(lengths, cut.sizes, np.float64)),
    ):
        records[name] = by_batch[cut.grid].sum(axis=1)
    records["largest"] = slots[cut.grid].max(axis=1)
    records["paid"] = costs[cut.grid].max(axis=1) * float(cut.grid.shape[1])
    records["short"][len(records) - cut.short :] = True
    return records


def _summarize_repeated(plan: Pass, rows: Entries, rounds: list[RepeatedRound]) -> Array:
    copies, slots, largest, costliest = map(np.array, zip(*rounds))
    records = np.zeros(len(rounds), ROUND)
    records["position"] = np.arange(len(records))
    records["rows"] = copies.sum(axis=1)
    records["tokens"], records["targets"] = copies @ rows.lengths, copies @ rows.targets.astype(np.int64)
    records["useful"] = (copies * cost_of(rows.lengths.astype(np.float64))).sum(axis=1)
    records["slots"], records["largest"], records["paid"] = slots, largest, costliest * float(plan.ranks)
    return records


def _slots_and_costs(cut: Rounds) -> tuple[Ints, Ints]:
    if cut.buckets is None:
        return cut.limits.slots(cut.rows.lengths, cut.sizes), cut.limits.costs(cut.rows.lengths, cut.sizes)
    bounds, rows = np.array(cut.limits.buckets)[cut.buckets].T
    return rows * bounds, rows * cost_of(bounds)


def join_windows(plan: Pass, windows: Sequence[Array], bucket_counts: Ints | None) -> PassSummary:
    rounds = np.concatenate(windows)
    if plan.curriculum:
        rounds = rounds[np.lexsort((rounds["tokens"] / rounds["rows"], rounds["short"]))]
        if len(windows) > CURRICULUM_BANDS:
            bands = np.arange(len(rounds)) * CURRICULUM_BANDS // len(rounds)
            rounds = rounds[np.lexsort((rounds["window"], bands))]
    return PassSummary(rounds, bucket_counts)
