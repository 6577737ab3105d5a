"""Finds the entries that a pass has not served, by cutting only the windows that it has served in part."""

import functools

import numpy as np

from headrace_server.core.arrays import expand_ranges
from headrace_server.planning.buckets import carried_into
from headrace_server.planning.passes import Index, Pass
from headrace_server.planning.ranges import Ranges
from headrace_server.planning.summary import PassSummary
from headrace_server.planning.windows import arrivals_of, cut_window


def unserved_entries(plan: Pass, summary: PassSummary, index: Index, rounds: int) -> Ranges:
    """After so many rounds. They keep the order of the windows, so scattered ones come first and do not pile up."""
    served, coming = summary.rounds[:rounds], summary.rounds[rounds:]
    if not len(coming):
        return Ranges.span(0, 0)
    first = int(coming["window"].min())
    begun = range(first, int(served["window"].max(initial=first - 1)) + 1)
    is_served = np.zeros(int(plan.between(0, plan.shard.rows).stops.max()), bool)  # its pages cost nothing until set
    for window in begun:
        cut = cut_window(plan, index, window, summary.bucket_counts)
        batches = cut.grid[served["position"][served["window"] == window]].ravel()
        is_served[cut.rows.entries[expand_ranges(cut.starts[batches], cut.sizes[batches])]] = True
    carried = np.zeros(0, np.int64)
    if summary.bucket_counts is not None:
        carried = carried_into(plan, first, functools.partial(arrivals_of, plan, index), summary.bucket_counts)
    parts = [Ranges.of(carried[~is_served[carried]])]
    for window in begun:
        entries = expand_ranges(*plan.ranges(window))
        parts.append(Ranges.of(entries[~is_served[entries]]))
    if (untouched := first + len(begun)) < plan.windows:
        parts.append(plan.between(untouched * plan.window_rows, plan.shard.rows))
    return Ranges.joined(parts)
