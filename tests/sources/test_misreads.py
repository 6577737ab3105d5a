"""Files that could be misread without a word are read rightly, or refused with the cause."""

import pyarrow as pa
import pytest

from tests.sources.support import (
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
