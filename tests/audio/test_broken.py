"""Broken files, storage that fails, and paths that leave the data roots."""

import errno
import io
import subprocess
import warnings

import numpy as np
import pytest
import soundfile
import torch

import headrace
from headrace.errors import AccessError, DataError, HeadraceWarning
from headrace_server.ingest import stores
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.media import fetching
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
from tests.support.data import bytes_of

HEADERS = {"audio": "audio_filepath"}
LABELLED = {"columns": {"labels": {}}, "top": {"loss": "tokens"}}
WHOLE = encoded(voice(3))
FAULTS = {
    "missing": (None, "there is no file"),
    "empty": (b"", "cannot be decoded"),
    "text": (b"<html>Not found</html>" * 9, "cannot be decoded"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "no samples": (encoded(np.zeros(0, np.int16), "WAV"), "holds no samples"),
    "cut FLAC": (WHOLE[: len(WHOLE) // 2], "cannot be decoded|early"),
    "cut WAV": (encoded(voice(3), "WAV")[:9000], "its `duration` is|ends before its header says"),
    "not scaled": (encoded(voice(3).astype(np.float32), "WAV", subtype="FLOAT"), "its samples reach"),
    "not finite": (encoded(np.full(len(voice(3)), np.nan), "WAV", subtype="FLOAT"), "its samples reach nan"),
}


def damage(folder, content, row=3):
    (path := folder / f"clips/{row}.flac").unlink()
    if content is not None:
        path.write_bytes(content)


@pytest.mark.parametrize("audio", [NEMO, HEADERS], ids=["durations", "headers"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_file_is_named_and_can_be_skipped(fault, audio, tmp_path):
    path, (content, reason) = manifest(tmp_path, 5), FAULTS[fault]
    damage(tmp_path, content)
    with pytest.raises(DataError, match=rf"manifest.jsonl, row 3: clips/3.flac .*({reason}).*`on_error: skip`"):
        served(job_of(path, audio))
    with pytest.warns(HeadraceWarning, match="row 3: clips/3.flac"):
        with headrace.Loader(job_of(path, audio, {"max_rows": 5}, on_error="skip")) as loader:
            found, stats = rows_in(loader), loader.stats
        assert stats.skipped == {"speech": {"broken": 1}}
    assert not found.pop(3, np.zeros(1)).any()
    assert_voices(found, [0, 1, 2, 4])


@pytest.mark.parametrize("change", [0.5, -0.5])
def test_a_length_far_from_the_duration_is_broken(change, tmp_path):
    path = manifest(tmp_path, 5)
    damage(tmp_path, encoded(voice(3, len(voice(3)) / RATE + change)))
    with pytest.raises(DataError, match=r"row 3: .* it lasts .* and its `duration` is"):
        served(job_of(path))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"duration": 0}, "its `duration` is 0"),
        ({"duration": "long"}, "'duration' that holds 'long'"),
        ({"duration": 1e5}, "above the limit of 256 MiB"),
        ({"offset": -1}, "its `offset` is -1"),
        ({"offset": 5}, "the row reaches to 5"),
        ({"audio_filepath": 7}, "it holds 7"),
        ({"audio_filepath": "clips"}, "it is a folder"),
        ({"audio_filepath": "ftp://example/a.wav"}, "ftp:// cannot be read"),
        ({"audio_filepath": "memory://a/function"}, "memory:// cannot be read"),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*no row has a value in the field")
def test_fields_that_make_no_sense(row, reason, tmp_path):
    rows = nemo_rows(tmp_path, 3)
    with pytest.raises(DataError, match=rf"a.jsonl, (line 3|row 2): .*{reason}"):
        served(job_of(write_rows(tmp_path / "a.jsonl", [*rows[:2], rows[2] | row]), NEMO | {"offset": "offset"}))


def test_a_small_file_that_decodes_to_a_huge_one_is_refused_by_its_header(tmp_path):
    content = bytearray(WHOLE)
    content[21] |= 0x0F  # the high bits of the number of samples
    path = manifest(tmp_path, 5)
    damage(tmp_path, bytes(content))
    for job in (
        job_of(path, HEADERS),
        job_of(write_parquet(tmp_path / "a.parquet", [bytes(content)]), {"audio": "audio"}),
    ):
        with pytest.raises(DataError, match=r"decodes to [\d,]+ MiB, above the limit of 256 MiB"):
            served(job | {"batch": {"max_rows": 1}})


def test_a_file_above_the_limit_is_not_handed_to_process(tmp_path, monkeypatch):
    monkeypatch.setattr(SIZES, "max_row_bytes", 1000)
    job = job_of(manifest(tmp_path, 2), {"file": "audio_filepath"}, {"max_rows": 1}, process=lambda row, rng: row)
    with pytest.raises(DataError, match="more than the limit of 1,000 bytes"):
        served(job)


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
@pytest.mark.parametrize(
    "batch", [{"max_rows": 1}, {"max_rows": 3}, {"buckets": [{"length": 2 * RATE, "rows": 3}]}], ids=str
)
def test_ranks_stay_in_step_and_every_other_target_keeps_its_weight(batch, tmp_path):
    job = job_of(manifest(tmp_path, 11), batch=batch, on_error="skip", process="augment", **LABELLED)

    def by_rank():
        return [steps_of(job, rank=rank, world_size=2) for rank in (0, 1)]

    before = by_rank()
    for row in 3, 8:
        damage(tmp_path, None, row)
    after = by_rank()
    assert [list(map(bytes_of, own)) for own in after] == [list(map(bytes_of, own)) for own in by_rank()]
    assert [[len(step) for step in own] for own in after] == [[len(step) for step in own] for own in before]
    lost = 0
    for old, new in zip(*([batch for own in ranks for step in own for batch in step] for ranks in (before, after))):
        counted = int((new["labels"] != -100).sum())
        assert counted > 0  # or its mean loss would be no number
        assert new.targets == counted * (not new.is_dummy)
        assert new.weight * old.targets == pytest.approx(old.weight * new.targets)
        for at, row in enumerate(new.row_ids.tolist()):
            assert (new["labels"][at] == -100).all() == (row in (3, 8))
        lost += old.targets - new.targets
    assert lost == 2 + 4


def test_a_broken_row_is_counted_and_told_once(tmp_path):
    job = job_of(manifest(tmp_path), on_error="skip", columns={"labels": {}}, top={"loss": "tokens", "epochs": 3})
    damage(tmp_path, b"")
    with warnings.catch_warnings(record=True) as told, headrace.Loader(job) as loader:
        warnings.simplefilter("always")
        list(loader)
        ((source, row, reason),) = loader.stats.broken
        assert (source, row) == ("speech", 3) and loader.stats.skipped == {"speech": {"broken": 1}}
    assert [reason in str(own.message) for own in told if own.category is HeadraceWarning] == [True]


@pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")
def test_a_broken_row_has_no_next_token_to_predict(tmp_path):
    columns = {"input_ids": {"from": "labels", "mask": "text_mask"}}
    job = job_of(manifest(tmp_path, 6), batch={"max_rows": 6}, columns=columns, on_error="skip", top={"loss": "causal"})
    damage(tmp_path, None, 5)
    ((batch,),) = steps_of(job)
    counts = dict(zip(batch.row_ids.tolist(), (batch["labels"][:, 1:] != -100).sum(1).tolist()))
    assert counts == {0: 1, 1: 2, 2: 3, 3: 1, 4: 2, 5: 0} and batch.targets == 9


class Flaky(stores._Disk):
    """A store of the disk's files, whose reads of audio fail from some byte on."""

    def __init__(self, error, failures, first_byte=0):
        self.error, self.failures, self.first_byte = error, failures, first_byte

    def resolve(self, location):
        return location

    def look_up(self, location):
        return super().look_up(local := location.removeprefix("s3://b")) and stores.DirEntry(location, "." not in local)

    def describe(self, location):
        return super().describe(location.removeprefix("s3://b"))

    def open(self, location):
        import pyarrow as pa

        store = self

        class Reader(io.FileIO):
            def read(self, size=-1):
                if location.endswith((".flac", ".wav")) and self.tell() >= store.first_byte and store.failures:
                    store.failures -= 1
                    raise store.error
                return super().read(size)

        return pa.PythonFile(Reader(location.removeprefix("s3://b")), "r")


OUTAGE = OSError("AWS Error NETWORK_CONNECTION during GetObject operation")


@pytest.mark.parametrize("audio", [NEMO, HEADERS], ids=["durations", "headers"])
def test_storage_that_fails_never_makes_a_broken_row(audio, tmp_path, monkeypatch):
    monkeypatch.setattr(fetching, "RETRY_SECONDS", (0, 0, 0))
    job = job_of("s3://b" + manifest(tmp_path), audio, on_error="skip")
    for error in OUTAGE, OSError(errno.EIO, "Input/output error"), PermissionError("AWS Error ACCESS_DENIED"):
        monkeypatch.setitem(stores.STORES, "s3", Flaky(error, 10**6))
        with pytest.raises(DataError, match=r"cannot read s3://b/.*flac"):
            served(job)
    monkeypatch.setitem(stores.STORES, "s3", Flaky(OUTAGE, 3))
    assert_voices(served(job), range(12))


def test_nor_does_a_failure_within_a_long_file(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "long.wav", np.zeros(200 * RATE, np.int16), RATE)
    path = write_rows(tmp_path / "a.jsonl", [{"audio_filepath": "long.wav", "offset": 150, "duration": 2}])
    monkeypatch.setitem(stores.STORES, "s3", Flaky(OSError(errno.EIO, "Input/output error"), 10**6, 2**20))
    with pytest.raises(DataError, match=r"cannot read s3://b/.*long.wav \(Input/output error"):
        served(job_of("s3://b" + path, NEMO | {"offset": "offset"}, on_error="skip"))


def test_nor_does_a_disk_that_is_gone(tmp_path):
    with headrace.Loader(job_of(manifest(tmp_path / "disk"), on_error="skip")) as loader:
        len(loader)
        (tmp_path / "disk").rename(tmp_path / "unmounted")
        with pytest.raises(DataError, match="it is gone"):
            list(loader)


@pytest.mark.slow
@pytest.mark.parametrize("audio", [NEMO, HEADERS], ids=["durations", "headers"])
def test_paths_in_a_manifest_obey_the_data_roots(audio, server, tmp_path, tmp_path_factory):
    import tempfile

    rows = nemo_rows(tmp_path, 3)
    with tempfile.TemporaryDirectory() as outside:
        soundfile.write(secret := f"{outside}/0.flac", voice(0), RATE)
        (tmp_path / "clips/link.flac").symlink_to(secret)
        (tmp_path / "folder").symlink_to(outside)
        ways = secret, f"file://{secret}", "../" * 20 + secret, "clips/link.flac", "folder/0.flac", "s3://other/0.flac"
        for number, way in enumerate([*ways, f"{outside}/absent.flac"]):
            path = write_rows(tmp_path / f"{number}.jsonl", [rows[0] | {"audio_filepath": way}, *rows[1:]])
            with pytest.raises(AccessError, match="outside the server's data roots"):
                served(job_of(path, audio, on_error="skip"), server=server.address)


@pytest.mark.parametrize("audio", [NEMO, HEADERS], ids=["durations", "headers"])
def test_nor_does_a_disk_with_the_audio_alone(audio, tmp_path):
    rows = nemo_rows(disk := tmp_path / "disk")
    path = write_rows(tmp_path / "a.jsonl", rows)
    with headrace.Loader(job_of(path, audio | {"prefix": f"{disk}/"}, on_error="skip")) as loader:
        len(loader)
        disk.rename(tmp_path / "unmounted")
        disk.mkdir()
        with pytest.raises(DataError, match=r"clips/0.flac .* mounted on every machine"):
            list(loader)


def wrapped_outage():
    try:
        raise ConnectionResetError
    except OSError as error:
        raise RuntimeError("no noise") from error


@pytest.mark.parametrize(
    "fail",
    [
        lambda: soundfile.read("/no/such/noise.wav"),
        wrapped_outage,
        lambda: subprocess.run(["sleep", "9"], timeout=0.01, check=False),
        lambda: subprocess.run(["sh", "-c", "kill -9 $$"], check=True),
        lambda: torch.empty(2**60, dtype=torch.uint8),
    ],
    ids=["noise", "wrapped", "slow program", "killed program", "memory"],
)
def test_nor_does_a_fault_of_the_machine_in_a_processor(fail, tmp_path):
    def process(row, rng):
        return fail() if len(row["labels"]) == 3 else row

    with pytest.raises(DataError, match=r"row [14]: the processor 'process' raised"):
        served(job_of(manifest(tmp_path, 5), process=process, on_error="skip", **LABELLED))
