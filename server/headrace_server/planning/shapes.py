"""Turns `shapes: K` into the buckets that waste least, so that nothing further on knows the difference."""

import dataclasses
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from headrace.job import Batching, Bucket, Job, Source
from headrace_server.core.arrays import Floats, Ints, round_up
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.limits import Limits, cost_of, total
from headrace_server.planning.samples import Histogram, common_cost, first_mixture, histogram_of

# Bounds are chosen among all widths that occur, or among this many if there are more.
MOST_WIDTHS = 8192


def with_shapes(job: Job, ranks: int, sources: Mapping[str, IndexedSource], eval_longest: Mapping[str, int]) -> Job:
    """The job with buckets in place of `shapes`. Sources and evaluation sets that have the same limits share them.

    An evaluation set, or a source that starts later, counts only with its longest row, which the widest shape must fit.
    A set with limits of its own is left to its own plan.
    """
    families: dict[tuple[Limits, int], list[str]] = {}
    for name, source in job.sources.items():
        if (batch := job.batch_of(source)).shapes:
            families.setdefault((Limits.of(batch), batch.shapes), []).append(name)
    if not families:
        return job
    mixture, trained, evaluated = first_mixture(job, sources), dict(job.sources), dict(job.eval)
    for (limits, count), names in families.items():
        batches = {name: job.eval_batch_of(job.eval[name]) for name in eval_longest}
        sets = [name for name, own in batches.items() if (Limits.of(own), own.shapes) == (limits, count)]
        longest = max(0, *(sources[name].longest for name in names), *(eval_longest[name] for name in sets))
        parts = [mixture[name] for name in names if name in mixture] or [histogram_of(sources[own]) for own in names]
        buckets, _ = best_buckets(parts, longest, limits, count, ranks, job.stratify)
        trained |= {name: _with_buckets(job.sources[name], job, buckets) for name in names}
        evaluated |= {name: _with_buckets(job.eval[name], job, buckets) for name in sets}
    return job.model_copy(update={"sources": trained, "eval": evaluated})


def with_same_shapes(job: Job, before: Job) -> Job:
    """After a change that left the batches' limits alone, and added no source."""

    def same(now: dict[str, Source], chosen: dict[str, Source]) -> dict[str, Source]:
        return {name: own.model_copy(update={"batch": chosen[name].batch}) for name, own in now.items()}

    return job.model_copy(update={"sources": same(job.sources, before.sources), "eval": same(job.eval, before.eval)})


def _with_buckets(source: Source, job: Job, buckets: list[Bucket]) -> Source:
    batch = Batching.model_construct(buckets=buckets, drop_remainder=job.batch_of(source).drop_remainder)
    return source.model_copy(update={"batch": batch})


def best_buckets(
    sources: Sequence[Histogram], longest: int, limits: Limits, count: int, ranks: int, stratify: bool
) -> tuple[list[Bucket], Floats]:
    """At most `count` buckets within the limits, and the rows that fall in each."""
    lengths, rows = Histogram.joined(sources)
    widths = limits.widths(lengths)
    batch_cost = total(rows * cost_of(widths)) / max(1e-9, total(rows / limits.rows_that_fit(widths)))
    # Every source ends a pass with a round of each bucket that is half empty on average, or with such a batch.
    left_empty = len(sources) * (1 if stratify else ranks) * batch_cost / 2
    longest = max(longest, int(lengths.max(initial=0)))
    bounds, filled = best_bounds(lengths, rows, longest, count, limits.pad_multiple, left_empty)
    if stratify and ranks > 1 and filled.any() and not limits.fix_row_count(np.array(bounds)):
        cost = common_cost([(limits, Histogram(np.array(bounds), filled))], ranks)
        limits = dataclasses.replace(limits, max_cost=cost)
    sizes = limits.rows_that_fit(np.array(bounds)).tolist()
    return [Bucket(length=bound, rows=limits.round_rows(own)) for bound, own in zip(bounds, sizes)], filled


def best_bounds(
    lengths: Ints, weights: Floats, longest: int, count: int, multiple: int, bucket_cost: float = 0
) -> tuple[list[int], Floats]:
    """The bounds at which padded rows cost the least, and the weight that falls in each bucket.

    A further bucket is added only if it saves `bucket_cost`.
    """
    own = round_up(lengths.clip(1), multiple)
    widths = np.unique(np.append(own, round_up(max(1, longest), multiple)))
    if len(widths) > MOST_WIDTHS:
        widths = widths[np.arange(MOST_WIDTHS) * (len(widths) - 1) // (MOST_WIDTHS - 1)]
    below = np.append(0, np.cumsum(np.bincount(widths.searchsorted(own), weights, len(widths))))
    costs, totals = cost_of(widths.astype(np.float64)).tolist(), below.tolist()
    cheapest, choices = [0.0] + [total * cost for total, cost in zip(totals[1:], costs)], []
    for _ in range(min(count, len(widths)) - 1):
        before, (cheapest, choice) = cheapest[-1], _with_one_more_bucket(cheapest, totals, costs)
        if before - cheapest[-1] < bucket_cost:
            break
        choices.append(choice)
    cuts = [len(widths)]
    for choice in reversed(choices):
        cuts.append(choice[cuts[-1]])
    ends = np.unique([cut for cut in cuts if cut])
    return widths[ends - 1].tolist(), np.diff(below[np.append(0, ends)])


def _with_one_more_bucket(
    cheapest: Sequence[float], totals: Sequence[float], costs: Sequence[float]
) -> tuple[list[float], list[int]]:
    """For the first j widths, the least of cheapest[i] + (totals[j] - totals[i]) * costs[j - 1], and that i.

    Each i is a line in the cost, and costs ascend, so one walk along the lines' lower envelope finds them all.
    """
    best, choice, lines = [0.0], [0], deque[int]()

    def at(line: int, cost: float) -> float:
        return cheapest[line] - totals[line] * cost

    def is_hidden(left: int, middle: int, right: int) -> bool:
        to_right = (cheapest[right] - cheapest[left]) * (totals[middle] - totals[left])
        return to_right <= (cheapest[middle] - cheapest[left]) * (totals[right] - totals[left])

    for line, cost in enumerate(costs):
        if not lines or totals[line] > totals[lines[-1]]:
            while len(lines) > 1 and is_hidden(lines[-2], lines[-1], line):
                lines.pop()
            lines.append(line)
        while len(lines) > 1 and at(lines[1], cost) <= at(lines[0], cost):
            lines.popleft()
        best.append(at(lines[0], cost) + totals[line + 1] * cost)
        choice.append(lines[0])
    return best, choice
