import warnings

import pytest
import torch
from accelerate import Accelerator
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import headrace
from headrace.integrations.accelerate import batches, prepare
from headrace.integrations.evaluation import mean_loss
from tests.integrations.processes import on_processes
from tests.integrations.reference import CLIP, STOP, optimizer_for, tiny_model, weights_of


def train(job, folder, stop=None, resume=False):
    accelerator, model = Accelerator(cpu=True), tiny_model()
    with prepare(accelerator, headrace.Loader(job)) as loader:
        optimizer = optimizer_for(model)
        model, optimizer, schedule = accelerator.prepare(model, optimizer, headrace.optim.scheduler(optimizer, loader))
        reductions = []

        def counted(_, bucket):
            reductions.append(loader.position)
            return allreduce_hook(None, bucket)

        model.register_comm_hook(None, counted)
        if resume:
            accelerator.load_state(folder)
        for step in loader:
            for batch in batches(accelerator, step, model):
                accelerator.backward(model(**batch).loss * batch.weight)
            accelerator.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if loader.position == stop:
                accelerator.save_state(folder)
                accelerator.wait_for_everyone()
                break
        return reductions, weights_of(model), mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss)


def whole_and_resumed(job, folder):
    warnings.simplefilter("error", headrace.HeadraceWarning)
    whole = train(job, folder)
    train(job, folder, stop=STOP)
    return whole, train(job, folder, resume=True)


def test_two_processes_match_one_big_batch_and_resume(reference, tmp_path):
    for runs in on_processes(2, whole_and_resumed, reference.job, tmp_path):
        for first, (reductions, weights, loss) in zip([0, STOP], runs):
            reference.check(weights)
            assert loss == pytest.approx(reference.valid_loss, abs=1e-5)
            assert reductions == list(range(first + 1, len(reference.pairs) + 1))  # once a step


def misuse(job):
    accelerator, model = Accelerator(cpu=True), tiny_model()
    with pytest.raises(headrace.UsageError, match="reads for 1 data-parallel ranks, and the trainer has 2"):
        prepare(accelerator, headrace.Loader(job, split_size=2))
    with prepare(accelerator, prepare(accelerator, headrace.Loader(job))) as loader:
        assert accelerator._custom_objects == [loader]
        optimizer = optimizer_for(model)
        accelerator.prepare(optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
        with pytest.warns(headrace.HeadraceWarning, match="advances 2 times in each step"):
            next(batches(accelerator, loader.step(0), model))
        assert accelerator.sync_gradients  # though that loop was left early
        with pytest.raises(headrace.UsageError, match="set `accumulate: 4` in the job"):
            prepare(Accelerator(cpu=True, gradient_accumulation_steps=4), loader)


def test_settings_that_would_miscount_are_named(reference):
    on_processes(2, misuse, reference.job)
