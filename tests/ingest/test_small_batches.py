"""Small record batches and row groups are converted together, and a small source's text is cut for several cores."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pytest

from headrace_server.ingest import pieces
from headrace_server.ingest.formats import base
from headrace_server.storage.cache import Cache
from tests.ingest.chat_support import PLAIN, save_tokenizer
from tests.ingest.support import (
    column,
    compressed,
    contents_of,
    refusal,
    served_by_id,
    write,
    write_arrow,
    write_parquet,
)

ROWS = [{"input_ids": [row, row + 1], "part": row // 100} for row in range(600)]
WRITERS = {
    "stream": lambda folder, rows: write_arrow(folder / "a.arrow", rows, rows=3),
    "file": lambda folder, rows: write_arrow(folder / "a.arrow", rows, pa.ipc.new_file, rows=3),
    "gzip": lambda folder, rows: compressed(write_arrow(folder / "a.arrow", rows, rows=3), "gzip", "gz"),
    "parquet": lambda folder, rows: write_parquet(folder / "a.parquet", rows, row_group_size=3),
}


@pytest.fixture
def converted(monkeypatch):
    """The rows of each batch that is converted."""
    sizes, convert = [], pieces.convert
    monkeypatch.setattr(pieces, "convert", lambda rows, *more: sizes.append(len(rows)) or convert(rows, *more))
    return sizes


@pytest.mark.parametrize("kind", WRITERS)
def test_they_are_joined_up_to_the_size_of_a_batch(kind, tmp_path, converted, set_sizes):
    set_sizes(batch_bytes=4000)
    assert column("input_ids", WRITERS[kind](tmp_path, ROWS)) == [row["input_ids"] for row in ROWS]
    assert 1 < len(converted) < 20


@pytest.mark.parametrize("kind", WRITERS)
def test_rows_keep_their_numbers(kind, tmp_path):
    path = WRITERS[kind](tmp_path, [*ROWS[:500], {"input_ids": None, "part": 5}, *ROWS[501:]])
    assert "row 500:" in refusal(path)
    assert list(served_by_id(path, where={"part": [1, 3]})) == [*range(100, 200), *range(300, 400)]


def test_dictionaries_that_together_outgrow_their_indices(tmp_path):
    kind = pa.dictionary(pa.int8(), pa.string())
    batches = [pa.record_batch({"input_ids": [[row]], "name": pa.array([f"n{row}"], kind)}) for row in range(300)]
    table = pa.Table.from_batches(batches)
    assert column("name", write_arrow(tmp_path / "a.arrow", table)) == [f"n{row}" for row in range(300)]


def test_nested_dictionaries_in_small_row_groups(tmp_path):
    kind = pa.struct({"name": pa.dictionary(pa.int32(), pa.string())})
    table = {"input_ids": [[1]] * 9, "about": pa.array([{"name": f"n{row}"} for row in range(9)], kind)}
    path, columns = WRITERS["parquet"](tmp_path, table), {"input_ids": {}, "name": {"from": "about.name"}}
    assert column("name", path, columns=columns) == [f"n{row}" for row in range(9)]


def test_a_file_of_one_piece_is_cut_if_it_is_tokenized(tmp_path, set_sizes, prepared_pieces):
    set_sizes(piece_bytes=40_000, batch_bytes=500)
    path, tokenizer = write(tmp_path / "a.txt", "the mill grinds\n" * 2000), save_tokenizer(tmp_path / "bytes", PLAIN)
    contents = contents_of(path, tokenizer=tokenizer, columns={"input_ids": {"text": "text"}})
    assert sum(block.rows for block in contents.blocks) == 2000
    assert 12 <= len(prepared_pieces) <= 17


@pytest.mark.parametrize("kind", ["lines", "array", "arrow"])
@pytest.mark.parametrize("files", [(1, 2), (2, 1)])
def test_a_file_that_is_cut_again_beside_other_files_keeps_its_rows(kind, files, tmp_path, set_sizes):
    set_sizes(piece_bytes=40_000, batch_bytes=1500)
    random = np.random.default_rng(0)
    texts = [[random.bytes(32).hex() for _ in range(count)] for count in (500, 1500)]
    rows = [{"text": text} for text in texts[0]]
    first = {
        "lines": lambda: compressed(write(tmp_path / "a.txt", "\n".join(texts[0])), "gzip", "gz"),
        "array": lambda: write(tmp_path / "a.json", json.dumps(rows)),
        "arrow": lambda: WRITERS["gzip"](tmp_path, rows),
    }[kind]()
    paths = [str(first), str(write(tmp_path / "b.txt", "\n".join(texts[1])))]
    keys = {"tokenizer": save_tokenizer(tmp_path / "bytes", PLAIN), "columns": {"input_ids": {"text": "text"}}}
    for count in files:
        assert contents_of(paths[:count], **keys).file_rows == [500, 1500][:count]
        shutil.rmtree(Cache().folder / "splits")


def test_joined_batches_do_not_hold_the_columns_that_are_not_read(tmp_path, monkeypatch):
    rows = [{"input_ids": [row], "audio": bytes(20_000)} for row in range(600)]
    path, held, runs_of = WRITERS["gzip"](tmp_path, rows), [], base.runs_of

    def watched(parts):
        for run in runs_of(parts):
            held.append(pa.total_allocated_bytes() - before)
            yield run

    monkeypatch.setattr(base, "runs_of", watched)
    before = pa.total_allocated_bytes()
    assert column("input_ids", path, columns=["input_ids"]) == [[row] for row in range(600)]
    assert 0 < max(held) < 600 * 20_000 / 4
