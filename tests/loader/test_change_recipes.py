"""The recipes of docs/changes.md do what the page says."""

import json
import re
import shlex
from collections import Counter
from pathlib import Path

import pytest
import torch
import yaml

import headrace
from tests.monitoring.support import run_command
from tests.support.data import random_lengths, row_ids, tokens_of, write_tokens

ROOT, LENGTHS = Path(__file__).parents[2], random_lengths(6000)


def blocks(heading, language, page="docs/changes.md"):
    section = (ROOT / page).read_text().partition(heading)[2].partition("\n## ")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tokens(tmp_path / "data/train.parquet", LENGTHS)
    Path("job.yaml").write_text(re.search(r"```yaml\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1])


def resumed_with(entry):
    """The first pass of a run that goes on from step 3 with this at the end of its job."""
    with headrace.Loader("job.yaml") as loader:
        before, state = [loader.step(index) for index in range(3)], loader.state_dict(3)
    Path("changed.yaml").write_text(Path("job.yaml").read_text() + entry)
    with headrace.Loader("changed.yaml", state=state) as loader:
        return before, list(next(loader.epochs()))


def rows_in(steps):
    return Counter(row for step in steps for row in row_ids(step))


def test_a_restart_after_running_out_of_memory():
    before, after = resumed_with(blocks("## Running out of memory", "yaml")[0])
    assert max(batch["input_ids"].numel() for step in after for batch in step) <= 2048
    assert after[0].tokens == pytest.approx(before[0].tokens, rel=0.1)
    assert rows_in(before + after) == Counter(range(len(LENGTHS)))


class SmallMemory(torch.nn.Linear):
    """From its tenth batch on, it has room for only so many slots."""

    def __init__(self):
        super().__init__(1, 1)
        self.calls, self.pending, self.trained = 0, 0, 0

    def forward(self, input_ids, attention_mask, **_):
        self.calls += 1
        if self.calls >= 10 and input_ids.numel() > 1500:
            self.pending = 0
            raise torch.OutOfMemoryError
        self.loss, self.pending = self.weight.sum(), self.pending + int(attention_mask.sum())
        return self

    def update(self, *_):
        self.trained, self.pending = self.trained + self.pending, 0


def test_a_process_that_goes_on_after_running_out_of_memory():
    model = SmallMemory()
    (optimizer := torch.optim.SGD(model.parameters(), 0.1)).register_step_post_hook(model.update)
    exec(blocks("## Running out of memory", "python")[0], names := {"model": model, "optimizer": optimizer})
    assert [(own.step, own.batch.max_tokens) for own in names["loader"].job.changes] == [(2, 2048), (2, 1024)]
    assert model.trained == 3 * sum(LENGTHS)


def test_a_loss_spike():
    with headrace.Loader("job.yaml") as loader:
        steps = [loader.step(index) for index in range(7)]
        Path("state.json").write_text(json.dumps(loader.state_dict(7)))
    listed = run_command(*shlex.split(blocks("## A loss spike", "sh")[0])[1:])
    found = [int(row) for row in re.findall(r"train:(\d+)", listed)]
    assert found == row_ids(steps[5])
    excluding, skipping = blocks("## A loss spike", "yaml")
    before, after = resumed_with(excluding.replace("17, 1404", f"{found[0]}, {found[9]}"))
    assert rows_in(before + after) == Counter(range(len(LENGTHS))) - Counter([found[0], found[9]])
    assert "excluded from step 3" in run_command("rows", "changed.yaml", "--row", f"train:{found[0]}")
    before, after = resumed_with(skipping)
    assert rows_in(before + after) == Counter(range(len(LENGTHS))) - rows_in(steps[3:7])


def test_a_context_that_grows(tmp_path):
    write_tokens(tmp_path / "data/web/rows.parquet", LENGTHS)
    with headrace.Loader(yaml.safe_load(blocks("## A context that grows", "yaml")[0])) as loader:
        batches = [step[0] for step in loader]
    assert [batches[index]["input_ids"].shape[1] for index in (3, 4, 6)] == [2048, 8192, 32768]
    tokens = torch.cat([batch["input_ids"][batch["attention_mask"].bool()] for batch in batches]).tolist()
    assert sorted(tokens) == sorted(token for row, length in enumerate(LENGTHS) for token in tokens_of(row, length))
