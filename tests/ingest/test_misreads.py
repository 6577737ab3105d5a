"""Files that could be misread without a word are read rightly, or refused with the cause."""

import itertools

import pyarrow as pa
import pytest

import headrace
from tests.ingest.support import (
    column,
    compressed,
    refusal,
    served,
    write,
    write_arrow,
    write_csv,
    write_jsonl,
    write_parquet,
)

WRITERS = {"parquet": write_parquet, "arrow": write_arrow, "jsonl": write_jsonl, "csv": write_csv}


@pytest.mark.parametrize("ending", WRITERS)
@pytest.mark.parametrize(("stored", "mask"), [("input_ids", ""), ("chosen_input_ids", "chosen_"), ("tokens", "")])
def test_padded_rows_are_refused_though_the_job_does_not_name_their_mask(ending, stored, mask, tmp_path):
    mask, columns = f"{mask}attention_mask", {"input_ids": {"from": stored}}
    padded = WRITERS[ending](tmp_path / f"a.{ending}", [{stored: [5, 0], mask: [1, 0]}])
    assert f"column {mask!r} has zeros" in refusal(padded, columns=columns)
    for number, other in enumerate([[1, 1], "anything", None]):
        whole = WRITERS[ending](tmp_path / f"{number}.{ending}", [{stored: [5, 0], mask: other}])
        assert served(whole, columns=columns) == [{"input_ids": [5, 0]}]


@pytest.mark.parametrize("ending", ["parquet", "arrow"])
def test_an_empty_shard_may_have_any_columns_or_none(ending, tmp_path):
    (tmp_path / "data").mkdir()
    for name, table in {"a": {}, "b": {"n": [1]}, "c": {"other": pa.array([], pa.int8())}}.items():
        WRITERS[ending](tmp_path / "data" / f"{name}.{ending}", table)
    assert served(tmp_path / "data", columns=["n"]) == served(tmp_path / "data") == [{"n": 1}]


@pytest.mark.parametrize("rows", [1, 2000])
def test_joined_arrow_streams_are_refused(rows, tmp_path, small_pieces):
    path = write_arrow(tmp_path / "a.arrow", {"n": range(rows)}, rows=100)
    assert "goes on after its stream ends" in refusal(write(path, path.read_bytes() * 2))
    assert "goes on after its stream ends" in refusal(compressed(path, "gzip", "gz"))


FOOTED = {
    "a.parquet": write_parquet,
    "indexed.parquet": lambda path, table: write_parquet(path, table, write_page_index=True, row_group_size=100),
    "a.arrow": lambda path, table: write_arrow(path, table, pa.ipc.new_file),
    "packed.arrow": lambda path, table: write_arrow(path, table, pa.ipc.new_file, rows=100, compression="zstd"),
}


@pytest.mark.parametrize("name", FOOTED)
@pytest.mark.parametrize("counts", [(1, 1), (2000, 2000, 2000), (2000, 0), (0, 5), (3, 2000), (2000, 3)])
def test_joined_files_with_footers_are_refused(name, counts, tmp_path, set_sizes):
    set_sizes(trailer_bytes=4096)
    shards = [FOOTED[name](tmp_path / name, {"n": pa.array(range(n), pa.int64())}).read_bytes() for n in counts]
    path = write(tmp_path / name, b"".join(shards))
    assert "several files joined into one" in refusal(path)
    if path.suffix == ".arrow":
        assert "several files joined into one" in refusal(compressed(path, "gzip", "gz"))


@pytest.mark.parametrize("name", FOOTED)
def test_joined_files_are_refused_when_they_are_split(name, tmp_path, small_pieces):
    path = FOOTED[name](tmp_path / name, {"n": range(20_000)})
    assert "several files joined into one" in refusal(write(path, path.read_bytes() * 2))


@pytest.mark.parametrize("name", FOOTED)
def test_rows_may_spell_the_seam_of_joined_files(name, tmp_path):
    texts = ["PAR1PAR1", "ARROW1ARROW1\0\0"]
    assert column("text", FOOTED[name](tmp_path / name, {"text": texts})) == texts


@pytest.mark.parametrize("end", ["", "\r", "\n", "\r\n"])
def test_lines_that_end_in_returns_may_have_any_last_line_end(end, tmp_path):
    assert column("text", write(tmp_path / "a.txt", "a\rb\rc" + end)) == ["a", "b", "c"]


def test_what_a_spreadsheet_saves_gets_the_remedy_that_works(tmp_path):
    path = write(tmp_path / "a.txt", "text\tn\né\t1\n".encode("utf-16"))
    assert "`encoding: utf-16`, and `format: tsv`" in refusal(path)
    assert "`format: tsv`" in refusal(path, encoding="utf-16", columns=["n"])
    assert served(path, encoding="utf-16", format="tsv") == [{"text": "é", "n": 1}]
    for source in {}, {"format": "csv"}:
        assert "as CSV UTF-8" in refusal(write(tmp_path / "a.XLSX", b"PK\x03\x04"), **source)
    for name, content in {"b.csv": "text\né\n", "b.txt": "é\n", "b.jsonl": '{"text": "é"}'}.items():
        message = refusal(write(tmp_path / name, content.encode("cp1252")))
        assert "`encoding: cp1252`" in message
        assert "on_error" not in message


