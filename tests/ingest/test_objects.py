"""`dtype: object`: any value reaches the trainer as the file holds it."""

import datetime as dt
import json
import math
import random
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest
from click.testing import CliRunner

import headrace
from headrace_server.cli.main import headrace as command
from tests.ingest.support import job_of, refusal, warnings_of, write, write_arrow, write_csv, write_jsonl, write_parquet

COLUMNS = {"input_ids": None, "tests": {"dtype": "object"}}
ODD = [None, True, 1, 1.0, -0.0, 2**70, 0.1, "", "1", "null", "!x", "水 🙂\n\0", [], {}, {"bytes": "AA=="}, {"a": None}]


def random_value(chance, depth=0):
    kind, size = chance.randrange(3 if depth < 4 else 1), chance.randrange(4)
    if kind == 0:
        return chance.choice(ODD)
    values = [random_value(chance, depth + 1) for _ in range(size)]
    return values if kind == 1 else dict(zip(chance.sample("zyxab", size), values))


def ids(count):
    return [[row + 1] * (2 + row % 4 * 2 + row % 4 // 2) for row in range(count)]


def objects_of(path, **source):
    with headrace.Loader(job_of(path, columns=COLUMNS, **source)) as loader:
        found = {
            row: value for (batch,) in loader for row, value in zip(batch.row_ids.tolist(), batch.objects["tests"])
        }
    return [found[row] for row in sorted(found)]


@pytest.mark.parametrize(
    "batch",
    [{"max_tokens": 32}, {"max_tokens": 32, "layout": "packed"}, {"buckets": [{"length": 8, "rows": 6}]}],
    ids=["padded", "packed", "buckets"],
)
def test_json_values_keep_their_types_and_order_in_every_layout(batch, tmp_path, address):
    chance = random.Random(0)
    values = ODD + [random_value(chance) for _ in range(201)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": a, "tests": b} for a, b in zip(ids(len(values)), values)])
    source = {"path": path, "columns": COLUMNS, "max_length": 5, "too_long": "split"}
    seen = set()
    for rank in range(2):
        job = {"sources": {"a": source}, "loss": "causal", "batch": batch}
        with headrace.Loader(job, server=address, rank=rank, world_size=2) as loader:
            for (own,) in loader:
                assert repr(own.to("cpu").objects) == repr({"tests": [values[row] for row in own.row_ids]})
                assert "tests" not in own and own.strings == {}
                seen |= set(own.row_ids.tolist())
    assert len(seen) == len(values)


@pytest.mark.parametrize(
    "array",
    [
        pa.array([{"in": [1, None], "out": None}, None, {"in": [], "out": "x"}]),
        pa.array([{"bytes": b"\xff\0", "path": "!a"}, {"bytes": None, "path": None}]),
        pa.array([[dt.datetime(2024, 2, 29, 1, 2, 3, 4), None], []], pa.list_(pa.timestamp("ns"))),
        pa.array([dt.datetime(2024, 7, 1, tzinfo=dt.timezone.utc)], pa.timestamp("us", "Europe/Berlin")),
        pa.array([{"a": dt.date(1999, 1, 2), "b": dt.time(3, 4), "c": dt.timedelta(-1, 5, 6), "d": Decimal("1.10")}]),
        pa.array([uuid.UUID(int=7).bytes], pa.uuid()),
        pa.array([2**64 - 1, None], pa.uint64()),
        pa.array([0.1, math.inf], pa.float32()),
        pa.array(["a", "b", "a"]).dictionary_encode(),
    ],
    ids=lambda array: str(array.type)[:20],
)
@pytest.mark.parametrize(("ending", "writer"), [("parquet", write_parquet), ("arrow", write_arrow)])
def test_arrow_values_are_what_arrow_reads(array, ending, writer, tmp_path):
    path = writer(tmp_path / f"a.{ending}", {"input_ids": ids(len(array)), "tests": array})
    assert objects_of(path) == array.to_pylist()


def test_maps_are_dicts_and_the_json_type_is_parsed(tmp_path):
    numbered = pa.array([[(1, "a"), (2, None)], []], pa.map_(pa.int32(), pa.string()))
    spelt = pa.array(['{"a": [1, "b"]}', "3"], pa.json_())
    tests = pa.StructArray.from_arrays([numbered, spelt], ["map", "json"])
    path = write_arrow(tmp_path / "a.arrow", {"input_ids": ids(2), "tests": tests})
    assert objects_of(path) == [{"map": {1: "a", 2: None}, "json": {"a": [1, "b"]}}, {"map": {}, "json": 3}]


def test_files_of_a_source_may_differ_and_a_cell_stays_text(tmp_path):
    write_csv(tmp_path / "data.csv", [{"input_ids": "[1, 2]", "tests": cell} for cell in ("007", "[1]", "")])
    write(tmp_path / "more.jsonl", '{"input_ids": [1], "tests": NaN}\nbroken\n{"input_ids": [1]}\n')
    write_parquet(tmp_path / "rest.parquet", {"input_ids": [[1]], "tests": [[0.5]]})
    with pytest.warns(headrace.HeadraceWarning, match="broken"):
        assert json.dumps(objects_of(tmp_path, on_error="skip")) == '["007", "[1]", "", NaN, null, [0.5]]'


def test_plan_and_rows_show_objects_as_json(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"tests": [{"in": [1, None]}], "raw": [b"\0"]})
    job = job_of(str(path), columns={name: {"dtype": "object"} for name in ("tests", "raw")})
    job_file = str(write(tmp_path / "job.yaml", json.dumps(job)))
    for words in ["plan", job_file], ["rows", job_file, "--step", "0"]:
        assert """tests='{"in":[1,null]}'  raw='{"bytes":"AA=="}'""" in CliRunner().invoke(command, words).stdout


def test_a_misspelt_field_is_told_and_a_value_that_would_change_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1], "test": [1]}])
    assert "no row has a value in the field 'tests'" in warnings_of(job_of(path, columns=COLUMNS))
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": ids(2), "tests": pa.array([0, 1], pa.timestamp("ns"))})
    assert "row 1: column 'tests' holds what cannot be passed on" in refusal(path, columns=COLUMNS)
    assert "a chunk joins several rows" in refusal(
        write_csv(tmp_path / "a.csv", [{"input_ids": "[1]", "tests": 1}]), columns=COLUMNS, chunk=4
    )
    assert "remove `pad`" in refusal(path, columns={"tests": {"dtype": "object", "pad": 1}})
