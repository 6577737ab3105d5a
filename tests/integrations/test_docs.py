"""The snippets of the pages about trainers run as written."""

import os
import re
from pathlib import Path

import datasets
import pytest
import transformers
import yaml
from safetensors.torch import load_file

from tests.integrations.processes import on_processes
from tests.integrations.reference import tiny_model, weights_of
from tests.integrations.trl_support import config_of, dataset_of, save_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def snippets(page):
    return re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs" / page).read_text(), re.DOTALL)


def run_snippet(code, folder):
    os.chdir(folder)
    model = tiny_model()
    before = model.lm_head.weight.clone()
    exec(code, {"model": model})
    return not model.lm_head.weight.equal(before)


@pytest.mark.parametrize("code", snippets("trainers.md"), ids=lambda code: str(len(code)))
def test_a_snippet_runs(reference, tmp_path, code):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(reference.job))
    assert on_processes(1, run_snippet, code, tmp_path) == ["job.yaml" in code]


@pytest.fixture
def workplace(tmp_path):
    """A folder comes before the hub, so the model's name leads to a tiny one."""
    save_model(tmp_path / MODEL, [" and ", " | ", "Hello! I'd like ", "Could I have "])  # or rows would be too long
    return tmp_path


def run_with_trl(code, folder):
    os.chdir(folder)
    datasets.config.HF_DATASETS_CACHE, datasets.config.HF_HUB_OFFLINE = folder / "datasets", True
    exec(code, names := {"args": config_of("DPO" if "DPOTrainer" in code else "SFT", folder / "output")})
    return names["trainer"].state.log_history, weights_of(names["trainer"].model)


@pytest.mark.slow
@pytest.mark.parametrize("code", snippets("trl.md"), ids=lambda code: str(len(code)))
def test_a_quick_start_of_trl_trains(workplace, code):
    dataset_of("messages").to_json(workplace / "chats.jsonl")
    dataset_of("chat pairs").to_json(workplace / "preferences.jsonl")
    logs, weights = on_processes(1, run_with_trl, code, workplace)[0]
    before = weights_of(transformers.AutoModelForCausalLM.from_pretrained(workplace / MODEL))
    assert logs[-1]["epoch"] >= 1 and abs(weights - before).max() > 0.01


@pytest.mark.slow
def test_the_tutorial_trains_and_saves_an_adapter(workplace):
    logs, _ = on_processes(1, run_with_trl, "\n".join(snippets("tutorial.md")), workplace)[0]
    before, after = (entry["eval_loss"] for entry in logs if "eval_loss" in entry)
    adapter = load_file(workplace / "till" / "adapter_model.safetensors")
    assert after < before - 0.1 and all(each.any() for each in adapter.values())
