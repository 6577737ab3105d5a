"""Corpora as their users name and cut them."""

import pytest

import headrace
from tests.audio.support import RATE, encoded, manifest, nemo_rows, voice, write_rows, write_tar


def job_of(path, **columns):
    return {"sources": {"speech": {"path": str(path), "columns": columns}}, "batch": {"max_seconds": 60}}


def rows_in(job):
    with headrace.Loader(job) as loader:
        return sum(step.rows for step in loader)


def test_a_range_of_shards_names_each_of_them(tmp_path):
    for number in 8, 9, 10, 11:
        write_tar(tmp_path / f"train-{number:03}.tar", [(f"{number}.flac", encoded(voice(number)))])
    columns = {"input_values": {"audio": "flac"}}
    assert rows_in(job_of(tmp_path / "train-{008..010}.tar", **columns)) == 3
    with pytest.raises(headrace.DataError, match=r"train-012\.tar; restore it, or narrow the range \{008\.\.999999999"):
        rows_in(job_of(tmp_path / "train-{008..999999999}.tar", **columns))


@pytest.mark.parametrize(("start", "duration"), [(0, 1.0), (-0.5, 1.0)])
def test_a_transcript_that_reaches_past_its_cut_is_refused(tmp_path, start, duration):
    (tmp_path / "a.flac").write_bytes(encoded(voice(0, 1.0)))
    recording = {"sources": [{"type": "file", "channels": [0], "source": "a.flac"}], "sampling_rate": RATE}
    said = {"start": start, "duration": duration, "text": "all of it", "speaker": "a"}
    cut = {"start": -start, "duration": 0.5, "channel": 0, "recording": recording, "supervisions": [said]}
    path, audio = write_rows(tmp_path / "cuts.jsonl", [cut]), {"audio": "recording"}
    with pytest.raises(headrace.DataError, match=r"reaches 0\.50 s past its cut.*keep_excessive_supervisions"):
        rows_in(job_of(path, input_values=audio, text={"from": "supervisions.0.text"}))
    assert rows_in(job_of(path, input_values=audio, speaker={"from": "supervisions.0.speaker"})) == 1


def test_milliseconds_are_named_as_a_cause(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [nemo_rows(tmp_path, 1)[0] | {"duration": 5100}])
    with pytest.raises(headrace.DataError, match="give its `duration` of 5100 in seconds"):
        rows_in(job_of(path, input_values={"audio": "audio_filepath", "duration": "duration"}))


def test_a_folder_of_audio_needs_a_manifest(tmp_path):
    manifest(tmp_path, 2)
    with pytest.raises(headrace.DataError, match="is audio, not a table of rows; let `path` name a manifest"):
        rows_in({"sources": str(tmp_path / "clips"), "batch": {"max_rows": 2}})


def test_nemos_channel_selector_is_warned_of(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [nemo_rows(tmp_path, 1)[0] | {"channel_selector": 0}])
    with pytest.warns(headrace.HeadraceWarning, match="channel_selector.*channels are averaged"):
        rows_in(job_of(path, input_values={"audio": "audio_filepath"}))
