"""One corpus gives soundfile's samples in every form that it comes in, and the cache holds none of them."""

import gzip
import io
import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import soundfile

import headrace
from headrace.errors import DataError, HeadraceWarning
from headrace_server.ingest.files import SIZES
from tests.audio.support import (
    NEMO,
    RATE,
    assert_voices,
    encoded,
    job_of,
    manifest,
    served,
    steps_of,
    voice,
    write_parquet,
    write_rows,
    write_tar,
)
from tests.support.s3 import file_system, running_s3
from tests.support.servers import wait_until

ROWS = range(12)


def cuts(folder):
    lhotse = pytest.importorskip("lhotse")
    manifest(folder)
    made = lhotse.CutSet.from_cuts(lhotse.Recording.from_file(folder / f"clips/{row}.flac").to_cut() for row in ROWS)
    made.to_file(path := folder / "cuts.jsonl.gz")
    # So that the folder can be moved.
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(f"{folder}/".encode(), b"")))
    return str(path)


def shards(folder):
    webdataset = pytest.importorskip("webdataset")
    (folder / "shards").mkdir()
    with webdataset.ShardWriter(str(folder / "shards/%03d.tar"), maxcount=5, verbose=0) as writer:
        for row in ROWS:
            writer.write({"__key__": f"en/{row}", "flac": encoded(voice(row)), "txt": "é", "json": {"row": row}})
    return str(folder / "shards")


def hub_dataset():
    datasets = pytest.importorskip("datasets")
    table = pa.table({"audio": [{"bytes": encoded(voice(row)), "path": f"{row}.flac"} for row in ROWS]})
    info = datasets.DatasetInfo(features=datasets.Features({"audio": datasets.Audio(decode=False)}))
    return datasets.Dataset(table, info)


def saved_dataset(folder):
    hub_dataset().save_to_disk(folder / "saved")
    return str(folder / "saved/data-00000-of-00001.arrow")


def hub_parquet(folder):
    hub_dataset().to_parquet(folder / "audio.parquet")
    return str(folder / "audio.parquet")


FORMS = {
    "nemo": (manifest, NEMO),
    "headers": (manifest, {"audio": "audio_filepath"}),
    "cuts": (cuts, {"audio": "recording"}),
    "cuts, spelt out": (cuts, {"audio": "recording.sources.0.source", "duration": "duration", "offset": "start"}),
    "shards": (shards, {"audio": "flac"}),
    "parquet": (hub_parquet, {"audio": "audio"}),
    "arrow": (saved_dataset, {"audio": "audio"}),
}


def cached_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_samples(form, tmp_path, cache_folder):
    write, audio = FORMS[form]
    assert_voices(served(job_of(write(tmp_path), audio)), ROWS)
    assert cached_bytes(cache_folder) < sum(len(encoded(voice(row))) for row in ROWS) / 4


@pytest.mark.slow
def test_through_row_workers_and_a_server(tmp_path, address):
    job = job_of(manifest(tmp_path))
    with headrace.Loader(job, server=address) as loader:
        batches = [batch for step in loader for batch in step]
        assert loader.stats.bytes < 2.1 * sum(len(voice(row)) for row in ROWS)
    assert_voices(served(job, server=address), ROWS)
    for batch in batches:
        assert batch["input_values"].numel() <= 4 * RATE
        assert batch["attention_mask"].sum(1).tolist() == [len(voice(row)) for row in batch.row_ids]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")
@pytest.mark.filterwarnings("ignore:.*only an uncompressed Arrow file on a disk")
def test_from_s3(tmp_path, monkeypatch):
    from pyarrow import fs

    (data := tmp_path / "data").mkdir()
    paths = {write: write(data) for write in dict.fromkeys(write for write, _ in FORMS.values())}
    soundfile.write(data / "long.wav", long := voice(0, seconds=200), RATE)
    parts = write_rows(data / "parts/rows.jsonl", [{"audio_filepath": "../long.wav", "offset": 150, "duration": 2}])
    with running_s3(tmp_path) as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        s3 = file_system(variables)
        s3.create_dir("speech")
        fs.copy_files(str(data), "speech", destination_filesystem=s3)
        wait_until(lambda: s3.get_file_info("speech/long.wav").is_file, 30, "the upload")
        for write, audio in FORMS.values():
            assert_voices(served(job_of(paths[write].replace(str(data), "s3://speech"), audio)), ROWS)
        found = served(job_of(parts.replace(str(data), "s3://speech"), NEMO | {"offset": "offset"}))
        np.testing.assert_array_equal(found[0] * 2**15, long[150 * RATE : 152 * RATE])
        s3.delete_file("speech/clips/3.flac")
        with pytest.raises(DataError, match=r"row 3: clips/3.flac .* no file s3://speech/clips/3.flac"):
            served(job_of("s3://speech/manifest.jsonl"))


