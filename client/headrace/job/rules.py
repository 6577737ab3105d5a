"""Refuses combinations of keys that have no meaning, each with its reason."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from headrace.errors import JobError

if TYPE_CHECKING:
    from headrace.job.batching import Batching
    from headrace.job.model import Job
    from headrace.job.sources import Source


def check_combinations(job: Job) -> None:
    for check in (_length, _ramp, _mix, _sources):
        for reason in check(job):
            raise JobError(reason)


def _length(job: Job) -> Iterator[str]:
    if len(given := job.stated("epochs", "steps", "tokens")) > 1:
        yield f"`{given[0]}` and `{given[1]}` both set the run's length; keep one"
    if job.epochs == "endless" and job.lr.needs_length:
        yield "lr: this schedule is sized from the run's length, and an endless run has none; set `lr.steps`"


def _ramp(job: Job) -> Iterator[str]:
    if job.ramp is None:
        if job.lr.scale:
            yield "lr.scale follows the ramp, and this job has no `ramp`; add one, or remove `scale`"
        return
    key = job.ramp.of
    if key == "accumulate":
        if job.stated("accumulate"):
            yield "`accumulate` is set by the ramp and by its own key; remove the key"
        return
    batches = {"batch": job.batch} | {f"sources.{name}.batch": source.batch for name, source in job.sources.items()}
    for where, batch in batches.items():
        if batch and batch.buckets:
            yield f"{where}.buckets fixes every shape, so `{key}` cannot ramp; ramp `accumulate` instead"
        if batch and batch.stated(key):
            yield f"`{key}` is set by the ramp and by {where}.{key}; remove {where}.{key}"


def _mix(job: Job) -> Iterator[str]:
    if job.mix.mode == "weighted":
        yield from _weighted(job)
        return
    for key in job.mix.stated("unit", "temperature"):
        yield f"mix.{key} has no meaning with `mode: {job.mix.mode}`; remove it, or set `mode: weighted`"
    for name, source in job.sources.items():
        if source.weight not in (None, {0: 1}):
            yield f"sources.{name}.weight has no meaning with `mode: {job.mix.mode}`; set `mix: {{mode: weighted}}`"
    quotas = [source.rounds for source in job.sources.values()]
    if set(quotas) == {0}:
        yield "every source has `rounds: 0`, so an epoch would be empty; give one of them rounds"
    if job.mix.mode == "together" and (0 in quotas or len(set(quotas) - {None}) > 1):
        yield "`together` gives every source the same rounds, at least one; make `rounds` equal, or set it only once"


def _weighted(job: Job) -> Iterator[str]:
    reason = "`weighted` mixing has no epochs, as each source repeats at its own pace"
    if job.epochs != "endless" and not job.stated("steps", "tokens"):
        yield f"{reason}; give the run's length as `steps` or `tokens`"
    for key in job.stated("curriculum") + [f"mix.{key}" for key in job.mix.stated("fillup")]:
        yield f"{reason}; remove `{key}`"
    if job.ramp and job.ramp.unit == "epochs":
        yield f"{reason}; ramp `accumulate` with `unit: steps` or `unit: tokens`"
    for name, source in job.sources.items():
        for key in source.stated("rounds", "rotate"):
            yield f"{reason}; remove sources.{name}.{key}"
    stages = [source.weight or {0: 1.0} for source in job.sources.values()]
    current = [0.0] * len(stages)
    changes = sorted((start, number, weight) for number, own in enumerate(stages) for start, weight in own.items())
    for change, (start, number, weight) in enumerate(changes, 1):
        current[number] = weight
        if (change == len(changes) or changes[change][0] != start) and not any(current):
            yield f"every source has weight 0 from {start} on; give one of them a weight there"


def _sources(job: Job) -> Iterator[str]:
    for name, source in job.sources.items():
        yield from _batch(job, f"sources.{name}", source, job.smallest_batch_of(source))
    for name, source in job.eval.items():
        for key in source.stated("weight", "rounds", "rotate", "loss_weight"):
            yield f"eval.{name}.{key} has no meaning, as an evaluation set is served whole and alone; remove it"
        if source.batch and source.batch.drop_remainder:
            yield f"eval.{name}.batch.drop_remainder would leave rows unevaluated; remove it"
        yield from _batch(job, f"eval.{name}", source, job.eval_batch_of(source))


def _batch(job: Job, where: str, source: Source, batch: Batching) -> Iterator[str]:
    if not (batch.max_tokens or batch.max_rows or batch.buckets):
        yield f"{where} has no batch limit; set batch.max_tokens, batch.max_rows or batch.buckets"
    if batch.max_tokens and batch.pad_multiple > batch.max_tokens:
        yield f"{where}: pad_multiple {batch.pad_multiple} is above max_tokens {batch.max_tokens}; lower it"
    fits = widest_row(batch)
    for key in ("max_length", "chunk"):
        if fits and (value := getattr(source, key)) and value > fits:
            yield f"{where}.{key} is {value}, but the smallest batch fits rows of {fits}; lower it, or enlarge batches"
    if batch.layout != "packed":
        return
    if not batch.max_tokens:
        yield f"{where}: `layout: packed` fills batches up to `max_tokens`; set it"
    if job.loss_of(source) == "rows":
        yield f"{where}: `layout: packed` joins rows, so it needs token targets; set `loss: causal` or `loss: tokens`"
    if batch.stated("rows_multiple"):
        yield f"{where}: a packed batch is a single row, so `rows_multiple` has no meaning; remove it"
    if any(column.side == "left" for column in (source.columns or {}).values()):
        yield f"{where}: a packed batch has no padding between rows, so `side: left` has no meaning; remove it"


def widest_row(batch: Batching) -> int | None:
    """The longest row that fits in a batch, if there is a limit."""
    if batch.buckets:
        return batch.buckets[-1].length
    return batch.max_tokens and batch.max_tokens - batch.max_tokens % batch.pad_multiple
