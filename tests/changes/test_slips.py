"""Entries that would run, and not do what their author meant."""

import pytest

import headrace
from headrace_server.runs.warnings import warnings_for
from tests.changes.support import Files, opened


def warned(tmp_path, name, folders):
    files = Files(tmp_path)
    for folder in "old", "new":
        files.write(f"{folder}/a.parquet", [3] * 12)
    change = {"step": 2, "sources": {name: {"path": [str(tmp_path / own) for own in folders]}}}
    job = {"sources": str(tmp_path / "old"), "batch": {"max_rows": 2}, "changes": [change]}
    return [own.message for own in warnings_for(opened(job)) if "change" in own.message]


def test_adding_files_or_a_source_draws_no_warning(tmp_path):
    assert warned(tmp_path, "train", ["old", "new"]) == warned(tmp_path, "web", ["new"]) == []


def test_a_misnamed_source_is_warned_of(tmp_path):
    (message,) = warned(tmp_path, "web", ["old", "new"])
    assert "old/a.parquet as 'train' does" in message and message.endswith("call it 'train'")


def test_a_path_that_names_only_the_new_files_is_warned_of(tmp_path):
    (message,) = warned(tmp_path, "train", ["new"])
    assert "step 2 takes away all earlier files of source 'train'" in message


@pytest.mark.parametrize(
    ("own", "change", "key"),
    [
        (None, {"batch": {"max_tokens": 100}}, "max_tokens"),
        ({"max_seconds": 20}, {"sources": {"a": {"batch": {"max_tokens": 100}}}}, "max_tokens"),
        ({"max_tokens": 100}, {"batch": {"max_seconds": 20}}, "max_seconds"),
    ],
)
def test_a_limit_that_another_overrules_is_refused(own, change, key):
    source = {"path": "a.jsonl", "columns": {"input_values": {"audio": "path"}}, "batch": own}
    with pytest.raises(headrace.JobError, match=f"{key} has no effect"):
        headrace.Job(sources={"a": source}, batch={"max_seconds": 40}, changes=[{"step": 2} | change])


def test_exclude_on_a_source_points_to_changes():
    with pytest.raises(headrace.JobError, match="it belongs in `changes`"):
        headrace.Job(sources={"a": {"path": "a.jsonl", "exclude": [1]}}, batch={"max_rows": 2})