@pytest.mark.parametrize("format", ["FLAC", "WAV"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"compression": "none"},
        {"use_dictionary": False},
        {"use_dictionary": False, "data_page_version": "2.0", "write_page_index": True},
        {"compression": "zstd", "row_group_size": 5},
        {"compression": "gzip", "use_dictionary": False, "write_batch_size": 2, "data_page_size": 1},
    ],
    ids=str,
)
def test_parquet_is_read_in_place_however_it_was_written(format, settings, tmp_path, cache_folder):
    voices = [np.append(voice(row, seconds=4), np.zeros(5000, np.int16)) for row in ROWS]  # silence makes copies
    path = write_parquet(tmp_path / "a.parquet", [encoded(own, format) for own in voices], **settings)
    found = served(job_of(path, {"audio": "audio"}, {"max_rows": 4}))
    assert [(found[row] * 2**15).tolist() for row in ROWS] == [own.tolist() for own in voices]
    assert cached_bytes(cache_folder) < 50_000


def test_what_cannot_be_read_in_place_is_copied_with_a_warning(tmp_path):
    contents = [encoded(voice(row)) for row in ROWS]
    packed = write_tar(tmp_path / "a.tar.gz", [(f"{row}.flac", contents[row]) for row in ROWS], "w:gz")
    deltas = write_parquet(
        tmp_path / "a.parquet", contents, use_dictionary=False, column_encoding={"audio.bytes": "DELTA_BYTE_ARRAY"}
    )
    for path, field in (packed, "flac"), (deltas, "audio"):
        with pytest.warns(HeadraceWarning, match="the cache holds a copy"):
            assert_voices(served(job_of(path, {"audio": field})), ROWS)


def test_rows_in_memory(tmp_path):
    manifest(tmp_path)
    paths = [str(tmp_path / f"clips/{row}.flac") for row in ROWS]
    contents = [encoded(voice(row)) for row in ROWS]
    assert_voices(served(job_of(None, {"audio": "audio"}, data=hub_dataset())), ROWS)
    for values in paths, contents, [{"bytes": None, "path": path} for path in paths]:
        assert_voices(served(job_of(None, {"audio": "audio"}, data=pa.table({"audio": values}))), ROWS)


def test_a_shard_that_is_replaced_during_a_run_is_no_broken_row(tmp_path):
    def write(first):
        return write_tar(tmp_path / "a.tar", [(f"{row}.flac", encoded(voice(first + row))) for row in ROWS])

    with headrace.Loader(job_of(write(0), {"audio": "flac"}, on_error="skip")) as loader:
        len(loader)
        write(20)
        with pytest.raises(DataError, match="changed while the job was reading it"):
            list(loader)


def test_the_fields_of_a_shard(tmp_path, monkeypatch):
    monkeypatch.setattr(SIZES, "piece_bytes", 1000)
    members = [("./._0.flac", b"macOS"), ("README", b"")]
    for row in ROWS:
        members += [(f"./a.b/{row}.FLAC", encoded(voice(row))), (f"./a.b/{row}.en.txt", f"\ufeffé {row}\r\n".encode())]
        members += [(f"./a.b/{row}.cls", b"%d\n" % row), (f"./a.b/{row}.json", json.dumps({"at": row % 2}).encode())]
    columns = {"text": {"from": "en.txt"}, "label": {"from": "cls"}, "key": {"from": "__key__"}}
    job = job_of(write_tar(tmp_path / "a.tar", members), {"audio": "flac"}, columns=columns, where={"json.at": 0})
    assert_voices(served(job), ROWS[::2])
    for batch in (batch for step in steps_of(job) for batch in step):
        assert batch["label"].tolist() == (rows := batch.row_ids.tolist())
        assert batch.strings == {"text": [f"é {row}" for row in rows], "key": [f"./a.b/{row}" for row in rows]}


@pytest.mark.parametrize("damage", ["cut in a member", "cut at a header", "header", "joined", "unsorted"])
def test_a_damaged_shard_loses_no_row_in_silence(damage, tmp_path):
    members = [(f"{row}.{ending}", encoded(voice(row))[:512]) for row in ROWS for ending in ("flac", "raw")]
    path = Path(write_tar(tmp_path / "a.tar", members[::2] + members[1::2] if damage == "unsorted" else members))
    whole = path.read_bytes()
    changed = {
        "cut in a member": whole[:4700],
        "cut at a header": whole[:4096],
        "header": whole[:4096] + b"x" * 512 + whole[4608:],
        "joined": whole * 2,
    }
    path.write_bytes(changed.get(damage, whole))
    columns = {name: {"from": name, "dtype": None} for name in ("__key__",)} | {
        "a": {"file": "flac"},
        "b": {"file": "raw"},
    }
    job = {"sources": {"a": {"path": str(path), "columns": columns, "process": lambda row, rng: row}}}
    with pytest.raises(DataError, match="side by side" if damage == "unsorted" else "one whole tar file"):
        steps_of(job | {"batch": {"max_rows": 2}})


