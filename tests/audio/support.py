"""A small corpus, written in each of the forms that speech comes in."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import soundfile

import headrace

RATE = 16_000
NEMO = {"audio": "audio_filepath", "duration": "duration", "mask": "attention_mask"}


def voice(row, seconds=None, rate=RATE):
    """A tone in noise, as 16-bit samples. Each row has its own, of its own length."""
    rng = np.random.default_rng(row)
    times = np.arange(round(seconds * rate) if seconds else rng.integers(rate // 5, rate)) / rate
    return (6000 * np.sin(2 * np.pi * (200 + 10 * row) * times) + rng.normal(0, 300, len(times))).astype(np.int16)


def encoded(samples, format="FLAC", rate=RATE, **settings):
    soundfile.write(content := io.BytesIO(), samples, rate, format=format, **settings)
    return content.getvalue()


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def nemo_rows(folder, count=12):
    (folder / "clips").mkdir(parents=True, exist_ok=True)
    rows = []
    for row in range(count):
        soundfile.write(folder / f"clips/{row}.flac", samples := voice(row), RATE)
        labels = list(range(1, 3 + row % 3))
        rows.append({"audio_filepath": f"clips/{row}.flac", "duration": len(samples) / RATE, "labels": labels})
    return rows


def manifest(folder, count=12):
    return write_rows(folder / "manifest.jsonl", nemo_rows(folder, count))


def write_tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members:
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return str(path)


def write_parquet(path, contents, **settings):
    audio = [{"bytes": content, "path": f"{row}.flac"} for row, content in enumerate(contents)]
    pq.write_table(pa.table({"audio": audio, "number": range(len(contents))}), path, **settings)
    return str(path)


def job_of(path, audio=NEMO, batch=None, top=None, columns=None, **source):
    source = {"path": path, "columns": {"input_values": audio, **(columns or {})}, **source}
    source = {key: value for key, value in source.items() if value is not None}
    return {"sources": {"speech": source}, "batch": batch or {"max_seconds": 4}, **(top or {})}


def rows_in(steps, column="input_values"):
    """Each row's values without their padding, by id."""
    return {
        row: batch[column][at, :length].numpy()
        for step in steps
        for batch in step
        for at, (row, length) in enumerate(zip(batch.row_ids.tolist(), batch.lengths(column).tolist()))
    }


def steps_of(job, **settings):
    with headrace.Loader(job, **settings) as loader:
        return list(loader)


def served(job, **settings):
    return rows_in(steps_of(job, **settings))


def assert_voices(found, rows):
    assert sorted(found) == list(rows)
    for row, samples in found.items():
        assert samples.dtype == np.float32
        np.testing.assert_array_equal(samples, soundfile.read(io.BytesIO(encoded(voice(row))), dtype="float32")[0])
