"""Warns of plans that run, but probably not as their author hoped."""

import numpy as np

from headrace_server.core.arrays import expand_ranges
from headrace_server.planning.schedule import Schedule
from headrace_server.planning.weights import normalization

SAMPLED_STEPS = 4096
# Steps differ widely if the top tenth hold this many times the targets of the bottom tenth.
WIDE_SPREAD = 2


def plan_warnings(schedule: Schedule) -> list[str]:
    """Messages for the user, from the steps that are planned already."""
    return list(filter(None, [_uneven_targets(schedule), _ignored_warmup(schedule)]))


def _ignored_warmup(schedule: Schedule) -> str | None:
    lr = schedule.job.lr
    ignored = lr.schedule == "constant" and (lr.warmup_steps or lr.warmup_ratio)
    return "lr: `constant` ignores the warm-up; use `schedule: constant_with_warmup`" if ignored else None


def _uneven_targets(schedule: Schedule) -> str | None:
    """Each step's loss is a mean, so a token in a step of short rows counts for more than one among long rows."""
    job, catalog, timeline = schedule.job, schedule.catalog, schedule.through(1)
    if normalization(job) == "mean":
        return None
    first_epoch = int(timeline.epoch_bounds[1])
    sampled = np.arange(0, first_epoch, -(-first_epoch // SAMPLED_STEPS))
    sizes = timeline.steps["rounds"][sampled]
    references = timeline.references[expand_ranges(timeline.bounds[sampled], sizes)]
    records, sources = catalog.records(references), catalog.sources(references)
    steps = np.repeat(np.arange(len(sampled)), sizes)
    for source in np.unique(sources).tolist():
        name, limits = catalog.names[source], catalog.plan(source, 0, 0).limits
        own = sources == source
        counted = own & (records["rows"] == catalog.ranks * limits.full_rows)
        if limits.packed or job.loss_of(job.sources[name]) == "rows" or 2 * counted.sum() <= own.sum():
            continue
        rounds = np.bincount(steps[counted])
        per_round = np.bincount(steps[counted], records["targets"][counted])[rounds > 0] / rounds[rounds > 0]
        # Rounded inwards, so that one odd step among a few is no cause to warn.
        few, many = np.percentile(per_round, 10, method="higher"), np.percentile(per_round, 90, method="lower")
        if many >= WIDE_SPREAD * few > 0:
            return (
                f"source {name!r}: with a fixed row count, some steps hold {many / few:.1f} times the targets of "
                f"others, and `normalize: {normalization(job)}` weighs every step alike, which overweights short rows; "
                "set `normalize: mean`, or limit batches by `max_tokens`"
            )
    return None
