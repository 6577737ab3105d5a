"""The snippets of docs/trainers.md run as written."""

import os
import re
from pathlib import Path

import pytest
import yaml

from tests.integrations.processes import on_processes
from tests.integrations.reference import tiny_model

PAGE = (Path(__file__).parents[2] / "docs" / "trainers.md").read_text()


def run_snippet(code, folder):
    os.chdir(folder)
    model = tiny_model()
    before = model.lm_head.weight.clone()
    exec(code, {"model": model})
    return not model.lm_head.weight.equal(before)


@pytest.mark.parametrize("code", re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL), ids=lambda code: str(len(code)))
def test_a_snippet_runs(reference, tmp_path, code):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(reference.job))
    assert on_processes(1, run_snippet, code, tmp_path) == ["job.yaml" in code]
