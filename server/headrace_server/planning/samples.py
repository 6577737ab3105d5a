"""Samples the lengths that a run will serve, and chooses from them the cost to which `stratify` cuts every batch.

What is chosen from a sample is part of the order.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import Array, Floats, Ints
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.limits import Limits, cost_of, total
from headrace_server.planning.passes import Index
from headrace_server.planning.ranges import Ranges
from headrace_server.planning.weighted import is_by_size, tempered, weight_stages

SPAN_ROWS = 64
# Over all sources, and of any one however many there are.
SAMPLED_ROWS, FEWEST_SAMPLED = 2**17, 2**12
CANDIDATES = 48
# What a batch costs apart from its rows, as a share of a full one. Without it the smallest batches would always win.
OVERHEAD = 0.1


class Histogram(NamedTuple):
    lengths: Ints
    rows: Floats  # about how many of each length a pass over the mixture serves

    @staticmethod
    def joined(parts: Sequence["Histogram"]) -> "Histogram":
        return Histogram(*map(np.concatenate, zip(*parts)))


def sample_lengths(index: Index, entries: int, most: int) -> Ints:
    """All of them, or short spans from all over the source."""
    if entries <= most:
        return index.read(np.zeros(1, np.int64), np.array([entries]))[0].astype(np.int64)
    spans = most // SPAN_ROWS
    starts = np.arange(spans) * (entries - SPAN_ROWS) // max(1, spans - 1)
    return index.read(starts, np.full(spans, SPAN_ROWS))[0].astype(np.int64)


class _SelectedIndex(NamedTuple):
    whole: Index
    entries: Ranges

    def read(self, starts: Ints, sizes: Ints) -> tuple[Array, Array]:
        return self.whole.read(*self.entries.locate(starts, sizes)[1:])


def served_index(source: IndexedSource) -> Index:
    """The entries that a source's passes cover, numbered from 0."""
    if not source.selections:
        return source.index
    return _SelectedIndex(source.index, Ranges.joined(own.entries for own in source.selections))


def first_mixture(job: Job, sources: Mapping[str, IndexedSource]) -> dict[str, Histogram]:
    """The sources that the run begins with. Later ones may be added at a resume, so they must decide nothing."""
    rows = {name: sum(shard.rows for shard in sources[name].shards) for name in job.sources}
    served = {name: own for name, own in _served_rows(job, sources, rows).items() if own}
    most = max(FEWEST_SAMPLED, SAMPLED_ROWS // max(1, len(served)))
    return {name: histogram_of(sources[name], most, own) for name, own in served.items()}


def histogram_of(source: IndexedSource, most: int = FEWEST_SAMPLED, served: float | None = None) -> Histogram:
    rows = sum(shard.rows for shard in source.shards)
    lengths, counts = np.unique(sample_lengths(served_index(source), rows, most), return_counts=True)
    return Histogram(lengths, counts.astype(np.float64) * ((served or rows) / max(1, int(counts.sum()))))


def _served_rows(job: Job, sources: Mapping[str, IndexedSource], rows: Mapping[str, int]) -> dict[str, float]:
    if job.mix.mode != "weighted":
        return {name: float(own) for name, own in rows.items()}
    tokens = {name: max(1, sum(shard.tokens for shard in sources[name].shards)) for name in rows}
    amounts = {name: max(1, own) for name, own in (rows if job.mix.unit == "rows" else tokens).items()}
    weights = tuple(map(float, amounts.values())) if is_by_size(job) else weight_stages(job).at(0)
    shares = dict(zip(rows, tempered(job.mix, weights)))
    whole = sum(own for name, own in amounts.items() if shares[name])
    return {name: shares[name] * whole / amounts[name] * own for name, own in rows.items()}


def common_cost(sources: Sequence[tuple[Limits, Histogram]], ranks: int) -> int:
    """The cost at which these rows take least time, if every round takes that long.

    A higher one leaves the ranks with short rows waiting, as their batches are full before they reach it. At a lower
    one, batches of a few long rows fall further short of it. It is never below half the cost of a typical full batch.
    """
    costs, rooms, multiples, rows = map(np.concatenate, zip(*(_by_width(*own) for own in sources)))

    def sizes_at(cost: int) -> Ints:
        fitting = np.clip(cost // costs, 1, rooms)
        sizes: Ints = np.where(fitting < multiples, fitting, fitting - fitting % multiples)
        return sizes

    sizes = sizes_at(int((costs * rooms).max()))
    full = _quantiles(costs * sizes, rows / sizes)
    typical = full[CANDIDATES // 2]

    def time_at(cost: int) -> float:
        # A row that costs more on its own holds up its whole round.
        paid = cost + OVERHEAD * typical + (costs - cost).clip(0) * float(ranks)
        return total(paid * rows / sizes_at(cost))

    between = [typical * step // (2 * CANDIDATES) for step in range(CANDIDATES, 2 * CANDIDATES)]
    return min(sorted({*between, *(cost for cost in full if 2 * cost >= typical)}), key=time_at)


def full_cost(limits: Limits, lengths: Histogram) -> int:
    """Of the costliest batch that these limits allow."""
    costs, rooms, _, _ = _by_width(limits, lengths)
    return int((costs * rooms).max())


def _by_width(limits: Limits, histogram: Histogram) -> tuple[Ints, Ints, Ints, Floats]:
    """For each width: a row's cost, the most rows in a batch, their multiple, and how many rows there are."""
    widths, rows = limits.widths(histogram.lengths), histogram.rows
    if limits.packed:
        # Every packed batch holds a mixture, which costs as much as rows of the length that the mean token is in.
        tokens = total(rows * widths)
        widths = np.array([round(total(rows * widths * widths) / tokens)])
        rows = tokens / widths
    return cost_of(widths), limits.rows_that_fit(widths), np.full(len(widths), limits.rows_multiple), rows


def _quantiles(values: Ints, weights: Floats) -> list[int]:
    order = np.argsort(values, kind="stable")
    below = weights[order].cumsum()
    places = below.searchsorted(below[-1] * np.arange(CANDIDATES + 1) / CANDIDATES).clip(max=len(order) - 1)
    found: list[int] = values[order[places]].tolist()
    return found
