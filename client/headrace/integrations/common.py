"""What the adapters ask of a loader."""

import bisect
import warnings

from headrace.errors import EndlessError, HeadraceWarning, UsageError
from headrace.job import Job
from headrace.loader import Loader


def check_world(loader: Loader, processes: int, peers: int = 1) -> None:
    """`peers` consecutive processes hold one copy of the model, and must read the same batches."""
    if loader.world_size != processes // peers:
        remedy = (
            f"make it with `split_size={peers}`" if peers > 1 else "leave out `world_size`, `group` and `split_size`"
        )
        raise UsageError(
            f"the loader reads for {loader.world_size} data-parallel ranks, and the trainer has {processes // peers}; "
            f"{remedy}, and use it only after the trainer has started its processes"
        )


def check_epochs(job: Job, setting: str, epochs: float) -> None:
    own = 1 if job.epochs is None and job.steps is None and job.tokens is None else job.epochs
    if epochs != own:
        raise UsageError(f"{setting} is {epochs:g}, but the job decides how long a run is; set `epochs` there instead")


def steps_to_run(loader: Loader, max_steps: int) -> int:
    """`max_steps` is the framework's: it may stop a run early, and is negative when unset."""
    try:
        length = len(loader)
    except EndlessError:
        if max_steps > 0:
            return max_steps
        raise UsageError("the job is endless, and the trainer has no `max_steps`; give one of them a length") from None
    if max_steps > length and not loader.job.changes:  # a change may end the run sooner
        raise UsageError(
            f"max_steps is {max_steps:,}, but the job has {length:,} steps; set `steps` in the job instead"
        )
    return min(max_steps, length) if max_steps > 0 else length


def warn_of_own_scheduler(before: float, after: float) -> None:
    if before != after:
        warnings.warn(
            f"the change takes the run from {before:,} to {after:,} steps, and its scheduler cannot follow that; "
            "if the schedule depends on the run's length, set it as the job's `lr` instead",
            HeadraceWarning,
            stacklevel=2,
        )


def schedules_rate(job: Job) -> bool:
    return bool(job.lr.model_fields_set)


def epoch_around(loader: Loader, step: int) -> tuple[int, int, int | None]:
    """The epoch that holds a step: its index, its first step, and the first step after it, unless it is endless."""
    locate = loader._stream.open().locate
    found = locate(step)
    first = bisect.bisect_left(range(step), found.epoch, key=lambda earlier: locate(earlier).epoch)
    return found.epoch, first, found.epoch_stop if found.HasField("epoch_stop") else None
