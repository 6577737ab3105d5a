"""DeepSpeed on its CPU accelerator. `.ci/run` keeps it out of the environment, where transformers would import it."""

import contextlib
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.state import AcceleratorState

import headrace
from headrace.integrations.accelerate import batches, prepare
from headrace.integrations.packing import check_packing
from headrace.integrations.trl import SFTTrainer
from tests.integrations import trl_support
from tests.integrations.processes import on_processes
from tests.integrations.reference import CLIP, RATE, STOP, Reference, optimizer_for, tiny_model, weights_of
from tests.integrations.test_changes import AT, Changing
from tests.integrations.test_trainer import WithMomentum, logged, trainer_for
from tests.support.data import row_ids

TOOLS = Path(__file__).parents[2] / ".tools"
CURRENT, OLD = TOOLS / "deepspeed", TOOLS / "deepspeed-old"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not OLD.exists(), reason="`.ci/run` installs DeepSpeed")]


@contextlib.contextmanager
def with_deepspeed(folder, cache):
    """Gives a function like `on_processes`. The frameworks look for DeepSpeed when they are imported, so they are
    imported anew."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sys, "path", [*sys.path, str(folder), str(CURRENT)])  # the latter has its dependencies
            patch.setenv("DS_ACCELERATOR", "cpu")
            patch.setenv("HEADRACE_CACHE", str(cache))
            pool.submit(exec, "import deepspeed", {}).result()
        yield lambda *args: pool.submit(on_processes, 2, *args, start="fork").result()


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    with with_deepspeed(CURRENT, tmp_path_factory.mktemp("cache")) as run:
        yield run


def start():
    import deepspeed

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or it would compile its own all-reduce
    PartialState(backend="gloo")
    return deepspeed


def config_of(stage, offload=False, **others):
    zero = {"stage": stage, "reduce_bucket_size": 10**4, "allgather_bucket_size": 10**4, "sub_group_size": 10**4}
    zero |= {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    zero |= {"offload_optimizer": {"device": "cpu", "pin_memory": False}} if offload else {}
    sizes = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 1, "gradient_clipping": CLIP}
    return {"zero_optimization": zero, "zero_force_ds_cpu_optimizer": False, **sizes, **others}


def whole_weights(deepspeed, model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return weights_of(model)


def sharded_trainer(job, folder, config, **settings):
    AcceleratorState._reset_state()  # as TrainingArguments does, unless it is told to keep our backend
    return trainer_for(
        job,
        folder,
        WithMomentum,
        use_cpu=False,
        deepspeed=config | {"train_micro_batch_size_per_gpu": "auto"},
        accelerator_config={"use_configured_state": True},
        **settings,
    )


def with_trainer(job, folder, config):
    deepspeed, results = start(), []
    for checkpoint in None, str(folder / f"checkpoint-{STOP}"):
        trainer = sharded_trainer(job, folder, config, save_strategy="steps", save_steps=STOP)
        trainer.train(checkpoint)
        results.append((whole_weights(deepspeed, trainer.model), trainer.evaluate(), trainer.state.log_history))
    return results


@pytest.mark.parametrize("config", [config_of(2, offload=True), config_of(3)], ids=["2, offloaded", "3"])
def test_the_trainer_matches_one_big_batch_and_resumes(on_two, reference, tmp_path, config):
    for weights, evaluation, history in on_two(with_trainer, reference.job, tmp_path, config)[0]:
        reference.check(weights)
        assert evaluation["eval_loss"] == pytest.approx(reference.valid_loss, abs=1e-5)
        assert logged(history, "loss") == pytest.approx(reference.losses, abs=1e-4)
        assert logged(history, "learning_rate") == pytest.approx([RATE * a.lr_factor for a, _ in reference.pairs])


def with_a_change(job, folder, keys):
    deepspeed, results = start(), []
    for checkpoint in None, str(folder / f"checkpoint-{STOP}"):
        saving = {"save_strategy": "steps", "save_steps": STOP, "callbacks": [changing := Changing(keys)]}
        trainer = sharded_trainer(job, folder, config_of(2), **saving)
        changing.loader = trainer.loader
        trainer.train(checkpoint)
        results.append(whole_weights(deepspeed, trainer.model))
    return results


def test_the_trainer_follows_a_change_and_resumes_after_it(on_two, reference, tmp_path):
    keys = {"batch": {"max_rows": 2}}
    changed = Reference(reference.job | {"changes": [{"step": AT, **keys}]})
    for weights in on_two(with_a_change, reference.job, tmp_path, keys)[0]:
        changed.check(weights)


def with_trl(model, folder):
    deepspeed = start()
    sharding = {"deepspeed": config_of(2, gradient_accumulation_steps="auto", gradient_clipping="auto")}
    sharding["deepspeed"]["train_micro_batch_size_per_gpu"] = "auto"
    sharding |= {"use_cpu": False, "accelerator_config": {"use_configured_state": True}}
    config = trl_support.config_of("SFT", folder, gradient_accumulation_steps=3, padding_free=True, **sharding)
    trainer = SFTTrainer(model, config, train_dataset=trl_support.dataset_of("text"), batch={"max_tokens": 40})
    trainer.train()
    steps = [row_ids(trainer.loader.step(index)) for index in range(len(trainer.loader))]
    return whole_weights(deepspeed, trainer.model), steps


def test_trls_accumulation_is_not_applied_twice(on_two, model_folder, tmp_path):
    (weights, first), (_, second) = on_two(with_trl, model_folder, tmp_path)
    steps = [a + b for a, b in zip(first, second)]
    sets = dict.fromkeys(["train_dataset", "eval_dataset"], trl_support.dataset_of("text"))
    expected, _ = on_processes(1, trl_support.in_big_batches, "SFT", model_folder, tmp_path, steps, {}, sets)[0]
    np.testing.assert_allclose(weights, expected, atol=2e-5, rtol=0)


def with_accelerate(job, config):
    deepspeed, model = start(), tiny_model()
    accelerator = Accelerator(deepspeed_plugin=DeepSpeedPlugin(config))
    engine, optimizer = accelerator.prepare(model, optimizer_for(model))
    with prepare(accelerator, headrace.Loader(job)) as loader:
        headrace.optim.scheduler(optimizer.optimizer, loader)  # ZeRO's own, as `deepspeed.initialize` returns it
        for step in loader:
            check_packing(engine)
            for batch in batches(accelerator, step, engine):
                accelerator.backward(engine(**batch).loss * batch.weight)
    return whole_weights(deepspeed, model)


@pytest.mark.parametrize("stage", [1, 3])
def test_accelerate_matches_one_big_batch_whatever_checks_come_between(on_two, reference, stage):
    reference.check(on_two(with_accelerate, reference.job, config_of(stage))[0])


def refusals(job, folder):
    start()
    with pytest.raises(headrace.VersionError, match=r"DeepSpeed 0\.18.* only the last batch of each step"):
        sharded_trainer(job, folder, config_of(2, offload=True))
    single = {key: value for key, value in job.items() if key != "ramp"}
    accelerator = sharded_trainer(single, folder, config_of(2, offload=True)).accelerator
    with pytest.raises(headrace.VersionError, match="only the last batch"):
        prepare(accelerator, headrace.Loader(job))
    with pytest.raises(headrace.VersionError, match="only the last batch"):
        next(batches(accelerator, headrace.Loader(job).step(0), torch.nn.Identity()))
    with pytest.raises(headrace.UsageError, match="has a `scheduler`; keep one"):
        sharded_trainer(job, folder, config_of(2, scheduler={"type": "WarmupLR", "params": {}}))
    leaky = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2))
    packed = job | {"batch": {"max_tokens": 64, "layout": "packed"}}
    with pytest.raises(headrace.UsageError, match="lets one row"):
        sharded_trainer(packed, folder, config_of(3), model=leaky).train()


def test_what_would_train_wrongly_is_refused(reference, tmp_path):
    with with_deepspeed(OLD, tmp_path / "cache") as run:
        run(refusals, reference.job, tmp_path)
