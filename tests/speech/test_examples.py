"""The speech and image examples, and the code of their page, on real recordings and pictures."""

import importlib
import re
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import yaml

import headrace
from headrace import audio
from tests.ingest.support import reference, write_jsonl
from tests.support.speech import batches_of, prompts, stamps

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
WHISPER, WAV2VEC2 = "openai/whisper-tiny", "facebook/wav2vec2-base-960h"


@pytest.fixture(autouse=True)
def in_examples(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(monkeypatch, capsys):
    """Gives the held-out loss after and before an example's training."""

    def run(name, *flags):
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
        return tuple(map(float, re.search(r"loss is ([\d.]+), from ([\d.]+)", capsys.readouterr().out).groups()))

    return run


def whisper_job(path, **labels):
    job = yaml.safe_load((ROOT / "examples/jobs/speech.yaml").read_text())
    source = job["sources"]["utterances"]
    source |= {"path": str(path)}
    source["columns"]["labels"] = {"text": "text", **labels}
    del source["process"]
    return job


def test_whispers_inputs_equal_those_of_its_processor_and_collator(tmp_path, address):
    from transformers import WhisperProcessor

    rows, processor = prompts(6, longest=10), WhisperProcessor.from_pretrained(WHISPER)
    for number, row in enumerate(rows):  # under the server's data root
        row["audio_filepath"] = shutil.copy(row["audio_filepath"], str(tmp_path / f"{number}.flac"))
    job = whisper_job(write_jsonl(tmp_path / "manifest.jsonl", rows), language={"from": "lang"})
    (batch,) = batches_of(job, server=address, batch_transform=audio.whisper_features)
    assert {row["lang"] for row in rows} == {"en", "es"}
    for at, row in enumerate(rows[number] for number in batch.row_ids):
        processor.tokenizer.set_prefix_tokens(language=row["lang"], task="transcribe")
        made = processor(soundfile.read(row["audio_filepath"])[0], sampling_rate=16_000, text=row["text"])
        np.testing.assert_allclose(batch["input_features"][at], made["input_features"][0], atol=2e-5)
        labels = list(made["labels"][1:])
        assert batch["labels"][at].tolist() == labels + [-100] * (batch["labels"].shape[1] - len(labels))


def test_whisper_without_a_language_is_told_what_to_add(tmp_path):
    rows = prompts(1)
    with pytest.warns(headrace.HeadraceWarning, match="lacks the language and task.*`language: en`"):
        (batch,) = batches_of(whisper_job(write_jsonl(tmp_path / "manifest.jsonl", rows)))
    assert batch["labels"].tolist() == [reference(WHISPER)(rows[0]["text"]).input_ids[1:]]


@pytest.mark.parametrize(("process", "fitting"), [(None, 2), ("speed", 1)])
def test_whisper_takes_thirty_seconds_also_when_rows_are_slowed(tmp_path, process, fitting):
    for seconds in 26, 30, 31:
        soundfile.write(tmp_path / f"{seconds}.wav", np.zeros(seconds * 8000), 8000)
    rows = [{"audio_filepath": f"{seconds}.wav", "duration": seconds, "text": "a"} for seconds in (26, 30, 31)]
    job = whisper_job(write_jsonl(tmp_path / "manifest.jsonl", rows), language="en")
    job["sources"]["utterances"]["process"] = process
    with pytest.warns(match="never served"):
        assert sorted(audio.whisper_features(batches_of(job)[0]).row_ids) == list(range(fitting))
    del job["sources"]["utterances"]["too_long"]
    with pytest.raises(headrace.DataError, match=f"row {fitting}.*30"):
        batches_of(job)


@pytest.mark.parametrize("batch", [{"buckets": [{"length": 480_000, "rows": 4}]}, {"max_seconds": 12, "shapes": 2}])
def test_fixed_shapes_give_labels_the_width_of_the_longest(tmp_path, batch):
    job = whisper_job(write_jsonl(tmp_path / "manifest.jsonl", prompts(12)), language="en") | {"batch": batch}
    batches = batches_of(job)
    assert {own["labels"].shape[1] for own in batches} == {max(int(own.lengths("labels").max()) for own in batches)}


def test_audio_at_another_rate_is_not_taken_for_16_khz(tmp_path):
    columns = {"input_values": {"audio": "audio_filepath", "rate": 8000}}
    source = {"path": write_jsonl(tmp_path / "manifest.jsonl", rows := prompts(1)), "columns": columns}
    (batch,) = batches_of({"sources": {"a": source}, "batch": {"max_rows": 1}})
    assert audio.fbank(batch)["input_features"].shape[1] == pytest.approx(100 * rows[0]["duration"], abs=1)
    for function in audio.whisper_features, lambda batch: audio.fbank(batch, rate=16_000):
        with pytest.raises(headrace.UsageError, match="8,000"):
            function(batch)


def test_the_whisper_example_learns(tmp_path, run):
    manifest = write_jsonl(tmp_path / "manifest.jsonl", prompts(8))
    after, before = run("speech_whisper", manifest, "--steps=2", "--rows=1", "--held-out=2")
    assert after < before < 8  # labels that the model did not know would be far worse


@pytest.fixture
def small_ctc_model(tmp_path):
    """With layer norm and without dropout, a row's loss does not depend on its batch."""
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    front = {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8, "feat_extract_norm": "layer"}
    model = Wav2Vec2ForCTC(Wav2Vec2Config(**sizes, **front, ctc_loss_reduction="sum")).eval()
    for saved in model, reference(WAV2VEC2):
        saved.save_pretrained(tmp_path / "model")
    return model


@pytest.mark.filterwarnings("ignore:.*broken rows")
def test_the_ctc_example_learns(tmp_path, run, small_ctc_model):
    manifest = write_jsonl(tmp_path / "manifest.jsonl", prompts(60, languages=["en"]))
    after, before = run("speech_ctc", manifest, "--model", tmp_path / "model", "--seconds=8", "--lr=0.01", "--epochs=2")
    assert after < before / 2


@pytest.mark.filterwarnings("ignore:.*broken rows")
@pytest.mark.parametrize(("reduction", "loss"), [("sum", "tokens"), ("mean", "rows")])
def test_weighted_ctc_losses_on_three_ranks_give_the_gradient_of_one_batch(tmp_path, small_ctc_model, reduction, loss):
    example, model = importlib.import_module("speech_ctc"), small_ctc_model
    model.config.ctc_loss_reduction = reduction
    manifest = write_jsonl(tmp_path / "manifest.jsonl", prompts(40, languages=["en"]))
    job, batches = example.job(manifest, str(tmp_path / "model"), 1, 6) | {"loss": loss}, []
    for rank in range(3):
        with headrace.Loader(job, rank=rank, world_size=3, device="cpu") as loader:
            batches += loader.step(0)

    def gradient(total):
        return torch.autograd.grad(total, model.lm_head.weight)[0]

    def joined(name, pad):
        rows = [row for batch in map(audio.normalize, batches) for row in batch[name]]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=pad)

    means = [example.loss_of(model, own) if loss == "tokens" else model(**audio.normalize(own)).loss for own in batches]
    labels = joined("labels", -100)
    whole = model(joined("input_values", 0), joined("attention_mask", 0), labels=labels).loss
    assert len({batch.weight for batch in batches}) > 1
    torch.testing.assert_close(
        gradient(sum(mean * batch.weight for mean, batch in zip(means, batches)) / 3),
        gradient(whole / (labels != -100).sum() if loss == "tokens" else whole),
        atol=1e-4,
        rtol=1e-3,
    )


