"""For Lightning. One Headrace step is one Lightning batch, and the whole run is one Lightning epoch.

    class Model(HeadraceModule):
        def batch_loss(self, batch):
            return self.network(**batch).loss

    Trainer(max_epochs=1).fit(Model(), HeadraceDataModule("job.yaml"))

Lightning fixes its accumulation for a whole epoch, so the module optimises by hand.
"""

import contextlib
import copy
import math
from collections.abc import Generator, Sequence
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from headrace import optim
from headrace.batch import Batch, Step
from headrace.errors import StateError, UsageError
from headrace.integrations.common import (
    check_epochs,
    check_world,
    epoch_around,
    schedules_rate,
    steps_to_run,
    warn_of_own_scheduler,
)
from headrace.job import Job, JobLike
from headrace.loader import Evaluation, Loader

__all__ = ["HeadraceDataModule", "HeadraceModule"]

STATE_KEY = "headrace"
# What Lightning makes of no limit at all, of a limit in steps or time, and of "the whole run".
OPEN_EPOCH_LIMITS = (1000, -1, 1)


class HeadraceModule(LightningModule):
    """Write `batch_loss` and `configure_optimizers`. It logs `train_loss`, and `NAME_loss` for each evaluation set."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.automatic_optimization = False

    def batch_loss(self, batch: Batch) -> torch.Tensor:
        """The mean loss over one batch's targets."""
        raise UsageError(f"{type(self).__name__} has no `batch_loss(self, batch)`; write one that gives the mean loss")

    def training_step(self, step: Step, batch_idx: int) -> torch.Tensor:
        steps, strategy = self.trainer.train_dataloader, self.trainer.strategy
        if not isinstance(steps, _TrainDataLoader):
            raise UsageError("a HeadraceModule is fitted on a HeadraceDataModule; pass one to `fit`")
        schedulers = steps.schedulers_after(step)
        unsynchronised = getattr(strategy, "block_backward_sync", contextlib.nullcontext)
        losses = []
        for number, batch in enumerate(step, 1):
            with unsynchronised() if number < len(step) else contextlib.nullcontext():
                loss = self.batch_loss(self._in_precision(batch)) * batch.weight
                self.manual_backward(loss)
            losses.append(loss.detach())
        optimizers = self.optimizers()
        for optimizer in optimizers if isinstance(optimizers, list) else [optimizers]:
            optimizer.step()
            optimizer.zero_grad()
        for scheduler in schedulers:
            scheduler.step()
        total = torch.stack(losses).sum()
        self.log("train_loss", total, prog_bar=True, batch_size=step.targets, sync_dist=True)
        return total

    def validation_step(self, step: Step, batch_idx: int, dataloader_idx: int = 0) -> None:
        # Lightning averages over the processes, and then over the steps by `batch_size`.
        share = (self.trainer.world_size // _peers(self.trainer)) / max(step.targets, 1)
        total = torch.zeros((), device=self.device)
        for batch in step:
            loss = self.batch_loss(self._in_precision(batch))
            if batch.targets:
                total += loss.float() * (batch.targets * share)
        name = f"{step[0].split}_loss"
        self.log(name, total, prog_bar=True, batch_size=step.targets, sync_dist=True, add_dataloader_idx=False)

    def test_step(self, step: Step, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(step, batch_idx, dataloader_idx)

    def _in_precision(self, batch: Batch) -> Batch:
        converted = copy.copy(batch)
        converted.update(self.trainer.precision_plugin.convert_input(dict(batch)))
        return converted


class HeadraceDataModule(LightningDataModule):
    """Makes its `loader` once Lightning has started its processes. `options` go to the Loader.

    The job's evaluation sets serve for validation, except those named in `test_sets`.
    """

    def __init__(self, job: JobLike, *, test_sets: Sequence[str] = (), **options: Any) -> None:
        super().__init__()
        self.job = Job.load(job)
        self._test_sets = [test_sets] if isinstance(test_sets, str) else list(test_sets)
        self._options = options
        self._loader: Loader | None = None

    @property
    def loader(self) -> Loader:
        if self._loader is None:
            raise UsageError("there is no loader before Lightning has called `setup`; use it in a later hook")
        return self._loader

    def setup(self, stage: str) -> None:
        trainer = self._attached()
        peers = _peers(trainer)
        ranks = {"rank": trainer.global_rank, "world_size": trainer.world_size, "split_size": peers}
        defaults: dict[str, Any] = {
            "device": trainer.strategy.root_device,
            **({} if "group" in self._options else ranks),
        }
        self._loader = Loader(self.job, **defaults | self._options)
        check_world(self._loader, trainer.world_size, peers)
        if stage == "fit":
            self._check_fitting(trainer)
            trainer.fit_loop.max_epochs = 1
            # In front, as Lightning wants its checkpointing callbacks last.
            others = [each for each in trainer.callbacks if not isinstance(each, _PositionCallback)]  # type: ignore[attr-defined]
            trainer.callbacks = [_PositionCallback(self._loader), *others]  # type: ignore[attr-defined]

    def teardown(self, stage: str) -> None:
        if self._loader:
            self._loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("")

    def train_dataloader(self) -> Any:
        return _TrainDataLoader(self.loader, self._attached())

    def val_dataloader(self) -> list[Evaluation]:
        return [self.loader.eval(name) for name in self.job.eval if name not in self._test_sets]

    def test_dataloader(self) -> list[Evaluation]:
        return [self.loader.eval(name) for name in self._test_sets]

    def _attached(self) -> Trainer:
        if self.trainer is None:
            raise UsageError("a HeadraceDataModule learns its rank from a Trainer; pass it to `fit` or `validate`")
        return self.trainer

    def _check_fitting(self, trainer: Trainer) -> None:
        if isinstance(trainer.strategy, FSDPStrategy | DeepSpeedStrategy):
            raise UsageError(
                f"{type(trainer.strategy).__name__} runs all of `training_step` as one forward pass, and a Headrace "
                "step has a backward pass for each batch; shard with ModelParallelStrategy, which is FSDP2, or use "
                "DeepSpeed through Accelerate or the Hugging Face Trainer"
            )
        if not isinstance(trainer.lightning_module, HeadraceModule) and trainer.lightning_module.automatic_optimization:
            raise UsageError(
                "automatic optimization takes one batch for each update, and a Headrace step may hold several; "
                "derive the module from HeadraceModule"
            )
        if trainer.max_epochs is not None and trainer.max_epochs not in OPEN_EPOCH_LIMITS:
            check_epochs(self.job, "max_epochs", trainer.max_epochs)


class _TrainDataLoader:
    """What Lightning takes for its DataLoader. It has a length, as Lightning reads ahead in one that has none."""

    def __init__(self, loader: Loader, trainer: Trainer) -> None:
        self._loader, self._trainer = loader, trainer
        self._schedulers: tuple[list[Any], list[Any]] | None = None
        self._epoch_stop: float = 0
        self._sets_changed = False
        loader._stream.change_listeners.append(self._follow_change)

    def __len__(self) -> int:
        return steps_to_run(self._loader, self._trainer.max_steps)

    def __iter__(self) -> Generator[Step, None, None]:
        if self._loader.position != _steps_applied(self._trainer):
            self._loader.seek(_steps_applied(self._trainer))
        yield from self._loader

    def state_dict(self) -> dict[str, Any]:
        """These two only tell Lightning that it can resume. It calls them too late, after asking for the length."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def schedulers_after(self, step: Step) -> list[Any]:
        """Those to advance after this update. An interval of "epoch" means the job's epochs."""
        self._reload_sets()
        by_step, by_epoch = self._schedulers = self._schedulers or self._find_schedulers()
        if by_epoch and step.index >= self._epoch_stop:
            self._epoch_stop = epoch_around(self._loader, step.index)[2] or math.inf
        return by_step + by_epoch if step.index + 1 == self._epoch_stop else by_step

    def _follow_change(self) -> None:
        """Lightning asks for the length once, and keeps it in all these places."""
        trainer, loop, limit = self._trainer, self._trainer.fit_loop, self._trainer.limit_train_batches
        if loop._data_fetcher is None:  # it has yet to ask, or has finished
            return
        steps = min(len(self), limit) if isinstance(limit, int) else int(len(self) * limit)
        if trainer.lr_scheduler_configs and not schedules_rate(self._loader.job):
            warn_of_own_scheduler(loop.max_batches, steps)
        loop.max_batches = loop._data_fetcher.length = steps
        loop.epoch_loop.batch_progress.is_last_batch = loop._data_fetcher.done = self._loader.position >= steps
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
            trainer.val_check_batch = max(1, int(steps * trainer.val_check_interval))
        with contextlib.suppress(AssertionError, AttributeError, TypeError):  # each kind's way to say that it has none
            trainer.progress_bar_callback.train_progress_bar.total = steps  # type: ignore[union-attr]
        self._epoch_stop, self._sets_changed = 0, True
        self._reload_sets()

    def _reload_sets(self) -> None:
        """Smaller batches give the evaluation sets more steps, and Lightning would stop at the number that it knows."""
        if self._sets_changed and self._trainer.training:
            self._trainer.fit_loop.epoch_loop.val_loop._combined_loader = None
            self._sets_changed = False

    def _find_schedulers(self) -> tuple[list[Any], list[Any]]:
        trainer, configs = self._trainer, self._trainer.lr_scheduler_configs
        if len(trainer.optimizers) > 1 and trainer.max_steps > 0:
            raise UsageError(
                f"Lightning counts `max_steps` once for each of the {len(trainer.optimizers)} optimizers, and would "
                "stop early; set `steps` in the job instead"
            )
        if schedules_rate(self._loader.job):
            if not all(isinstance(config.scheduler, optim.Scheduler) for config in configs):
                raise UsageError("the job has `lr`, and `configure_optimizers` returns a scheduler; keep one of them")
            own = [config.scheduler for config in configs]
            return own or [optim.scheduler(each, self._loader) for each in trainer.optimizers], []
        timed = [each for each in configs if not isinstance(each.scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau)]
        if any(config.frequency != 1 for config in timed):
            raise UsageError("a scheduler has a `frequency` other than 1; put that into the scheduler's own settings")
        by_step = [config.scheduler for config in timed if config.interval == "step"]
        return by_step, [config.scheduler for config in timed if config.interval != "step"]


class _PositionCallback(Callback):
    """Keeps the loader's position in Lightning's checkpoints."""

    def __init__(self, loader: Loader) -> None:
        self._loader = loader

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[STATE_KEY] = self._loader.state_dict(_steps_applied(trainer))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if STATE_KEY not in checkpoint:
            raise StateError(
                "the checkpoint holds no position of a loader; resume from one that was saved while fitting on a "
                "HeadraceDataModule, or load only its weights, with `load_from_checkpoint`"
            )
        self._loader.load_state_dict(checkpoint[STATE_KEY])
        # Lightning counts an epoch that was stopped early as finished, and would then train no further.
        done = int(self._loader.position >= steps_to_run(self._loader, trainer.max_steps))
        loop, counts = checkpoint["loops"]["fit_loop"], {"ready": 1, "started": 1, "processed": done, "completed": done}
        loop["epoch_progress"] = {"total": counts, "current": dict(counts)}
        loop["epoch_loop.batch_progress"]["is_last_batch"] = False


def _steps_applied(trainer: Trainer) -> int:
    """The loader may be one further, if a step failed."""
    return int(trainer.fit_loop.epoch_loop.batch_progress.total.processed)  # type: ignore[attr-defined]


def _peers(trainer: Trainer) -> int:
    """The consecutive processes that hold one copy of the model."""
    sharding = trainer.distributed_sampler_kwargs
    return trainer.world_size // int(sharding["num_replicas"]) if sharding else 1
