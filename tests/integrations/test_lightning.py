"""Lightning. It sets variables and signal handlers, so every test runs in processes of its own."""

import threading
import warnings

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import Checkpoint, LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

import headrace
from headrace.integrations.lightning import HeadraceDataModule, HeadraceModule
from tests.integrations.processes import on_processes
from tests.integrations.reference import CLIP, RATE, STOP, optimizer_for, tiny_model, weights_of


class Model(HeadraceModule):
    def __init__(self, fail_at=None):
        super().__init__()
        self.network, self.indices, self.rates, self._fail_at = tiny_model(), [], [], fail_at

    def batch_loss(self, batch):
        return self.network(**batch).loss

    def configure_optimizers(self):
        return optimizer_for(self)

    def on_train_batch_start(self, step, _):
        if step.index == self._fail_at:
            raise InterruptedError
        self.indices.append(step.index)

    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, CLIP)
        self.rates.append(optimizer.param_groups[0]["lr"])


class OwnSchedule(Model):
    def configure_optimizers(self):
        optimizer, steps = optimizer_for(self), self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class ScheduleByEpoch(Model):
    def configure_optimizers(self):
        optimizer = optimizer_for(self)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class TwoOptimizers(Model):
    def configure_optimizers(self):
        return [optimizer_for(self.network.model), optimizer_for(self.network.lm_head)]


class Automatic(lightning.LightningModule):
    def training_step(self, batch):
        raise AssertionError("a step was taken for a batch")

    def configure_optimizers(self):
        return None


def trainer_for(folder, devices=1, callbacks=(), **settings):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "max_epochs": 1}
    return lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        default_root_dir=folder,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        **quiet | settings,
    )


def fit(job, folder, model=None, checkpoint=None, **settings):
    model, trainer = model or Model(), trainer_for(folder, **settings)
    trainer.fit(model, HeadraceDataModule(job), ckpt_path=checkpoint and folder / checkpoint)
    return trainer, (model.indices, weights_of(model), float(trainer.callback_metrics.get("valid_loss", "nan")))


def whole_and_resumed(job, folder):
    warnings.filterwarnings("error", ".*not resumable")
    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=1, save_top_k=-1)
    runs = [fit(job, folder, devices=2, callbacks=[saving])[1]]
    runs.append(fit(job, folder, devices=2, checkpoint=f"step={STOP}.ckpt")[1])
    stopped, _ = fit(job, folder, devices=2, max_steps=STOP)
    stopped.save_checkpoint(folder / "stopped.ckpt")
    runs.append(fit(job, folder, devices=2, checkpoint="stopped.ckpt")[1])
    return runs


def resumed_alone(job, folder):
    return fit({key: value for key, value in job.items() if key != "ranks"}, folder, checkpoint=f"step={STOP}.ckpt")[1]


def test_two_processes_match_one_big_batch_and_resume_on_any_world(reference, tmp_path):
    runs = [run for rank in on_processes(2, whole_and_resumed, reference.job, tmp_path) for run in rank]
    runs += on_processes(1, resumed_alone, reference.job, tmp_path)
    for first, (indices, weights, loss) in zip([0, STOP, STOP, 0, STOP, STOP, STOP], runs, strict=True):
        assert indices == list(range(first, len(reference.pairs)))
        reference.check(weights)
        assert loss == pytest.approx(reference.valid_loss, abs=1e-5)


class Sharded(Model):
    def configure_model(self):
        for module in [*self.network.model.layers, self.network]:
            fully_shard(module, mesh=self.device_mesh["data_parallel"])


class FsdpOnCpu(FSDPStrategy):
    """Lightning itself refuses its own class without a GPU."""


def sharded(job, folder):
    with pytest.raises(headrace.UsageError, match="FsdpOnCpu runs all of `training_step` as one forward pass"):
        fit(job, folder, devices=2, strategy=FsdpOnCpu())
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
    return fit(job, folder, Sharded(), devices=2, strategy=strategy)[1]


def test_fsdp2_matches_one_big_batch_and_the_older_strategy_is_refused(reference, tmp_path):
    for _, weights, loss in on_processes(2, sharded, reference.job, tmp_path):
        reference.check(weights)
        assert loss == pytest.approx(reference.valid_loss, abs=1e-5)


