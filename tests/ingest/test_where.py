"""`where`: the same table gives the same rows in every format, and a condition that cannot hold is an error."""

import datetime
import random

import pyarrow as pa
import pytest

import headrace
from headrace_server.ingest.formats import parquet
from tests.ingest.support import (
    job_of,
    refusal,
    served_by_id,
    warnings_of,
    write,
    write_arrow,
    write_csv,
    write_jsonl,
    write_parquet,
)
from tests.monitoring.support import run_command

DAY = datetime.datetime(2024, 5, 1)


def table(count=240, seed=0):
    chance = random.Random(seed)

    def sometimes(value):
        return None if chance.random() < 0.15 else value

    return [
        {
            "n": n,
            "lang": sometimes(["de", "en", "no", "Ελ"][n * 4 // count]),
            "score": sometimes(n // 40 + chance.choice([0.0, 0.5, 0.7])),
            "flagged": sometimes(n % 100 > 80),
            "when": sometimes(DAY + datetime.timedelta(hours=n)),
        }
        for n in range(count)
    ]


def as_text(rows):
    return [row | {"when": row["when"] and row["when"].isoformat()} for row in rows]


def narrow(rows):
    own = pa.Table.from_pylist(rows)
    kinds = {"score": pa.float32(), "n": pa.uint16(), "when": pa.timestamp("ns", "UTC")}
    return own.cast(pa.schema([(each.name, kinds.get(each.name, each.type)) for each in own.schema]))


WRITERS = {
    "parquet": lambda path, rows: write_parquet(path, rows, row_group_size=7),
    "pq": lambda path, rows: write_parquet(path, narrow(rows), row_group_size=7),
    "arrow": lambda path, rows: write_arrow(path, rows, rows=50),
    "jsonl": lambda path, rows: write_jsonl(path, as_text(rows)),
    "ndjson": lambda path, rows: write_jsonl(
        path, [{key: own for key, own in row.items() if own is not None} for row in as_text(rows)]
    ),
    "csv": write_csv,
}
CASES = [
    ({"lang": "no"}, lambda row: row["lang"] == "no"),
    ({"lang": ["en", "Ελ"]}, lambda row: row["lang"] in ("en", "Ελ")),
    ({"lang": {"not": ["en"]}}, lambda row: row["lang"] != "en"),
    ({"lang": {"min": "e", "max": "no"}}, lambda row: row["lang"] in ("en", "no")),
    ({"score": {"min": 2.7, "max": 4}}, lambda row: 2.7 <= (row["score"] or 0) <= 4),
    ({"score": [1, 3.7]}, lambda row: row["score"] in (1, 3.7)),
    ({"score": {"not": 0, "max": 1}}, lambda row: 0 < (row["score"] or 0) <= 1),
    ({"n": {"min": 9.5, "max": 10**30}}, lambda row: row["n"] >= 10),
    ({"n": {"not": range(5, 200)}}, lambda row: not 5 <= row["n"] < 200),
    ({"flagged": False}, lambda row: row["flagged"] is False),
    ({"flagged": {"not": True}}, lambda row: not row["flagged"]),
    ({"when": "2024-05-03"}, lambda row: row["when"] and row["when"].day == 3),
    ({"when": {"max": datetime.date(2024, 5, 2)}}, lambda row: row["when"] and row["when"].day <= 2),
    ({"when": {"min": "2024-05-10T14:00+02:00"}}, lambda row: row["when"] and row["n"] >= 228),
]


@pytest.mark.parametrize("ending", WRITERS)
def test_every_format_gives_the_rows_that_meet_the_conditions(ending, tmp_path, small_pieces):
    path = WRITERS[ending](tmp_path / f"a.{ending}", rows := table())
    for where, meets in CASES:
        expected = {row["n"]: {"n": row["n"]} for row in rows if meets(row)}
        assert served_by_id(path, columns=["n"], where=where) == expected, where


def test_a_job_file_means_what_the_field_holds(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", rows := table())
    where = "{lang: [no, de], score: {min: 0.5, max: 3}, flagged: no, when: {min: 2024-05-02}}"
    job = write(
        tmp_path / "job.yaml", f"sources: {{a: {{path: {path}, columns: n, where: {where}}}}}\nbatch: {{max_rows: 999}}"
    )
    whole = [row for row in rows if None not in row.values() and row["n"] >= 24 and not row["flagged"]]
    expected = [row["n"] for row in whole if row["lang"] in ("no", "de") and 0.5 <= row["score"] <= 3]
    with headrace.Loader(job) as loader:
        assert sorted(loader.step(0)[0].row_ids) == expected
        assert loader.stats.skipped == {"a": {"filtered": len(rows) - len(expected)}}
    assert "does not meet the source's `where`" in run_command("rows", job, "--row", "0")


def test_only_row_groups_that_may_match_are_read(tmp_path, monkeypatch):
    path = write_parquet(
        tmp_path / "a.parquet", [{"n": n, "a": {"b": f"{n:03}"}} for n in range(100)], row_group_size=10
    )
    read, batches = [], parquet._Reader.batches
    monkeypatch.setattr(parquet._Reader, "batches", lambda own, groups: read.extend(groups) or batches(own, groups))
    assert list(served_by_id(path, columns=["n"], where={"n": {"min": 25}, "a.b": ["007", "029", "080"]})) == [29, 80]
    assert read == [2, 8]


def test_rows_that_are_left_out_may_be_broken_and_the_others_may_not(tmp_path):
    rows = [{"kind": "a", "x": [1]}, {"kind": "b"}, {"kind": "b", "x": "text"}, {"kind": "a", "x": [2, 3]}]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    assert served_by_id(path, columns=["x"], where={"kind": "a"}) == {0: {"x": [1]}, 3: {"x": [2, 3]}}
    assert "line 2: it has no field 'x'" in refusal(path, columns=["x"], where={"kind": "b"})


def test_chunks_hold_only_the_rows_that_are_kept(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", [{"input_ids": [n] * 3, "n": n} for n in range(10)], row_group_size=2)
    job = job_of(path, "causal", columns=["input_ids"], chunk=4, where={"n": [1, 7, 8, 9]}) | {"shuffle": False}
    with headrace.Loader(job) as loader:
        assert loader.step(0)[0]["input_ids"].tolist() == [[1, 1, 1, 7], [7, 7, 8, 8], [8, 9, 9, 9]]
        assert loader.stats.skipped == {"data": {"filtered": 6}}


def test_cells_are_compared_as_what_they_spell(tmp_path):
    path = write(tmp_path / "a.csv", "N;Score;Flag;Code\n0;2,5;TRUE;007\n1;10;0; 7\n2;;Yes;7,0\n3;3;no;x\n")
    for where, expected in [
        ({"score": {"min": 3}}, [1, 3]),
        ({"score": 2.5}, [0]),
        ({"flag": {"not": True}}, [1, 3]),
        ({"code": 7}, [1, 2]),
        ({"code": ["007", "x"]}, [0, 3]),
    ]:
        assert list(served_by_id(path, columns=["n"], decimal=",", where=where)) == expected


@pytest.mark.parametrize("ending", ["parquet", "jsonl", "csv"])
@pytest.mark.parametrize("columns", [["n"], None])
@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"language": {"not": "en"}}, ["'language'"]),
        ({"lang": "fr"}, ["leaves none of the 240 rows", "'lang'"]),
        ({"lang": {"min": 3}}, ["'lang'", "number"]),
        ({"n": {"min": "high"}}, ["'n'"]),
        ({"when": {"min": "31/05/2024"}}, ["'when'"]),
        ({"flagged": {"max": True}}, ["where.flagged"]),
    ],
)
def test_a_condition_that_cannot_hold_is_an_error_that_names_its_field(ending, columns, where, words, tmp_path):
    rows = [row for row in table(1000) if None not in row.values()][:240]
    message = refusal(WRITERS[ending](tmp_path / f"a.{ending}", rows), columns=columns, where=where)
    assert all(word in message for word in words), message


def test_a_date_in_another_spelling_is_not_compared_as_text(tmp_path):
    path = write(tmp_path / "a.csv", "n,day\n0,2024-05-31\n1,31/05/2024\n")
    assert "line 3: the field 'day' of `where` holds '31/05/2024'" in refusal(
        path, where={"day": {"min": "2024-01-01"}}
    )


@pytest.mark.parametrize(
    ("where", "cause"),
    [
        ({"a": None}, "a missing value cannot be named"),
        ({"a": {}}, "expected a value, a list"),
        ({"a": {"minimum": 3}}, "did you mean `min`"),
        ({"a": {"min": [1, 2]}}, "where.a.min: expected a valid string"),
    ],
)
def test_a_malformed_condition_is_refused_without_the_data(where, cause):
    with pytest.raises(headrace.JobError, match=cause):
        headrace.Job.load(job_of("a.csv", where=where))


def ids_where(path, **where):
    return sorted(served_by_id(path, columns=["n"], where=where))


def test_the_largest_integers_are_told_apart(tmp_path):
    ids = pa.array([2**64 - 1, 2**64 - 2, 3], pa.uint64())
    path = write_parquet(tmp_path / "a.parquet", {"n": [0, 1, 2], "id": ids})
    assert ids_where(path, id=[2**64 - 1, 3, -1, 2.5]) == [0, 2]


def test_a_cell_that_spells_nan_is_missing(tmp_path):
    path = write(tmp_path / "a.csv", "n,score,name\n0,NaN,Nan\n1,4,b\n")
    assert ids_where(path, score={"min": 3}) == [1] and ids_where(path, name="Nan") == [0]


def test_values_that_differ_only_in_case_or_spaces_are_warned_of(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": n, "lang": own} for n, own in enumerate(["en", "EN", "en ", "de"])])
    assert ids_where(path, lang="en") == [0]
    assert (
        "in 2 of 4 rows" in (told := warnings_of(job_of(path, where={"lang": "en"})))
        and "only by case or spaces" in told
    )


def test_ordered_categories_have_no_bounds_by_alphabet(tmp_path):
    grades = pa.DictionaryArray.from_arrays([0, 1, 2], ["low", "medium", "high"], ordered=True)
    path = write_parquet(tmp_path / "a.parquet", {"n": [0, 1, 2], "grade": grades})
    assert "by alphabet" in refusal(path, where={"grade": {"min": "medium"}})
