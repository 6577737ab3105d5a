"""What a column may hold, and that no value changes without a word."""

import numpy as np
import pyarrow as pa
import pytest
import torch

import headrace
from tests.ingest.support import (
    column,
    contents_of,
    job_of,
    refusal,
    served,
    served_by_id,
    write,
    write_arrow,
    write_csv,
    write_jsonl,
    write_parquet,
)


def first_batch(path, **source):
    with headrace.Loader(job_of(path, **source) | {"shuffle": False}) as loader:
        return loader.step(0)[0]


def test_shards_may_differ_in_their_integer_and_list_types(tmp_path):
    kinds = [pa.list_(pa.int16()), pa.large_list(pa.uint64()), pa.list_(pa.uint8(), 2), pa.list_view(pa.int32())]
    for number, kind in enumerate(kinds):
        write_arrow(
            tmp_path / f"{number}.arrow", {"ids": pa.array([[number, 200]], kind), "unused": [[0, "a"][number % 2]]}
        )
    write_jsonl(tmp_path / "4.jsonl", [{"ids": [-(2**40)]}])
    write_jsonl(tmp_path / "5.jsonl", [{"ids": []}])
    assert column("ids", tmp_path, columns=["ids"]) == [[0, 200], [1, 200], [2, 200], [3, 200], [-(2**40)], []]


def test_shards_that_disagree_are_both_named(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"x": [1]})
    write_parquet(tmp_path / "b.parquet", {"x": [0.5]})
    assert f"holds int64 in {tmp_path}/a.parquet, and float64 in {tmp_path}/b.parquet" in refusal(tmp_path)
    assert column("x", tmp_path, columns={"x": {"dtype": "float32"}}) == [1.0, 0.5]


def test_floats_of_two_widths_are_served_in_the_wider(tmp_path):
    write_parquet(tmp_path / "a.parquet", {"x": pa.array([0.5], pa.float32())})
    write_parquet(tmp_path / "b.parquet", {"x": [0.1]})
    assert column("x", tmp_path) == [0.5, 0.1]


@pytest.mark.parametrize("writer", [write_jsonl, write_csv])
def test_a_type_that_widens_late_in_a_file_holds_for_all_of_it(writer, tmp_path, small_pieces):
    rows = [{"score": n, "frames": [n], "name": str(n) if n > 900 else f"n{n}"} for n in range(1000)]
    rows[950] |= {"score": 0.5, "frames": [0.25]}
    path = writer(tmp_path / f"a.{writer.__name__[6:]}", rows)
    assert served(path) == rows
    batch = first_batch(path)
    assert batch["score"].dtype == batch["frames"].dtype == torch.float64


def test_a_few_words_among_numbers_are_faults_wherever_the_batches_end(tmp_path, small_pieces):
    rows = [{"y": "n/a" if 300 <= n < 600 else n + 0.5 * (n == 299)} for n in range(2000)]
    path = write_csv(tmp_path / "a.csv", rows)
    assert "line 302: column 'y' holds 'n/a'" in refusal(path)
    assert served_by_id(path, on_error="skip") == {n: row for n, row in enumerate(rows) if row["y"] != "n/a"}


def test_a_string_that_most_lines_lack_is_missing_there(tmp_path, small_pieces):
    rows = [{"n": n} | ({"note": "here"} if n == 700 else {}) for n in range(1000)]
    path, expected = write_jsonl(tmp_path / "a.jsonl", rows), [row.get("note") for row in rows]
    assert column("note", path) == column("note", path, columns={"n": {}, "note": {"dtype": "string"}}) == expected


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (pa.array([[1], [2, 70_000]]), "int16"),
        (pa.array([[1], [-1]]), "uint8"),
        (pa.array([1, 2**63], pa.uint64()), None),
        (pa.array([[1.0], [1.5]]), "int64"),
        (pa.array([1.0, float("nan")]), "int32"),
        (pa.array([1.0, 2.0**63]), "int64"),
        (pa.array([1.0, 1e6]), "float16"),
        (pa.array([1, 2**24 + 1]), "float32"),
        (pa.array([1, 2**53 + 1]), "float64"),
        (pa.array([1, 2]), "bool"),
    ],
)
def test_a_value_that_its_dtype_cannot_hold_is_refused(values, dtype, tmp_path):
    path, columns = write_parquet(tmp_path / "a.parquet", {"x": values}), {"x": {"dtype": dtype}}
    assert f"{path}, row 1: column 'x' holds" in refusal(path, columns=columns)
    assert list(served_by_id(path, columns=columns, on_error="skip")) == [0]


def test_dtype_renaming_and_structs(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [{"a": {"wave": [0.5, 0.1], "rate": 16, "raw": b"\xff"}, "a.b": 7}])
    columns = {"wave": {"from": "a.wave", "dtype": "float16"}, "rate": {"from": "a.rate", "dtype": "int8"}, "a.b": {}}
    batch = first_batch(path, columns=columns)
    assert torch.equal(batch["wave"], torch.tensor([[0.5, 0.1]], dtype=torch.float16))
    assert (batch["rate"].dtype, batch["rate"].tolist(), batch["a.b"].tolist()) == (torch.int8, [16], [7])
    assert "has no column 'a.wav'; it has 'a', 'a.wave'" in refusal(path, columns=["a.wav"])
    assert "reach one of their fields" in refusal(path, columns=["a"])