def stopped_in_every_way(job, folder):
    def stop(trainer, *_):
        trainer.should_stop = trainer.global_step == STOP

    fit(job, folder, callbacks=[ModelCheckpoint(folder, "early"), LambdaCallback(on_train_batch_end=stop)])
    fit(job, folder, callbacks=[ModelCheckpoint(folder, "checked-{step}", save_top_k=-1)], val_check_interval=STOP)
    with pytest.raises(InterruptedError):
        fit(job, folder, Model(fail_at=STOP), callbacks=[OnExceptionCheckpoint(folder, "failed")])
    assert not [each for each in threading.enumerate() if each.name.startswith("headrace")]
    runs = [fit(job, folder, checkpoint=name)[1] for name in ("early.ckpt", "failed.ckpt")]
    runs.append(fit(job, folder, checkpoint=f"checked-step={STOP}.ckpt", val_check_interval=STOP)[1])
    fit(job, folder, callbacks=[ModelCheckpoint(folder, "end")])
    again, longer = (fit(each, folder, checkpoint="end.ckpt")[1][0] for each in (job, job | {"epochs": 4}))
    return runs, again, longer


def test_every_kind_of_checkpoint_resumes_at_the_right_step(reference, tmp_path):
    runs, again, longer = on_processes(1, stopped_in_every_way, reference.job, tmp_path)[0]
    for indices, weights, _ in runs:
        assert indices == list(range(STOP, len(reference.pairs)))
        reference.check(weights)
    assert (again, longer) == ([], [9, 10])


def other_uses(job, folder):
    plain, model = {key: value for key, value in job.items() if key not in ("lr", "eval")}, OwnSchedule()
    fit(plain, folder, model, max_epochs=3)
    assert model.rates == pytest.approx([RATE * (1 - step / 9) for step in range(9)])
    fit(plain, folder, by_epoch := ScheduleByEpoch())
    assert by_epoch.rates == pytest.approx([RATE] * 4 + [RATE / 2] * 3 + [RATE / 4] * 2)
    assert fit(job, folder, TwoOptimizers())[1][0] == list(range(9))
    assert fit(plain | {"epochs": "endless"}, folder, max_steps=11, precision="bf16-mixed")[1][0] == list(range(11))
    data = HeadraceDataModule(job | {"eval": dict.fromkeys("abc", job["eval"]["valid"])}, test_sets=["c"])
    trainer = trainer_for(folder)
    found = trainer.validate(model, data, verbose=False) + trainer.test(model, data, verbose=False)
    assert found == [{f"{name}_loss": found[0]["a_loss"]} for name in "abc"], found


def test_a_modules_own_scheduler_an_endless_job_and_several_sets_work(reference, tmp_path):
    on_processes(1, other_uses, reference.job, tmp_path)


def misuse(job, folder):
    for settings, message in [
        ({"max_epochs": 5}, "max_epochs is 5"),
        ({"max_steps": 10}, "max_steps is 10, but the job has 9 steps"),
        ({"model": TwoOptimizers(), "max_steps": 6}, "once for each of the 2 optimizers"),
        ({"model": OwnSchedule()}, "the job has `lr`"),
        ({"model": Automatic()}, "derive the module from HeadraceModule"),
    ]:
        with pytest.raises(headrace.UsageError, match=message):
            fit(job, folder, **settings)
    with pytest.raises(headrace.UsageError, match="fitted on a HeadraceDataModule"):
        trainer_for(folder).fit(Model(), headrace.Loader(job))
    fit(job, folder, max_steps=2)[0].save_checkpoint(folder / "two.ckpt")
    with pytest.raises(headrace.StateError, match="seed"):
        fit(job | {"seed": 1}, folder, checkpoint="two.ckpt")
    foreign = torch.load(folder / "two.ckpt")
    del foreign["headrace"]
    torch.save(foreign, folder / "foreign.ckpt")
    with pytest.raises(headrace.StateError, match="holds no position"):
        fit(job, folder, checkpoint="foreign.ckpt")


def test_settings_that_would_miscount_or_resume_wrongly_are_refused(reference, tmp_path):
    on_processes(1, misuse, reference.job, tmp_path)
