"""`headrace.audio` against the libraries that speech models were trained with, on real speech."""

import numpy as np
import pyarrow as pa
import pytest
import soundfile
import torch

import headrace
from headrace import audio
from tests.support.speech import batches_of, prompts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clips():
    return [soundfile.read(row["audio_filepath"], dtype="float32")[0] for row in prompts(12)]


def job_of(clips, batch=None, column=None, **keys):
    columns = {"input_values": {"dtype": "float32", **(column or {})}}
    source = {"data": pa.table({"input_values": clips}), "columns": columns}
    return {"sources": {"clips": source}, "batch": batch or {"max_rows": 5, "pool": 0}} | keys


def frames_by_row(batches):
    return {
        (batch.step, row): own[:length]
        for batch in batches
        for row, own, length in zip(batch.row_ids, batch["input_features"], batch.lengths("input_features"))
    }


@pytest.mark.parametrize("mels", [80, 128])
def test_whisper_features_equal_its_extractors(clips, mels):
    from transformers import WhisperFeatureExtractor

    joined = np.resize(np.concatenate(clips), 480_000)
    clips = [*clips[:3], joined, joined[:479_900], joined[4000:4001], np.zeros(900, np.float32)]
    extractor = WhisperFeatureExtractor(feature_size=mels)
    for batch in batches_of(job_of(clips, {"max_rows": 2}, {"pad": 0.5})):
        own = [clips[row] for row in batch.row_ids]
        expected = extractor(own, sampling_rate=16_000, return_tensors="pt", return_attention_mask=True)
        with torch.autocast("cpu"):
            made = audio.whisper_features(batch, mels)
        assert set(made) == set(expected) and "input_values" in batch
        torch.testing.assert_close(made["input_features"], expected["input_features"], atol=2e-5, rtol=0)
        assert made["attention_mask"].tolist() == expected["attention_mask"].tolist()
        assert made.mask("input_features").equal(made["attention_mask"].bool())
        assert (made.weight, made.row_ids.tolist()) == (batch.weight, batch.row_ids.tolist())


@pytest.mark.filterwarnings("ignore:.*snip_edges", "ignore:__array_wrap__")
@pytest.mark.parametrize(
    ("ours", "theirs", "scale"),
    [
        ({}, {}, 1),
        ({"mels": 40, "rate": 8000}, {"num_filters": 40, "sampling_rate": 8000}, 1),
        ({"high": 0, "snip_edges": True, "scale": 32768}, {"high_freq": 0, "snip_edges": True}, 32768),
    ],
)
def test_filter_banks_equal_lhotses_of_each_row_alone(clips, ours, theirs, scale):
    layers = pytest.importorskip("lhotse.features.kaldi.layers")
    reference = layers.Wav2LogFilterBank(**theirs)
    batches = [audio.fbank(batch, **ours) for batch in batches_of(job_of(clips, column={"pad": 0.5}))]
    made = frames_by_row(batches)
    assert len(made) == len(clips)
    for (_, row), features in made.items():
        errors = (features - reference(torch.from_numpy(clips[row])[None] * scale)[0]).abs()
        assert errors.max() < 5e-3 and errors.mean() < 2e-5
    for batch in batches:
        assert not batch["input_features"][batch["attention_mask"] == 0].any()


def test_normalized_samples_equal_wav2vec2s(clips):
    from transformers import Wav2Vec2FeatureExtractor

    extractor = Wav2Vec2FeatureExtractor(return_attention_mask=True)
    for batch in batches_of(job_of(clips, column={"mask": "attention_mask", "pad": 0.5})):
        expected = extractor(
            [clips[row] for row in batch.row_ids], sampling_rate=16_000, padding=True, return_tensors="pt"
        )
        torch.testing.assert_close(
            dict(audio.normalize(batch)), dict(expected), check_dtype=False, atol=1e-5, rtol=1e-5
        )


def augmented(batch):
    return audio.spec_augment(audio.normalize(audio.fbank(batch)))


def test_masks_survive_a_resume_on_other_ranks_and_change_with_the_epoch(clips):
    job = job_of(clips, {"max_rows": 6, "pool": 0}, epochs=2, ranks=1)
    whole = frames_by_row(map(augmented, batches_of(job)))
    with headrace.Loader(job) as loader:
        state = loader.state_dict(1)
    parts = [batch for rank in range(4) for batch in batches_of(job, state=state, rank=rank, world_size=4)]
    resumed = frames_by_row(map(augmented, parts))
    torch.testing.assert_close(resumed, {key: own for key, own in whole.items() if key[0] >= 1}, atol=1e-3, rtol=0)
    for row in range(len(clips)):
        first, second = (own for key, own in whole.items() if key[1] == row)
        assert not first.allclose(second, atol=0.1)


