"""Finds a plan that wastes compute, and tries settings on a sample of its lengths to name the one that helps."""

import functools
from collections.abc import Iterator, Sequence

from headrace.job import Batching, Job
from headrace_server.core.arrays import Ints, round_up
from headrace_server.core.findings import Finding, finding
from headrace_server.core.formatting import percent
from headrace_server.inspection.likeness import SUGGESTED_SHAPES, Figures, trial_of
from headrace_server.runs.plan_warnings import batch_setting
from headrace_server.runs.run import Run

MOST_PADDING = 0.3
# Of the compute that padding leaves, at least this share should not go to waiting for the costliest rank.
LEAST_BALANCE = 0.7
# A setting is named if it wins back this share of what is wasted, and no other is tried if it wins back that share
# and ends the finding.
LEAST_GAIN, ENOUGH_GAIN = 0.2, 0.7
POOL = 1024


def waste(run: Run, plan: Figures, samples: Sequence[Ints]) -> Iterator[Finding]:
    useful, padding = plan["useful_compute"], plan["padding_share"]
    if padding >= MOST_PADDING:
        kind, text = "padding", f"{percent(padding)} of the slots are padding"
    elif plan["balance"] < LEAST_BALANCE:
        kind, text = (
            "imbalance",
            f"Ranks wait for one another: the mean batch is {percent(plan['balance'])} of the largest",
        )
    else:
        return
    text += f", so only {percent(useful)} of the compute is useful."
    best, remedy, setting = useful + LEAST_GAIN * (1 - useful), "", None
    for how, settings in _candidates(run.job, plan):
        trial = trial_of(run.job, settings, run.train.plan, plan["described_steps"], samples)
        if trial and trial["useful_compute"] > best:
            best, setting = trial["useful_compute"], settings
            remedy = f"{how}. About {percent(best)} would then be useful:"
            if best >= max(useful + ENOUGH_GAIN * (1 - useful), 1 - MOST_PADDING):
                break
    fallback = "No usual setting helps, as there are too few rows of like length. Use smaller batches, or fewer ranks."
    yield finding(kind, text, remedy or fallback, setting=setting)


def _candidates(job: Job, plan: Figures) -> Iterator[tuple[str, Figures]]:
    """For the source that wastes most, the smallest changes first. A key set to None is removed."""
    served = [own for own in plan["sources"] if own["useful_compute"]]
    worst = max(served, key=lambda own: own["served_tokens"] * (1 / own["useful_compute"] - 1), default=None)
    if worst is None:
        return
    name, slots = worst["name"], plan["largest_batch"]["slots"]
    source = job.sources[name]
    batch = job.smallest_batch_of(source)
    is_ramped = job.ramp and job.ramp.of != "accumulate"
    edit = functools.partial(batch_setting, job, name)
    if batch.buckets:
        for shapes in sorted({max(len(batch.buckets), own) for own in (SUGGESTED_SHAPES, 4 * SUGGESTED_SHAPES)}):
            yield "Let Headrace fit the shapes to the data", edit(buckets=None, max_tokens=slots, shapes=shapes)
        yield "If the model is not compiled, do without fixed shapes", edit(buckets=None, max_tokens=slots)
    if batch.shapes:
        yield "Allow more shapes", edit(shapes=min(256, 4 * batch.shapes))
        yield "If the model is not compiled, do without fixed shapes", edit(shapes=None)
    if _is_unsorted(job, batch):
        yield "Sort more rows by length together", edit(pool=POOL)
    if batch.pad_multiple > 8 and not source.rate:
        yield "Round widths up less", edit(pad_multiple=8)
    if batch.max_rows and not (is_ramped or source.rate):
        mean = round_up(max(worst["lengths"]["longest"], plan["tokens"] // max(1, plan["batches"])), batch.pad_multiple)
        yield "Limit batches by tokens, not by rows", edit(max_rows=None, max_tokens=int(batch.max_tokens or mean))
    if job.stratify:
        yield "Give each step more batches to choose from", {"accumulate": 4 * job.accumulate}
    if batch.layout == "padded" and not batch.has_fixed_shapes:
        limit = {} if batch.max_tokens else {"max_tokens": slots, "max_rows": None}
        yield "If the model takes packed rows, pack them", edit(layout="packed", **limit)


def _is_unsorted(job: Job, batch: Batching) -> bool:
    pool = batch.pool if batch.pool is not None or job.shuffle else 0
    return pool is not None and pool < POOL and not batch.has_fixed_shapes
