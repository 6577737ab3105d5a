"""One Headrace step is one Trainer batch, and the whole run is one pass of the Trainer's loop.

The Trainer fixes its accumulation for the whole run, so a ramp can only live inside its `training_step`.
"""

import copy
import functools
import inspect
import json
import math
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer, TrainingArguments
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, get_last_checkpoint, unwrap_peft_model

from headrace import optim
from headrace._runtime.states import STATE_FILE
from headrace._wire.protocol import IGNORED_LABEL
from headrace.batch import Batch, Step
from headrace.errors import StateError, UsageError, VersionError
from headrace.integrations.accelerate import accumulated
from headrace.integrations.common import (
    epoch_around,
    schedules_rate,
    steps_to_run,
    warn_of_own_scheduler,
)
from headrace.integrations.packing import check_packing
from headrace.integrations.transformers.arguments import check_arguments, check_collator, warn_of_unused
from headrace.integrations.transformers.bases import Base, base_of
from headrace.integrations.transformers.epochs import follow_epochs
from headrace.integrations.transformers.evaluation import evaluate_steps
from headrace.integrations.transformers.metrics import gathering_real_rows
from headrace.integrations.transformers.schedules import StretchedCurve
from headrace.job.values import MAX_STEPS
from headrace.loader import Evaluation, Loader


