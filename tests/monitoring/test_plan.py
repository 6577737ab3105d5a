"""`headrace plan` says what loaders then serve."""

import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
import yaml

import headrace
from headrace.errors import DataError, UsageError
from headrace_server.inspection.dry_run import describe_run
from headrace_server.inspection.options import Budget, PlanOptions
from headrace_server.planning.shapes import best_bounds
from tests.monitoring.runs import run_of
from tests.monitoring.support import HOSTILE, ask, run_command, saved, served
from tests.support.data import random_lengths, write_tokens

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")

LONG_TAIL = np.random.default_rng(0).lognormal(3, 0.8, 3000).astype(int).clip(2, 250).tolist()
JOBS = {
    "tokens": {"batch": {"max_tokens": 1024, "pad_multiple": 8}, "epochs": 2, "accumulate": 2},
    "ramp": {"ramp": {"start": 16, "end": 64, "period": 2}, "epochs": 3, "lr": {"schedule": "linear"}},
    "buckets": {"batch": {"buckets": [{"length": 32, "rows": 32}, {"length": 256, "rows": 8}]}},
    "packed": {"batch": {"max_tokens": 1024, "layout": "packed"}, "loss": "causal", "tokens": 200_000},
    "weighted": {"batch": {"max_tokens": 512}, "mix": "weighted", "steps": 150},
    "stratified": {"batch": {"max_tokens": 1024}, "stratify": True, "epochs": 2, "accumulate": 2},
    "stratified shapes": {"batch": {"max_tokens": 512, "shapes": 4}, "stratify": True, "mix": "weighted", "steps": 90},
}


def cost(length):
    return length * (1 + length / 4608)


@pytest.fixture
def sources(tmp_path):
    return {
        "web": {"path": write_tokens(tmp_path / "web.parquet", LONG_TAIL), "max_length": 200, "too_long": "skip"},
        "code": {"path": write_tokens(tmp_path / "code.parquet", random_lengths(400))},
    }


@pytest.mark.parametrize("keys", JOBS.values(), ids=JOBS)
@pytest.mark.slow
def test_the_plan_equals_what_loaders_serve(tmp_path, sources, keys):
    job = {"sources": sources} | keys
    run = run_of(saved(tmp_path, job), "--ranks", 3)
    plan, by_rank = describe_run(run, PlanOptions(), Budget(part_rounds=7)), served(job, 3)
    steps = by_rank[0]
    assert plan["steps"] == len(steps)
    assert plan["steps_per_epoch"] == np.bincount([step.epoch for step in steps]).tolist()
    for name in "rows", "tokens", "targets":
        assert plan[name] == sum(getattr(step, name) for step in steps)
    assert plan["curves"]["lr_factors"] == [step.lr_factor for step in steps]

    rounds = list(zip(*([batch for step in own for batch in step] for own in by_rank)))
    slots = np.array([[batch["input_ids"].numel() * (not batch.is_dummy) for batch in each] for each in rounds])
    largest = plan["largest_batch"]
    assert largest["slots"] == slots.max()
    assert largest["shape"] in [list(batch["input_ids"].shape) for batch in by_rank[largest["rank"]][largest["step"]]]
    assert plan["padding_share"] == pytest.approx(1 - plan["tokens"] / slots.sum())
    assert plan["balance"] == pytest.approx(slots.mean() / slots.max(axis=1).mean())

    def real(batch):
        return cost(batch.lengths().numpy().astype(float)).sum() * (not batch.is_dummy)

    def paid(batch):
        rows, width = batch["input_ids"].shape
        return real(batch) if "loss" in keys else rows * cost(width) * (not batch.is_dummy)

    useful = sum(real(batch) for each in rounds for batch in each) / sum(3 * max(map(paid, each)) for each in rounds)
    assert plan["useful_compute"] == pytest.approx(useful, abs=1e-3)
    web = plan["sources"][0]
    rows = sum(len(batch.row_ids) for each in rounds for batch in each if batch.source == "web")
    assert web["skipped"] == {"too_long": sum(length > 200 for length in LONG_TAIL)}
    assert web["passes"] == rows / sum(length <= 200 for length in LONG_TAIL)


def test_random_batches_cost_what_a_shuffling_data_loader_pays(tmp_path):
    job = {"sources": write_tokens(tmp_path / "a.parquet", LONG_TAIL), "batch": {"max_rows": 10}, "ranks": 4}
    shuffled = np.concatenate([np.random.default_rng(seed).permutation(LONG_TAIL) for seed in range(50)])
    paid = 4 * (10 * cost(shuffled.reshape(-1, 4, 10).max(axis=2))).max(axis=1).sum()
    plan = ask("plan", saved(tmp_path, job))
    assert plan["random_useful_compute"] == pytest.approx(cost(shuffled).sum() / paid, rel=0.03)
    assert plan["useful_compute"] > 3 * plan["random_useful_compute"]


