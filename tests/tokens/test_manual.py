"""The jobs that the manual gives for token files do what it says."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml

import headrace
from tests.tokens.support import EOS, documents, joined, write_pair

ROOT = Path(__file__).parents[2]


def test_the_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    web, code = documents(900, 200), documents(300, 200, seed=1)
    write_pair(tmp_path / "data/web_text_document", web)
    Path("data/code").mkdir()
    np.array(joined(code), np.uint16).tofile("data/code/part-0.npy")
    with headrace.Loader(ROOT / "examples/jobs/token_files.yaml", device="cpu") as loader:
        batches = [batch for step in loader for batch in step]
        valid = {at: own for step in loader.eval("valid") for batch in step for at, own in chunks_of(batch)}
    held_out = np.split(ids := np.concatenate([valid[at] for at in sorted(valid)]), np.flatnonzero(ids == EOS)[:-1] + 1)
    held_out = [own.tolist() for own in held_out]
    assert 25 < len(held_out) < 65 and all(own in web for own in held_out)
    streams = {"web": joined(own for own in web if own not in held_out), "code": joined(code)}
    for batch in batches:
        assert all(own.tolist() == streams[batch.source][256 * at :][:256] for at, own in chunks_of(batch))
    assert Counter(batch.source for batch in batches)["web"] == pytest.approx(28, abs=1)


def chunks_of(batch):
    return zip(batch.row_ids.tolist(), batch["input_ids"][0].split(batch.lengths().tolist()))


@pytest.mark.slow
def test_megatrons_blend_split_and_ramp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["web", "code"]):
        write_pair(tmp_path / f"data/{name}_text_document", documents(6000, 400, seed))
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/coming-from/megatron.md").read_text(), re.DOTALL)
    with headrace.Loader(yaml.safe_load(text), device="cpu") as loader:
        steps = [(step.rows, step.tokens, sum(own.tokens for own in step if own.source == "web")) for step in loader]
        assert [len(loader.eval(name)) > 0 for name in loader.job.eval] == [True] * 4
    rows, tokens, web = np.array(steps).T
    assert rows[[0, 9, 11, 17, 30]].tolist() == [16, 16, 32, 48, 64] and rows.max() == 64
    assert tokens.sum() == pytest.approx(6400 * 4096, rel=0.01) and web.sum() / tokens.sum() == pytest.approx(
        0.7, abs=0.01
    )
