"""`plan` and `rows` show rows with their true targets marked."""

import random

import numpy as np
import pytest

from headrace.errors import UsageError
from headrace_server.inspection.spans import spans_of
from tests.datasets.ranks import batches_and_warnings
from tests.monitoring.support import ask, run_command, saved
from tests.support.byte_tokens import byte_tokenizer, chat, stored_source, text_source

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")

CHAT = {"input_ids": {"chat": "messages"}}


def job_of(source, loss="causal", **batch):
    return {"sources": {"a": source}, "loss": loss, "batch": {"max_tokens": 4096} | batch, "shuffle": False}


def test_plan_and_rows_mark_the_answers_of_each_source_and_evaluation_set(tmp_path):
    source = text_source(tmp_path, [{"messages": chat("Hi ⟦", "水車\n🙂", "And?", "⟧No")}], CHAT)
    path = saved(tmp_path, job_of(source) | {"eval": {"v": source}})
    line = "<user>Hi <U+27E6></s><assistant>⟦水車\\n🙂</s>⟧<user>And?</s><assistant>⟦<U+27E7>No</s>⟧"
    assert run_command("plan", path).count(line) == 2 and "⟦" not in run_command("plan", path, "--rows", 0)
    assert line in run_command("rows", path, "--step", 0) and line in run_command("rows", path, "--row", 0)
    samples = ask("plan", path)["samples"]
    assert [(row["source"], row["eval"]) for row in samples] == [("a", False), ("v", True)]
    assert [span["text"] for span in samples[0]["spans"] if span["trained"]] == ["水車\n🙂</s>", "⟧No</s>"]


@pytest.mark.parametrize("labels", [True, False])
@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize(
    "keys", [{}, {"max_length": 5, "too_long": "truncate"}, {"max_length": 5, "too_long": "split"}, {"chunk": 7}]
)
def test_the_marks_are_the_targets_that_a_loader_serves(tmp_path, labels, layout, keys):
    chance = random.Random(0)
    rows = [{"input_ids": chance.choices(range(1, 99), k=chance.randint(2, 12))} for _ in range(20)]
    for row in rows if labels else ():
        row["labels"] = [chance.choice([-100, token]) for token in row["input_ids"]]
    job = job_of(stored_source(tmp_path, rows) | keys, layout=layout)
    (batch,), _ = batches_and_warnings(job)
    served = batch["labels"][batch.mask()].split(batch.lengths().tolist())
    for row, own in zip(ask("rows", saved(tmp_path, job), "--step", 0)["rows"], served, strict=True):
        marked = [int(token) for span in row["spans"] if span["trained"] for token in span["text"].split()]
        assert marked == [label for label in own[1:].tolist() if label != -100] and len(marked) == row["targets"]


@pytest.mark.parametrize(
    ("columns", "loss", "shown"),
    [
        ({"input_ids": {"text": "a"}}, "causal", "m⟦ill⟧"),
        ({"input_ids": {"text": "a"}, "labels": {"text": "b"}}, "tokens", "input_ids: mill\nlabels: ⟦Wehr⟧"),
        (
            {f"{side}_input_ids": {"chat": ["a", own]} for side, own in [("chosen", "b"), ("rejected", "c")]},
            "rows",
            "chosen_input_ids: <user>mill</s><assistant>⟦Wehr</s>⟧\n"
            "rejected_input_ids: <user>mill</s><assistant>⟦no</s>⟧",
        ),
        ({"input_ids": {"text": "a"}, "labels": {"from": "tags"}}, "tokens", "⟦m⟧il⟦l⟧"),
        ({"input_ids": {"text": "a"}, "label": {}}, "rows", "label=1\nmill"),
    ],
)
def test_each_kind_of_job_shows_its_targets(tmp_path, columns, loss, shown):
    row = {"a": "mill", "b": "Wehr", "c": "no", "tags": [3, -100, -100, 4], "label": 1}
    path = saved(tmp_path, job_of(text_source(tmp_path, [row], columns), loss))
    assert f"\n{shown}\n" in run_command("rows", path, "--row", 0)


def test_a_source_with_no_tokenizer_shows_ids(tmp_path):
    source = stored_source(tmp_path, [{"input_ids": [7, 8, 9, 10], "labels": [7, -100, 9, 10]}])
    assert "7 8 ⟦9 10⟧" in run_command("plan", saved(tmp_path, job_of(source)))


def test_a_long_row_shows_where_each_trained_part_begins_and_ends(tmp_path):
    turns = [f"B{number} {'水' * 300} E{number}" for number in range(4)]
    path = saved(tmp_path, job_of(text_source(tmp_path, [{"messages": chat(*turns)}], CHAT)))
    (line,) = (line for line in run_command("rows", path, "--row", 0).splitlines() if "B0" in line)
    assert all(f"<assistant>⟦B{number} 水" in line and f"水 E{number}</s>⟧" in line for number in (1, 3))
    assert len(line) < 300 and "\N{REPLACEMENT CHARACTER}" not in line


@pytest.mark.parametrize("fallback", [False, True])
def test_a_character_that_spans_tokens_is_whole_wherever_the_marks_fall(fallback):
    tokenizer, chance = byte_tokenizer(fallback), np.random.default_rng(0)
    for _ in range(50):
        text = "".join(chance.choice(list("a é水🙂"), 40))
        tokens = np.array(tokenizer.encode(text).ids)
        spans = spans_of(tokens, chance.random(len(tokens)) < 0.2, tokenizer.decode, 1000)
        assert "".join(span["text"] for span in spans) == text


def test_the_report_holds_no_text_of_a_row_unless_asked(tmp_path):
    rows = [{"text": "secret mill", "label": "yes"}, {"text": "x", "label": "secret class"}]
    source = text_source(tmp_path, rows, {"input_ids": {"text": "text"}, "label": {"classes": ["yes"]}})
    path, report = saved(tmp_path, job_of(source | {"on_error": "skip"}, "rows")), tmp_path / "report.html"
    shown = run_command("plan", path, "--html", report)
    assert "secret mill" in shown and "secret class" in shown
    assert "secret" not in report.read_text() and "1 broken rows are skipped" in report.read_text()
    run_command("plan", path, "--html", report, "--html-rows")
    assert "secret mill" in report.read_text()
    with pytest.raises(UsageError, match="only with --html"):
        run_command("plan", path, "--html-rows")
