"""What is skipped or cut is counted in tokens and targets, and the user is warned if it is much."""

import pytest

from tests.datasets.ranks import batches_and_warnings
from tests.monitoring.support import ask, run_command, saved
from tests.support.byte_tokens import byte_tokenizer, chat, stored_source, text_source
from tests.support.data import write_tokens

pytestmark = pytest.mark.filterwarnings("ignore::headrace.errors.HeadraceWarning")


def job_of(source, loss="causal"):
    return {"sources": {"a": source}, "loss": loss, "batch": {"max_tokens": 256}}


def lost(folder, job):
    found = ask("plan", saved(folder, job))["sources"][0]["lost"]
    return {reason: (own["tokens"], own["targets"]) for reason, own in found.items()}


def test_a_few_long_rows_that_hold_much_draw_a_warning_with_shares_and_the_remedy(tmp_path):
    source = {"path": write_tokens(tmp_path / "a.parquet", [10] * 57 + [430]), "too_long": "skip"}
    job = job_of(source) | {"eval": {"v": source}}
    told = batches_and_warnings(job)[1]
    for name in "source 'a'", "evaluation set 'v'":
        assert f"{name}: 43.0% of its tokens (430 of 1,000) and 45.5% of its targets (429 of 942) are never" in told
    assert "`too_long: split`" in told
    plan = ask("plan", saved(tmp_path, job))
    assert plan["warnings"] == told.splitlines() and plan["sources"][0]["skipped"] == {"too_long": 1}
    assert plan["eval"][0]["lost"] == {
        "too_long": {"tokens": 430, "targets": 429, "token_share": 0.43, "target_share": 429 / 942}
    }
    assert "430 (43.0%)   429 (45.5%)" in run_command("plan", saved(tmp_path, job))


def test_a_small_loss_is_counted_without_a_warning(tmp_path):
    job = job_of({"path": write_tokens(tmp_path / "a.parquet", [100] * 9 + [300]), "too_long": "truncate"})
    assert (lost(tmp_path, job), batches_and_warnings(job)[1]) == ({"truncated": (44, 44)}, "")


def test_targets_are_lost_at_another_rate_than_tokens(tmp_path):
    labels = [[-100] * 99 + [5]] * 3 + [[-100] * 98 + [5] * 4, [-100] * 100 + [5]]
    source = stored_source(tmp_path, [{"input_ids": [5] * len(own), "labels": own} for own in labels])
    job = job_of(source | {"max_length": 100, "too_long": "truncate"})
    assert lost(tmp_path, job) == {"truncated": (3, 3), "no_target": (100, 0)}
    assert "37.5% of its targets (3 of 8)" in batches_and_warnings(job)[1]


def test_what_a_closing_tokenizer_cuts_for_itself_counts(tmp_path):
    tokenizer, processors = byte_tokenizer(), pytest.importorskip("tokenizers").processors
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", tokenizer.token_to_id("</s>"))])
    source = text_source(tmp_path, [{"text": "x" * 29}, {"text": "x" * 9}], {"input_ids": {"text": "text"}}, tokenizer)
    job = job_of(source | {"max_length": 10, "too_long": "truncate"}, "rows")
    assert lost(tmp_path, job) == {"truncated": (20, 0)}
    assert "50.0% of its tokens (20 of 40)" in batches_and_warnings(job)[1]


def test_a_stop_token_that_is_cut_off_is_told_however_little_is_lost(tmp_path):
    chats = [chat("a", "123456"), chat("a", "12345", "more", "yes"), chat("a", "1", "long question", "yes")]
    rows = [{"messages": own} for own in chats + [chat("a", "b")] * 300]
    source = text_source(tmp_path, rows, {"input_ids": {"chat": "messages"}}) | {"too_long": "truncate"}
    told = batches_and_warnings(job_of(source | {"max_length": 10}))[1]
    assert "cuts the stop token off 1 row," in told and "never served" not in told


@pytest.mark.parametrize("eos", [True, False])
def test_a_text_has_a_stop_token_to_lose_only_with_eos(tmp_path, eos):
    source = text_source(tmp_path, [{"text": "x" * 300}], {"input_ids": {"text": "text", "eos": eos}})
    assert ("stop token" in batches_and_warnings(job_of(source | {"too_long": "truncate"}))[1]) == eos
