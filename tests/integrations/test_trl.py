"""TRL's trainers with one import changed, against TRL's own."""

import math

import numpy as np
import pytest
import trl
from datasets import load_from_disk
from peft import LoraConfig

import headrace
from headrace.integrations import trl as ours
from tests.integrations.processes import on_processes
from tests.integrations.test_arguments import named_by
from tests.integrations.trl_support import Kill, config_of, dataset_of, in_big_batches, outcome
from tests.support.data import row_ids

pytestmark = pytest.mark.slow


def sequences(batch):
    """The ids of each sequence in a batch, and which of them are trained."""
    ids = batch["input_ids"]
    labels = batch["labels"] if "labels" in batch else ids.masked_fill(batch["completion_mask"] == 0, -100)
    if "attention_mask" in batch:
        found = [(a[real > 0], b[real > 0]) for a, b, real in zip(ids, labels, batch["attention_mask"])]
    else:
        lengths = batch["cu_seq_lens_q"].diff().tolist()
        found = zip(ids.flatten().split(lengths), labels.flatten().split(lengths))
    found = [(a.tolist(), b[1:].tolist()) for a, b in found]
    if "completion_mask" in batch:
        return list(zip(found[: len(found) // 2], found[len(found) // 2 :]))
    return [each for each in found if set(each[1]) - {-100}]


def seen_by_both(kind, model, folder, form, settings):
    seen = []

    class Watched(getattr(ours, f"{kind}Trainer")):
        def compute_loss(self, model, inputs, *args, **kwargs):
            seen.append(inputs.copy())
            return super().compute_loss(model, inputs, *args, **kwargs)

    settings = {"num_train_epochs": 1} | settings
    extra = {"formatting_func": lambda row: row["text"] + "?"} if settings.pop("formatted", False) else {}
    arguments = {"train_dataset": dataset_of(form).shuffle(seed=1).select(range(17)), **extra}
    Watched(model, args=config_of(kind, folder, **settings), batch={"max_tokens": 128}, **arguments).train()
    stock = getattr(trl, f"{kind}Trainer")(model, args=config_of(kind, folder, **settings), **arguments)
    expected = [each for row in stock.train_dataset for each in sequences(stock.data_collator([row]))]
    layouts = {"padded" if "attention_mask" in batch else "packed" for batch in seen}
    return [each for batch in seen for each in sequences(batch)], expected, layouts


@pytest.mark.filterwarnings("ignore:The `'keep_end'`")
@pytest.mark.parametrize(
    ("kind", "form", "settings", "layout"),
    [
        ("SFT", "text", {"formatted": True}, "padded"),
        ("SFT", "messages", {}, "padded"),
        ("SFT", "messages", {"assistant_only_loss": True, "max_length": 12}, "padded"),
        ("SFT", "completion", {"padding_free": True}, "packed"),
        ("SFT", "chat completion", {"max_length": 12, "truncation_mode": "keep_end"}, "padded"),
        ("SFT", "ids", {"completion_only_loss": True, "shuffle_dataset": True}, "padded"),
        ("SFT", "messages", {"packing": True, "max_length": 32}, "packed"),
        ("SFT", "messages", {"packing": True, "max_length": 16, "packing_strategy": "bfd_split"}, "packed"),
        ("SFT", "text", {"packing": True, "max_length": 16, "packing_strategy": "wrapped"}, "padded"),
        ("DPO", "chat pairs", {}, "padded"),
        ("DPO", "pairs", {"max_length": 12}, "padded"),
        ("DPO", "pairs", {"max_length": 12, "truncation_mode": "keep_end"}, "padded"),
    ],
    ids=str,
)
def test_ids_and_labels_are_trls_in_every_row(model_folder, tmp_path, kind, form, settings, layout):
    seen, expected, layouts = on_processes(1, seen_by_both, kind, model_folder, tmp_path, form, settings)[0]
    assert len(expected) > 5 and sorted(seen) == sorted(expected)
    assert layouts == {layout}


def arguments_of(folder, lora):
    adapter = LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    return {name: load_from_disk(folder / name) for name in ("train_dataset", "eval_dataset")} | {
        "peft_config": adapter
    }


def on_two(kind, model, folder, settings, lora, batch, killed):
    config = config_of(
        kind, folder, num_train_epochs=2, gradient_accumulation_steps=2, save_strategy="steps", save_steps=3, **settings
    )
    trainer = getattr(ours, f"{kind}Trainer")(
        model, args=config, batch=batch, callbacks=[Kill(4)] if killed else [], **arguments_of(folder, lora)
    )
    trainer.train(resume_from_checkpoint=not killed)
    steps = [trainer.loader.step(index) for index in range(len(trainer.loader))]
    return outcome(trainer), [row_ids(step) for step in steps], any(each.is_dummy for step in steps for each in step)


@pytest.mark.parametrize(
    ("kind", "form", "settings", "lora", "batch"),
    [
        ("SFT", "chat completion", {}, False, {"max_rows": 1}),
        ("SFT", "messages", {"padding_free": True, "loss_type": "dft"}, True, {"max_tokens": 96}),
        ("DPO", "chat pairs", {}, False, {"max_rows": 1}),
        ("DPO", "pairs", {"precompute_ref_log_probs": True}, True, {"max_tokens": 64}),
    ],
    ids=["SFT", "SFT, packed, LoRA", "DPO", "DPO, precomputed, LoRA"],
)
def test_two_processes_killed_and_resumed_equal_trl_with_each_step_as_one_batch(
    model_folder, tmp_path, kind, form, settings, lora, batch
):
    dataset_of(form).save_to_disk(tmp_path / "train_dataset")
    dataset_of(form, 7, seed=1).save_to_disk(tmp_path / "eval_dataset")
    run = on_two, kind, model_folder, tmp_path, settings, lora, batch
    with pytest.raises(AssertionError, match=r"exit codes: \[.*-9"):
        on_processes(2, *run, True)
    ((weights, logs), first, _), (_, second, has_dummy) = on_processes(2, *run, False)
    steps = [a + b for a, b in zip(first, second)]
    assert sorted(row for rows in steps for row in rows) == sorted([*range(19)] * 2)
    assert has_dummy or "max_tokens" in batch
    reference = kind, model_folder, tmp_path / "stock", steps, settings, arguments_of(tmp_path, lora)
    expected_weights, expected_logs = on_processes(1, in_big_batches, *reference)[0]
    np.testing.assert_allclose(weights, expected_weights, atol=2e-5, rtol=0)
    assert min(entry["grad_norm"] for entry in logs[:-1]) > 0 and len(logs) == len(steps) + 1
    for found, expected in zip(logs, expected_logs, strict=True):
        # TRL counts tokens from 0 again after a resume. At first the rewards are ties, which rounding decides.
        skipped = {"epoch", *["num_tokens", "eval_num_tokens"] * (found["step"] > 3)}
        skipped |= {"rewards/accuracies"} if found["step"] == 1 else set()
        assert found.keys() == expected.keys() > {"step", "epoch"}
        assert found == pytest.approx(expected | {key: found[key] for key in skipped & found.keys()}, abs=1e-4)


def trainer_for(model, folder, batch=None, job=None, arguments=None, **settings):
    arguments = {"train_dataset": dataset_of("text")} | (arguments or {})
    config = config_of("SFT", folder, **settings)
    return ours.SFTTrainer(model, config, batch=batch or {"max_rows": 2}, job=job, **arguments)


def honoured(model, folder):
    def steps_of(**settings):
        loader = trainer_for(model, folder, num_train_epochs=1, **settings).loader
        return [row_ids(step) for step in loader]

    assert steps_of(seed=1) == steps_of(data_seed=1) == steps_of(job={"seed": 1}) != steps_of(seed=2)
    assert sum(steps_of(train_sampling_strategy="sequential"), []) == list(range(19))  # noqa: RUF017
    assert [len(rows) for rows in steps_of(dataloader_drop_last=True)] == [2] * 9
    assert all(
        step[0]["input_ids"].shape[1] % 8 == 0 for step in trainer_for(model, folder, pad_to_multiple_of=8).loader
    )

    config = config_of("SFT", folder, gradient_accumulation_steps=5, num_train_epochs=2.5, warmup_steps=1)
    trainer = ours.SFTTrainer(model, config, None, dataset_of("text"), batch={"max_rows": 2})
    trainer.train()
    logs = trainer.state.log_history[:-1]
    assert [entry["epoch"] for entry in logs] == [0.5, 1, 1.5, 2, 2.5] and config.gradient_accumulation_steps == 5
    assert [entry["learning_rate"] for entry in logs] == pytest.approx([0, 0.3, 0.225, 0.15, 0.075])

    assert (
        ours.SFTTrainer(model, trainer.args, None, dataset_of("text"), batch={"max_rows": 2}).loader.job.accumulate == 5
    )

    trainer_for(model, folder, max_steps=3, save_strategy="steps").train()
    trainer = trainer_for(model, folder, max_steps=12)
    assert (trainer.train(resume_from_checkpoint=True).global_step, trainer.state.epoch) == (12, 1.2)

    held_out = {"sources": {"train": {"holdout": {"valid": 4}}}}
    trainer = trainer_for(model, folder, {"max_tokens": 64, "shapes": 2}, held_out, max_steps=1, eval_strategy="steps")
    trainer.train()
    assert sum(step.rows for step in trainer.eval_dataset) == 4 and trainer.evaluate()["eval_loss"] > 0

    trainer = trainer_for(model, folder, max_steps=2, job={"lr": {"schedule": "linear"}})
    trainer.train()
    assert [entry["learning_rate"] for entry in trainer.state.log_history[:-1]] == [0.3, 0.15]


def test_the_arguments_decide_the_job(model_folder, tmp_path):
    on_processes(1, honoured, model_folder, tmp_path)


def stratified(model, folder):
    others = [{"train_sampling_strategy": "sequential"}, {"job": {"curriculum": 1}}, {"job": {"stratify": False}}]
    others.append({"packing": True, "batch": {"max_tokens": 64}})
    return [trainer_for(model, folder, **settings).loader.job.stratify for settings in [{}, *others]]


def test_steps_are_stratified_unless_another_order_is_asked_for(model_folder, tmp_path):
    assert on_processes(1, stratified, model_folder, tmp_path) == [[True, False, False, False, False]]


def not_honoured(model, folder, job):
    rows, loader = dataset_of("text"), headrace.Loader(job)
    assert named_by(trainer_for, model, folder, data_seed=1, dataloader_drop_last=True, pad_to_multiple_of=8) == []
    assert named_by(trainer_for, model, folder, per_device_train_batch_size=4) == ["per_device_train_batch_size"]
    assert named_by(trainer_for, model, folder, {"max_rows": 2, "layout": "padded"}, packing=True) == ["packing"]
    for settings, message in [
        ({"arguments": {"data_collator": lambda rows: rows}}, "`data_collator` is a function"),
        ({"arguments": {"train_dataset": rows.to_iterable_dataset()}}, "without `streaming=True`"),
        ({"arguments": {"eval_dataset": {"a": rows.with_transform(dict)}}}, "has `with_transform`"),
        ({"arguments": {"train_dataset": rows.rename_column("text", "images")}}, "has `images`"),
        ({"arguments": {"train_dataset": loader}}, "a Loader has its job already"),
        ({"dataset_kwargs": {"skip_prepare_dataset": True}}, "so they need `input_ids`"),
        ({"gradient_accumulation_steps": 2, "job": {"accumulate": 3}}, "is 2, and `accumulate` is 3"),
        ({"num_train_epochs": 2, "job": {"epochs": 4}}, "num_train_epochs is 2"),
        ({"num_train_epochs": 0.5, "job": {"lr": {"schedule": "linear"}}}, "spans whole epochs"),
        ({"batch": 8192}, "pass a dict"),
    ]:
        with pytest.raises(headrace.UsageError, match=message):
            trainer_for(model, folder, **settings)
    config = config_of("SFT", folder, gradient_accumulation_steps=2)
    for owner, name, value in [
        (lambda own: own, "train_dataset", rows.select(range(4))),
        (lambda own: own, "data_collator", dict),
        (lambda own: own.args, "num_train_epochs", 1),
        (lambda _: config, "learning_rate", 0.1),
    ]:
        setattr(owner(trainer := ours.SFTTrainer(model, config, None, rows, batch={"max_rows": 2})), name, value)
        with pytest.raises(headrace.UsageError, match=f"{name}` was changed after"):
            trainer.train()
    trainer_for(model, folder, max_steps=1, save_strategy="steps", pad_to_multiple_of=8).train()
    with pytest.raises(headrace.StateError, match="comes from `pad_to_multiple_of`"):
        trainer_for(model, folder, max_steps=2).train(resume_from_checkpoint=True)
    trainer = trainer_for(model, folder, {"max_rows": 8, "drop_remainder": True})
    assert named_by(trainer.evaluate, rows.select(range(3))) == []
    with pytest.raises(headrace.UsageError, match="needs the limits of a batch"):
        ours.SFTTrainer(model, train_dataset=rows)
    with pytest.raises(ValueError, match="you didn't pass an `eval_dataset`"):
        trainer_for(model, folder, eval_strategy="epoch")
    assert ours.SFTTrainer(model, config_of("SFT", folder, max_steps=1), None, loader).train().global_step == 1


def test_what_cannot_be_honoured_is_named(reference, model_folder, tmp_path):
    on_processes(1, not_honoured, model_folder, tmp_path, reference.job)


def evaluated(model, folder):
    sets = {"a": dataset_of("text", 5, seed=1), "b c": dataset_of("text", 8, seed=2)}
    arguments = {"eval_dataset": sets, "compute_metrics": lambda found: {"rows": len(found.label_ids)}}
    trainer = trainer_for(model, folder, arguments=arguments)
    metrics = trainer.evaluate() | trainer.evaluate(sets["b c"], metric_key_prefix="later")
    return metrics, trainer.predict(trainer.eval_dataset["a"]).label_ids, trainer.eval_dataset["a"]["labels"][:]


def test_several_sets_and_one_that_comes_later_count_each_row_once(model_folder, tmp_path):
    for metrics, labels, expected in on_processes(2, evaluated, model_folder, tmp_path):
        assert (metrics["eval_a_rows"], metrics["eval_b c_rows"], metrics["later_rows"]) == (5, 8, 8)
        assert metrics["later_loss"] == pytest.approx(metrics["eval_b c_loss"])
        assert math.isfinite(metrics["eval_a_loss"]) and metrics["eval_a_loss"] != metrics["later_loss"]
        assert [[label for label in row if label != -100] for row in labels.tolist()] == expected
