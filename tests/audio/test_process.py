"""`process`: its draws, its contract, and the built-in processors."""

import io
import threading
import tracemalloc

import numpy as np
import pytest
from PIL import Image

import headrace
from headrace.errors import DataError, JobError
from headrace_server.core.hashing import generator_of
from headrace_server.ingest.media.augment import augment
from tests.audio.support import (
    NEMO,
    RATE,
    encoded,
    job_of,
    manifest,
    rows_in,
    served,
    steps_of,
    voice,
    write_rows,
    write_tar,
)
from tests.support.data import bytes_of, tokens_of, write_tokens
from tests.support.packages import install

LABELS = {"labels": {}}
TOKENS = {"loss": "tokens"}


def by_epoch(steps, column="input_values"):
    return [rows_in((step for step in steps if step.epoch == epoch), column) for epoch in (0, 1)]


def as_bytes(rows):
    return {row: values.tobytes() for row, values in rows.items()}


def test_draws_depend_on_the_seed_the_pass_and_the_row_alone(tmp_path):
    job = job_of(manifest(tmp_path), process="augment", top={"epochs": 2, "ranks": 2})
    first, second = map(as_bytes, by_epoch(steps := steps_of(job)))
    assert len(first) == 12 and all(first[row] != second[row] for row in first)
    for world_size in 2, 3:
        ranks = [step for rank in range(world_size) for step in steps_of(job, rank=rank, world_size=world_size)]
        assert list(map(as_bytes, by_epoch(ranks))) == [first, second]
    assert as_bytes(by_epoch(steps_of(job | {"seed": 1}))[0])[0] != first[0]
    with headrace.Loader(job) as loader:
        next(iter(loader))
        state = loader.state_dict()
    with headrace.Loader(job) as loader:
        loader.load_state_dict(state)
        assert list(map(bytes_of, loader)) == list(map(bytes_of, steps[1:]))


def test_augment_keeps_to_the_plan_and_to_16_bits(tmp_path):
    with headrace.Loader(job_of(manifest(tmp_path), process="augment", top={"epochs": 3})) as loader:
        steps = list(loader)
        assert loader.stats.bytes < 2.1 * loader.stats.tokens
        assert loader.stats.slots == sum(batch["input_values"].numel() for step in steps for batch in step)
    speeds = set()
    for batch in (batch for step in steps for batch in step):
        assert batch["input_values"].numel() <= 4 * RATE and batch["input_values"].abs().max() <= 1
        assert batch.tokens == batch["attention_mask"].sum()
        speeds |= {round(len(voice(row)) / own, 2) for row, own in zip(batch.row_ids, batch.lengths().tolist())}
    assert speeds == {0.9, 1, 1.1}


def test_what_augment_does():
    tone = (0.1 * np.sin(2 * np.pi * 1000 * np.arange(RATE) / RATE)).astype(np.float32)

    def changed(samples=tone, **settings):
        plain = {"speeds": [1], "gain_db": (0, 0), "noise_share": 0}
        return augment({"audio": samples, "text": "a"}, np.random.default_rng(0), **plain | settings)["audio"]

    for speed in 0.9, 1.1, 1.037, 1 / 1.1, 1000 / 997:
        expected = 0.1 * np.sin(2 * np.pi * 1000 * speed * np.arange(RATE / speed) / RATE)
        found = changed(speeds=[speed])
        assert abs(len(found) - len(expected)) <= 1
        np.testing.assert_allclose(found[200:14_000], expected[200:14_000], atol=2e-4)
    for speed in 0, -1, 110:
        with pytest.raises(ValueError, match=f"a speed of {speed} cannot be played"):
            changed(speeds=[speed])
    shrill = (0.5 * np.sin(2 * np.pi * 7700 * np.arange(RATE) / RATE)).astype(np.float32)
    assert np.abs(changed(shrill, speeds=[1.1])[200:-200]).max() < 5e-4  # it would be above what the rate holds
    np.testing.assert_allclose(changed(gain_db=(20 * np.log10(2),) * 2), 2 * tone, atol=2**-14)
    np.testing.assert_allclose(changed(gain_db=(40, 40)), 10 * tone, atol=10 * 2**-15)  # and no clipping
    noise = changed(noise_share=1, snr_db=(20, 20)) - tone
    assert 20 * np.log10(tone.std() / noise.std()) == pytest.approx(20, abs=0.2)


