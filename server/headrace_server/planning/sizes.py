"""How many bytes the steps of a run without end can hold, over all ranks."""

import math
from collections.abc import Sequence
from dataclasses import replace

from headrace_server.core.arrays import Array
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.limits import UNLIMITED, Limits
from headrace_server.planning.mixers import Mixer
from headrace_server.planning.passes import Pass
from headrace_server.planning.ramps import accumulation


def bound_from_settings(catalog: PassCatalog, mixer: Mixer) -> float:
    """No step is larger. It needs no pass to be planned, but it may be far too high."""
    batches = []
    for source, size in enumerate(catalog.sizes):
        limits = _largest_limits(catalog, source)
        rows = max((rows for _, rows in limits.buckets), default=limits.max_rows or limits.max_tokens or UNLIMITED)
        tokens = max((bound * rows for bound, rows in limits.buckets), default=limits.max_tokens or math.inf)
        batches.append(size.per_row * rows + size.per_token * min(max(tokens, size.longest), rows * size.longest))
    return _most_accumulated(catalog) * catalog.ranks * (sum(batches) if mixer.steps_hold_all else max(batches))


def largest_possible_step(catalog: PassCatalog, mixer: Mixer) -> float:
    """A step of the largest rounds of the first passes, with as many of each source as the mixture can put in one."""
    count = _most_accumulated(catalog)
    passes = [[_rounds_of(catalog, plan) for plan in _first_passes(catalog, at)] for at in range(len(catalog.names))]
    largest = [max(size.of(rounds).max(initial=0) for rounds in own) for size, own in zip(catalog.sizes, passes)]
    mixtures = mixer.most_rounds(catalog, passes, count)
    if mixer.steps_hold_all:
        return float(sum(size * min(count, quota) for size, quota in zip(largest, mixtures[0])))
    return max(_fill(largest, quotas, count) for quotas in mixtures)


def _fill(sizes: Sequence[float], quotas: Sequence[int], room: int) -> float:
    total = 0.0
    for size, quota in sorted(zip(sizes, quotas), reverse=True):
        total += size * min(quota, room)
        room -= min(quota, room)
    return total


def _first_passes(catalog: PassCatalog, source: int) -> list[Pass]:
    limits = _largest_limits(catalog, source)
    return [replace(catalog.plan(source, 0, shard), limits=limits) for shard in range(len(catalog.shards[source]))]


def _rounds_of(catalog: PassCatalog, plan: Pass) -> Array:
    """A pass that the run has not come to is not added to it."""
    return (catalog.summary_of(plan) or catalog.summarizer([plan])[0]).rounds


def _largest_limits(catalog: PassCatalog, source: int) -> Limits:
    job = catalog.job
    return Limits.of(job.batch_of(job.sources[catalog.names[source]], max(job.ramp.extremes) if job.ramp else None))


def _most_accumulated(catalog: PassCatalog) -> int:
    return max(accumulation(catalog.job)[0].values)
