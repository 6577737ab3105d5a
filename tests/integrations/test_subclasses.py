"""`class Mine(HeadraceTrainer, Other)`, over a Loader."""

import numpy as np
import pytest
import torch
import transformers
import trl

import headrace
from headrace.integrations.transformers import HeadraceTrainer
from tests.integrations.processes import on_processes
from tests.integrations.reference import VALID, VOCABULARY, weights_of
from tests.integrations.test_trainer import trainer_for
from tests.integrations.trl_support import config_of, dataset_of, in_big_batches, outcome
from tests.support.data import row_ids, tokens_of

pytestmark = pytest.mark.slow

COLUMNS = {
    "SFT": {"input_ids": {"chat": "messages"}},
    "DPO": {f"{side}_input_ids": {"chat": side} for side in ("chosen", "rejected")},
}


def job_of(kind, model, folder, sets, batch):
    for name, dataset in sets.items():
        dataset.to_json(folder / f"{name}.jsonl")
    train, valid = ({"path": folder / f"{name}.jsonl", "tokenizer": model, "columns": COLUMNS[kind]} for name in sets)
    loss = "causal" if kind == "SFT" else "rows"
    return {"sources": {"train": train}, "eval": {"valid": valid}, "loss": loss, "batch": batch, "accumulate": 2}


def with_trl(kind, model, folder, job):
    class Mine(HeadraceTrainer, getattr(trl, f"{kind}Trainer")):
        pass

    config = config_of(kind, folder, include_num_input_tokens_seen="non_padding")
    trainer = Mine(model, args=config, train_dataset=headrace.Loader(job))
    trainer.train()
    result = outcome(trainer)
    assert trainer.evaluate(trainer.loader.eval("valid"))["eval_loss"] == result[1][-1]["eval_loss"]
    return result, [row_ids(trainer.loader.step(index)) for index in range(len(trainer.loader))]


@pytest.mark.parametrize(
    ("kind", "batch"), [("SFT", {"max_rows": 3}), ("DPO", {"buckets": [{"length": 48, "rows": 4}]})], ids=["SFT", "DPO"]
)
def test_trls_trainers_take_a_loader_and_neither_dummies_nor_fillers_count(model_folder, tmp_path, kind, batch):
    form, settings = ("messages", {"assistant_only_loss": True}) if kind == "SFT" else ("chat pairs", {})
    sets = {"train_dataset": dataset_of(form), "eval_dataset": dataset_of(form, 7, seed=1)}
    job = job_of(kind, model_folder, tmp_path, sets, batch)
    ((weights, logs), first), (_, second) = on_processes(2, with_trl, kind, model_folder, tmp_path, job)
    steps, settings = (
        [a + b for a, b in zip(first, second)],
        settings | {"include_num_input_tokens_seen": "non_padding"},
    )
    expected = on_processes(1, in_big_batches, kind, model_folder, tmp_path, steps, settings, sets)[0]
    np.testing.assert_allclose(weights, expected[0], atol=2e-5, rtol=0)
    for entry in *logs, *expected[1]:
        entry.pop("rewards/accuracies" if entry["step"] == 1 else "", None)  # ties, which rounding decides
    assert logs == [pytest.approx(entry, abs=1e-4) for entry in expected[1]]


def generating(job, folder):
    class Mine(HeadraceTrainer, transformers.Seq2SeqTrainer):
        pass

    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))
    args = transformers.Seq2SeqTrainingArguments(
        str(folder), use_cpu=True, max_steps=2, save_strategy="no", predict_with_generate=True, generation_max_length=5
    )
    trainer = Mine(model, args, train_dataset=headrace.Loader(job))
    trainer.train()
    predictions = trainer.predict(trainer.loader.eval("valid")).predictions
    rows = [torch.tensor([tokens_of(row, length, VOCABULARY)]) for row, length in enumerate(VALID)]
    return predictions.tolist(), [model.generate(row, max_length=5)[0].tolist() for row in rows]


def test_seq2seq_generates_for_each_row_in_order(reference, tmp_path):
    columns = {"input_ids": {}, "labels": {"from": "input_ids"}}
    train, valid = (
        {"path": path, "columns": columns} for path in (reference.job["sources"], reference.job["eval"]["valid"])
    )
    job = {"sources": {"train": train}, "eval": {"valid": valid}, "loss": "tokens", "batch": {"max_rows": 3}}
    for predictions, expected in on_processes(2, generating, job, tmp_path):
        assert [row[: len(alone)] for row, alone in zip(predictions, expected, strict=True)] == expected
        assert len(set(map(tuple, expected))) > 1


class Rewriting(HeadraceTrainer):
    """Does to a batch all that the Trainer's subclasses do to a BatchEncoding."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        copied = inputs.copy()
        labels = copied.pop("labels")
        assert "labels" in inputs and copied.pop("labels", None) is None and copied.weight == inputs.weight
        copied.update({"labels": labels}, use_cache=False)
        assert {**copied}.keys() == inputs.keys() | {"use_cache"}
        return super().compute_loss(model, copied, return_outputs, num_items_in_batch)


def summed_loss(outputs, labels, num_items_in_batch):
    logits = outputs.logits[:, :-1].transpose(1, 2)
    return torch.nn.functional.cross_entropy(logits, labels[:, 1:], reduction="sum") / num_items_in_batch


def rewriting(job, folder):
    trainer = trainer_for(job, folder, lambda **given: Rewriting(compute_loss_func=summed_loss, **given))
    trainer.train()
    return weights_of(trainer.model), trainer.evaluate()["eval_loss"]


def test_a_batch_serves_as_a_batch_encoding_and_a_loss_function_gets_its_count(reference, tmp_path):
    weights, loss = on_processes(2, rewriting, reference.job, tmp_path)[0]
    reference.check(weights)
    assert loss == pytest.approx(reference.valid_loss, abs=1e-5)


class Gathering(HeadraceTrainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        return self.accelerator.gather(super().compute_loss(model, inputs, *args, **kwargs)).mean()


def trained_by(job, folder):
    trainers = [
        trainer_for(headrace.Loader(job), folder, kind=kind, max_steps=2) for kind in (HeadraceTrainer, Gathering)
    ]
    return [(trainer.train(), weights_of(trainer.model))[1] for trainer in trainers]


def test_what_one_process_gathers_keeps_its_gradient(reference, tmp_path):
    np.testing.assert_allclose(*on_processes(1, trained_by, reference.job, tmp_path)[0])
