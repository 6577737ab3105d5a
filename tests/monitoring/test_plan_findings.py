"""The findings about a plan. Wherever one names a line of the job, that line must mend it."""

import json
import re
import subprocess

import numpy as np
import pytest
import yaml
from click.testing import CliRunner

from headrace.errors import UsageError
from headrace_server.cli import queries
from headrace_server.cli.main import headrace as command
from headrace_server.core.findings import RunWarning
from headrace_server.inspection.likeness import with_settings
from tests.monitoring.support import HOSTILE, ask, run_command, saved, served
from tests.support.data import write_tokens
from tests.support.servers import HEADRACE

LENGTHS = np.random.default_rng(0).lognormal(3, 1, 3000).clip(2, 500).astype(int)
GOOD = {"sources": "ROWS", "loss": "causal", "batch": {"max_tokens": 1024}}
TWO = {"a": "ROWS", "b": "ROWS"}
BAD = {
    "unsorted": ("padding", {"batch": {"max_rows": 32, "pool": 0}}),
    "unshuffled": ("padding", {"shuffle": False}),
    "rounded": ("padding", {"batch": {"max_tokens": 1024, "pad_multiple": 128}}),
    "in a source": ("padding", {"sources": {HOSTILE: {"path": "ROWS", "batch": {"pad_multiple": 128}}}}),
    "one bucket": ("padding", {"batch": {"buckets": [{"length": 512, "rows": 2}]}}),
    "few shapes": ("padding", {"batch": {"max_tokens": 1024, "shapes": 2}}),
    "after a change": ("padding", {"shuffle": False, "changes": [{"step": 5, "accumulate": 2}]}),
    "uneven ranks": ("imbalance", {"batch": {"max_rows": 1}, "shuffle": False, "ranks": 8}),
    "short schedule": ("zero_rate", {"lr": {"schedule": "linear", "steps": 10}}),
    "short wsd": ("zero_rate", {"lr": {"schedule": "wsd", "steps": 10, "decay_steps": 2}}),
    "long schedule": ("rate_length", {"lr": {"schedule": "cosine", "steps": 10_000}}),
    "early floor": ("rate_length", {"lr": {"schedule": "cosine", "steps": 10, "end_ratio": 0.1}}),
    "long warm-up": ("rate_length", {"lr": {"warmup_steps": 10_000}}),
    "no warm-up": ("ignored_warmup", {"lr": {"schedule": "constant", "warmup_steps": 5}}),
    "ramp by epochs": ("unfinished_ramp", {"ramp": {"start": 4, "end": 16}, "epochs": 3}),
    "ramp by steps": (
        "unfinished_ramp",
        {"ramp": {"of": "accumulate", "start": 1, "end": 8, "unit": "steps", "period": 900}},
    ),
    "no weight": (
        "unserved_source",
        {"sources": TWO | {"c": {"path": "ROWS", "weight": 0}}, "mix": "weighted", "steps": 50},
    ),
    "late weight": (
        "unserved_source",
        {"sources": TWO | {"c": {"path": "ROWS", "weight": {0: 0, 99: 1}}}, "mix": "weighted", "steps": 50},
    ),
    "no rounds": ("unserved_source", {"sources": TWO | {"c": {"path": "ROWS", "rounds": 0}}}),
    "no turn": ("unserved_source", {"sources": TWO, "mix": "sequential", "steps": 50}),
    "fixed rows": ("unfair_steps", {"batch": {"max_rows": 16}}),
    "few batches": ("unfair_steps", {"stratify": True}),
    "truncated": ("lost_data", {"sources": {"a": {"path": "ROWS", "max_length": 32, "too_long": "truncate"}}}),
}


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    return write_tokens(tmp_path_factory.mktemp("rows") / "rows.parquet", LENGTHS)


@pytest.fixture
def job_file(rows, tmp_path):
    return lambda keys: saved(tmp_path, yaml.safe_load(yaml.safe_dump(GOOD | keys).replace("ROWS", rows)))


def of_kind(plan, kind):
    return [own for own in plan["findings"] if own["kind"] == kind]


