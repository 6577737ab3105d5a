"""A table with one reading gives its rows. One with two is refused, with the key that settles it."""

import csv
import itertools
import subprocess
import sys

import pandas as pd
import pytest

import headrace
from tests.ingest.support import column, job_of, refusal, served, served_by_id, warnings_of, write

PAIRS = [{"text": "good", "label": "pos"}, {"text": "bad", "label": "neg"}, {"text": "so so", "label": "neg"}]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("names", [["text", "label"], ["review", "mood"], ["review"]])
@pytest.mark.parametrize("levels", [[None], [None] * 2, [None] * 3, ["i"], ["i", "j", "k"], [None, "j"]])
@pytest.mark.slow
def test_the_index_columns_of_pandas_do_not_hide_the_header(levels, names, delimiter, tmp_path):
    rows = [dict(zip(names, pair.values())) for pair in PAIRS]
    index = pd.MultiIndex.from_arrays([list("xyz")] * len(levels), names=levels)
    pd.DataFrame(rows, index).to_csv(path := tmp_path / "a.csv", sep=delimiter)
    assert served(path, columns=names) == rows
    assert served(path) == [dict.fromkeys(filter(None, levels), at) | row for at, row in zip("xyz", rows)]


def test_a_header_with_a_gap_is_not_passed_over_as_a_title(tmp_path):
    body = "x,a,good,pos\ny,b,bad,neg\n"
    assert column("text", write(tmp_path / "a.csv", ",,text,label\nx,a,good,pos\n")) == ["good"]
    assert column("text", write(tmp_path / "b.csv", "i,,text,label\n" + body)) == ["good", "bad"]
    path = write(tmp_path / "c.csv", "i,,review,mood\n" + body)
    assert "set `header: 1` or `header: 2`" in refusal(path)
    assert column("review", path, header=1) == ["good", "bad"]
    assert "`header: 1`" in refusal(write(tmp_path / "d.csv", "text,label\n" + body))


@pytest.mark.parametrize("mark", ["; ", ";", "|", " | ", "\t"])
@pytest.mark.parametrize("lines", [["hello{}there"], ["hello{}there", "bye{}now", "well{}no"], ["a{}b", "c", "d{}e"]])
def test_text_in_one_column_may_hold_other_delimiters(mark, lines, tmp_path):
    texts = [line.format(mark) for line in lines]
    assert column("sentence", write(tmp_path / "a.csv", "\n".join(["sentence", *texts]))) == texts
    for name in "phrase", "Phrase":
        path = write(tmp_path / f"{name}.csv", "\n".join([name, *texts]))
        assert "set `header: 1` or `header: 2`" in refusal(path)
        assert column(name, path, header=1) == column(name, path, columns=[name]) == texts


@pytest.mark.parametrize("name", ["sentence", "phrase", "Phrase", "Review text"])
def test_commas_in_one_column_need_quotes_or_another_delimiter(name, tmp_path):
    path = write(tmp_path / "a.csv", f"{name}\nhello, there\nbye, now\n")
    assert "`delimiter`" in refusal(path) or "`header: 1`" in refusal(path)
    assert "line 2: " in (message := refusal(path, columns=[name])) and "`delimiter`" in message
    quoted = write(tmp_path / "b.csv", f'{name}\n"hello, there"\n"bye, now"\n')
    assert column(name, path, delimiter="tab") == column(name, quoted) == ["hello, there", "bye, now"]


@pytest.mark.parametrize("title", ["Reviews", "reviews", "REVIEWS", "Export_2024"])
@pytest.mark.parametrize("name", ["text", "comment", "Comment"])
def test_a_word_above_one_column_may_be_its_title(title, name, tmp_path):
    texts = ["It was good.", "Too salty for me", "fine"]
    path = write(tmp_path / "a.csv", "\n".join([title, name, *texts]))
    assert "line 1: " in (message := refusal(path)) and "set `header: 1` or `header: 2`" in message
    assert column(name, path, header=2) == column(name, path, columns=[name]) == texts
    assert column(title, path, header=1) == [name, *texts]


