"""The weight of each batch in its step's gradient."""

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import Floats, Ints
from headrace_server.planning.schedule import Schedule


def normalization(job: Job) -> str:
    # Targets of different losses are different things, and cannot be added up.
    losses = {job.loss_of(source) for source in job.sources.values()}
    return job.normalize or ("source" if len(losses) > 1 else "step")


def batch_weights(schedule: Schedule, first: int, counts: Ints, sources: Ints, targets: Ints) -> Floats:
    """Each batch's share of its step's loss, for steps from `first` on with `counts` batches each."""
    job, stop = schedule.job, first + len(counts)
    timeline = schedule.through(stop)
    steps, step_of_batch = timeline.steps[first:stop], np.repeat(np.arange(len(counts)), counts)
    kind = normalization(job)
    if kind == "source":
        references = timeline.rounds_of(first, stop)
        cells = np.repeat(np.arange(len(steps)), steps["rounds"]), schedule.catalog.sources(references)
        by_source = np.zeros((len(steps), len(job.sources)), np.int64)
        np.add.at(by_source, cells, schedule.catalog.records(references, "targets"))
        divisors = by_source[step_of_batch, sources]
    else:
        divisors = steps["targets" if kind == "step" else "mean_targets"][step_of_batch]
    loss_weights = np.array([source.loss_weight for source in job.sources.values()], np.float64)
    weights: Floats = loss_weights[sources] * targets / np.where(divisors > 0, divisors, 1)
    return weights
