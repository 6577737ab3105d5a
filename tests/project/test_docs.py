"""The manual's examples run, its links lead somewhere, and its reference pages match the code."""

import re
import shlex
from pathlib import Path

import click
import pytest
import torch
import yaml

import headrace
from headrace_server.cli.main import headrace as command
from scripts.reference import pages
from tests.support.data import random_lengths, write_tokens

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_WITH_ADAPTERS = ["trainers.md", "trl.md", "tutorial.md", "speech.md"]  # by tests/integrations and tests/speech


def examples(language, leave_out=()):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        if page.name not in leave_out
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.M))
    ]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = torch.nn.Embedding(50_000, 1)

    def forward(self, input_ids, **_):
        self.loss = self.scores(input_ids).square().mean()
        return self


@pytest.mark.parametrize("code", examples("python", leave_out=RUN_WITH_ADAPTERS))
def test_python_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tokens(tmp_path / "data/train.parquet", random_lengths(2000))
    (tmp_path / "job.yaml").write_text(examples("yaml")[0].values[0])
    model = Model()
    before = model.scores.weight.clone()
    exec(code, names := {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)})
    assert names["model"] is not model or before.equal(model.scores.weight) != ("optimizer.step()" in code)


@pytest.mark.parametrize("text", examples("yaml", leave_out=["monitoring.md"]))  # that is Prometheus's
def test_yaml_is_a_job_or_a_part_of_one(text, tmp_path):
    keys = yaml.safe_load(text)
    if not keys.keys() <= headrace.Job.model_fields.keys():
        is_source = keys.keys() <= headrace.job.Source.model_fields.keys()
        source = {"path": "rows"} | (keys if is_source else {"columns": keys})
        tokenizes = any(word in text for word in ("text:", "chat:"))
        keys = {"sources": {"train": {"tokenizer": "gpt2"} | source if tokenizes else source}}
    limit = {} if "ramp" in keys and keys["ramp"].get("of") != "accumulate" else {"batch": {"max_tokens": 2**20}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump({"sources": "rows"} | limit | keys))
    assert headrace.Job.load(tmp_path / "job.yaml").sources


@pytest.mark.parametrize("script", [each for each in examples("sh") if re.search("^headrace ", each.values[0], re.M)])
def test_commands_have_the_flags_that_they_are_given(script):
    for line in re.findall(r"^headrace (.*)", script.replace("\\\n", " "), re.M):
        words, found = shlex.split(line.partition(" | ")[0], comments=True), command
        while isinstance(found, click.Group) and words and not words[0].startswith("-"):
            found = found.get_command(None, words.pop(0))
        flags = {word.partition("=")[0] for word in words if word.startswith("--")}
        assert found is not command and flags <= {name for option in found.params for name in option.opts}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_the_readme_leads_here(page):
    assert page == PAGES[0] or f"({page.relative_to(ROOT)})" in PAGES[0].read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.+)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    folders = ROOT, ROOT / "client", ROOT / "server/headrace_server"
    assert len(named) > 30 and [path for path in named if not any((each / path).exists() for each in folders)] == []


def test_the_reference_pages_are_current():
    assert {page: page.read_text() for page in pages()} == pages(), "run `make docs`"


def test_the_clients_page_names_its_whole_surface():
    page, arguments = (ROOT / "docs/client.md").read_text(), headrace.Loader.__init__.__kwdefaults__
    members = [
        name for each in (headrace.Loader, headrace.Step, headrace.Batch) for name in vars(each) if name[0] != "_"
    ]
    errors = [name for name in headrace.__all__ if name.endswith("Error")]
    assert [
        name for name in (*arguments, *members, *errors) if name != "_tuning" and not re.search(rf"[`.]{name}\b", page)
    ] == []