@pytest.mark.parametrize(("kind", "keys"), BAD.values(), ids=BAD)
def test_the_line_that_a_finding_names_mends_it(job_file, kind, keys):
    (found,) = of_kind(ask("plan", job_file(keys)), kind)
    mended = ask("plan", job_file(with_settings(GOOD | keys, yaml.safe_load("{" + found["setting"] + "}"))))
    assert of_kind(mended, kind) == []
    if promised := re.search(r"About ([\d.]+)% would", found["remedy"]):
        assert mended["useful_compute"] == pytest.approx(float(promised[1]) / 100, abs=0.03)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"batch": {"max_tokens": 1024, "layout": "packed"}, "ranks": 2},
        {"batch": {"max_tokens": 1024, "shapes": 16}},
        {"stratify": True, "accumulate": 4},
        {"lr": {"schedule": "cosine", "warmup_ratio": 0.1}, "changes": [{"step": 20, "accumulate": 2}]},
        {"lr": {"schedule": "cosine", "steps": 100, "end_ratio": 0.1}, "epochs": "endless"},
        {"ramp": {"start": 4, "end": 16, "period": 2}, "epochs": 3, "normalize": "mean"},
    ],
)
def test_a_good_plan_has_no_findings_and_says_so(job_file, keys):
    assert run_command("plan", job_file(keys), "--strict").splitlines()[2] == "No findings."


def test_a_source_that_comes_after_the_steps_described_is_not_called_unserved(job_file):
    assert ask("plan", job_file({"sources": TWO, "mix": "sequential"}), "--steps", 5)["findings"] == []


def test_the_cost_of_a_rate_of_zero_is_what_a_loader_serves(job_file):
    path = job_file({"lr": {"schedule": "cosine", "steps": 10}})
    factors = [step.lr_factor for step in served(path, 1)[0]]
    assert f"({factors.count(0)} of {len(factors)})" in ask("plan", path)["findings"][0]["text"]
    endless = ask("plan", job_file({"lr": {"schedule": "cosine", "steps": 10}, "epochs": "endless"}))
    assert [own["setting"] for own in endless["findings"]] == ["steps: 10"]


def test_the_marks_of_the_rate_follow_a_change_that_stretches_it(job_file):
    keys = {
        "lr": {"schedule": "wsd", "warmup_steps": 9, "decay_ratio": 0.3},
        "changes": [{"step": 20, "accumulate": 2}],
    }
    factors = [step.lr_factor for step in served(job_file(keys), 1)[0]]
    first, last = factors.index(1), len(factors) - 1 - factors[::-1].index(1)
    assert [own["step"] for own in ask("plan", job_file(keys))["marks"]] == pytest.approx([first, last], abs=1)


def test_strict_fails_on_warnings_that_are_not_allowed(job_file, tmp_path):
    def status(keys, *flags):
        return CliRunner().invoke(command, ["plan", str(job_file(keys)), *flags]).exit_code

    bad = BAD["unshuffled"][1] | BAD["short schedule"][1]
    assert [status(bad), status(bad, "--strict"), status(bad, "--strict", "--json")] == [0, 3, 3]
    assert status(bad, "--strict", "--allow", "padding") == 3
    assert status(bad, "--strict", "--allow", "padding", "--allow", "zero_rate") == 0
    assert status(bad, "--strict", "--allow", "pading") == 2
    small = write_tokens(tmp_path / "small.parquet", [64] * 16)
    repeated = {"sources": {"a": "ROWS", "b": small}, "mix": "weighted", "steps": 50}
    assert [own["kind"] for own in ask("plan", job_file(repeated), "--strict")["findings"]] == ["repeated_source"]


def test_an_older_server_passes_no_plan_under_strict(job_file, monkeypatch):
    older = ask("plan", path := job_file(BAD["fixed rows"][1]))
    del older["findings"], older["lr"], older["marks"]
    monkeypatch.setattr(queries, "ask_server", lambda *_: dict(older))
    assert "normalize: mean" in run_command("plan", path, "--server", "older:7070")
    with pytest.raises(UsageError, match="too old"):
        run_command("plan", path, "--server", "older:7070", "--strict")


def test_a_warning_is_split_into_cause_and_remedy_but_not_within_a_quoted_row():
    found = RunWarning("data", "source 'a': rows are odd; check them. The first: x; y").as_finding()
    assert (found["text"], found["remedy"]) == ("Source 'a': rows are odd. The first: x; y", "Check them.")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_report_and_the_verdict_do_not_need_a_reader(job_file, tmp_path, flags):
    arguments = ["plan", job_file(BAD["unshuffled"][1]), "--html", tmp_path / "report.html", "--strict", *flags]
    with subprocess.Popen([*HEADRACE, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()  # as `head` does
        errors = process.stderr.read().decode()
    assert process.returncode == 3 and "Traceback" not in errors, errors
    data = re.search(r'id="data">(.*?)</script>', (tmp_path / "report.html").read_text())[1]
    assert [own["kind"] for own in json.loads(data)["findings"]] == ["padding"]
