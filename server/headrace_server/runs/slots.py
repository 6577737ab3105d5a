"""Finds the largest batch of a source whose rows hold several sequences, such as a chosen and a rejected answer.

The plan knows one length for each row, but each sequence is padded to a width of its own. So the columns' own
lengths are read here.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Array, Ints, reduce_pieces
from headrace_server.datasets.rules import RowRules
from headrace_server.planning.rounds import Rounds
from headrace_server.runs.run import Split
from headrace_server.runs.widths import own_widths, unrounded

# Opening waits for this, so the search ends after the window that reaches either limit.
MOST_ROWS, MOST_WINDOWS = 2**21, 256


class LargestBatch(NamedTuple):
    slots: int
    rows: int
    widths: dict[str, int]  # of each sequence
    step: int
    rank: int
    max_tokens: int | None  # the limit that it was cut by
    is_exact: bool = True  # or else only the run's beginning was searched


def largest_batch(split: Split, number: int, stop: int) -> LargestBatch | None:
    """Of the steps before `stop`. None if the source is not in them, or if its rows have no second sequence."""
    catalog, dataset = split.plan.catalog, split.datasets[number]
    names = [name for name in dataset.source.rules.groups if split.roles[number][name].is_sequence]
    if len(names) < 2:
        return None
    largest, searched, rules = None, 0, dataset.source.rules
    fixed = {name: rules.limit_of(name) for name in names} | own_widths(split, number)
    exact = unrounded(split, number)
    for count, (cut, positions, places) in enumerate(_windows(split, number, stop)):
        if largest and (searched >= MOST_ROWS or count >= MOST_WINDOWS):
            return largest._replace(is_exact=False)
        searched += len(cut.rows.entries)
        lengths = dataset.column_lengths(cut.rows)
        rows, widths = _shapes(cut, rules, {name: lengths[name] for name in names}, fixed, exact)
        batches = cut.grid[positions]
        slots = (rows * sum(widths.values()))[batches]
        at, rank = divmod(int(slots.argmax()), slots.shape[1])
        if largest is None or slots[at, rank] > largest.slots:
            batch = batches[at, rank]
            shape = int(rows[batch]), {name: int(own[batch]) for name, own in widths.items()}
            step, part = split.schedule.through(stop).step_of(int(places[at])), int(places[at]) % catalog.parts
            largest = LargestBatch(int(slots[at, rank]), *shape, step, part + rank, cut.limits.max_tokens)
    return largest


def _windows(split: Split, number: int, stop: int) -> Iterator[tuple[Rounds, Ints, Ints]]:
    """Each window that is served, with the positions of its rounds that are, and the place of each in the run."""
    catalog, timeline = split.schedule.catalog, split.schedule.through(stop)
    references = timeline.rounds_of(0, stop)
    for index, (source, _, summary) in enumerate(list(catalog.passes)):
        if source != number:
            continue
        places = np.flatnonzero((references["pass"] == index) & ~references["dummy"])
        records = summary.rounds[references["round"][places]]
        for window in np.unique(records["window"]).tolist():
            own = records["window"] == window
            yield catalog.cut(index, window), records["position"][own], places[own]


def _shapes(
    cut: Rounds, rules: RowRules, lengths: dict[str, Array], fixed: Mapping[str, int | None], exact: list[str]
) -> tuple[Ints, dict[str, Ints]]:
    """The rows of each batch, and the width of each column in it."""
    limits = cut.limits
    if limits.packed:
        return np.ones_like(cut.sizes), {name: limits.slots(own, cut.sizes) for name, own in lengths.items()}
    if cut.buckets is None:
        longest = {name: reduce_pieces(np.maximum, own, cut.sizes) for name, own in lengths.items()}
        return cut.sizes, {name: own if name in exact else limits.widths(own) for name, own in longest.items()}
    bounds, rows = np.array(limits.buckets)[cut.buckets].T
    return rows, {
        name: bounds.clip(None if rules.lines_up(name) else limit, limit) if (limit := fixed[name]) else bounds
        for name in lengths
    }
