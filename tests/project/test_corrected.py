"""A state from before the readers were corrected. Commit be641c2 wrote corrected/runs.json: never change it."""

import json
import shutil
import warnings
from pathlib import Path

import pytest

import headrace
from tests.support.data import row_ids

FOLDER = Path(__file__).parent / "corrected"
RUNS = json.loads((FOLDER / "runs.json").read_text())


@pytest.fixture
def resume(tmp_path, address):
    """Gives the rows of the remaining steps, the warnings, and the state that is saved now."""
    folder = shutil.copytree(FOLDER, tmp_path / "run")

    def resume(name, state=None):
        job = RUNS[name]["job"]
        paths = {key: str(folder / job["sources"]["data"][key]) for key in ("path", "tokenizer")}
        job = job | {"sources": {"data": job["sources"]["data"] | paths}}
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            with headrace.Loader(job, server=address, state=state or RUNS[name]["state"]) as loader:
                saved = loader.state_dict()
                return list(map(row_ids, loader)), " ".join(str(each.message) for each in told), saved

    return resume


@pytest.mark.parametrize("name", ["chat", "text", "lost call"])
def test_unchanged_rows_resume_exactly_and_so_do_later_states(name, resume):
    order, told, saved = resume(name)
    assert order == RUNS[name]["order"] == resume(name, saved)[0]
    assert "other rows" not in told and ("has lost tool calls" in told) == (name == "lost call")


@pytest.mark.parametrize("name", ["alpaca", "mask"])
def test_corrected_rows_load_with_one_warning(name, resume):
    order, told, saved = resume(name)
    assert order and "this release corrects how the earlier one read" in told
    assert resume(name, saved)[:2] == (order, "")


@pytest.mark.parametrize("name", ["text", "alpaca"])
def test_changed_files_are_still_refused(name, resume, tmp_path):
    state = resume(name)[2] if name == "alpaca" else None
    path = tmp_path / "run/rows.jsonl"
    path.write_text(path.read_text().replace("Sacks", "Bales"))
    with pytest.raises(headrace.StateError, match="holds other data"):
        resume(name, state)
