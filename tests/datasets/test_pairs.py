"""Rows that hold a chosen and a rejected answer."""

import re

import pytest

from tests.datasets.ranks import batches_and_warnings
from tests.monitoring.support import ask, run_command, saved
from tests.support.byte_tokens import stored_source
from tests.support.data import random_lengths

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")

SIDES = ["chosen_input_ids", "rejected_input_ids"]


def pair(chosen, rejected):
    """Each side is given as the lengths of its prompt and of its answer."""
    row = {}
    for side, (prompt, answer) in ("chosen", chosen), ("rejected", rejected):
        row |= {f"{side}_input_ids": [1] * prompt + [2] * answer, f"{side}_labels": [-100] * prompt + [2] * answer}
    return row


ROWS = [pair((2, 2), (2, 3)), pair((2, 2), (8, 3)), pair((9, 1), (9, 2)), pair((2, 0), (2, 2))]


def ids_in(batches):
    return sorted(row for batch in batches for row in batch.row_ids.tolist())


@pytest.mark.parametrize("loss", ["rows", "tokens", "causal"])
def test_a_pair_with_no_labels_on_a_side_is_skipped_counted_and_warned_of(tmp_path, loss):
    source = stored_source(tmp_path, ROWS) | {"max_length": 8, "too_long": "truncate"}
    job = {"sources": {"a": source}, "eval": {"v": source}, "loss": loss, "batch": {"max_rows": 4}}
    batches, told = batches_and_warnings(job)
    assert ids_in(batches) == [0]
    assert re.search(r"source 'a': a pair needs a target in each .* skipped \(3\); if truncation", told)
    assert re.search(r"evaluation set 'v': a pair needs a target in each .* skipped \(2\)", told)
    assert ids_in(batches_and_warnings(job, "v")[0]) == [0, 3]  # the last had no labels to lose
    assert ask("plan", saved(tmp_path, job))["sources"][0]["skipped"] == {"no_target": 3}


def test_a_second_sequence_that_is_no_preference_may_lack_labels(tmp_path):
    rows = [{name.replace("chosen_", "").replace("rejected", "aux"): own for name, own in row.items()} for row in ROWS]
    job = {"sources": {"a": stored_source(tmp_path, rows)}, "loss": "tokens", "batch": {"max_rows": 4}}
    assert ids_in(batches_and_warnings(job)[0]) == [0, 1, 2, 3]


def test_a_task_may_lack_labels_in_a_row(tmp_path):
    source = stored_source(tmp_path, ROWS) | {"tasks": {"one": "chosen_labels", "other": "rejected_labels"}}
    assert ids_in(batches_and_warnings({"sources": {"a": source}, "loss": "tokens", "batch": {"max_rows": 4}})[0]) == [
        0,
        1,
        2,
        3,
    ]


@pytest.fixture
def source(tmp_path):
    lengths = zip(random_lengths(200), random_lengths(200, seed=1))
    return stored_source(tmp_path, [pair((1, one), (1, other)) for one, other in lengths])


def most_slots(batches):
    return max(sum(batch[side].numel() for side in SIDES) for batch in batches)


@pytest.mark.parametrize("length", [None, {"sum": SIDES}, SIDES[0]])
@pytest.mark.parametrize("keys", [{"epochs": 3}, {"steps": 2}])
@pytest.mark.slow
def test_the_true_size_of_the_largest_batch_is_told_with_a_remedy_that_holds(tmp_path, source, length, keys):
    job = {
        "sources": {"a": source | {"length": length}},
        "loss": "rows",
        "batch": {"max_tokens": 512, "pad_multiple": 8},
    } | keys
    batches, told = batches_and_warnings(job)
    assert most_slots(batches) > 512
    assert (
        f"the largest holds {most_slots(batches):,} slots" in told and "with 256, no batch holds more than 512" in told
    )
    largest = ask("plan", saved(tmp_path, job))["largest_batch"]
    assert largest["slots"] == most_slots(batches) == most_slots([batches[largest["step"]]])
    assert f"(rejected_input_ids) = {largest['slots']:,} slots" in run_command("plan", saved(tmp_path, job))
    job["batch"]["max_tokens"] = 256
    if "remove `length`" in told:
        job["sources"]["a"] = source
    assert most_slots(batches_and_warnings(job)[0]) <= 512


@pytest.mark.parametrize(
    "batch", [{"max_rows": 4}, {"buckets": [{"length": 16, "rows": 32}, {"length": 64, "rows": 4}]}]
)
def test_other_limits_draw_no_warning_and_the_plan_counts_both_sides(tmp_path, source, batch):
    job = {"sources": {"a": source}, "loss": "rows", "batch": batch}
    batches, told = batches_and_warnings(job)
    assert (told, ask("plan", saved(tmp_path, job))["largest_batch"]["slots"]) == ("", most_slots(batches))
