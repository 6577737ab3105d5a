"""The adapters follow a change of the step count, in mid-run and at a resume."""

import warnings

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers import TrainerCallback

import headrace
from headrace.integrations import trl
from headrace.integrations.accelerate import batches, prepare
from headrace.integrations.checkpoint import Checkpoints
from tests.integrations import test_lightning as lightning
from tests.integrations.processes import on_processes
from tests.integrations.reference import CLIP, RATE, Reference, optimizer_for, tiny_model, weights_of
from tests.integrations.test_trainer import Events, logged, trainer_for
from tests.integrations.trl_support import config_of, dataset_of
from tests.monitoring.support import ask, saved

AT, SAVED = 3, 5
CHANGES = {"longer": {"batch": {"max_rows": 2}}, "shorter": {"accumulate": 3, "skip": 1}}


@pytest.fixture(scope="module")
def job(reference):
    return {key: value for key, value in reference.job.items() if key != "ramp"} | {"epochs": 2}


@pytest.fixture(params=CHANGES)
def case(request, job):
    keys = CHANGES[request.param]
    return keys, Reference(job | {"changes": [{"step": AT, **keys}]})


class Changing(TrainerCallback):
    def __init__(self, keys, event="on_step_end"):
        self.loader, self._keys = None, keys
        setattr(self, event, self._change)

    def _change(self, *_, **__):
        if self.loader.position == AT and not self.loader.job.changes:
            self.loader.change(**self._keys)


def changing_trainer(job, folder, keys, event="on_step_end", **settings):
    callbacks = [Changing(keys, event), Events()]
    trainer = trainer_for(job, folder, callbacks=callbacks, save_strategy="steps", save_steps=SAVED, **settings)
    callbacks[0].loader = trainer.loader
    return trainer, callbacks[1].seen


def trainers(job, folder, keys):
    warnings.filterwarnings("error", ".*cannot follow")
    runs = [changing_trainer(job, folder, keys, event) for event in ("on_step_begin", "on_log", "on_step_end")]
    for trainer, _ in runs:
        trainer.train()
    runs.append((trainer_for(job, folder / "resumed"), None))
    runs[-1][0].train(resume_from_checkpoint=str(folder / f"checkpoint-{SAVED}"))
    return [(weights_of(own.model), own.state.global_step, own.state.max_steps, seen) for own, seen in runs]


def test_the_trainer_on_two_processes(job, case, tmp_path):
    keys, reference = case
    steps, second = len(reference.pairs), [step.epoch for step, _ in reference.pairs].index(1)
    for weights, *counts, seen in on_processes(2, trainers, job, tmp_path, keys)[1]:
        reference.check(weights)
        assert counts == [steps, steps]
        assert seen in (None, [("begin", 0), ("end", second), ("begin", second), ("end", steps)])
    assert ask("plan", saved(tmp_path, job), "--state", tmp_path / f"checkpoint-{steps}")["steps"] == steps


def own_schedules(job, folder, keys):
    job = {key: value for key, value in job.items() if key != "lr"}
    changed, _ = changing_trainer(job, folder, keys, lr_scheduler_type="linear")
    changed.train()
    resumed, plain = trainer_for(job, folder / "resumed"), trainer_for(job, folder / "plain")
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{SAVED}"))
    plain.train()
    given = trainer_for(job, folder / "given", callbacks=[changing := Changing(keys)])
    given.lr_scheduler, changing.loader = torch.optim.lr_scheduler.StepLR(given.optimizer, 5), given.loader
    with pytest.warns(headrace.HeadraceWarning, match="its scheduler cannot follow"):
        given.train()
    return [logged(own.state.log_history, "learning_rate") for own in (changed, resumed, plain)]


def test_the_trainers_own_schedule_is_stretched_without_a_jump(job, case, tmp_path):
    keys, reference = case
    changed, resumed, plain = on_processes(1, own_schedules, job, tmp_path, keys)[0]
    assert changed[: AT + 1] == pytest.approx(plain[: AT + 1]) and plain[0] == RATE
    assert changed[AT:] == pytest.approx(np.linspace(plain[AT], 0, len(reference.pairs) - AT, endpoint=False))
    assert resumed == pytest.approx(changed)


def sft(model_folder, folder):
    def made(callbacks):
        args = config_of("SFT", folder, num_train_epochs=1, save_strategy="steps", save_steps=SAVED)
        rows = dataset_of("text")
        return trl.SFTTrainer(model_folder, args=args, train_dataset=rows, batch={"max_rows": 4}, callbacks=callbacks)

    whole, resumed = made([changing := Changing({"batch": {"max_rows": 1}})]), made([])
    changing.loader = whole.loader
    whole.train()
    resumed.train(resume_from_checkpoint=str(folder / f"checkpoint-{SAVED}"))
    return [(weights_of(own.model), own.state.global_step) for own in (whole, resumed)], whole.loader.stats


def test_trl_with_a_data_set(model_folder, tmp_path):
    (whole, resumed), stats = on_processes(1, sft, model_folder, tmp_path)[0]
    assert stats.rows == 19 and whole[1] == resumed[1] == stats.steps >= AT + 19 - 4 * AT
    np.testing.assert_allclose(resumed[0], whole[0], atol=1e-6)


def lightning_runs(job, folder, keys):
    def change(trainer, *_):
        if trainer.datamodule.loader.position == AT:
            trainer.datamodule.loader.change(**keys)

    saving = ModelCheckpoint(folder, "{step}", every_n_train_steps=SAVED, save_top_k=-1)
    callbacks = [LambdaCallback(on_train_batch_end=change), saving]
    whole = lightning.fit(job, folder, callbacks=callbacks, enable_progress_bar=True)[1]
    return whole, lightning.fit(job, folder, checkpoint=f"step={SAVED}.ckpt")[1]


def test_lightning(job, case, tmp_path):
    keys, reference = case
    for first, (indices, weights, loss) in zip([0, SAVED], on_processes(1, lightning_runs, job, tmp_path, keys)[0]):
        assert indices == list(range(first, len(reference.pairs)))
        reference.check(weights)
        assert loss == pytest.approx(reference.valid_loss, abs=1e-5)  # so it validated at the new end


def loop(job, folder, keys, saver, resumes):
    accelerator, model = Accelerator(cpu=True), tiny_model()
    with prepare(accelerator, headrace.Loader(job)) as loader:
        optimizer = optimizer_for(model)
        checkpoints = Checkpoints(folder / saver, loader, model, optimizer)
        model, optimizer, _ = accelerator.prepare(model, optimizer, headrace.optim.scheduler(optimizer, loader))
        if resumes:
            checkpoints.resume() if saver == "dcp" else accelerator.load_state(folder / saver)
        for step in loader:
            for batch in batches(accelerator, step, model):
                accelerator.backward(model(**batch).loss * batch.weight)
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            optimizer.zero_grad()
            if loader.position == AT:
                loader.change(**keys)
                checkpoints.save() if saver == "dcp" else accelerator.save_state(folder / saver)
        return weights_of(model)


def loops(job, folder, keys):
    return [loop(job, folder, keys, saver, resumes) for saver in ("accelerate", "dcp") for resumes in (False, True)]


def test_accelerate_and_distributed_checkpoints(job, case, tmp_path):
    keys, reference = case
    for weights in on_processes(1, loops, job, tmp_path, keys)[0]:
        reference.check(weights)
    state = tmp_path / f"dcp/step-{AT}"
    assert ask("plan", saved(tmp_path, job), "--state", state)["steps"] == len(reference.pairs)
