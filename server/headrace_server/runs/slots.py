"""Finds the largest batch of a source whose rows hold several sequences, such as a chosen and a rejected answer.

The plan knows one length for each row, but each sequence is padded to a width of its own. So the columns' own
lengths are read here.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from headrace.job import Source
from headrace_server.core.arrays import Array, Ints, reduce_pieces
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.planning.rounds import Rounds
from headrace_server.planning.windows import cut_window
from headrace_server.runs.run import Split
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table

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


def sequences_of(stated: Source, source: PreparedSource) -> list[str]:
    """The columns of token ids that a model takes as inputs."""
    tokenized = [name for name, own in (stated.columns or {}).items() if own.is_tokenized]
    lists = source.rules.groups
    return [name for name in lists if name.endswith("input_ids") or (name in tokenized and not name.endswith("labels"))]


def largest_batch(split: Split, number: int, stop: int) -> LargestBatch | None:
    """Of the steps before `stop`. None if the source is not in them, or if its rows have no second sequence."""
    catalog, reader = split.schedule.catalog, split.readers[number]
    source, names = reader.source, sequences_of(split.job.sources[catalog.names[number]], reader.source)
    if len(names) < 2:
        return None
    largest, searched = None, 0
    for count, (cut, positions, steps) in enumerate(_windows(split, number, stop)):
        if largest and (searched >= MOST_ROWS or count >= MOST_WINDOWS):
            return largest._replace(is_exact=False)
        searched += len(cut.rows.entries)
        lengths = _lengths(split.cache, source, *reader.identify(cut.rows.entries), cut)
        rows, widths = _shapes(cut, source, {name: lengths[name] for name in names})
        batches = cut.grid[positions]
        slots = (rows * sum(widths.values()))[batches]
        at, rank = divmod(int(slots.argmax()), catalog.ranks)
        if largest is None or slots[at, rank] > largest.slots:
            batch = batches[at, rank]
            shape = int(rows[batch]), {name: int(own[batch]) for name, own in widths.items()}
            largest = LargestBatch(int(slots[at, rank]), *shape, int(steps[at]), rank, cut.limits.max_tokens)
    return largest


def _windows(split: Split, number: int, stop: int) -> Iterator[tuple[Rounds, Ints, Ints]]:
    """Each window that is served, with the positions of its rounds that are, and the step of each."""
    catalog, timeline = split.schedule.catalog, split.schedule.through(stop)
    references = timeline.rounds_of(0, stop)
    for index, (source, plan, summary) in enumerate(list(catalog.passes)):
        places = np.flatnonzero(references["pass"] == index) if source == number else np.zeros(0, np.int64)
        records = summary.rounds[references["round"][places]]
        for window in np.unique(records["window"]).tolist():
            own = records["window"] == window
            cut = cut_window(plan, split.readers[number].index, window, summary.bucket_counts)
            yield cut, records["position"][own], timeline.bounds.searchsorted(places[own], "right") - 1


def _lengths(cache: Cache, source: PreparedSource, ids: Ints, offsets: Ints, cut: Rounds) -> dict[str, Array]:
    rules, table = source.rules, Table(cache, source.contents.blocks)
    if rules.chunk:
        return dict.fromkeys(rules.groups, cut.rows.lengths)
    located = table.locate(ids)
    kept = rules.kept({name: table.extents(name, located)[1] for name in rules.groups}, offsets)
    return {name: taken for name, (_, taken) in kept.items()}


def _shapes(cut: Rounds, source: PreparedSource, lengths: dict[str, Array]) -> tuple[Ints, dict[str, Ints]]:
    """The rows of each batch, and the width of each column in it."""
    rules, limits = source.rules, cut.limits
    if limits.packed:
        return np.ones_like(cut.sizes), {name: limits.slots(own, cut.sizes) for name, own in lengths.items()}
    if cut.buckets is None:
        return cut.sizes, {
            name: limits.widths(reduce_pieces(np.maximum, own, cut.sizes)) for name, own in lengths.items()
        }
    bounds, rows = np.array(limits.buckets)[cut.buckets].T
    return rows, {
        name: bounds.clip(None if rules.lines_up(name) else limit, limit) if (limit := rules.limit_of(name)) else bounds
        for name in lengths
    }