def test_evaluation_gets_the_same_draws_each_time_and_no_augmentation(tmp_path):
    def shifted(row, rng):
        return {"input_values": row["input_values"] + rng.random()}

    for process in "augment", shifted:
        job = job_of(manifest(tmp_path), process=process, holdout={"valid": 4}, top={"epochs": 2})
        with headrace.Loader(job) as loader:
            before, trained, after = rows_in(loader.eval("valid")), rows_in(loader), rows_in(loader.eval("valid"))
        assert as_bytes(before) == as_bytes(after) and len(before) == 4
        assert sorted([*before, *trained]) == list(range(12))
        assert all(np.array_equal(own * 2**15, voice(row)) == (process == "augment") for row, own in before.items())


def test_a_processor_may_write_every_row_into_one_array(tmp_path):
    by_thread = {}

    def reusing(row, rng):
        kept = by_thread.setdefault(threading.get_ident(), np.zeros(10 * RATE, np.int16))
        kept[: (count := len(row["input_values"]))] = row["input_values"] * 2**15
        return {"input_values": kept[:count]}

    found = rows_in(steps_of(job_of(manifest(tmp_path), process=reusing)))
    assert len(found) == 12 and all(np.array_equal(own * 2**15, voice(row)) for row, own in found.items())


def test_the_rows_of_a_large_file_do_not_each_hold_a_copy(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace_server.core.row_workers.usable_cores", lambda: 1)
    content, held = encoded(voice(0, seconds=100), "WAV"), []

    def noting(row, rng):
        held.append(tracemalloc.get_traced_memory()[0])
        return row

    path = write_tar(tmp_path / "a.tar", [("long.wav", content)])
    job = job_of(path, {"audio": "wav"}, {"max_seconds": 100}, max_length=RATE, too_long="split", process=noting)
    with headrace.Loader(job) as loader:
        len(loader)
        tracemalloc.start()
        try:
            assert sum(step.rows for step in loader) == 100
        finally:
            tracemalloc.stop()
    assert 0 < max(held) < 10 * len(content)


def test_a_rows_generator_never_changes_and_can_spawn():
    assert generator_of(2**64 - 1).bit_generator.random_raw(2).tolist() == [14662642801446048421, 11316724239028804456]
    rng = generator_of(7)
    draws = [own.random() for own in (*rng.spawn(2), *rng.spawn(1), rng, generator_of(8))]
    assert len(set(draws)) == 5 and generator_of(7).spawn(1)[0].random() == draws[0]


def test_a_row_has_every_kind_of_column(tmp_path):
    rows = [{"ids": [row, 7], "score": row / 2, "name": f"é{row}", "more": {"a": [row]}} for row in range(3)]

    def process(row, rng):
        assert isinstance(rng, np.random.Generator) and row["ids"].dtype == np.int64
        row["ids"][1] = row["more"]["a"][0]
        return row | {"name": row["name"].upper(), "twice": row["score"] * 2, "box": {"at": row["name"]}}

    columns = {"ids": {}, "score": {}, "name": {}, "more": {"dtype": "object"}}
    source = {"path": write_rows(tmp_path / "a.jsonl", rows), "columns": columns, "process": process}
    ((batch,),) = steps_of({"sources": {"a": source}, "batch": {"max_rows": 3}, "shuffle": False})
    assert batch["ids"].tolist() == [[0, 0], [1, 1], [2, 2]] and batch["twice"].tolist() == [0, 1, 2]
    assert batch.strings == {"name": ["É0", "É1", "É2"]}
    assert batch.objects == {"more": [row["more"] for row in rows], "box": [{"at": row["name"]} for row in rows]}


def test_audio_may_become_features(tmp_path):
    def frames(row, rng):
        samples = row.pop("input_values")
        return row | {"input_features": samples[: len(samples) // 160 * 160].reshape(-1, 160)}

    steps = steps_of(job_of(manifest(tmp_path), columns=LABELS, process=frames, top=TOKENS))
    assert all(batch.keys() == {"input_features", "labels"} for step in steps for batch in step)
    for row, found in rows_in(steps, "input_features").items():
        np.testing.assert_array_equal(found.ravel() * 2**15, voice(row)[: len(voice(row)) // 160 * 160])


def crop(row, rng):
    pixels = np.asarray(Image.open(io.BytesIO(row["pixel_values"])).convert("RGB"))
    height, width = (own // 4 * 4 - 4 for own in pixels.shape[:2])
    top, left = rng.integers(4, size=2)
    part = pixels[top : top + height, left : left + width].reshape(height // 4, 4, width // 4, 12)
    return row | {"pixel_values": part.swapaxes(1, 2).reshape(-1, 48) / 255}


def images(folder, process=crop, **source):
    rows = []
    for row in range(10):
        shape = 12 + 4 * row, 20, 3
        Image.fromarray(np.random.default_rng(row).integers(256, size=shape, dtype=np.uint8)).save(
            folder / f"{row}.png"
        )
        rows.append({"image_path": f"{row}.png", "patches": (2 + row) * 4, "label": row})
    columns = {"pixel_values": {"file": "image_path", "mask": "pixel_mask"}, "label": {}}
    source = {"path": write_rows(folder / "a.jsonl", rows), "columns": columns, "length": "patches", **source}
    return {"sources": {"images": source | {"process": process}}, "batch": {"max_tokens": 100}, "epochs": 2}


@pytest.mark.parametrize("shapes", [None, 2])
def test_images_of_unequal_size_get_fresh_crops(shapes, tmp_path):
    steps = steps_of(images(tmp_path) | {"batch": {"max_tokens": 100, "shapes": shapes}})
    first, second = by_epoch(steps, "pixel_values")
    assert {row: own.shape for row, own in first.items()} == {row: ((2 + row) * 4, 48) for row in range(10)}
    assert sum(not np.array_equal(first[row], second[row]) for row in first) >= 8
    for batch in (batch for step in steps for batch in step):
        assert batch.keys() == {"pixel_values", "pixel_mask", "label"} and batch["pixel_mask"].numel() <= 100
        assert batch["pixel_values"].numpy().dtype == np.float32
        assert batch["label"].tolist()[: len(batch.row_ids)] == batch.row_ids.tolist()


def test_images_of_one_size_keep_their_axes(tmp_path):
    def corner(row, rng, size=8):
        return row | {"pixel_values": np.asarray(Image.open(io.BytesIO(row["pixel_values"])))[:size, :size].T}

    batch = steps_of(images(tmp_path, corner, length=None) | {"batch": {"max_rows": 4}})[0][0]
    expected = [np.asarray(Image.open(tmp_path / f"{row}.png"))[:8, :8].T for row in batch.row_ids]
    np.testing.assert_array_equal(batch["pixel_values"], np.stack(expected), strict=True)
    with pytest.raises(DataError, match="only the first axis is padded"):
        steps_of(images(tmp_path, lambda *own: corner(*own, None), length=None) | {"batch": {"max_rows": 4}})


def test_a_broken_image_is_a_broken_row(tmp_path):
    job = images(tmp_path, on_error="skip")
    (tmp_path / "0.png").write_bytes(b"no image")
    with pytest.warns(
        headrace.HeadraceWarning, match=r"row 0: .* raised UnidentifiedImageError: .*BytesIO object>, for 0.png"
    ):
        steps = steps_of(job)
    labels = {row: own for step in steps for batch in step for row, own in zip(batch.row_ids, batch["label"].tolist())}
    assert labels == {row: row or -100 for row in range(10)}


def test_images_need_a_length_unless_rows_are_counted(tmp_path):
    job = images(tmp_path, length=None)
    with pytest.raises(JobError, match="name a stored number in `length`"):
        steps_of(job)
    assert len(rows_in(steps_of(job | {"batch": {"max_rows": 4}}), "pixel_values")) == 10


def on_long_rows(change):
    """Only some rows, so that the first, which shows the columns, is served as it is."""
    return lambda row, rng: change(row) if len(row["labels"]) == 3 else row


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda row: row | {"input_values": np.append(row["input_values"], 0)}, "longer than .* raise `headroom`"),
        (lambda row: row | {"labels": row["labels"][1:]}, "2 targets, and 3 were planned"),
        (lambda row: row | {"labels": row["labels"] / 2}, "'labels' as float64"),
        (lambda row: row | {"other": 1}, "returned .*'other'.* for another row"),
        (lambda row: None, "returned NoneType"),
        (lambda row: open("/no/such/noise.wav"), "raised FileNotFoundError"),  # noqa: PTH123, SIM115
    ],
)
def test_a_processor_that_breaks_its_contract_stops_the_run_even_with_skip(change, message, tmp_path):
    job = job_of(manifest(tmp_path), columns=LABELS, process=on_long_rows(change), on_error="skip", top=TOKENS)
    with pytest.raises(DataError, match=rf"source 'speech': .*manifest.jsonl, row (1|4|7|10): .*{message}"):
        steps_of(job)


def test_a_processor_that_refuses_noise_is_tried_on_real_audio(tmp_path):
    known = {(voice(row) / 2**15).astype(np.float32).tobytes(): row for row in range(12)}
    job = job_of(manifest(tmp_path), process=lambda row, rng: row | {"row": known[row["input_values"].tobytes()]})
    assert all(batch["row"].tolist() == batch.row_ids.tolist() for step in steps_of(job) for batch in step)


@pytest.mark.slow
def test_a_processor_that_hangs_as_the_job_is_opened_names_its_row(tmp_path):
    released = threading.Event()
    job = job_of(manifest(tmp_path, 2), process=lambda row, rng: released.wait())
    steps_of(job_of(job["sources"]["speech"]["path"]))  # so that little else counts towards the timeout
    try:
        with pytest.raises(DataError, match=r"manifest.jsonl, row 0: work on this row did not end in 2.5 s"):
            steps_of(job, timeout=2.5)
    finally:
        released.set()


def test_a_processor_that_always_fails_is_found_before_step_0(tmp_path):
    job = job_of(manifest(tmp_path), process=lambda row, rng: row["typo"], on_error="skip")
    with (
        pytest.raises(DataError, match=r"no result for any of 12 rows.*KeyError: 'typo'"),
        headrace.Loader(job) as loader,
    ):
        len(loader)


@pytest.mark.parametrize(("layout", "loss"), [("padded", "causal"), ("packed", "causal"), ("padded", "rows")])
def test_tokens_with_headroom(layout, loss, tmp_path):
    def process(row, rng):
        ids = row["input_ids"]
        return {"input_ids": np.repeat(ids, 2) if loss == "rows" else ids[::-1]}

    source = {"path": write_tokens(tmp_path / "a.parquet", range(2, 20)), "process": process, "headroom": 2}
    job = {"sources": {"a": source}, "batch": {"max_tokens": 38, "layout": layout}, "loss": loss}
    for batch in (batch for step in steps_of(job) for batch in step):
        expected = [
            process({"input_ids": np.array(tokens_of(row, row + 2))}, None)["input_ids"] for row in batch.row_ids
        ]
        assert batch["input_ids"][batch.mask()].tolist() == np.concatenate(expected).tolist()
        assert batch["input_ids"].numel() <= 38
    with pytest.raises(DataError, match=r"length 19, above what fits the smallest batch with `headroom: 2`, 18"):
        steps_of(job | {"batch": {"max_tokens": 37, "layout": layout}})


@pytest.mark.parametrize("stored", ["parquet", "npy"])
def test_chunks_are_processed_whole(stored, tmp_path):
    np.save(tmp_path / "a.npy", ids := np.array(tokens_of(0, 40), np.uint16))
    write_tokens(tmp_path / "a.parquet", [40])
    source = {"path": str(tmp_path / f"a.{stored}"), "chunk": 8, "flat": stored == "npy"}
    source["process"] = lambda row, rng: {"input_ids": row["input_ids"][::-1]}
    found = rows_in(steps_of({"sources": {"a": source}, "batch": {"max_tokens": 16}, "loss": "causal"}), "input_ids")
    assert [found[row].tolist() for row in range(5)] == ids.reshape(5, 8)[:, ::-1].tolist()


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
def test_masks_are_drawn_after_it_and_not_in_a_broken_row(tmp_path):
    from tokenizers import Tokenizer, models

    tokenizer = Tokenizer(models.WordLevel({str(number): number for number in range(50)}, "0"))
    tokenizer.add_special_tokens(["[MASK]"])

    def process(row, rng):
        return {"input_ids": row["input_ids"] + 20 // (int(row["input_ids"][0]) != 3)}

    data = [{"input_ids": [row] * 20} for row in range(1, 5)]
    source = {"data": data, "tokenizer": tokenizer, "process": process, "on_error": "skip"}
    ((batch,),) = steps_of({"sources": {"a": source}, "batch": {"max_rows": 4}, "loss": "masked", "shuffle": False})
    assert [own[own != -100].tolist() for own in batch["labels"]] == [[21] * 3, [22] * 3, [], [24] * 3]
    assert batch.targets == 9


@pytest.mark.slow
def test_an_installed_processor_and_one_that_crashes(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "import os\n"
        "def negate(row, rng):\n    return {'input_values': -row['input_values']}\n"
        "def crash(row, rng):\n    return os._exit(3) if len(row['labels']) == 3 else row\n"
    )
    install(tmp_path, "mine", "headrace.processors", {"negate": "mine:negate", "crash": "mine:crash"})
    monkeypatch.syspath_prepend(tmp_path)
    path = manifest(tmp_path, 2)
    np.testing.assert_array_equal(served(job_of(path, NEMO, process="negate"))[1] * 2**15, -voice(1))
    with pytest.raises(DataError, match=r"manifest.jsonl, row 1: the process .* crashed"):
        steps_of(job_of(path, columns=LABELS, process="crash", top=TOKENS))
    with pytest.raises(JobError, match=r"no processor 'other' .* 'augment', 'crash', 'negate'"):
        steps_of(job_of(path, process="other"))
