"""The report of a plan in real browsers, on a desktop and on a phone."""

import json
import re

import numpy as np
import pytest

from tests.monitoring.browsers import accessibility_faults, chart, point_at, scrolled_to_its_end, ticks
from tests.monitoring.support import HOSTILE, run_command, saved
from tests.support.byte_tokens import text_source
from tests.support.data import random_lengths, write_tokens

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.slow
once = pytest.mark.parametrize("screen", ["chromium-phone"])

LONG_NAME = "common-crawl-2024-18-deduplicated-english"
LENGTHS = np.random.default_rng(0).lognormal(2.5, 1, 2000).clip(2, 500).astype(int)


def written(folder, job, *flags):
    """The report's address, and the plan."""
    shown = run_command("plan", saved(folder, job), "--html", folder / "report.html", "--json", *flags)
    return (folder / "report.html").as_uri(), json.loads(shown)


def opened(page, report):
    page.goto(report[0])
    expect(page.locator("canvas")).to_have_count(5)
    assert set(page.requested) <= {report[0]}
    return report[1]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    path = write_tokens(folder / "rows.parquet", LENGTHS)
    few = write_tokens(folder / "few.parquet", random_lengths(240))
    jobs = {
        "bad": {
            "sources": {"web": path, LONG_NAME: {"path": path, "weight": 0}},
            "mix": "weighted",
            "batch": {"max_rows": 32, "pool": 0},
            "steps": 19_700,
            "lr": {"schedule": "cosine", "steps": 250},
        },
        "ramped": {
            "sources": path,
            "batch": {"max_tokens": 512},
            "ramp": {"of": "accumulate", "stages": {0: 1, 2: 2}},
            "epochs": 4,
            "lr": {"schedule": "wsd", "warmup_steps": 20, "decay_steps": 50},
        },
        "twelve": {
            "sources": dict.fromkeys([*(f"source-{number}" for number in range(11)), LONG_NAME], few),
            "mix": "sequential",
            "batch": {"max_rows": 2},
        },
        "chunked": {"sources": {"web": {"path": path, "chunk": 128}}, "loss": "causal", "batch": {"max_rows": 1}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HEADRACE_CACHE", str(folder / "cache"))
        return {name: written(tmp_path_factory.mktemp(name), job) for name, job in jobs.items()}


def test_a_bad_plan_begins_with_its_findings_and_a_good_one_says_that_it_has_none(page, reports):
    plan = opened(page, reports["bad"])
    first = page.locator("section").first
    expect(first.locator(".what")).to_contain_text(["0 for 98.7% of the steps", "never served", "slots are padding"])
    expect(first.locator(".setting")).to_have_text([own["setting"] for own in plan["findings"] if own["setting"]])
    assert len(ticks(chart(page, "Learning rate"), "x")) >= 4
    assert accessibility_faults(page) == []
    page.requested.clear()
    opened(page, reports["ramped"])
    expect(first).to_contain_text("No findings")
    assert accessibility_faults(page) == []


def test_row_lengths_are_shares_of_the_rows(page, reports):
    opened(page, reports["ramped"])
    lengths = chart(page, "Row lengths")
    for share in 0.2, 0.5:
        point_at(page, lengths, share)
        found = re.match(r"lengths? (\d+)(?: to (\d+))?train: ([\d.]+)%", lengths.locator(".readout").text_content())
        within = (int(found[1]) <= LENGTHS) & (int(found[2] or found[1]) >= LENGTHS)
        assert float(found[3]) == pytest.approx(100 * within.mean(), abs=0.051) and within.any()
    page.requested.clear()
    opened(page, reports["chunked"])
    expect(lengths.locator(".readout")).to_contain_text(re.compile(r"128web: (99\.\d|100\.0)%"))
    assert float(ticks(lengths, "y")[-1][:-1]) <= 100


def test_the_schedules_are_named_and_marked_and_values_need_no_mouse(page, reports):
    plan = opened(page, reports["ramped"])
    course, rate, rows = page.locator(".course"), chart(page, "Learning rate"), chart(page, "Batch size in rows")
    for words in "ramp takes accumulate from 1 to 2", "wsd, after 20 steps of warm-up", "line is the mean":
        expect(course).to_contain_text(words)
    second, third = np.cumsum(plan["steps_per_epoch"])[:2]
    marks = dict(row.split(maxsplit=1) for row in map(str.strip, page.locator(".marks tbody tr").all_inner_texts()))
    assert marks["20"] == "warm-up ends" and marks[str(plan["steps"] - 50)] == "decay begins"
    assert marks[str(second)] == "epoch 1 begins" and marks[str(third)] == "epoch 2 begins; accumulate becomes 2"
    assert (
        rows.evaluate("(own) => own.plot.scales.y.max")
        >= max(plan["curves"]["most_rows"])
        > max(plan["curves"]["rows"])
    )
    rows.get_by_role("slider").focus()
    page.keyboard.press("Tab")
    for key in "PageUp", "PageUp":
        page.keyboard.press(key)
    expect(rate.get_by_role("slider")).to_have_attribute("aria-valuetext", "step 20, factor: 1, warm-up ends")
    point_at(page, rate, 0.999)
    expect(rate.locator(".readout b")).to_have_text(f"step {plan['steps'] - 1}")
    largest = plan["largest_batch"]
    expect(page.locator(".largest")).to_contain_text("has {} rows of {} slots".format(*largest["shape"]))
    expect(page.locator(".largest")).to_contain_text(f"at step {largest['step']} on rank 0, from train")
    expect(page.locator("dt")).to_contain_text(["Slot", "Useful compute"])


def test_each_of_twelve_sources_keeps_its_name_and_its_colour_on_the_screen(page, reports):
    plan, mixture = opened(page, reports["twelve"]), chart(page, "Mixture")
    assert len(set(mixture.locator(".swatch").evaluate_all("(all) => all.map((own) => own.style.color)"))) == 12
    for number in 0, 7, 11:
        point_at(page, mixture, (number + 0.5) / 12)
        expect(mixture.locator(".key", has_text="100.0%")).to_have_text(f"{plan['sources'][number]['name']}: 100.0%")
    box = mixture.get_by_text(LONG_NAME).bounding_box()
    assert box["x"] >= 0 and box["x"] + box["width"] <= page.viewport_size["width"]
    expect(page.locator(".sources tr", has_text=LONG_NAME)).to_contain_text("1,320 to 1,439")
    assert scrolled_to_its_end(page.locator(".sources .scroll").first)


@once
def test_names_stay_text_and_changes_and_buckets_are_shown(page, tmp_path):
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(1000))
    changes = [{"step": 100, "sources": {HOSTILE: {"weight": 0.5}}}, {"step": 300, "skip": 20}]
    job = {"name": HOSTILE, "sources": {"books": {"path": path, "weight": 3}, HOSTILE: path}, "mix": "weighted"}
    job |= {"steps": 400, "batch": {"max_tokens": 256}, "lr": "linear", "changes": changes}
    plan = opened(page, written(tmp_path, job, "--buckets", 3))
    assert page.locator("h1").text_content() == HOSTILE and HOSTILE in page.locator(".changes").text_content()
    expect(page.locator(".compared").first).to_contain_text(f"{plan['useful_compute']:.1%}")
    expect(page.locator("pre")).to_contain_text("{length: 60, rows: 4}")
    marked = page.locator("headrace-chart").evaluate_all("(all) => all.map((own) => own.spec.marks.map((m) => m.step))")
    assert marked == [[100, 300]] * 4 + [[]]
    chart(page, "Learning rate").evaluate("(own) => own.choose(300)")
    expect(chart(page, "Learning rate").locator(".readout")).to_have_text("step 300factor: 0.25change: skip: 20")


@once
def test_the_report_shows_losses_and_on_request_rows_as_text_with_their_marks(page, tmp_path):
    rows = [{"ask": HOSTILE, "reply": "水車 turns"}, {"ask": "long " * 99, "reply": "no"}]
    source = text_source(tmp_path, rows, {"input_ids": {"text": ["ask", "reply"], "train_on": "last"}})
    job = {"sources": {"qa": source | {"too_long": "skip"}}, "loss": "causal", "batch": {"max_tokens": 128}}
    opened(page, written(tmp_path, job, "--html-rows"))
    assert page.locator("mark").all_text_contents() == ["水車 turns"]
    assert '</script><img src=x onerror="document.title=1">[bold red]\\u001b' in page.locator(".row").text_content()
    expect(page.locator("tr", has_text="skipped (too long)")).to_contain_text("497 (")
    assert accessibility_faults(page) == []


@once
@pytest.mark.parametrize("epochs", [1, "endless"])
def test_the_report_draws_a_run_of_one_row_in_each_of_many_sources(page, tmp_path, epochs):
    path = write_tokens(tmp_path / "row.parquet", [1])
    job = {"sources": {f"source-{number}": path for number in range(30)}, "eval": {"v": path}, "epochs": epochs}
    opened(page, written(tmp_path, job | {"batch": {"max_rows": 1}, "accumulate": 30}))
    expect(chart(page, "Mixture")).to_contain_text("source-23: 3.3%and 6 with less")
