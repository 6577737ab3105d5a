"""The job decides which list columns are cut and padded together, so one more row never changes the others."""

import pytest

import headrace
from tests.datasets.ranks import batches_and_warnings
from tests.support.byte_tokens import stored_source, text_source

LEFT = {"input_ids": {"side": "left"}, "labels": {}}
# Each makes it matter whether `labels` lines up with `input_ids`.
SETTINGS = {
    "side": ({"columns": LEFT}, {}),
    "limit": ({"columns": {"input_ids": {"max_length": 3}, "labels": {}}, "too_long": "truncate"}, {}),
    "length": ({"length": "input_ids", "max_length": 3, "too_long": "truncate"}, {}),
    "split": ({"max_length": 3, "too_long": "split"}, {}),
    "buckets": ({"length": "input_ids"}, {"batch": {"buckets": [{"length": 8, "rows": 4}]}}),
}
EQUAL = [(4, 4), (2, 2), (5, 5)]


def job_of(folder, lengths, source, other="labels", **keys):
    rows = [{"input_ids": [1] * ids, other: [2] * labels} for ids, labels in lengths]
    job = {"loss": "tokens", "batch": {"max_tokens": 64}, "shuffle": False}
    return job | {"sources": {"a": stored_source(folder, rows) | source}} | keys


def stating(source, value):
    columns = source.get("columns", {"input_ids": {}})
    return source | {"columns": columns | {"labels": {"aligned_with": value}}}


def values(job, name="labels"):
    batches, told = batches_and_warnings(job)
    return [row for batch in batches for row in batch[name].tolist()], told


@pytest.mark.parametrize(("source", "keys"), SETTINGS.values(), ids=SETTINGS)
def test_lengths_that_agree_line_up_with_a_warning_until_the_job_says_so(tmp_path, source, keys):
    guessed, told = values(job_of(tmp_path, EQUAL, source, **keys))
    assert "give 'labels' `aligned_with: input_ids`" in told
    stated, told = values(job_of(tmp_path, EQUAL, stating(source, "input_ids"), **keys))
    assert stated == guessed and "aligned_with" not in told


@pytest.mark.parametrize(("source", "keys"), SETTINGS.values(), ids=SETTINGS)
def test_one_odd_row_is_refused_and_does_not_change_the_others(tmp_path, source, keys):
    with pytest.raises(
        headrace.DataError, match=r"rows.jsonl, row 3: column 'labels' has length 6.*3 of 4.*aligned_with"
    ):
        values(job_of(tmp_path, [*EQUAL, (2, 6)], source, **keys))
    stated = stating(source, "input_ids")
    with pytest.raises(headrace.DataError, match=r"rows.jsonl, row 3: column 'labels'.*`aligned_with: false`"):
        values(job_of(tmp_path, [*EQUAL, (2, 6)], stated, **keys))
    skipping = values(job_of(tmp_path, [*EQUAL, (2, 6)], stated | {"on_error": "skip"}, **keys))[0]
    assert skipping == values(job_of(tmp_path, EQUAL, stated, **keys))[0]


def test_columns_stay_apart_if_the_job_says_so_or_most_lengths_differ(tmp_path):
    apart = [[2, 2, 2], [2, -100, -100]]
    assert values(job_of(tmp_path, [(3, 3), (1, 1)], stating({"columns": LEFT}, False))) == (apart, "")
    assert values(job_of(tmp_path, [(3, 3), (1, 1)], {"columns": LEFT}))[0] == [[2, 2, 2], [-100, -100, 2]]
    rows, told = values(job_of(tmp_path, [(3, 3), (2, 1), (2, 1)], {"columns": LEFT}))
    assert (rows[:2], told) == (apart, "")


@pytest.mark.parametrize("lengths", [EQUAL, [*EQUAL, (2, 6)]])
@pytest.mark.parametrize(
    "source",
    [
        {},
        {"max_length": 4, "too_long": "truncate"},
        {"length": "input_ids", "too_long": "truncate"},  # no row is long enough to be cut
        {"columns": {"input_ids": {"max_length": 4}, "labels": {}}, "too_long": "skip"},
    ],
)
def test_nothing_is_said_where_it_changes_nothing(tmp_path, lengths, source):
    assert "aligned_with" not in values(job_of(tmp_path, lengths, source))[1]


