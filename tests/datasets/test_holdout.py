"""`holdout` and `like`."""

import pyarrow as pa
import pytest

import headrace
from tests.ingest.support import BERT, sentences, warnings_of, write_csv, write_jsonl, write_parquet
from tests.support.data import bytes_of


def rows_of(count, first=0):
    return [{"input_ids": [n % 251, n // 251] + [7] * (n % 5), "score": n / 8} for n in range(first, first + count)]


def job_of(path, holdout, **source):
    return {"sources": {"train": {"path": path, "holdout": holdout, **source}}, "batch": {"max_tokens": 4096}}


def sides(job, server=None):
    """The row ids of training and of each evaluation set."""
    with headrace.Loader(job, server=server) as loader:
        splits = {"train": loader} | {name: loader.eval(name) for name in loader.job.eval}
        return {
            name: sorted(row for step in own for batch in step for row in batch.row_ids.tolist())
            for name, own in splits.items()
        }


def test_every_row_is_on_one_side_and_the_sizes_hold(tmp_path, address):
    path = write_parquet(tmp_path / "a.parquet", rows_of(5000))
    found = sides(job_of(path, {"valid": 0.1, "test": 123, "dev": "2%"}), address)
    assert sorted(row for own in found.values() for row in own) == list(range(5000))
    assert len(found["test"]) == 123 and 430 < len(found["valid"]) < 570 and 70 < len(found["dev"]) < 130
    assert 0.35 < sum(row < 2500 for row in found["valid"]) / len(found["valid"]) < 0.65


def test_the_rows_that_are_held_out_never_change(tmp_path):
    rows = [row | {"note": f"é{n}", "flag": n % 2 == 0} for n, row in enumerate(rows_of(60))]
    found = sides(job_of(write_parquet(tmp_path / "a.parquet", rows), {"test": 3, "valid": 0.1}))
    assert (found["valid"], found["test"]) == ([9, 15, 21, 35, 36, 50, 51, 53, 54], [6, 38, 43])


def test_neither_the_order_of_the_sets_nor_the_type_of_a_number_moves_a_row(tmp_path):
    def held(name, scores, holdout):
        return sides(job_of(write_parquet(tmp_path / name, {"score": scores}), holdout))

    sets, fractions = {"a": 0.1, "b": 7, "c": 0.2}, [n / 10 for n in range(200)]
    assert held("a.pq", list(range(200)), sets) == held("b.pq", [*map(float, range(200))], dict(reversed(sets.items())))
    assert held("c.pq", fractions, sets) == held("d.pq", pa.array(fractions, pa.float32()), sets)


def test_a_share_keeps_its_rows_under_another_seed_format_or_more_files(tmp_path):
    rows = rows_of(600)
    first = sides(job_of(write_parquet(tmp_path / "a.parquet", rows), {"valid": 0.2}))["valid"]
    narrow = pa.schema([("score", pa.float32()), ("input_ids", pa.large_list(pa.int16()))])
    others = [
        write_jsonl(tmp_path / "b.jsonl", rows),
        write_csv(tmp_path / "c.csv", rows),
        write_parquet(tmp_path / "d.parquet", pa.Table.from_pylist(rows, narrow), row_group_size=50),
    ]
    for path in others:
        assert sides(job_of(path, {"valid": 0.2, "test": 0.1}) | {"seed": 5})["valid"] == first
    more = write_parquet(tmp_path / "0.parquet", rows_of(100, first=9000))
    found = sides(job_of([more, tmp_path / "a.parquet"], {"valid": 0.2}))["valid"]
    assert [row - 100 for row in found if row >= 100] == first


@pytest.mark.parametrize("size", [0.3, 50])
def test_equal_rows_fall_on_one_side_whatever_else_their_files_hold(tmp_path, size):
    path = write_jsonl(tmp_path / "a.jsonl", [row | {"id": n} for n, row in enumerate(rows_of(100) * 3)])
    found = sides(job_of(path, {"valid": size}, columns=["input_ids"]))
    assert not {row % 100 for row in found["valid"]} & {row % 100 for row in found["train"]}
    assert size != 50 or len(found["valid"]) == 51


def test_a_filter_comes_first_and_each_reason_is_counted_once(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"score": 0, "input_ids": None}, *rows_of(99, first=1)])
    job = job_of(path, {"valid": 10}, where={"score": {"max": 6.2}}, on_error="skip")
    assert warnings_of(job).count("broken rows") == 1 and "is also in the evaluation set" not in warnings_of(job)
    with headrace.Loader(job) as loader:
        assert sum(step.rows for step in loader) == 39 and sum(step.rows for step in loader.eval("valid")) == 10
        assert loader.stats.skipped == {"train": {"broken": 1, "filtered": 50, "held_out": 10}}


def test_chunks_are_cut_after_whole_rows_are_held_out(tmp_path):
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": [[n] * 10 for n in range(1, 101)]})
    with headrace.Loader(job_of(path, {"valid": 20}, chunk=8) | {"loss": "causal"}) as loader:
        train, valid = (
            [own for step in steps for batch in step for own in batch["input_ids"][batch.mask()].tolist()]
            for steps in (loader, loader.eval("valid"))
        )
    assert (len(train), len(valid)) == (800, 200) and not set(train) & set(valid)


def test_rotating_files_are_evaluated_together(tmp_path):
    paths = [write_parquet(tmp_path / f"{n}.parquet", rows_of(100, first=100 * n)) for n in range(2)]
    found = sides(job_of(paths, {"valid": 30}, rotate=True) | {"epochs": 2})
    assert len(found["valid"]) == 30 and sorted(found["train"] + found["valid"]) == list(range(200))


@pytest.mark.slow
def test_a_ramp_that_cuts_evaluation_rows_otherwise_moves_none_to_training(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{n} {own}"} for n, own in enumerate(sentences(200, 40))])
    job = job_of(path, {"valid": 0.3}, tokenizer=BERT, columns={"input_ids": {"text": "text"}}, too_long="truncate")
    assert "another limit would divide them anew" in warnings_of(job | {"batch": {"max_tokens": 16}})
    found = sides(job | {"batch": {}, "ramp": {"of": "max_tokens", "start": 16, "end": 256}})
    assert sorted(found["train"] + found["valid"]) == list(range(200))


def test_a_run_resumes_and_a_changed_holdout_is_refused(tmp_path):
    job = job_of(path := write_parquet(tmp_path / "a.parquet", rows_of(500)), {"valid": 0.1})
    job["batch"] = {"max_tokens": 64}
    with headrace.Loader(job) as loader:
        state, expected = loader.state_dict(4), list(map(bytes_of, loader))
    assert list(map(bytes_of, headrace.Loader(job, state=state))) == expected[4:]
    with pytest.raises(headrace.StateError, match="holds other data"):
        len(headrace.Loader(job | {"sources": job_of(path, {"valid": 0.2})["sources"]}, state=state))


def test_a_set_like_a_source_has_its_settings_but_not_its_files_holdout_or_weight():
    train = {"path": "a.csv", "delimiter": ";", "columns": ["x"], "where": {"y": 1}, "holdout": {"valid": 5}}
    train |= {"weight": 3, "loss_weight": 2, "max_length": 9, "batch": {"max_rows": 4, "drop_remainder": True}}
    sets = {"test": {"like": "train", "path": "b.csv", "max_length": 20}}
    job = headrace.Job(sources={"train": train}, eval=sets, mix="weighted", steps=5)
    test = job.eval["test"]
    assert (test.path, test.delimiter, test.max_length, test.batch.max_rows) == (["b.csv"], ";", 20, 4)
    assert test.where == job.sources["train"].where and not (test.holdout or test.weight or test.batch.drop_remainder)
    again = headrace.Job.from_json(job.to_json()), headrace.Job.load(job.model_dump()), headrace.Job(**dict(job))
    assert all(own.model_dump() == job.model_dump() and list(own.eval) == ["test", "valid"] for own in again)


@pytest.mark.parametrize(
    ("holdout", "sets", "cause"),
    [
        (0.1, {}, "give the evaluation set a name"),
        *(({"valid": size}, {}, "expected a share below 1") for size in (0, 1.0, "1.000", "100%", 2.5, True, "nan")),
        ({"a": 0.5, "b": 0.5}, {}, "add up to all rows"),
        ({"valid": 40}, {}, "leaves training none of the 40 rows"),
        ({"valid": 1e-9}, {}, "gives 'valid' none of the 40 rows"),
        ({"valid": 1}, {"valid": "b.csv"}, "makes the set 'valid', which exists"),
        (None, {"a": {"path": "b.csv", "holdout": {"a": 1}}}, "`holdout` belongs to a source"),
        (None, {"a": {"path": "b.csv", "like": "trian"}}, r"the sources are \['train'\]"),
        (None, {"a": {"like": "train"}}, "`path` is required"),
    ],
)
def test_what_has_no_meaning_is_refused(tmp_path, holdout, sets, cause):
    path = write_parquet(tmp_path / "a.parquet", rows_of(40))
    with pytest.raises(headrace.HeadraceError, match=cause):
        len(headrace.Loader(job_of(path, holdout) | {"eval": sets}))