class HeadraceTrainer(Trainer):
    """A Trainer whose `train_dataset` is a Loader. Put it first among the bases to combine it with another subclass.

    `eval_dataset` defaults to the job's evaluation sets. `compute_loss` may be overridden, and gives a batch's mean.
    """

    checks_packing = True  # whether the first packed batch has the model tested for leaks between rows
    _base: Base
    _stand_in: Any = None
    _steps: "_TrainDataLoader | None" = None
    _curve: StretchedCurve | None = None  # if the Trainer made the scheduler itself
    _rows_seen = 0

    def __init__(self, *args: Any, train_dataset: Loader, eval_dataset: Any = None, **kwargs: Any) -> None:
        if not hasattr(Trainer, "get_resumed_dataloader"):
            raise VersionError("this transformers has no `Trainer.get_resumed_dataloader`; upgrade it to 5.27 or later")
        if not isinstance(train_dataset, Loader):
            raise UsageError(f"train_dataset is a {type(train_dataset).__name__}; pass a headrace.Loader")
        given = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        if any(isinstance(each, Loader) for each in given):
            raise UsageError(
                "eval_dataset is a Loader; pass `loader.eval(name)`, or leave it out for all the job's sets"
            )
        self.loader, job = train_dataset, train_dataset.job
        self._base = base_of(type(self))
        named = dict(zip(inspect.signature(super().__init__).parameters, args)) | kwargs
        self._base.check_preparation(named.get("args"), named, job)
        if named.get("data_collator") is not None:
            check_collator(named["data_collator"], job)
        if eval_dataset is None and (sets := {name: self.loader.eval(name) for name in job.eval}):
            eval_dataset = sets if len(sets) > 1 else next(iter(sets.values()))
        # The Trainer would ask the loader for its length, which opens it before a checkpoint is loaded.
        self._stand_in = self._base.stand_in(job)
        super().__init__(*args, train_dataset=self._stand_in, eval_dataset=eval_dataset, **kwargs)  # type: ignore[misc]
        self.train_dataset = None
        self._follow(self.loader, [each for each in given if each is not None])

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        if checkpoint:
            self.loader.load_state_dict(_saved_state(Path(checkpoint)))
        elif self._steps:
            self.loader.seek(0)
        elif self.loader.position:
            raise UsageError(
                f"the loader is at step {self.loader.position:,}, and the Trainer would count from 0; "
                "resume with `train(resume_from_checkpoint=...)`, which also moves the loader"
            )
        self._rows_seen = 0
        self.loader._stream.change_listeners.append(self._follow_change)
        try:
            return super().train(checkpoint or resume_from_checkpoint, *args, **kwargs)
        finally:
            self.loader._stream.change_listeners.remove(self._follow_change)
            if self._steps:
                self._steps.close()

    def get_train_dataloader(self) -> Any:
        self._steps = _TrainDataLoader(self.loader, self._steps_to_run())
        return self._steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader  # `train` has moved the loader

    def set_initial_training_values(self, args: TrainingArguments, dataloader: Any) -> Any:
        args = copy.copy(args)
        args.max_steps = len(dataloader)
        values = list(super().set_initial_training_values(args, dataloader))
        if self.loader.position < len(dataloader):
            # The steps of the Trainer's one epoch. A change may add some, so `state.max_steps` alone ends the run.
            values[1] = values[5] = MAX_STEPS
        return tuple(values)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        steps, items = super().get_batch_samples(epoch_iterator, num_batches, device)
        self.control.should_training_stop |= not steps  # as after a `seek` to the end
        return steps, items

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and schedules_rate(self.loader.job):
            self.lr_scheduler = optim.scheduler(optimizer or self.optimizer, self.loader)  # type: ignore[arg-type,assignment]
            self._created_lr_scheduler = True
        if self.lr_scheduler is not None:
            return super().create_scheduler(num_training_steps, optimizer)
        curve = StretchedCurve(self.loader, self.args, num_training_steps)
        scheduler = super().create_scheduler(curve.first_steps, optimizer)
        self._curve = curve if curve.apply(scheduler) else None
        return scheduler

    def training_step(self, model: torch.nn.Module, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        step: Step = inputs
        if any("cu_seq_lens_q" in batch for batch in step):
            self._check_packing()
        for batch in step:
            self._base.convert(batch)
        losses = []
        for batch in accumulated(self.accelerator, step, model):
            # The Trainer divides a mean loss by this. Weighting here holds even if `compute_loss` is overridden.
            self.loss_is_scaled_for_ga = False
            self.current_gradient_accumulation_steps = 1 / batch.weight if batch.weight else math.inf  # type: ignore[assignment]
            with self._base.running(self, batch):
                losses.append(super().training_step(model, batch))  # type: ignore[arg-type]
        self._rows_seen += step.rows
        return torch.stack(losses).sum()

    def floating_point_ops(self, inputs: Any) -> int:
        return sum(map(super().floating_point_ops, inputs if isinstance(inputs, Step) else [inputs]))  # type: ignore[arg-type]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if logs.get("train_runtime") and "train_samples_per_second" in logs:  # the Trainer assumed a fixed batch size
            logs["train_samples_per_second"] = round(self._rows_seen / logs["train_runtime"], 3)
        super().log(logs, start_time)

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen] if isinstance(self.eval_dataset, dict) else self.loader.eval(chosen)
        return chosen if isinstance(chosen, Evaluation) else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return test_dataset if isinstance(test_dataset, Evaluation) else super().get_test_dataloader(test_dataset)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        rest = prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, Evaluation):
            return super().evaluation_loop(dataloader, description, *rest)
        # On no data, the Trainer's own loop only gets the model ready.
        super().evaluation_loop([], description, *rest)  # type: ignore[arg-type]
        job = self.loader.job
        if (own := job.eval.get(dataloader.name)) and (job.eval_batch_of(own).layout == "packed" or own.boundaries):
            self._check_packing()
        return evaluate_steps(self, self._base, dataloader, self.loader.rank, *rest)

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        if batch_samples and isinstance(batch_samples[0], Step | Batch):
            return None  # so that a model gives its mean loss
        return super()._get_num_items_in_batch(batch_samples, device)

    def _prepare_input(self, data: Any) -> Any:
        if not isinstance(data, Batch):
            return super()._prepare_input(data)
        batch = copy.copy(data)
        batch.update(super()._prepare_input(dict(data)))
        return batch

    def _track_num_input_tokens(self, inputs: Step) -> None:
        if self.args.include_num_input_tokens_seen == "non_padding" and not self._base.joins_pairs:
            self.state.num_input_tokens_seen += inputs.tokens
            return
        for batch in inputs:
            with gathering_real_rows(self.accelerator, batch):
                super()._track_num_input_tokens(batch)  # type: ignore[no-untyped-call]

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        if self.args.should_save:
            # By the Trainer's count, as a checkpoint on a signal may come before the step in hand is applied.
            step = self.state.global_step
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self.loader.state_dict(step)))
        super()._save_checkpoint(model, trial)

    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL's trainers have this method. What a job serves needs no preparing."""
        if isinstance(dataset, Evaluation) or dataset is self._stand_in:
            return dataset
        return super()._prepare_dataset(dataset, *args, **kwargs)  # type: ignore[misc]

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *args: Any) -> None:
        """SFTTrainer's, too."""
        ordinary = {name: each for name, each in datasets.items() if not isinstance(each, Evaluation)}
        super()._reject_skip_prepare_without_labels(ordinary, *args)  # type: ignore[misc]

    def _follow(self, loader: Loader, sets: Iterable[Any]) -> None:
        """Completes a Trainer that has been made. `sets` are what it evaluates on."""
        self.loader = loader
        check_arguments(self, loader)
        self._base.check(self, loader.job)
        warn_of_unused(self, loader.job, sets)
        if self.compute_loss_func:
            self.compute_loss_func = _with_count(self.compute_loss_func, self._loss_shifts_labels)
        self._epochs = follow_epochs(self.callback_handler, loader)

    def _follow_change(self) -> None:
        state, steps = self.state, self._steps_to_run()
        if self._curve:
            self._curve.follow(steps)
        elif not schedules_rate(self.loader.job):
            warn_of_own_scheduler(state.max_steps, steps)
        if state.global_step >= min(steps, state.max_steps):  # the run was over, or now is
            self.control.should_training_stop = state.global_step >= steps
            self.control.should_save |= state.global_step >= steps and self.args.save_strategy == "steps"
        state.max_steps = steps
        self._epochs.locate(state)
        for callback in self.callback_handler.callbacks:
            if (bar := getattr(callback, "training_bar", None)) is not None:
                bar.total = steps

    def _check_packing(self) -> None:
        if self.checks_packing:
            self.checks_packing = False
            if isinstance(unwrap_peft_model(self.accelerator.unwrap_model(self.model)), PreTrainedModel):  # type: ignore[no-untyped-call]
                check_packing(self.model)  # type: ignore[arg-type]

    def _steps_to_run(self) -> int:
        steps, epochs = steps_to_run(self.loader, self.args.max_steps), self.args.num_train_epochs
        if self.args.max_steps > 0 or not epochs % 1:
            return steps
        _, first, _ = epoch_around(self.loader, steps - 1)
        return first + math.ceil(round((steps - first) * (epochs % 1), 6))