@pytest.mark.parametrize(
    ("format", "subtype"),
    [("WAV", "PCM_24"), ("WAV", "FLOAT"), ("WAV", "ULAW"), ("MP3", None), ("OGG", "OPUS"), ("OGG", "VORBIS")],
)
def test_other_encodings_equal_soundfiles(format, subtype, tmp_path):
    (tmp_path / "clip").write_bytes(content := encoded(voice(1) / 2**15, format, subtype=subtype))
    found = served(job_of(write_rows(tmp_path / "a.jsonl", [{"path": "clip"}]), {"audio": "path"}))
    np.testing.assert_array_equal(found[0], soundfile.read(io.BytesIO(content), dtype="float32")[0])


@pytest.mark.parametrize("rate", [8_000, 44_100])
def test_channels_are_averaged_and_other_rates_resampled(rate, tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.stack([0.6 * tone(rate), 0.2 * tone(rate)], 1), rate)
    found = served(job_of(write_rows(tmp_path / "a.jsonl", [{"path": "a.wav"}]), {"audio": "path"}))
    assert len(found[0]) == RATE
    np.testing.assert_allclose(found[0][300:-300], 0.4 * tone(RATE)[300:-300], atol=1e-3)


def test_cuts_equal_what_lhotse_loads(tmp_path):
    lhotse = pytest.importorskip("lhotse")
    soundfile.write(tmp_path / "call.flac", np.stack([voice(0, 9), voice(1, 9)], 1), RATE)
    recording = lhotse.Recording.from_file(tmp_path / "call.flac")
    turns = [
        lhotse.SupervisionSegment(str(at), "call", 0.37 + 2 * at, 1.234, at % 2, text=f"turn {at}") for at in range(4)
    ]
    whole = lhotse.CutSet.from_manifests(lhotse.RecordingSet([recording]), lhotse.SupervisionSet(turns))
    (trimmed := whole.trim_to_supervisions(keep_overlapping=False).to_eager()).to_file(
        path := tmp_path / "cuts.jsonl.gz"
    )
    job = job_of(str(path), {"audio": "recording"}, {"max_rows": 4}, columns={"text": {"from": "supervisions.0.text"}})
    found = served(job)
    for row, cut in enumerate(trimmed):
        np.testing.assert_array_equal(found[row], cut.load_audio()[0])
    batch = steps_of(job)[0][0]
    assert batch.strings["text"] == [trimmed[row].supervisions[0].text for row in batch.row_ids.tolist()]
    for others, reason in (whole, "4 supervisions"), (trimmed.perturb_speed(1.1), "the transform Speed"):
        others.to_file(path)
        with pytest.raises(DataError, match=reason):
            steps_of(job)


def test_with_durations_planning_needs_no_audio(tmp_path):
    job = job_of(manifest(tmp_path), process="augment")
    shutil.rmtree(tmp_path / "clips")
    with pytest.warns(HeadraceWarning, match="none of 4 files .* exists"), headrace.Loader(job) as loader:
        assert len(loader) > 1


@pytest.mark.parametrize("audio", [NEMO, {"audio": "audio_filepath"}], ids=["durations", "headers"])
def test_a_replaced_file_is_never_served_stale(audio, tmp_path):
    job = job_of(manifest(tmp_path), audio)
    served(job)
    other = voice(99, len(voice(3)) / RATE if audio is NEMO else 2)
    soundfile.write(tmp_path / "clips/3.flac", other, RATE)
    np.testing.assert_array_equal(served(job)[3] * 2**15, other)


def test_rounded_durations_and_offsets_that_only_some_rows_have(tmp_path):
    soundfile.write(tmp_path / "a.wav", whole := voice(0, 2.004), RATE)
    rows = [{"duration": 2.0}, {"duration": "2.01"}, {"offset": 0, "duration": 1}, {"offset": 1.5}, {}]
    path = write_rows(tmp_path / "a.jsonl", [row | {"audio_filepath": "a.wav"} for row in rows])
    found = served(job_of(path, NEMO | {"offset": "offset"}))
    expected = whole[: 2 * RATE], whole, whole[:RATE], whole[3 * RATE // 2 :], whole
    assert [(found[row] * 2**15).tolist() for row in range(5)] == [own.tolist() for own in expected]
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        served(job_of(path, {"audio": "audio_filepath"}))
    assert any("`offset: offset`" in str(own.message) for own in told)