@pytest.mark.parametrize(
    "content",
    ["Reviews\nreview\ngood\nbad", "Reviews\nReview\ngood\nbad", "Text\ntext\na\nb", "Reviews\nReview Text\ngood\nbad"],
)
def test_a_title_above_single_words_is_noticed(content, tmp_path):
    assert "set `header: 1` or `header: 2`" in refusal(write(tmp_path / "a.csv", content))


@pytest.mark.parametrize(
    "content", ["word\napple\npear", "Name\nAda\nBo", "text\nGood\nIt was bad", "Essay\nI ran\nso"]
)
def test_one_plain_column_needs_no_setting(content, tmp_path):
    name, *texts = content.split("\n")
    assert column(name, write(tmp_path / "a.csv", content)) == texts


@pytest.mark.parametrize("content", ["Text\ntext\ngood\n", "review\ngood\nbad\ntext\nfine\n"])
def test_a_cell_that_spells_the_field_does_not_turn_rows_into_titles(content, tmp_path):
    assert "set `header: 1` or " in refusal(write(tmp_path / "a.csv", content), columns=["text"])


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "title", ["Mill report\n", "Mill report,\n", "Reviews\n\n", "Reviews,\n,\n", "# Of: 1\n# By: 2\n"]
)
def test_a_title_above_unusual_names_is_passed_over(title, delimiter, tmp_path):
    path = write(tmp_path / "a.csv", f"{title}review,mood\ngood,pos\nbad,neg\nfine,pos\n".replace(",", delimiter))
    assert column("review", path) == ["good", "bad", "fine"]


@pytest.mark.parametrize(
    ("title", "table"),
    [
        ("# Exported: today\n# Source: the mill\n", "review\ngood\nbad\n"),
        ("Mill report\nas of today\n", "text\ngood\nbad\n"),
        ("Exported,today\nSource,mill\n", "text,label\ngood,pos\nbad,neg\n"),
    ],
)
def test_a_title_of_several_lines_is_not_taken_for_the_header(title, table, tmp_path):
    path = write(tmp_path / "a.csv", title + table)
    assert "set `header: 1` or `header: 3`" in refusal(path)
    assert [next(iter(row.values())) for row in served(path, header=3)] == ["good", "bad"]


def test_with_column_names_a_padded_title_and_its_header_are_not_served_as_rows(tmp_path):
    path, names = write(tmp_path / "a.csv", "Reviews,\ntext,label\ngood,pos\n"), ["text", "label"]
    assert "set `header: 2`, or `header: 0`" in refusal(path, column_names=names)
    assert served(path, column_names=names, header=2) == PAIRS[:1]


@pytest.mark.parametrize(
    "content",
    ["Reviews\n;;Made by\nx;x;Ada\n", "Reviews;\nMade by;mood\nAda;pos\n", "Mill\nMade by;text\nAda;\nAda;\n"],
)
def test_a_title_is_passed_over_above_an_index_or_empty_cells(content, tmp_path):
    assert set(column("Made by", write(tmp_path / "a.csv", content))) == {"Ada"}


def test_a_quote_in_a_title_swallows_no_rows(tmp_path):
    path = write(tmp_path / "a.csv", '"Reviews\ntext,label\ngood,pos\n"bad",neg\nso so,neg\n')
    assert served(path, header=2) == PAIRS


@pytest.mark.parametrize("source", [{}, {"columns": ["text", "label"]}, {"column_names": ["text", "label"]}])
def test_a_row_that_equals_the_header_is_counted_or_served(source, tmp_path, small_pieces):
    path = write(tmp_path / "a.csv", "text,label\n" + ("good,pos\n" * 500 + "text,label\n") * 3)
    assert f"skipped (3). The first: {path}, line 502; if they are data, set `header: 1`" in warnings_of(
        job_of(path, **source)
    )
    with headrace.Loader(job_of(path, **source)) as loader:
        list(loader)
        assert loader.stats.skipped == {"data": {"repeated_header": 3}}
    assert served(path, **source) == PAIRS[:1] * 1500
    assert served(path, header=1, **source) == (PAIRS[:1] * 500 + [{"text": "text", "label": "label"}]) * 3