@pytest.mark.parametrize("features", [audio.fbank, audio.whisper_features])
def test_masks_are_bounded_bands_within_each_rows_own_frames(clips, features):
    bands = []
    for batch in map(features, batches_of(job_of(clips))):
        masked = audio.spec_augment(batch, frequency_masks=1, time_masks=1, time_share=0.25)
        assert not masked["input_features"].equal(audio.spec_augment(batch, seed=1)["input_features"])
        both = [
            own["input_features"] if features is audio.fbank else own["input_features"].mT for own in (batch, masked)
        ]
        for before, after, length in zip(*both, batch.lengths("input_features")):
            hidden = before != after
            times, mels = hidden[:length].all(1), hidden[:length].all(0)
            assert not hidden[length:].any() and hidden[:length].equal(times[:, None] | mels)
            assert times.sum() <= length / 4 and mels.sum() <= 27
            assert after[hidden].allclose(before[:length].mean(), atol=1e-4)
            bands.append((int(times.sum()), int(mels.sum())))
    assert min(np.ptp(bands, axis=0)) > 10


@pytest.mark.filterwarnings("ignore:.*also in the evaluation set")
def test_evaluation_is_not_augmented(clips):
    job = job_of(clips)
    with headrace.Loader(job | {"eval": {"valid": job["sources"]["clips"]}}) as loader:
        batch = audio.fbank(next(iter(loader.eval("valid")))[0])
    assert audio.spec_augment(batch)["input_features"].equal(batch["input_features"])


def test_stored_features_can_be_augmented():
    rows = [{"input_features": np.random.default_rng(size).normal(size=(size, 40)).tolist()} for size in (50, 90)]
    (batch,) = batches_of({"sources": rows, "batch": {"max_rows": 2}})
    changed = audio.spec_augment(batch)["input_features"] != batch["input_features"]
    assert changed.any() and not changed[~batch.mask()].any()


@pytest.mark.parametrize("features", [audio.fbank, audio.whisper_features])
def test_fillers_dummies_and_tiny_rows_stay_finite_and_shapes_stay_fixed(clips, features):
    job = job_of([clips[0][:30], clips[1]], {"buckets": [{"length": 50_000, "rows": 3}]}, ranks=1)
    batches = [batch for rank in range(2) for batch in batches_of(job, rank=rank, world_size=2)]
    assert any(batch.is_dummy for batch in batches)
    for batch in batches:
        made = audio.spec_augment(audio.normalize(features(batch)))["input_features"]
        assert made.isfinite().all() and made.shape == ((3, 313, 80) if features is audio.fbank else (3, 80, 3000))


@pytest.mark.parametrize("features", [audio.fbank, audio.whisper_features])
def test_nothing_is_read_back_from_the_device(clips, features):
    """The meta device has no values, so whatever would wait for a GPU fails on it."""
    batch = audio.normalize(batches_of(job_of(clips))[0].to("meta"))
    assert {own.device.type for own in audio.spec_augment(features(batch)).values()} == {"meta"}


def test_refusals(clips):
    (long,) = batches_of(job_of([np.zeros(480_001, np.float32)]))
    (left,) = batches_of(job_of(clips[:2], column={"side": "left"}))
    for function, batch, words in [
        (audio.whisper_features, long, "Whisper takes 30"),
        (audio.fbank, left, "padded on the right"),
        (audio.fbank, dict(long), "expected a headrace.Batch"),
        (audio.spec_augment, long, "has no 'input_features'"),
        (lambda batch: audio.fbank(batch, high=9000), long, "within 8000"),
    ]:
        with pytest.raises(headrace.UsageError, match=words):
            function(batch)


@pytest.mark.filterwarnings("ignore:.*also in the evaluation set")
def test_a_loader_applies_its_transform_wherever_it_gives_batches(clips):
    job = job_of(clips, epochs=2)
    expected = frames_by_row(map(augmented, batches_of(job)))
    with headrace.Loader(job | {"eval": {"valid": job["sources"]["clips"]}}, batch_transform=augmented) as loader:
        made = frames_by_row(batch for epoch in loader.epochs() for step in epoch for batch in step)
        torch.testing.assert_close(made, expected, atol=0, rtol=0)
        assert all("input_features" in step[0] for step in (loader.step(1), *loader.eval("valid")))
    with pytest.raises(headrace.UsageError, match="gave a dict, which has no `weight`"):
        batches_of(job, batch_transform=dict)