def test_columns_that_are_tokenized_apart_never_line_up_by_chance(tmp_path):
    columns = {"input_ids": {"text": "en", "max_length": 2, "side": "left"}, "labels": {"text": "de"}}
    source = text_source(tmp_path, [{"en": "mill", "de": "Wehr"}, {"en": "a", "de": "e"}], columns)
    job = {"sources": {"a": source | {"too_long": "truncate"}}, "loss": "tokens", "batch": {"max_tokens": 64}}
    (batch,), told = batches_and_warnings(job | {"shuffle": False})
    assert (batch["labels"] != -100).tolist() == [[True] * 4, [True, False, False, False]]
    assert "aligned_with" not in told
    with pytest.raises(headrace.JobError, match="for pairs, use `loss: tokens`"):
        batches_and_warnings(job | {"loss": "causal"})


def test_columns_that_are_made_alike_line_up(tmp_path):
    columns = {"input_ids": {"text": "en", "max_length": 2}, "labels": {"text": "en"}}
    source = text_source(tmp_path, [{"en": "mill"}], columns) | {"too_long": "truncate"}
    (batch,), told = batches_and_warnings({"sources": {"a": source}, "loss": "causal", "batch": {"max_rows": 2}})
    assert batch["labels"].equal(batch["input_ids"]) and "aligned_with" not in told


@pytest.mark.parametrize(
    ("other", "source", "keys", "reason"),
    [
        ("labels", {}, {"loss": "causal"}, "loss: causal"),
        ("token_type_ids", {}, {"loss": "rows"}, "a value for each token"),
        ("labels", {"chunk": 4}, {}, "`chunk` needs"),
        ("labels", {}, {"batch": {"max_tokens": 64, "layout": "packed"}}, "`layout: packed` needs"),
    ],
)
def test_a_row_that_contradicts_the_job_is_broken(tmp_path, other, source, keys, reason):
    lengths = [(4, 4), (3, 1), (2, 2), (1, 3), (5, 5)]  # the odd rows even out, so a chunk would not notice
    with pytest.raises(headrace.DataError, match=f"rows.jsonl, row 1: column '{other}' has length 1.*{reason}"):
        values(job_of(tmp_path, lengths, source, other, **keys), other)
    job = job_of(tmp_path, lengths, source | {"on_error": "skip"}, other, **keys)
    rows, told = values(job, other)
    with pytest.warns(headrace.HeadraceWarning), headrace.Loader(job) as loader:
        ids = sorted(row for step in loader for row in step[0].row_ids.tolist())
        assert loader.stats.skipped == {"a": {"broken": 2}}
    assert ids == ([0, 1, 2] if source else [0, 2, 4]) and "2 broken rows are skipped" in told
    assert rows == values(job_of(tmp_path, EQUAL, source, other, **keys), other)[0]


def test_rows_that_are_broken_in_either_way_are_skipped_in_every_file(tmp_path):
    row = '{"input_ids": [1, 2], "labels": %s, "score": %d, "name": "%s"}\n'
    (tmp_path / "a.jsonl").write_text(row % ("[1]", 0, "a"))
    (tmp_path / "b.jsonl").write_text("{oops\n" + row % ("[1]", 1, "b") + row % ("[3, 4]", 2, "c"))
    source = {"path": str(tmp_path / "*.jsonl"), "on_error": "skip"}
    (batch,), told = batches_and_warnings({"sources": {"a": source}, "loss": "causal", "batch": {"max_rows": 4}})
    assert (batch.row_ids.tolist(), batch["score"].tolist(), batch.strings) == ([3], [2], {"name": ["c"]})
    assert "3 broken rows" in told


@pytest.mark.parametrize(
    ("value", "keys", "message"),
    [
        ("ids", {}, "needs two list columns"),
        ("labels", {}, "needs two list columns"),
        (True, {}, "aligned_with"),
        (False, {"loss": "causal"}, "has `aligned_with: false`, but `loss: causal`"),
    ],
)
def test_a_statement_with_no_meaning_is_refused(tmp_path, value, keys, message):
    with pytest.raises(headrace.JobError, match=message):
        values(job_of(tmp_path, EQUAL, stating({}, value), **keys))
