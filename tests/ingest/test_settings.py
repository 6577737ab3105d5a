"""Settings of a source that have no meaning are refused with their reason."""

import pytest

import headrace
from headrace.errors import JobError
from tests.ingest.support import job_of, refusal, write


@pytest.mark.parametrize(
    ("column", "complaint"),
    [
        ({"text": "a", "chat": "b"}, "`text` and `chat` both name the field"),
        ({"text": "a", "from": "b"}, "`from` and `text` both name the field"),
        ({"text": ["a", "b", "c"]}, "at most 2"),
        ({"eos": True}, "`eos` has a meaning only with `text`"),
        ({"text": "a", "train_on": "last"}, "`train_on` needs a `chat`"),
        ({"text": "a", "tools": "t"}, "`tools` has a meaning only with `chat`"),
        ({"text": "a", "dtype": "float32"}, "token ids are integers"),
        ({"text": "a", "classes": ["x"]}, "`classes` turns names into numbers"),
        ({"classes": ["x", "x"]}, "listed twice"),
        ({"classes": 3}, "expected the classes' names"),
    ],
)
def test_a_column_with_no_meaning_is_refused(column, complaint):
    with pytest.raises(JobError, match=complaint):
        headrace.Job.load(job_of("a.csv", tokenizer="any", columns={"input_ids": column}))


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ({"columns": {"input_ids": {"text": "a"}}}, "needs a `tokenizer`"),
        ({"tokenizer": "any", "columns": {"ids": {"chat": "a"}}}, "must end in `input_ids`"),
        ({"tokenizer": "any", "columns": {"input_ids": {"chat": "a"}, "labels": {"from": "b"}}}, "is made by column"),
        ({"chat_template": "a.jinja"}, "only with a `chat` column"),
        ({"format": "jsonl", "delimiter": ";"}, "only for CSV and TSV"),
        ({"delimiter": "::"}, "one ASCII character"),
        ({"aligned": ["de", "de"]}, "lists a name twice"),
        ({"aligned": ["de", "en"], "format": "csv"}, "reads plain text"),
    ],
)
def test_a_source_with_no_meaning_is_refused(source, complaint):
    with pytest.raises(JobError, match=complaint):
        headrace.Job.load(job_of("a.csv", **source))


@pytest.mark.parametrize("encoding", ["klingon", "zlib"])
def test_an_encoding_must_be_one_for_text(encoding, tmp_path):
    assert "is unknown" in refusal(write(tmp_path / "a.txt", "a"), encoding=encoding)
