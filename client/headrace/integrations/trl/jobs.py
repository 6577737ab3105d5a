"""The job that a Trainer's arguments describe."""

import math
from collections.abc import Mapping
from typing import Any

from headrace.errors import UsageError


def job_of(args: Any, rows: dict[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """`rows` has the job's sources and loss, and `keys` are the user's, which come first."""
    job = rows | {"seed": args.seed if args.data_seed is None else args.data_seed}
    if not keys.keys() & {"epochs", "steps", "tokens"}:
        job |= _length(args, "lr" in keys)
    if (accumulate := args.gradient_accumulation_steps) != 1:
        if keys.get("accumulate", accumulate) != accumulate:
            raise UsageError(
                f"`gradient_accumulation_steps` is {accumulate}, and `accumulate` is {keys['accumulate']}; keep one"
            )
        job["accumulate"] = accumulate
    if args.train_sampling_strategy == "sequential":
        job["shuffle"] = False
    if args.dataloader_drop_last:
        job = merged(job, {"batch": {"drop_remainder": True}})
    job = merged(job, keys)
    # TRL draws the rows of a step at random. Padded by length, only a stratified step is as fair a sample.
    is_grouped = job.get("shuffle", True) and not job.get("curriculum") and job["batch"].get("layout") != "packed"
    return {"stratify": True} | job if is_grouped else job


def _length(args: Any, has_schedule: bool) -> dict[str, Any]:
    if args.max_steps <= 0:
        if has_schedule and args.num_train_epochs % 1:
            raise UsageError(
                f"`num_train_epochs` is {args.num_train_epochs}, and the job's `lr` spans whole epochs, so it would "
                "not reach its end; set `max_steps`, or use `lr_scheduler_type` in place of `lr`"
            )
        return {"epochs": math.ceil(args.num_train_epochs)}
    # The Trainer stops an endless job. `steps` cuts the last epoch short, so that it would be logged as a whole one.
    return {"steps": args.max_steps} if has_schedule else {"epochs": "endless"}


def merged(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """Section by section. The second's values win."""
    both = [key for key in first if isinstance(first[key], Mapping) and isinstance(second.get(key), Mapping)]
    return {**first, **second, **{key: merged(first[key], second[key]) for key in both}}
