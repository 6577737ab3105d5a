"""Hugging Face's Trainer. It keeps state in globals, so every test runs in processes of its own."""

import threading

import numpy as np
import pytest
import torch
import transformers
from accelerate import DistributedType, PartialState
from peft import LoraConfig, get_peft_model
from transformers import TrainerCallback, TrainingArguments

import headrace
from headrace.integrations.packing import check_packing
from headrace.integrations.transformers import HeadraceTrainer
from tests.integrations.processes import on_processes
from tests.integrations.reference import CLIP, RATE, STOP, TRAIN, VALID, optimizer_for, tiny_model, weights_of


class OwnLoss(HeadraceTrainer):
    """As users write it, with no thought of weights."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert inputs.source in ("train", "valid")
        labels = inputs.pop("labels")
        output = model(**inputs)
        loss = torch.nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), labels[:, 1:])
        return (loss, output) if return_outputs else loss


class WithMomentum(HeadraceTrainer):
    """Under FSDP and DeepSpeed, the Trainer must make the optimizer itself."""

    def __init__(self, optimizers, **given):
        super().__init__(**given)

    def create_optimizer(self, *_):
        self.optimizer = optimizer_for(self.model)
        return self.optimizer


class Events(TrainerCallback):
    def __init__(self, fail_at=None):
        self.seen, self._fail_at = [], fail_at

    def on_step_begin(self, args, state, control, **_):
        if state.global_step == self._fail_at:
            raise InterruptedError

    def on_epoch_begin(self, args, state, control, **_):
        self.seen.append(("begin", state.global_step))

    def on_epoch_end(self, args, state, control, **_):
        self.seen.append(("end", state.global_step))


def trainer_for(job, folder, kind=HeadraceTrainer, model=None, callbacks=None, compute_metrics=None, **settings):
    model = model or tiny_model()
    defaults = {"logging_steps": 1, "max_grad_norm": CLIP, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
    return kind(
        model=model,
        args=TrainingArguments(str(folder), report_to="none", **defaults | settings),
        train_dataset=job if isinstance(job, headrace.Loader) else headrace.Loader(job),
        optimizers=(optimizer_for(model), None),
        callbacks=callbacks,
        compute_metrics=compute_metrics,
    )


def logged(history, key):
    return [entry[key] for entry in history if key in entry]


def whole_and_resumed(job, folder):
    runs, events = {}, Events()
    by_epoch = {"eval_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"}
    runs["whole"] = trainer_for(job, folder, callbacks=[events], **by_epoch)
    metrics = runs["whole"].train().metrics
    runs["own loss"] = trainer_for(job, folder, OwnLoss)
    runs["own loss"].train()
    stopped = trainer_for(job, folder, callbacks=[Events(STOP + 1)], save_strategy="steps", save_steps=STOP)
    with pytest.raises(InterruptedError):
        stopped.train()
    assert not [each for each in threading.enumerate() if each.name == "headrace-prefetch"]
    stopped.accelerator.wait_for_everyone()
    runs["resumed"] = trainer_for(job, folder, **by_epoch)
    runs["resumed"].train(resume_from_checkpoint=True)
    results = {name: (weights_of(each.model), each.evaluate(), each.state.log_history) for name, each in runs.items()}
    prediction = runs["whole"].predict(runs["whole"].loader.eval("valid"))
    return results, events.seen, metrics, prediction


def resumed_alone(job, folder):
    trainer = trainer_for({key: value for key, value in job.items() if key != "ranks"}, folder)
    trainer.train(resume_from_checkpoint=str(folder / f"checkpoint-{STOP}"))
    return weights_of(trainer.model)


@pytest.fixture(scope="module")
def ran(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainer")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_CACHE", str(folder / "cache"))
        return on_processes(2, whole_and_resumed, reference.job, folder), folder


def test_two_processes_match_one_big_batch_and_resume(reference, ran):
    for results, *_ in ran[0]:
        assert set(results) == {"whole", "own loss", "resumed"}
        for weights, evaluation, history in results.values():
            reference.check(weights)
            assert evaluation["eval_loss"] == pytest.approx(reference.valid_loss, abs=1e-5)
            assert logged(history, "loss") == pytest.approx(reference.losses, abs=1e-4)
            assert logged(history, "learning_rate") == pytest.approx([RATE * a.lr_factor for a, _ in reference.pairs])


def test_a_checkpoint_of_two_processes_resumes_on_one(reference, ran):
    reference.check(on_processes(1, resumed_alone, reference.job, ran[1])[0])


def test_epochs_and_counts_are_those_of_the_job(reference, ran):
    results, events, metrics, *_ = ran[0][0]
    assert events == [("begin", 0), ("end", 4), ("begin", 4), ("end", 7), ("begin", 7), ("end", 9)]
    evaluated = [(entry["step"], entry["epoch"]) for entry in results["whole"][2] if "eval_loss" in entry]
    assert evaluated[:3] == [(4, 1), (7, 2), (9, 3)]
    epochs = [entry["epoch"] for entry in results["resumed"][2] if "loss" in entry]
    assert epochs[STOP:] == pytest.approx([1 + 2 / 3, 2, 2.5, 3])
    assert metrics["num_input_tokens_seen"] == 3 * sum(TRAIN)
    assert metrics["train_samples_per_second"] * metrics["train_runtime"] == pytest.approx(3 * len(TRAIN), rel=1e-3)


def test_predictions_hold_each_row_once_in_the_order_of_the_file(reference, ran):
    real = reference.valid["attention_mask"].numpy() > 0
    for *_, prediction in ran[0]:
        np.testing.assert_array_equal(prediction.label_ids, reference.valid["labels"])
        np.testing.assert_allclose(prediction.predictions[real], reference.valid_logits[real], atol=1e-3)
        assert prediction.metrics["test_loss"] == pytest.approx(reference.valid_loss, abs=1e-5)


def under_fsdp2(job, folder):
    # Accelerate shards only what it takes for GPUs.
    PartialState(cpu=True)._shared_state["distributed_type"] = DistributedType.MULTI_GPU
    sharding = {"fsdp": True, "fsdp_config": {"version": 2}, "accelerator_config": {"use_configured_state": True}}
    trainer = trainer_for(job, folder, WithMomentum, use_cpu=False, **sharding)
    trainer.train()
    check_packing(trainer.model)
    assert all(hasattr(each, "full_tensor") for each in trainer.model.parameters())
    return weights_of(trainer.model), trainer.evaluate()["eval_loss"]


def test_the_trainers_own_fsdp2_matches_one_big_batch(reference, tmp_path):
    weights, loss = on_processes(2, under_fsdp2, reference.job, tmp_path)[0]
    reference.check(weights)
    assert loss == pytest.approx(reference.valid_loss, abs=1e-5)


def metrics_of_fixed_shapes(job, folder):
    fixed = {"path": job["eval"]["valid"], "batch": {"buckets": [{"length": 24, "rows": 4}]}}
    job = job | {"eval": {"valid": job["eval"]["valid"], "fixed": fixed}}
    return trainer_for(job, folder, compute_metrics=lambda found: {"rows": len(found.label_ids)}).evaluate()


def test_metrics_see_neither_dummies_nor_filler_rows(reference, tmp_path):
    for metrics in on_processes(2, metrics_of_fixed_shapes, reference.job, tmp_path):
        assert metrics["eval_valid_rows"] == metrics["eval_fixed_rows"] == len(VALID)
        assert metrics["eval_valid_loss"] == pytest.approx(metrics["eval_fixed_loss"], abs=1e-5)


def own_schedule(job, folder):
    job = {key: value for key, value in job.items() if key != "lr"} | {"epochs": "endless"}
    trainer = trainer_for(job, folder, max_steps=4)
    for _ in range(2):
        trainer.optimizer.param_groups[0]["lr"] = RATE
        trainer.train()
        assert (trainer.loader.position, trainer.args.max_steps) == (4, 4)
    return logged(trainer.state.log_history, "learning_rate")


def test_a_job_without_lr_leaves_the_schedule_to_the_trainer(reference, tmp_path):
    assert on_processes(1, own_schedule, reference.job, tmp_path)[0] == pytest.approx(RATE * np.arange(4, 0, -1) / 4)


def misuse(job, folder):
    for settings, message in [
        ({"gradient_accumulation_steps": 2}, "set `accumulate: 2` in the job"),
        ({"num_train_epochs": 5}, "num_train_epochs is 5"),
        ({"warmup_steps": 3}, "the job has `lr`"),
        ({"lr_scheduler_type": "cosine"}, "the job has `lr`"),
        ({"ignore_data_skip": True}, "would repeat data"),
        ({"auto_find_batch_size": True}, "cannot change the job"),
        ({"max_steps": 10}, "max_steps is 10, but the job has 9 steps"),
    ]:
        with pytest.raises(headrace.UsageError, match=message):
            trainer_for(job, folder, **settings).train()
    with pytest.raises(headrace.UsageError, match="endless"):
        trainer_for(job | {"epochs": "endless", "lr": {}}, folder).train()
    with pytest.raises(headrace.UsageError, match="reads for 2 data-parallel ranks, and the trainer has 1"):
        trainer_for(headrace.Loader(job, rank=0, world_size=2), folder)
    with pytest.raises(headrace.UsageError, match=r"pass `loader.eval\(name\)`"):
        HeadraceTrainer(model=tiny_model(), train_dataset=headrace.Loader(job), eval_dataset=headrace.Loader(job))
    moved = headrace.Loader(job)
    moved.seek(2)
    with pytest.raises(headrace.UsageError, match="the loader is at step 2"):
        trainer_for(moved, folder).train()
    with pytest.raises(headrace.StateError, match="holds no position"):
        trainer_for(job, folder).train(resume_from_checkpoint=str(folder))
    trainer_for(job, folder, max_steps=2, save_strategy="steps").train()
    with pytest.raises(headrace.StateError, match="seed"):
        trainer_for(job | {"seed": 1}, folder).train(resume_from_checkpoint=True)
    packed = job | {"batch": {"max_tokens": 64, "layout": "packed"}}
    assert trainer_for(packed, folder, max_steps=1).train().global_step == 1
    leaky = transformers.BloomForCausalLM(transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2))
    with pytest.raises(headrace.UsageError, match="BloomForCausalLM lets one row"):
        trainer_for(packed, folder, model=leaky).train()
    adapted = get_peft_model(leaky, LoraConfig(target_modules="all-linear"))
    for use in HeadraceTrainer.train, HeadraceTrainer.evaluate:
        with pytest.raises(headrace.UsageError, match="PeftModel lets one row"):
            use(trainer_for(packed, folder, model=adapted))
    with pytest.raises(headrace.UsageError, match="`include_for_metrics` do not work"):
        trainer_for(job, folder, compute_metrics=dict, include_for_metrics=["inputs"], eval_strategy="epoch")
    stock = transformers.Trainer(tiny_model(), trainer_for(job, folder).args, train_dataset=headrace.Loader(job))
    with pytest.raises(headrace.UsageError, match="inside a DataLoader"):
        stock.train()


def test_settings_that_would_miscount_or_resume_wrongly_are_refused(reference, tmp_path):
    on_processes(1, misuse, reference.job, tmp_path)
