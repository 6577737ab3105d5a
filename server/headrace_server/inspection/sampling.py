"""Reads figures off a timeline in bounded time and memory, however long the run is."""

import numpy as np

from headrace_server.core.arrays import Array, Floats, Ints
from headrace_server.planning.schedule import Schedule
from headrace_server.planning.timeline import Timeline

SAMPLED_ROUNDS = 2**16


def amounts_of(records: Array, unit: str) -> Ints:
    """What each round adds to the mixture."""
    return np.ones(len(records), np.int64) if unit == "batches" else records[unit]


def sampled_rounds(timeline: Timeline, first: int, stop: int) -> Array:
    """The references of these steps, or of evenly spaced ones among them. Whole steps keep every source's turn."""
    stride = -(-int(timeline.bounds[stop] - timeline.bounds[first]) // SAMPLED_ROUNDS)
    steps = np.arange(first, stop, max(1, stride))
    return timeline.rounds_at(steps)[0]


def planned_shares(schedule: Schedule, first: int, stop: int) -> Floats:
    """Each source's share of these steps, which must be planned already."""
    catalog, references = schedule.catalog, sampled_rounds(schedule.through(0), first, stop)
    amounts = amounts_of(catalog.records(references), schedule.job.mix.unit)
    totals = np.bincount(catalog.sources(references), amounts, len(catalog.names))
    shares: Floats = totals / max(1, totals.sum())
    return shares