class _TrainDataLoader:
    """What the Trainer takes for its DataLoader."""

    def __init__(self, loader: Loader, length: int) -> None:
        self._loader, self._length = loader, length
        self._running: Any = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Step]:
        steps = self._running = iter(self._loader)
        return steps

    def close(self) -> None:
        """A traceback would keep the Trainer's iterator alive, and with it the prefetching."""
        if self._running:
            self._running.close()


def _saved_state(checkpoint: Path) -> Any:
    try:
        return json.loads((checkpoint / STATE_FILE).read_text())
    except (OSError, ValueError) as error:
        raise StateError(
            f"{checkpoint} holds no position of a loader ({error}); resume from a checkpoint of a HeadraceTrainer, "
            "or load only its weights, with `from_pretrained`"
        ) from None


def _with_count(loss_of: Callable[..., Any], shifts: bool) -> Callable[..., Any]:
    """A `compute_loss_func` divides its sum by `num_items_in_batch`. With the batch's own count, that is the mean."""

    @functools.wraps(loss_of)
    def counted(outputs: Any, labels: Any, num_items_in_batch: Any = None) -> Any:
        if num_items_in_batch is None and labels is not None:
            num_items_in_batch = (labels[..., 1:] if shifts else labels).ne(IGNORED_LABEL).sum()
        return loss_of(outputs, labels, num_items_in_batch=num_items_in_batch)

    return counted
