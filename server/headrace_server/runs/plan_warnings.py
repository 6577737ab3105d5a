"""Warnings about the steps of a plan: unfair, uneven, or without some rows."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import Array, Ints, round_up
from headrace_server.core.findings import RunWarning
from headrace_server.core.formatting import counted
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.dealing import normalization
from headrace_server.planning.limits import total
from headrace_server.planning.ramps import accumulation
from headrace_server.planning.schedule import Schedule
from headrace_server.planning.windows import count_buckets

SAMPLED_STEPS = 4096
# Steps differ widely if the top tenth hold this many times the targets of the bottom tenth.
WIDE_SPREAD = 2
# With fewer batches, a step's ranges of length are too wide to follow the distribution.
FAIR_BATCHES = 4
# Ranks that wait for more than this share of at least so many rounds draw a warning.
MOST_WAITING, FEWEST_ROUNDS = 0.2, 8


def plan_warnings(schedule: Schedule) -> list[RunWarning]:
    """Of the settings that the run begins with, and of those that it ends with."""
    lr, timeline, found = schedule.job.lr, schedule.through(1), list[RunWarning]()
    parts = list(schedule.in_phases(0, len(timeline.steps)))
    for phase, first, stop in [parts[0], *parts[1:][-1:]]:
        epoch_stop = int(timeline.epoch_bounds[timeline.steps["epoch"][first] + 1])
        catalog, count = phase.catalog, min(stop, epoch_stop) - first
        # Steps from all over the first epoch that has these settings.
        references, sizes = timeline.rounds_at(first + np.arange(0, count, -(-count * catalog.parts // SAMPLED_STEPS)))
        found += itertools.islice(_uneven_targets(catalog, references, sizes), 1)
        found += [*_few_batches(catalog), *_uneven_rounds(catalog, references)] if catalog.job.stratify else []
        found += _unfilled_buckets(catalog)
    ignored = lr.schedule == "constant" and bool(lr.warmup_steps or lr.warmup_ratio)
    if ignored:
        message = "lr: `constant` ignores the warm-up; use `constant_with_warmup`"
        found.append(RunWarning("ignored_warmup", message, {"lr": {"schedule": "constant_with_warmup"}}))
    return list({own.message: own for own in found}.values())


def _unfilled_buckets(catalog: PassCatalog) -> Iterator[RunWarning]:
    """What never fills a round is the remainder of every epoch."""
    for source, name in enumerate(catalog.names):
        if not (plan := catalog.plan(source, 0, 0)).drop_remainder or not plan.limits.buckets:
            continue
        bounds, rows = np.array(plan.limits.buckets).T
        counts = np.zeros_like(rows)
        for window in range(plan.windows):
            counts += count_buckets(plan, catalog.indexed[source].index, window)
            if (counts >= rows * plan.ranks).all():
                break
        if (lost := (counts > 0) & (counts < rows * plan.ranks)).any():
            message = (
                f"source {name!r}: the widths {bounds[lost].tolist()} never fill a round, so `drop_remainder` drops "
                f"the same {counted(int(counts[lost].sum()), 'row')} in every epoch; remove it, and filler rows keep "
                "the shapes fixed"
            )
            yield RunWarning("lost_data", message, batch_setting(catalog.job, name, drop_remainder=False))


def _few_batches(catalog: PassCatalog) -> Iterator[RunWarning]:
    ranks, accumulate = catalog.ranks, min(accumulation(catalog.job)[0].values)
    if settings := settings_for_fair_steps(catalog.job, catalog):
        is_ramped = len(set(accumulation(catalog.job)[0].values)) > 1
        remedy = (
            f"begin the ramp of `accumulate` at {settings['accumulate']}" if is_ramped else f"set {describe(settings)}"
        )
        message = (
            f"`stratify` needs at least {FAIR_BATCHES} batches in a step to cover all lengths, and this job has "
            f"{ranks * accumulate} (ranks x accumulate = {ranks} x {accumulate}); {remedy}"
        )
        yield RunWarning("unfair_steps", message, None if is_ramped else nested(settings))


def settings_for_fair_steps(job: Job, catalog: PassCatalog) -> dict[str, int]:
    """Those that give a step enough batches for `stratify`, and keep its size if the longest row allows."""
    accumulate, needed = min(accumulation(job)[0].values), -(-FAIR_BATCHES // catalog.ranks)
    sources = zip(job.sources.values(), catalog.indexed)
    batches = [(job.smallest_batch_of(source), own.longest) for source, own in sources if not source.chunk]
    # A batch of chunks, a packed one or an unsorted one is a fair sample by itself.
    grouped = [(batch, longest) for batch, longest in batches if batch.layout == "padded" and batch.pool != 0]
    if accumulate >= needed or not grouped:
        return {}
    batch, longest = grouped[0][0], max(longest for _, longest in grouped)
    floors = {"max_tokens": round_up(longest, batch.pad_multiple), "max_rows": 1}
    smaller = {key: max(floors[key], getattr(batch, key) * accumulate // needed) for key in batch.stated(*floors)}
    return {"accumulate": needed} | smaller


def nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keys of the job and of its `batch`, as they stand in a job."""
    batch = {key: value for key, value in settings.items() if key not in Job.model_fields}
    return {key: value for key, value in settings.items() if key not in batch} | ({"batch": batch} if batch else {})