def test_the_cache_size_is_that_of_the_blocks_on_disk(tmp_path, sources, cache_folder):
    plan = ask("plan", saved(tmp_path, {"sources": sources, "eval": {"v": sources["code"]}, "batch": {"max_rows": 8}}))
    assert plan["cache_bytes"] == sum(path.stat().st_size for path in cache_folder.glob("*/blocks/*/*"))
    assert [(each["name"], each["rows"], each["steps"]) for each in plan["eval"]] == [("v", 400, 50)]


def test_an_endless_run_is_described_by_its_beginning(tmp_path, sources):
    job = {"sources": {"code": sources["code"]}, "epochs": "endless", "batch": {"max_rows": 8}}
    keys = "steps", "steps_per_epoch", "described_steps", "rows"
    for flags, mix, expected in [
        ([], "shuffled", [None, [50], 50, 400]),
        (["--steps", 120], "shuffled", [None, [50, 50, 50], 120, 960]),
        ([], "weighted", [None, [], 1000, 8000]),
    ]:
        path = saved(tmp_path, job | {"mix": mix})
        assert [ask("plan", path, *flags)[key] for key in keys] == expected
        assert f"endless on 1 rank; figures for the first {expected[2]:,}" in run_command("plan", path, *flags)


def test_a_source_that_is_never_served_and_rows_with_no_list_are_described(tmp_path, sources):
    (tmp_path / "t.jsonl").write_text('{"x": 1.5}\n' * 10)
    job = {"sources": {"table": str(tmp_path / "t.jsonl"), "code": sources["code"] | {"rounds": 0}}}
    path = saved(tmp_path, job | {"batch": {"max_rows": 4}})
    table, code = ask("plan", path, "--buckets", 2)["sources"]
    assert (table["passes"], code["passes"], code["useful_compute"]) == (1, 0, None)
    assert "code" in run_command("plan", path)


def test_a_large_source_is_sampled(tmp_path):
    job = {"sources": write_tokens(tmp_path / "a.parquet", sorted(LONG_TAIL * 4)), "batch": {"max_rows": 64}}
    plan = describe_run(run_of(saved(tmp_path, job)), PlanOptions(), Budget(sampled_rows=4096))
    spread = plan["sources"][0]["lengths"]
    assert (spread["sampled"], spread["longest"]) == (4096, max(LONG_TAIL))
    assert spread["median"] == pytest.approx(np.median(LONG_TAIL), abs=1)


