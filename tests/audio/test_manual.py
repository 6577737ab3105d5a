"""The jobs and the processor in docs/audio.md run."""

import re
from pathlib import Path

import yaml

from tests.audio.support import assert_voices, nemo_rows, rows_in, served, steps_of, write_rows
from tests.audio.test_process import crop, images

PAGE = (Path(__file__).parents[2] / "docs/audio.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.M)


def test_speech(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "data/manifest.jsonl", [row | {"text": "A."} for row in nemo_rows(tmp_path / "data")])
    job = yaml.safe_load(blocks("yaml")[0])
    assert len(served(job)) == 12
    exec(blocks("python")[0], names := {})
    job["sources"]["speech"] |= {"process": names["with_gap"], "headroom": 1.25}
    assert all((samples == 0).any() and samples.any() for samples in served(job).values())
    job["sources"]["speech"] |= {"process": None, "headroom": None}
    assert_voices(served(job), range(12))


def test_images(tmp_path):
    job = yaml.safe_load(blocks("yaml")[1])
    job["sources"]["images"] |= {"path": images(tmp_path)["sources"]["images"]["path"], "process": crop}
    assert len(rows_in(steps_of(job), "pixel_values")) == 10