FRAMES = [np.arange(n * 3.0).reshape(n, 3).tolist() for n in (2, 0, 4)]


@pytest.mark.parametrize("kind", [pa.list_(pa.list_(pa.float64())), pa.large_list(pa.list_(pa.float32(), 3)), None])
def test_features_keep_their_frames(kind, tmp_path):
    if kind:
        path = write_parquet(tmp_path / "a.parquet", {"x": pa.array(FRAMES, kind)})
    else:
        path = write_jsonl(tmp_path / "a.jsonl", [{"x": frames} for frames in FRAMES])
    assert column("x", path) == FRAMES


def test_features_may_be_tensors_or_the_arrays_of_datasets(tmp_path):
    import datasets

    tensors = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    path = write_parquet(tmp_path / "a.parquet", {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)})
    assert column("x", path) == tensors.tolist()
    features = datasets.Features({"x": datasets.Array2D((None, 3), "float32")})
    datasets.Dataset.from_dict({"x": FRAMES[::2]}, features).save_to_disk(tmp_path / "saved")
    assert column("x", tmp_path / "saved") == FRAMES[::2]


def test_a_frame_of_another_width_is_refused(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"x": [*FRAMES, [[1.0, 2.0]]]})
    assert "row 3: column 'x' has a frame of 2 values where most have 3" in refusal(path)


@pytest.mark.parametrize("writer", [write_parquet, write_jsonl, write_csv])
def test_classes_become_numbers(writer, tmp_path):
    path = writer(tmp_path / f"a.{writer.__name__[6:]}", [{"y": y} for y in ["no", "yes", " Yes", "maybe"]])
    assert "holds 'maybe', which is not among 'no', 'yes'" in refusal(path, columns={"y": {"classes": ["no", "yes"]}})
    assert column("y", path, columns={"y": {"classes": {"no": 0, "yes": 1, "maybe": -100}}}) == [0, 1, 1, -100]
    assert "list its `classes`" in refusal(path, columns={"labels": {"from": "y"}})


def test_classes_may_be_numbers_or_come_in_lists(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"stars": 5, "tags": ["O", "B"]}, {"stars": 1, "tags": []}])
    columns = {"stars": {"classes": [1, 3, 5]}, "tags": {"classes": ["O", "B"]}}
    assert served(path, columns=columns) == [{"stars": 2, "tags": [0, 1]}, {"stars": 0, "tags": []}]


def test_without_columns_what_cannot_be_served_is_left_out_and_named(tmp_path):
    rows = [{"n": 1, "words": [], "meta": {"a": 1}}, {"n": 2, "words": ["a"], "meta": {"a": "b"}}]
    write_jsonl(tmp_path / "a.jsonl", rows[:1])
    write_jsonl(tmp_path / "b.jsonl", rows)
    with pytest.warns(headrace.HeadraceWarning, match="'meta', 'words'"):
        assert served(tmp_path) == [{"n": 1}, {"n": 1}, {"n": 2}]


def test_rows_that_are_already_padded_are_refused(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[5, 0]], "attention_mask": [[1, 0]]})
    assert "already padded" in refusal(path)


def test_a_string_that_is_not_utf8_is_placed(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"s": pa.array([b"fine", b"\xff"]).view(pa.string())})
    assert "row 1: column 's' is not UTF-8" in refusal(path)


def test_a_row_past_the_limit_is_refused(tmp_path, set_sizes):
    set_sizes(max_row_bytes=100)
    assert "row 1: column 'x' has 160 bytes" in refusal(write_parquet(tmp_path / "a.parquet", {"x": [[1], [1] * 20]}))


def test_skipped_rows_are_counted_and_the_others_keep_their_ids(tmp_path, small_pieces):
    broken = {0, 5, *range(200, 700), 999}
    lines = ["{" + "x" * 30 if n in broken else f'{{"n": {n}, "f": [[0.5, {n}]], "s": "é{n}"}}' for n in range(1000)]
    path = write(tmp_path / "a.jsonl", "\n".join(lines))
    expected = {n: {"n": n, "f": [[0.5, n]], "s": f"é{n}"} for n in range(1000) if n not in broken}
    assert served_by_id(path, on_error="skip") == expected
    contents = contents_of(path, on_error="skip")
    assert sum(block.broken for block in contents.blocks) == len(broken)
    assert contents.first_fault.startswith(f"{path}, line 1: it is not valid JSON")


def test_a_source_of_broken_rows_alone_gives_the_first_fault(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"body": "a"}] * 3)
    assert "line 1: it has no field 'text', only 'body'" in refusal(path, columns=["text"], on_error="skip")