@pytest.mark.parametrize("seed", range(30))
def test_no_other_bounds_cost_less_than_those_proposed(seed):
    chance = np.random.default_rng(seed)
    rows, count, multiple = chance.integers(0, 3000, 12), int(chance.integers(1, 5)), int(chance.choice([1, 8, 512]))
    weights = chance.integers(0, 5, 12).astype(float)

    def paid(bounds):
        return weights @ cost(np.array(bounds)[np.searchsorted(bounds, rows)])

    *others, widest = sorted({max(1, -(-row // multiple)) * multiple for row in rows.tolist()})
    best = min(paid([*some, widest]) for n in range(count) for some in itertools.combinations(others, n))
    bounds, filled = best_bounds(rows, weights, int(rows.max()), count, multiple)
    assert len(bounds) <= count and bounds[-1] == widest and filled.sum() == weights.sum()
    assert paid(bounds) == pytest.approx(best)


def between_steps(steps, value):
    """The share of the variance over tokens of a value of each row."""
    rows = [
        (number, length, value(batch, length))
        for number, step in enumerate(steps)
        for batch in step
        for length in batch.lengths().tolist()
        if length and not batch.is_dummy
    ]
    numbers, tokens, values = np.array(rows, float).T
    means = np.bincount(numbers.astype(int), tokens * values) / np.bincount(numbers.astype(int), tokens)
    return np.cov(means[numbers.astype(int)], aweights=tokens, ddof=0) / np.cov(values, aweights=tokens, ddof=0)


@pytest.mark.parametrize("name", ["tokens", "stratified", "stratified shapes"])
@pytest.mark.slow
def test_the_plan_says_how_alike_the_served_steps_are(tmp_path, sources, name):
    job = {"sources": sources} | JOBS[name]
    plan = ask("plan", saved(tmp_path, job), "--ranks", 3)
    steps = [[batch for own in step for batch in own] for step in zip(*served(job, 3))]
    assert plan["length_variance_between_steps"] == pytest.approx(between_steps(steps, lambda _, own: np.log(own)))
    assert plan["source_variance_between_steps"] == pytest.approx(between_steps(steps, lambda b, _: b.source == "web"))
    assert plan["shapes"] == len({batch["input_ids"].shape for step in steps for batch in step if not batch.is_dummy})


@pytest.mark.parametrize("keys", [{}, {"mix": "weighted", "steps": 30}], ids=["epochs", "weighted"])
def test_suggested_settings_can_be_pasted_into_the_job_and_do_as_promised(tmp_path, sources, keys):
    job = {"sources": sources, "batch": {"max_tokens": 1024}} | keys
    plan, shown = ask("plan", saved(tmp_path, job), "--ranks", 2), run_command("plan", saved(tmp_path, job))
    assert "`stratify: true, accumulate: 4, batch: {max_tokens: 256}`" in " ".join(shown.split())
    assert [own["settings"] for own in plan["suggestions"]] == [
        {"stratify": True, "accumulate": 2, "batch": {"max_tokens": 512}},
        {"batch": {"shapes": 16}},
    ]
    for trial in plan["suggestions"]:
        changed = job | trial["settings"] | {"batch": job["batch"] | trial["settings"]["batch"]}
        got = ask("plan", saved(tmp_path, changed), "--ranks", 2)
        for name in "useful_compute", "length_variance_between_steps", "shapes":
            assert got[name] == pytest.approx(trial[name])
        step_tokens = [own["tokens"] / own["steps"] for own in (plan, got)]
        assert trial["steps_factor"] == pytest.approx(step_tokens[0] / step_tokens[1])
        assert trial["key"] not in [own["key"] for own in got["suggestions"]]


@pytest.mark.parametrize("keys", [{"shuffle": False}, {"batch": {"max_tokens": 1024, "pool": 0}}])
def test_nothing_is_suggested_that_the_job_would_refuse_or_does_not_need(tmp_path, sources, keys):
    job = {"sources": {"web": sources["web"]}, "batch": {"max_tokens": 1024, "pool": 4}, "accumulate": 4} | keys
    assert ask("plan", saved(tmp_path, job))["suggestions"] == []


def test_proposed_buckets_can_be_pasted_into_the_job_and_do_as_promised(tmp_path):
    job = {"sources": write_tokens(tmp_path / "a.parquet", LONG_TAIL * 4), "batch": {"max_tokens": 512}}
    promised = ask("plan", saved(tmp_path, job), "--buckets", 5)["proposal"]["useful_compute"]
    shown = run_command("plan", saved(tmp_path, job), "--buckets", 5)
    pasted = yaml.safe_load(shown[shown.index("batch:\n") :])
    assert len(pasted["batch"]["buckets"]) == 5
    plan = ask("plan", saved(tmp_path, job | pasted))
    assert plan["useful_compute"] == pytest.approx(promised, abs=0.01) and plan["largest_batch"]["slots"] <= 512


@pytest.mark.slow
def test_a_server_gives_the_same_answers(tmp_path, sources, server):
    path = saved(tmp_path, {"sources": sources} | JOBS["tokens"])
    for question in ("plan", "--buckets", 3), ("rows", "--step", 4), ("rows", "--row", "code:7"):
        asked = question[0], path, "--ranks", 2, *question[1:]
        assert ask(*asked, "--server", server.address) == ask(*asked)
    with pytest.raises(UsageError, match="step 9,999 is past the end"):
        ask("rows", path, "--step", 9999, "--server", server.address)


def test_names_stay_text_in_the_terminal(tmp_path, sources):
    shown = run_command("plan", saved(tmp_path, {"name": HOSTILE, "sources": {HOSTILE: sources["web"]}} | JOBS["ramp"]))
    assert shown.count('[bold red]\\x1b[2J"\\\\n{}') == 4 and "\x1b" not in shown


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--ranks", 4], "--ranks is 4, but the job has `ranks: 2`"),
        (["--buckets", 0], "--buckets: input should be greater than or equal to 1, and found 0"),
        (["--steps", 10**30], "--steps: input should be less than"),
        (["--html", "absent/report.html"], "there is no folder absent"),
        (["--html", "job.yaml"], "which is the job"),
    ],
)
def test_bad_flags_are_refused_before_the_data_is_read(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    path = saved(tmp_path, {"sources": "absent.parquet", "ranks": 2, "batch": {"max_rows": 8}})
    with pytest.raises(UsageError, match=message):
        run_command("plan", path, *flags)
    with pytest.raises(DataError, match="absent"):
        run_command("plan", path)


WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys("ray prometheus_client psutil jinja2 torch tokenizers grpc_health".split()))
from headrace_server.cli.main import main
main()
"""


@pytest.mark.slow
def test_it_needs_no_extra_and_prints_nothing_but_json(tmp_path, sources):
    job = {"sources": sources} | JOBS["ramp"]

    def output(*arguments):
        command = [sys.executable, "-c", WITHOUT_EXTRAS, *arguments, saved(tmp_path, job), "--json"]
        result = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert result.returncode == 0 and "give --ranks" in result.stderr, result.stderr
        return json.loads(result.stdout)

    with headrace.Loader(job) as loader:
        assert output("plan", "--html", "report.html")["steps"] == len(loader)
        assert len(output("rows", "--step", "3")["rows"]) == loader.step(3).rows
    assert (tmp_path / "report.html").stat().st_size
