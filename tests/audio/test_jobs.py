"""Audio beside the other keys of a job: each combines with it, or is refused with its reason."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

import headrace
from headrace.errors import DataError, JobError, StateError
from headrace.job import Job
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.media import audio
from tests.audio.support import (
    NEMO,
    RATE,
    assert_voices,
    encoded,
    job_of,
    manifest,
    nemo_rows,
    rows_in,
    served,
    steps_of,
    voice,
    write_parquet,
    write_rows,
)
from tests.monitoring.support import ask, saved
from tests.support.data import write_tokens

LABELS, TOKENS = {"labels": {}}, {"loss": "tokens"}


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"audio": {"from": "a", "rate": 8000}}, "`rate` has a meaning only with `audio`"),
        ({"audio": NEMO | {"dtype": "int16"}}, "served as float32"),
        ({"audio": NEMO | {"from": "a"}}, "both name the field"),
        ({"audio": {"file": "a"}}, "add a `process`"),
        ({"audio": {"from": "a"}}, "`max_seconds` needs rows whose length is that of audio"),
        ({"columns": {"clean": {"audio": "b", "rate": 8000}}}, "audio at one rate"),
        ({"headroom": 1.5}, "add `process`"),
        ({"chunk": 16}, "`chunk` joins rows of tokens"),
        ({"batch": {"max_seconds": 4, "layout": "packed"}, "top": TOKENS}, "joins rows of tokens"),
        ({"top": {"ramp": {"of": "max_tokens", "start": 1, "end": 2}}}, "ramp in samples"),
        ({"process": "augment", "headroom": 1.05}, "raise `headroom` to 1.12"),
        ({"too_long": "truncate", "columns": LABELS, "top": TOKENS}, "apart from its transcript in 'labels'"),
        ({"too_long": "split", "columns": {"text": {"from": "audio_filepath"}}}, "apart from its transcript in 'text'"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_refusals(keys, reason, tmp_path):
    with pytest.raises(JobError, match=reason):
        steps_of(job_of(manifest(tmp_path, 2), **keys))


def test_audio_that_the_job_does_not_decode_is_not_counted_in_rows(tmp_path):
    rows = [{"audio_filepath": "a.WAV", "duration": 1.5, "text": "a"}]
    paths = {
        "audio_filepath": write_rows(tmp_path / "a.jsonl", rows),
        "audio": write_parquet(tmp_path / "a.parquet", [b"a"]),
    }
    for field, path in paths.items():
        with pytest.raises(JobError, match=f"would count rows; add `columns: {{input_values: {{audio: {field}}}}}`"):
            steps_of({"sources": path, "batch": {"max_tokens": 16_000}})
    with pytest.raises(DataError, match="holds files; decode them with `audio`"):
        steps_of({"sources": {"a": {"path": paths["audio"], "columns": ["audio"]}}, "batch": {"max_rows": 1}})
    assert len(steps_of({"sources": paths["audio_filepath"], "batch": {"max_rows": 1}})) == 1


@pytest.mark.parametrize("rate", [8000, 22_050, 44_100, 48_000, 44_101])
def test_the_parts_of_a_resampled_row_join_up_to_the_whole(tmp_path, rate):
    soundfile.write(tmp_path / "a.flac", voice(0, seconds=2.5, rate=rate), rate)
    path, audio = write_rows(tmp_path / "a.jsonl", [{"path": "a.flac"}]), {"audio": "path"}
    steps = steps_of(job_of(path, audio, {"max_rows": 1}, {"shuffle": False}, max_length=7777, too_long="split"))
    parts = np.concatenate([batch["input_values"][0] for step in steps for batch in step])
    np.testing.assert_allclose(parts, served(job_of(path, audio))[0], atol=1e-5)


@pytest.mark.parametrize("too_long", ["truncate", "split"])
def test_stored_samples_are_not_cut_apart_from_their_transcript(too_long, tmp_path):
    pq.write_table(
        pa.table({"input_values": [[0.5] * 40, [0.5] * 9], "labels": [[1, 2], [3]]}), path := tmp_path / "a.pq"
    )
    job = {"sources": {"a": {"path": str(path), "too_long": too_long, "length": "input_values"}}, **TOKENS}
    assert steps_of(job | {"batch": {"max_tokens": 40}})
    with pytest.raises(JobError, match="apart from its transcript"):
        steps_of(job | {"batch": {"max_tokens": 20}})


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
def test_long_rows(tmp_path):
    job = job_of(path := manifest(tmp_path), batch={"max_seconds": 0.5})
    with pytest.raises(
        DataError, match=r"row 0: it has length 14087 \(0.88 s\), above .*, 8000 \(0.50 s\); .* to skip$"
    ):
        served(job)
    short = [row for row in range(12) if len(voice(row)) <= 8000]
    assert_voices(served(job_of(path, batch=job["batch"], too_long="skip")), short)
    cut = served(job_of(path, batch=job["batch"], too_long="truncate"))
    assert all(np.array_equal(cut[row] * 2**15, voice(row)[:8000]) for row in range(12))
    pieces = {}
    for batch in (batch for step in steps_of(job_of(path, max_length=3000, too_long="split")) for batch in step):
        for row, offset, values, length in zip(batch.row_ids, batch.offsets, batch["input_values"], batch.lengths()):
            pieces.setdefault(row, {})[offset] = values[:length].numpy()
    assert_voices({row: np.concatenate([own[at] for at in sorted(own)]) for row, own in pieces.items()}, range(12))
    for step in steps_of(job_of(path, batch=job["batch"], too_long="split", process="augment")):
        assert step[0]["input_values"].numel() <= 8000


@pytest.mark.parametrize(
    "keys",
    [
        {"top": {"stratify": True, "accumulate": 2}},
        {"top": {"curriculum": 1}},
        {"top": {"ramp": {"stages": {0: 2}}}},
        {"batch": {"max_seconds": 3, "shapes": 2}},
        {"batch": {"max_tokens": 3 * RATE, "pad_multiple": 4}},
        {"audio": NEMO | {"side": "left"}},
    ],
    ids=str,
)
def test_ways_to_batch(keys, tmp_path):
    job = job_of(manifest(tmp_path), columns=LABELS, **keys) | TOKENS
    batches = [batch for rank in (0, 1) for step in steps_of(job, rank=rank, world_size=2) for batch in step]
    found = {
        row: batch["input_values"][at][batch.mask()[at]].numpy()
        for batch in batches
        for at, row in enumerate(batch.row_ids)
    }
    assert_voices(found, range(12))
    assert max(batch["labels"].shape[1] for batch in batches) == 4


def test_seconds_limit_the_audio_and_tokens_the_text_beside_it(tmp_path):
    job = job_of(manifest(tmp_path), NEMO | {"rate": 8000}, {"max_seconds": 2, "max_tokens": 32})
    job["sources"]["text"] = write_tokens(tmp_path / "a.parquet", [8] * 12)
    largest = {}
    for batch in (batch for step in steps_of(job) for batch in step):
        largest[batch.source] = max(largest.get(batch.source, 0), batch["attention_mask"].numel())
    assert largest["text"] == 32 and 8000 < largest["speech"] <= 16_000


def test_a_change_of_the_limit_and_of_the_rows(tmp_path):
    change = {"step": 1, "batch": {"max_seconds": 1}, "sources": {"speech": {"exclude": [5]}}}
    steps = steps_of(job_of(manifest(tmp_path), top={"changes": [change]}))
    assert max(step[0]["input_values"].numel() for step in steps[1:]) <= RATE
    assert_voices(rows_in(steps), [row for row in range(12) if row != 5 or row in steps[0][0].row_ids])


@pytest.mark.parametrize("process", [None, lambda row, rng: row], ids=["plain", "processed"])
def test_files_that_a_change_adds_have_their_own_folder(process, tmp_path):
    first, second = manifest(tmp_path / "a", 6), manifest(tmp_path / "b")
    for row in range(6):
        (tmp_path / f"b/clips/{row}.flac").write_bytes(encoded(voice(6 + row)))
    write_rows(tmp_path / "b/manifest.jsonl", [{"audio_filepath": f"clips/{row}.flac"} for row in range(6)])
    change = {"step": 1, "sources": {"speech": {"path": [first, second]}}}
    job = job_of(first, batch={"max_rows": 4}, process=process, top={"changes": [change], "epochs": 2})
    assert_voices(served(job), range(12))


def test_two_columns_of_audio(tmp_path):
    rows = nemo_rows(tmp_path, 4)
    path = write_rows(
        tmp_path / "a.jsonl", [row | {"clean": other["audio_filepath"]} for row, other in zip(rows, rows[::-1])]
    )
    steps = steps_of(job_of(path, columns={"clean": {"audio": "clean"}}))
    assert_voices(rows_in(steps), range(4))
    assert_voices({3 - row: own for row, own in rows_in(steps, "clean").items()}, range(4))


def test_where_and_holdout_and_states_do_not_depend_on_the_folder(tmp_path):
    def opened(folder):
        keys = {"where": {"duration": {"min": 0.4}}, "holdout": {"valid": 0.4}}
        return headrace.Loader(job_of(manifest(tmp_path / folder, 20), {"audio": "audio_filepath"}, **keys))

    with opened("a") as loader:
        trained, held_out, state = rows_in(loader), rows_in(loader.eval("valid")), loader.state_dict()
    assert_voices(trained | held_out, [row for row in range(20) if len(voice(row)) >= 0.4 * RATE])
    assert held_out and not trained.keys() & held_out.keys()
    with opened("b") as loader:
        loader.load_state_dict(state)
        assert rows_in(loader.eval("valid")).keys() == held_out.keys()
    with opened("c") as loader, pytest.raises(StateError):
        soundfile.write(tmp_path / f"c/clips/{min(trained)}.flac", voice(0, 2), RATE)
        loader.load_state_dict(state)
        len(loader)


def test_headers_are_read_by_many_tasks_and_only_once(tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(encoded(voice(0, 0.01), "WAV"))
    job = job_of(write_rows(tmp_path / "a.jsonl", [{"path": "a.wav"}] * 2100), {"audio": "path"})
    tasks, run = {}, TaskRunner.map
    monkeypatch.setattr(
        TaskRunner, "map", lambda *own, **keys: tasks.update({own[1]: len(own[3])}) or run(*own, **keys)
    )
    with headrace.Loader(job) as loader:
        steps = len(loader)
    assert tasks["reading the headers of speech"] == 3
    monkeypatch.setattr(audio, "measure", None)
    with headrace.Loader(job) as loader:
        assert len(loader) == steps


@pytest.mark.parametrize("ending", ["jsonl", "csv", "parquet"])
def test_a_transform_of_a_long_manifest_is_many_tasks(ending, tmp_path, monkeypatch):
    import pyarrow.csv

    table = pa.table({"path": [f"some/long/path/to/the/file/number/{row}.flac" for row in range(30_000)]})
    writers = {"jsonl": lambda own, path: write_rows(path, own.to_pylist()), "csv": pyarrow.csv.write_csv}
    writers.get(ending, pq.write_table)(table, path := tmp_path / f"a.{ending}")
    tasks, run = {}, TaskRunner.map
    monkeypatch.setattr(
        TaskRunner, "map", lambda *own, **keys: tasks.update({own[1]: len(own[3])}) or run(*own, **keys)
    )

    def numbered(rows):
        return pa.table({"number": [int(path[34:-5]) for path in rows["path"].to_pylist()]})

    job = {"sources": {"a": {"path": str(path), "transform": numbered}}, "batch": {"max_rows": 30_000}}
    ((batch,),) = steps_of(job)
    assert batch["number"].tolist() == batch.row_ids.tolist() and len(batch.row_ids) == 30_000
    assert tasks["preparing a"] >= 4


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
def test_a_file_that_a_transform_cannot_read_is_a_broken_row(tmp_path):
    def decoded(rows):
        return pa.table(
            {"input_values": [soundfile.read(tmp_path / own)[0] for own in rows["audio_filepath"].to_pylist()]}
        )

    source = {"path": manifest(tmp_path), "transform": decoded}
    (tmp_path / "clips/7.flac").write_text("no audio")
    with pytest.raises(DataError, match="lines 1 to 12: the transform 'decoded' raised"):
        steps_of({"sources": {"a": source}, "batch": {"max_rows": 4}})
    found = served({"sources": {"a": source | {"on_error": "skip"}}, "batch": {"max_rows": 4}})
    assert {row: len(own) for row, own in found.items()} == {row: len(voice(row)) for row in range(12) if row != 7}


def test_common_voice_has_its_clips_in_a_folder_beside_the_table(tmp_path):
    manifest(tmp_path, 3)
    (tmp_path / "train.tsv").write_text("path\tsentence\n" + "".join(f"{row}.flac\tSay {row}.\n" for row in range(3)))
    assert_voices(served(job_of(str(tmp_path / "train.tsv"), {"audio": "path", "prefix": "clips/"})), range(3))


def test_plan_and_rows(tmp_path):
    path = saved(tmp_path, job_of(manifest(tmp_path), columns=LABELS, process="augment", top=TOKENS))
    steps = steps_of(Job.load(path))
    assert ask("plan", path)["steps"] == len(steps)
    rows = ask("rows", path, "--step", "1")["rows"]
    assert [row["id"] for row in rows] == steps[1][0].row_ids.tolist()
    assert all(f"clips/{row['id']}.flac" in row["columns"]["input_values"] for row in rows)
    assert rows[0]["columns"].keys() == {"input_values", "labels"}


def test_pad_multiple_rounds_the_audio_and_not_its_transcript(tmp_path):
    job = job_of(manifest(tmp_path), batch={"max_seconds": 4, "pad_multiple": 4000}, columns=LABELS, top=TOKENS)
    for (batch,) in steps_of(job):
        width = -(-int(batch.lengths("input_values").max()) // 4000) * 4000
        assert batch["input_values"].shape[1] == batch["attention_mask"].shape[1] == width
        assert batch["labels"].shape[1] == batch.lengths("labels").max()
