"""The Trainer's arguments that a job takes the place of. Each is refused or warned of by name, unless the two agree."""

import dataclasses
import math
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from transformers import DataCollatorForPermutationLanguageModeling, Trainer, TrainingArguments

from headrace import optim
from headrace.errors import HeadraceWarning, UsageError
from headrace.integrations.accelerate import check_accumulation, check_whole_rows
from headrace.integrations.common import check_epochs, check_world, schedules_rate
from headrace.integrations.deepspeed import check_deepspeed
from headrace.job import Job
from headrace.loader import Evaluation, Loader

NO_WORKERS = "the loader reads ahead by itself; remove it"
WORKER_SETTINGS = "num_workers", "persistent_workers", "prefetch_factor", "multiprocessing_context", "in_order"


class Unused(NamedTuple):
    name: str
    remedy: str
    matters: bool = True  # false where the job does what the argument asks


def check_arguments(trainer: Trainer, loader: Loader) -> None:
    args, job = trainer.args, loader.job
    check_accumulation(args.gradient_accumulation_steps)
    check_whole_rows(trainer.get_cp_size() * trainer.get_sp_size())
    check_world(loader, args.world_size, trainer.get_tp_size())
    check_deepspeed(trainer.accelerator, loader)
    if is_set(args, "num_train_epochs") and args.max_steps <= 0:
        check_epochs(job, "num_train_epochs", math.ceil(args.num_train_epochs))
    own_rate = args.lr_scheduler_type != TrainingArguments.lr_scheduler_type or args.warmup_steps
    given = trainer.lr_scheduler is not None and not isinstance(trainer.lr_scheduler, optim.Scheduler)
    for wrong, message in [
        (args.n_gpu > 1, "one process has several GPUs, which would split each batch; launch one process for each"),
        (args.auto_find_batch_size, "`auto_find_batch_size` cannot change the job; set its `batch` instead"),
        (args.ignore_data_skip, "`ignore_data_skip` would repeat data, and the loader resumes at once; remove it"),
        (
            schedules_rate(job) and (own_rate or given),
            "the job has `lr`, and the Trainer has a scheduler, `lr_scheduler_type` or `warmup_steps`; keep one",
        ),
    ]:
        if wrong:
            raise UsageError(message)
    if args.neftune_noise_alpha and is_packed(job):
        warn("`neftune_noise_alpha` is divided by the root of a batch's width, so packed batches get less noise")


def check_metrics(trainer: Trainer) -> None:
    if trainer.compute_metrics and (trainer.args.batch_eval_metrics or trainer.args.include_for_metrics):
        raise UsageError("`batch_eval_metrics` and `include_for_metrics` do not work on a job's sets; turn them off")


def warn_of_unused(trainer: Trainer, job: Job, sets: Iterable[Any]) -> None:
    """`sets` are for evaluation. An ordinary data set among them is still loaded in the Trainer's own way."""
    args, ordinary = trainer.args, any(not isinstance(each, Evaluation) for each in sets)
    if args.eval_strategy != "no" and not ordinary:
        check_metrics(trainer)  # now, and not hours later at the first evaluation
    strategy = args.train_sampling_strategy
    unused = [
        Unused("per_device_train_batch_size", "`batch` sets the limits of a training batch"),
        Unused("per_device_eval_batch_size", "`batch` sets the limits; remove it", not ordinary),
        Unused("data_seed", "set the job's `seed`", args.data_seed != job.seed),
        Unused("dataloader_drop_last", "set `batch.drop_remainder`", not job.batch.drop_remainder),
        Unused("train_sampling_strategy", "set `shuffle: false` in the job", strategy == "sequential" and job.shuffle),
        Unused(
            "train_sampling_strategy", "the loader groups rows by length itself; remove it", strategy != "sequential"
        ),
        Unused("length_column_name", "the loader measures the rows; remove it, or set the source's `length`"),
        Unused("average_tokens_across_devices", "`batch.weight` counts the targets of all ranks; remove it"),
        Unused("lr_scheduler_kwargs", "the job's `lr` is the schedule; remove one of them", schedules_rate(job)),
        Unused("eval_do_concat_batches", "predictions are always joined; remove it", not ordinary),
        *(Unused(f"dataloader_{name}", NO_WORKERS, not ordinary) for name in WORKER_SETTINGS),
    ]
    warn_of(args, unused)
    dealing = "split_batches", "dispatch_batches", "even_batches"
    remedy = "the loader deals whole batches to the ranks; remove it from `accelerator_config`"
    warn_of(args.accelerator_config, [Unused(name, remedy) for name in dealing])


def check_collator(collator: Any, job: Job) -> None:
    """For one that the user passed."""
    name = type(collator).__name__ if not hasattr(collator, "__name__") else collator.__name__
    masks = getattr(collator, "mlm", False) or isinstance(collator, DataCollatorForPermutationLanguageModeling)
    if masks and any(job.loss_of(source) != "masked" for source in job.sources.values()):
        raise UsageError(
            f"`data_collator` is a {name}, which would hide tokens, but the loader makes the batches and never calls "
            "it; remove it, and set `loss: masked` in the job"
        )
    warn(
        f"`data_collator` ({name}) is not used for the job's batches, which the loader pads; if it does more than "
        "pad, say that in the job's `columns` and `loss`, or do it in `compute_loss`"
    )


def is_packed(job: Job) -> bool:
    return all(job.batch_of(source).layout == "packed" for source in job.sources.values())


def is_set(config: Any, name: str) -> bool:
    default = next(field.default for field in dataclasses.fields(config) if field.name == name)
    return getattr(config, name) not in (default, None, {})


def warn_of(config: Any, unused: Iterable[Unused]) -> None:
    """Versions differ in their arguments, so a missing one is passed over."""
    for name, remedy, matters in unused:
        if matters and hasattr(config, name) and is_set(config, name):
            warn(f"`{name}={getattr(config, name)!r}` is not used: {remedy}")


def warn(message: str) -> None:
    warnings.warn(message, HeadraceWarning, stacklevel=2)
