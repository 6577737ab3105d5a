"""For a loop under Accelerate.

prepare(accelerator, loader)
for step in loader:
    for batch in batches(accelerator, step, model):
        accelerator.backward(model(**batch).loss * batch.weight)
    optimizer.step()
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from headrace.batch import Batch, Step
from headrace.errors import HeadraceWarning, UsageError
from headrace.integrations.common import check_world
from headrace.integrations.deepspeed import check_deepspeed, check_several_batches, tensor_parallel_size
from headrace.loader import Loader

if TYPE_CHECKING:
    from accelerate import Accelerator

__all__ = ["batches", "prepare"]


def prepare(accelerator: Accelerator, loader: Loader) -> Loader:
    """Checks that the two agree, and has `save_state` and `load_state` include the loader's position."""
    check_accumulation(accelerator.gradient_accumulation_steps)
    parallelism = getattr(accelerator, "parallelism_config", None)
    if parallelism:
        check_whole_rows(parallelism.non_data_parallel_size // parallelism.tp_size)
    check_world(
        loader, accelerator.num_processes, parallelism.tp_size if parallelism else tensor_parallel_size(accelerator)
    )
    check_deepspeed(accelerator, loader)
    if not any(each is loader for each in accelerator._custom_objects):
        accelerator.register_for_checkpointing(loader)
    return loader


def batches(accelerator: Accelerator, step: Step, model: Any) -> Iterator[Batch]:
    """A step's batches on the accelerator's device. Gradients are averaged only in the last one's backward pass."""
    check_accumulation(accelerator.gradient_accumulation_steps)
    _warn_of_per_process_schedulers(accelerator)
    return accumulated(accelerator, step, model)


def accumulated(accelerator: Accelerator, step: Step, model: Any) -> Iterator[Batch]:
    if len(step) > 1:  # the job does not show this after a resume on fewer ranks
        check_several_batches(accelerator)
    # DeepSpeed goes by `sync_gradients` alone, and `sync_each_batch` asks to save memory at the cost of traffic.
    always = accelerator.distributed_type == "DEEPSPEED" or accelerator.gradient_state.plugin_kwargs.get(
        "sync_each_batch"
    )
    try:
        for number, batch in enumerate(step, 1):
            last = accelerator.sync_gradients = number == len(step)
            with contextlib.nullcontext() if last or always else accelerator.no_sync(model):
                yield batch.to(accelerator.device)
    finally:
        accelerator.sync_gradients = True  # or a prepared optimizer would skip its update


def check_accumulation(steps: int) -> None:
    if steps != 1:
        raise UsageError(
            f"gradient_accumulation_steps is {steps}, but a Headrace step already holds all the batches of an update; "
            f"leave it at 1, and set `accumulate: {steps}` in the job"
        )


def check_whole_rows(pieces: int) -> None:
    if pieces > 1:
        raise UsageError(
            f"context or sequence parallelism cuts each row into {pieces} pieces, whose targets `batch.weight` does "
            "not know; turn it off, or write a loop that gives the Loader the data-parallel `group`"
        )


def _warn_of_per_process_schedulers(accelerator: Accelerator) -> None:
    from headrace.optim import Scheduler

    counting = [each for each in accelerator._schedulers if not isinstance(getattr(each, "scheduler", 0), Scheduler)]
    per_process = [each for each in counting if getattr(each, "step_with_optimizer", False) and not each.split_batches]
    if per_process and accelerator.num_processes > 1:
        warnings.warn(
            f"a prepared scheduler advances {accelerator.num_processes} times in each step, once for each process, "
            "and `len(loader)` counts steps; use `headrace.optim.scheduler`, or `step_scheduler_with_optimizer=False`",
            HeadraceWarning,
            stacklevel=3,
        )