def batch_setting(job: Job, source: str, **keys: Any) -> dict[str, Any]:
    """Under the source, if it overrides any of these keys."""
    own = job.sources[source].batch
    is_own = own and own.model_fields_set & {*keys, "buckets"}
    return {"sources": {source: {"batch": keys}}} if is_own else {"batch": keys}


def describe(settings: dict[str, int]) -> str:
    return " and ".join(f"`{key}: {value}`" for key, value in settings.items())


def _uneven_rounds(catalog: PassCatalog, references: Array) -> Iterator[RunWarning]:
    records = catalog.records(references[: len(references) // 2 // catalog.parts * catalog.parts])  # no epoch's end
    waiting = 1 - (1 + total(records["paid"])) / (1 + total(catalog.round_maxima(records, "paid")))
    if len(records) < FEWEST_ROUNDS * catalog.parts or waiting <= MOST_WAITING:
        return
    limits = [catalog.passes[number].plan.limits for number in np.unique(references["pass"]).tolist()]
    if any(own.max_rows and not own.max_cost for own in limits):
        remedy = "a fixed row count makes batches of long rows dearer; limit batches by `max_tokens` instead"
    elif any(own.buckets for own in limits):
        remedy = "the shapes differ in cost; use `shapes` with only a `max_tokens`, which should hold several long rows"
    else:
        remedy = "its longest rows nearly fill a batch; raise `max_tokens` or `accumulate`, or lower `max_length`"
    message = f"under `stratify` the ranks of this job wait for one another {waiting:.0%} of the time, as {remedy}"
    yield RunWarning("imbalance", message)


def _uneven_targets(catalog: PassCatalog, references: Array, sizes: Ints) -> Iterator[RunWarning]:
    """Each step's loss is a mean, so a token in a step of short rows counts for more than one among long rows."""
    job = catalog.job
    if normalization(job) == "mean":
        return
    records, sources = catalog.records(references), catalog.sources(references)
    steps = np.repeat(np.arange(len(sizes)), sizes)
    for source in np.unique(sources).tolist():
        name, limits = catalog.names[source], catalog.plan(source, 0, 0).limits
        own = sources == source
        full = own & (records["rows"] == catalog.width * limits.full_rows)
        if limits.packed or job.loss_of(job.sources[name]) == "rows" or 2 * full.sum() <= own.sum():
            continue
        rounds = np.bincount(steps[full])
        per_round = np.bincount(steps[full], records["targets"][full])[rounds > 0] / rounds[rounds > 0]
        # Rounded inwards, so that one odd step among a few is no cause to warn.
        few, many = np.percentile(per_round, 10, method="higher"), np.percentile(per_round, 90, method="lower")
        if many >= WIDE_SPREAD * few > 0:
            message = (
                f"source {name!r}: with a fixed row count, a tenth of the steps hold at least {many / few:.1f} times "
                f"the targets of another tenth, and `normalize: {normalization(job)}` weighs every step alike, which "
                "overweights short rows; set `normalize: mean`, or limit batches by `max_tokens`"
            )
            yield RunWarning("unfair_steps", message, {"normalize": "mean"})