@pytest.mark.parametrize("name", ["text", "word"])
def test_in_one_column_or_with_no_header_such_a_row_is_data(name, tmp_path):
    path = write(tmp_path / "a.csv", f"{name}\n{name}\nIt was good\n{name}\n")
    for source in {}, {"columns": [name]}, {"column_names": [name]}:
        assert column(name, path, **source) == [name, "It was good", name]
    assert column(name, path, column_names=[name], header=0) == [name, name, "It was good", name]
    assert column("a", write(tmp_path / "b.csv", "x,y\na,b\n"), column_names=["a", "b"]) == ["x", "a"]


@pytest.mark.parametrize("table", ["text\ngood\n", " Text , label\ngood,pos\n"])
def test_a_header_after_a_byte_order_mark_begins_a_joined_file(table, tmp_path):
    path = write(tmp_path / "a.csv", ("\ufeff" + table) * 2)
    assert column("text", path, columns=["text"]) == ["good"] * 2
    assert not warnings_of(job_of(path, columns=["text"]))


@pytest.mark.parametrize("word", ["sum", "total", "Total"])
@pytest.mark.parametrize(("above", "last"), [([1, 0], 1), ([1, 1, 0], 1), ([5, 7], 3), ([0, 0], 0)])
def test_a_last_row_named_total_is_data_if_the_job_says_so(word, above, last, tmp_path):
    path = write(tmp_path / "a.csv", "text,n\n" + "".join(f"a,{n}\n" for n in above) + f"{word},{last}\n")
    assert column("n", path, columns=["text", "n"]) == column("n", path, header=1) == [*above, last]
    assert f"line {len(above) + 2}: " in (message := refusal(path)) and "`header: 1`" in message


def test_a_last_row_that_does_sum_the_others_is_broken_also_with_columns(tmp_path, small_pieces):
    path = write(tmp_path / "a.csv", "text,n\n" + "a,0.25\n" * 2000 + "Total,500\n")
    assert "line 2002: " in (message := refusal(path, columns=["text"])) and "may sum the others" in message
    assert len(served_by_id(path, columns=["text"], on_error="skip")) == 2000
    assert column("text", path, columns=["text"], header=1)[-1] == "Total"


def test_header_names_any_line_and_column_names_replace_it(tmp_path, small_pieces):
    path = write(tmp_path / "a.csv", "a remark, or two\n" * 400 + "\n2023;2024\n1;2\n")
    assert served(path, header=402) == [{"2023": 1, "2024": 2}]
    assert served(path, header=402, column_names=["a", "b"]) == [{"a": 1, "b": 2}]
    for line in 401, 500:
        assert f"has nothing on line {line}" in refusal(path, header=line)
    for source, complaint in ({"header": 0}, "`column_names`"), ({"header": 1, "format": "json"}, "only for CSV"):
        assert complaint in refusal(path, **source)


def test_long_cells_are_read_without_the_limit_of_the_csv_module(tmp_path, monkeypatch):
    texts, limit = ["short", "word " * 100_000], csv.field_size_limit
    before, calls = limit(100), itertools.count()
    monkeypatch.setattr(csv, "field_size_limit", lambda *_: next(calls))
    try:
        assert column("text", write(tmp_path / "a.csv", "\n".join(["text", *texts]))) == texts
        assert (limit(), next(calls)) == (100, 0)
    finally:
        limit(before)
    code = "import csv, headrace_server.ingest.formats; assert csv.field_size_limit() == 131072"
    subprocess.run([sys.executable, "-c", code], check=True)