def test_the_image_example_learns(tmp_path, run):
    after, before = run("image_crops", write_jsonl(tmp_path / "manifest.jsonl", stamps()), "--epochs=2")
    assert after < before - 0.3


def test_crops_are_fresh_in_each_epoch_and_the_same_in_evaluation(tmp_path):
    rows = stamps()[::25]
    job = importlib.import_module("image_crops").job(
        write_jsonl(tmp_path / "manifest.jsonl", rows), sorted({row["topic"] for row in rows}), 2
    )

    def crops(steps):
        batches = [batch for step in steps for batch in step]
        return {
            row: patches[:count].numpy().tobytes()
            for batch in batches
            for row, patches, count in zip(batch.row_ids, batch["patches"], batch.lengths("patches"))
        }

    with headrace.Loader(job, device="cpu") as loader:
        first, second = map(crops, loader.epochs())
        assert crops(loader.eval("valid")) == crops(loader.eval("valid")) != {}
    assert first.keys() == second.keys() and len(set(map(len, first.values()))) > 5
    assert all(len(first[row]) == len(second[row]) and first[row] != second[row] for row in first)


def test_the_code_of_the_page_runs(tmp_path):
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    page = (ROOT / "docs/speech.md").read_text()
    jobs, programs = (re.findall(rf"^```{kind}\n(.*?)^```", page, re.DOTALL | re.M) for kind in ("yaml", "python"))
    write_jsonl(tmp_path / "data/manifest.jsonl", [row | {"text": "Hello, there."} for row in prompts(2)])
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    halves = {f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()}
    model = WhisperForConditionalGeneration(WhisperConfig(d_model=8, **halves))
    before = model.proj_out.weight.clone()
    for job, program in zip([jobs[0], jobs[-1]], programs, strict=True):
        (tmp_path / "job.yaml").write_text(job)
        exec(program, {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)})
    assert not before.equal(model.proj_out.weight)


def test_the_example_job_is_served(tmp_path):
    write_jsonl(tmp_path / "data/speech/manifest.jsonl", prompts(20))
    batches = batches_of(ROOT / "examples/jobs/speech.yaml", batch_transform=audio.whisper_features)
    assert [batch["input_features"].shape for batch in batches] == [(16, 80, 3000), (4, 80, 3000)]