@pytest.mark.parametrize("lines", list(itertools.permutations(['"Hello"', '""', 'he said "no"'])))
def test_quotes_between_tabs_mean_the_same_in_any_order(lines, tmp_path):
    body = "".join(f"{line}\t1\n" for line in lines)
    assert column("t", write(tmp_path / "a.tsv", body), column_names=["t", "y"]) == list(lines)
    assert column("t", write(tmp_path / "b.tsv", "t\ty\n" + body)) == list(lines)
    mixed = write(tmp_path / "c.tsv", body.replace('"Hello"', '"a ""b"""'))
    assert "set `quotes: true` or `quotes: false`" in refusal(mixed, column_names=["t", "y"])


@pytest.mark.parametrize("title", ["Reviews, March 2024\n", "Reviews,exported\n", "Reviews\n\n", "Reviews of March\n"])
@pytest.mark.parametrize("table", ["text,label\ngood,pos\nbad,neg\n", "text\ngood\nbad\n"])
def test_a_title_never_becomes_the_header(title, table, tmp_path):
    path = write(tmp_path / "a.csv", title + table)
    assert column("text", path, columns=["text"]) == ["good", "bad"]
    if "," in table and "," not in title:
        assert column("text", path) == ["good", "bad"]
    else:
        assert "a title above the header" in refusal(path)


def test_a_header_that_repeats_the_column_names_is_no_row(tmp_path):
    path = write(tmp_path / "a.csv", "Pairs\nDE,en\nHallo,hello\n")
    assert served(path, column_names=["de", "en"]) == [{"de": "Hallo", "en": "hello"}]
    assert "in another order" in refusal(path, column_names=["en", "de"])


def test_a_dot_between_semicolons_may_separate_thousands(tmp_path):
    path = write(tmp_path / "a.csv", "t;n\na;1.234\nb;2.500\nc;12\n")
    assert "holds '1.234', whose dot may be" in refusal(path, on_error="skip")
    assert column("n", path, decimal=".") == [1.234, 2.5, 12]
    assert column("n", write(tmp_path / "b.csv", "t;n\na;1.234\nb;2.5\n")) == [1.234, 2.5]


def test_decimal_commas_in_a_list_do_not_split_its_numbers(tmp_path):
    path = write(tmp_path / "a.csv", "x;ids\n[0,5 1,5];[1,2,3]\n[2,5];[4,5]\n")
    assert served(path, decimal=",") == [{"x": [0.5, 1.5], "ids": [1, 2, 3]}, {"x": [2.5], "ids": [4, 5]}]
    assert "line 2: column 'x' holds '[0,5 1,5]'" in refusal(path)
    assert "whose comma may be" in refusal(write(tmp_path / "b.csv", "x;y\n[0,5];1\n"), decimal=",")


@pytest.mark.parametrize("content", ["text\nDear Sir,\nok\n", "n,text\n1,Dear Sir,\n2,ok\n"])
def test_a_comma_that_ends_a_text_is_not_dropped(content, tmp_path):
    assert "quote cells that hold a ','" in refusal(write(tmp_path / "a.csv", content), columns=["text"])
    assert column("text", write(tmp_path / "b.csv", "n,text\n1,a,\n2,b,\n")) == ["a", "b"]


def test_labels_in_quotes_are_numbers_only_if_they_are_integers(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": 1, "label": "1.10"}, {"n": 2, "label": "1.1"}])
    assert column("label", path) == ["1.10", "1.1"]
    assert column("label", path, columns={"label": {"dtype": "float64"}}) == [1.1, 1.1]
    write_jsonl(tmp_path / "b.jsonl", [{"n": 3, "label": "2"}] * 3)
    assert "fractions in quotes" in refusal([path, tmp_path / "b.jsonl"])


@pytest.mark.parametrize("rows", [2, 2000])
@pytest.mark.parametrize("footer", ["Total,7", "GRAND TOTAL:,7\n,\n", "sum, 1.5"])
def test_a_last_row_that_sums_the_others_is_not_served(rows, footer, tmp_path, small_pieces):
    body = "word,count\n" + "total,3\n" * rows
    plain, other = (write(tmp_path / name, body + footer) for name in ("a.csv", "c.csv"))
    for own in plain, compressed(other, "gzip", "gz"):
        assert f"line {rows + 2}: " in (message := refusal(own)) and "may sum the others" in message
        assert served(own, on_error="skip") == [{"word": "total", "count": 3}] * rows
    assert len(served(write(tmp_path / "b.csv", body + "totally,4"))) == rows + 1


def test_an_unknown_format_is_refused_with_the_known_ones(tmp_path):
    with pytest.raises(headrace.JobError, match="`format` is 'xml'; use one of parquet, "):
        served(write(tmp_path / "a.csv", "n\n1\n"), format="XML")


def test_decimal_commas_in_one_column_cast_doubt_on_the_dots_of_another(tmp_path):
    path = write(tmp_path / "a.tsv", "count\tscore\n1.200\t0,5\n7\t-2,75\n")
    assert "separate thousands" in refusal(path, columns=["count"])
    assert column("count", path, columns=["count"], decimal=".") == [1.2, 7]
    assert "separates its thousands" in refusal(
        write(tmp_path / "b.tsv", "n\tm\n1,234.25\t1\n"), columns={"n": {"dtype": "float32"}}
    )


@pytest.mark.parametrize("opening", ['[\n{"n": 1},', '[{"n": 1},', '[{\n"n": 1},'])
def test_an_array_below_a_comment_is_not_read_as_broken_lines(opening, tmp_path):
    path = write(tmp_path / "a.json", f'// exported\n{opening}\n{{"n": 2}}\n]\n')
    assert "line 2: an array begins here" in refusal(path, on_error="skip")
