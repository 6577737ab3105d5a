"""Rows, tokenizers and functions that are Python objects."""

import copy
import datetime
import gc
import pickle

import numpy as np
import pyarrow as pa
import pytest

import headrace
from headrace.job import memory
from tests.ingest.support import (
    BERT,
    GPT2,
    SMOL,
    rows_in,
    sentences,
    write_jsonl,
    write_parquet,
)
from tests.support.data import bytes_of

datasets = pytest.importorskip("datasets")
pandas = pytest.importorskip("pandas")

ROWS = [{"input_ids": list(range(n % 9 + 1)), "label": n, "note": f"row {n}"} for n in range(300)]
BATCH = {"batch": {"max_tokens": 64}}
KINDS = {
    "dataset": lambda: datasets.Dataset.from_list(ROWS),
    "table": lambda: pa.Table.from_pylist(ROWS),
    "frame": lambda: pandas.DataFrame(ROWS, index=np.arange(len(ROWS))[::-1] * 2),
    "list": lambda: ROWS,
    "arrays": lambda: [row | {"input_ids": np.array(row["input_ids"])} for row in ROWS],
}


def served(source, **job):
    with headrace.Loader({"sources": {"train": source}, "loss": "rows"} | BATCH | job) as loader:
        found = {row: own for step in loader for batch in step for row, own in rows_in(batch).items()}
    return [found[row] for row in range(len(found))]


@pytest.mark.parametrize("kind", KINDS)
def test_equal_rows_give_the_steps_and_the_state_of_a_file(kind, tmp_path):
    with headrace.Loader({"sources": write_parquet(tmp_path / "a.parquet", ROWS)} | BATCH) as from_file:
        state, expected = from_file.state_dict(3), list(map(bytes_of, from_file))
    with headrace.Loader({"sources": KINDS[kind]()} | BATCH, state=state) as loader:
        assert loader.state_dict() == state and list(map(bytes_of, loader)) == expected[3:]


@pytest.mark.parametrize(
    "change",
    [
        lambda own: own.shuffle(seed=1),
        lambda own: own.select([5, 5, 250, 3]),
        lambda own: own.select(range(40, 90)),
        lambda own: own.filter(lambda row: row["label"] % 7 == 0).shuffle(seed=2),
        lambda own: own.train_test_split(0.1, seed=0)["test"].rename_column("note", "remark"),
        lambda own: own.shuffle(seed=1).map(lambda row: {"label": -row["label"]}),
        lambda own: datasets.concatenate_datasets([own.shuffle(seed=3), own.select(range(4))]),
        lambda own: own.with_format(None, columns=["label"]),
    ],
)
def test_a_data_set_is_served_as_it_iterates(change, tmp_path, small_pieces):
    parts = [datasets.Dataset.from_list(ROWS[start : start + 50]) for start in range(0, 300, 50)]
    datasets.concatenate_datasets(parts).save_to_disk(tmp_path / "saved", num_shards=4)
    changed = change(datasets.load_from_disk(tmp_path / "saved"))
    assert served(changed) == list(changed)


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_run_finds_the_rows_in_the_cache(kind, prepared_pieces):
    served(KINDS[kind]())
    gc.collect()
    served(KINDS[kind]())
    assert len(prepared_pieces) == 1


def test_a_data_set_with_an_old_fingerprint_and_new_rows_is_not_served_stale():
    base = datasets.Dataset.from_dict({"n": [1, 2]})
    for factor in 2, 3:
        changed = base.map(lambda row, factor=factor: {"n": row["n"] * factor}, new_fingerprint="same")
        assert served(changed) == [{"n": factor}, {"n": 2 * factor}]


def test_rows_are_taken_as_they_were_when_the_job_was_made():
    rows, frame = [{"n": 1}], pandas.DataFrame({"n": [1]})
    jobs = [headrace.Job(sources=own, **BATCH) for own in (rows, frame)]
    rows[0]["n"] = frame.loc[0, "n"] = 2
    assert [headrace.Loader(job).step(0)[0]["n"].item() for job in jobs] == [1, 1]


def test_a_job_keeps_its_objects_alive_and_no_longer():
    job = headrace.Job(sources={"a": datasets.Dataset.from_dict({"n": [41, 42]}).select([1, 0])}, **BATCH)
    key = job.sources["a"].data.split("/")[2]
    again, pickled = headrace.Job.load(copy.deepcopy(job).model_dump()), pickle.dumps(job)
    del job
    gc.collect()
    assert len(headrace.Loader(again)) == 1
    del again
    gc.collect()
    assert key not in memory.folders
    assert sorted(headrace.Loader(pickle.loads(pickled)).step(0)[0]["n"].tolist()) == [41, 42]


def test_objects_combine_with_the_other_keys():
    train = {"data": KINDS["dataset"](), "columns": ["input_ids", "label"], "where": {"label": {"max": 99}}}
    sets = {"test": {"like": "train", "data": ROWS[90:110]}, "plain": KINDS["table"]()}
    job = {"sources": {"train": train | {"holdout": {"valid": 10}}}, "eval": sets} | BATCH
    with headrace.Loader(job) as loader:
        sizes = {name: sum(step.rows for step in loader.eval(name)) for name in loader.job.eval}
        assert sizes == {"test": 10, "plain": 300, "valid": 10} and sum(step.rows for step in loader) == 90


@pytest.mark.parametrize(
    ("sources", "cause"),
    [
        (lambda own: datasets.DatasetDict(train=own, test=own), "holds the splits .*pass one"),
        (lambda own: own.to_iterable_dataset(), "without `streaming`"),
        (lambda own: own.with_transform(lambda rows: rows), "apply that with `map`"),
        (lambda own: own.select([]), "it is empty"),
        (lambda own: {"data": own, "columns": ["label"]}, "give the source a name"),
        (lambda own: {"a": {"data": own, "path": "a.csv"}}, "`path` or `data`, not both"),
        (lambda own: {"a": {"data": own, "delimiter": ";"}}, "only for files"),
        (lambda own: {"a": {"data": own, "columns": ["text"]}}, "has no column 'text'"),
        (lambda own: {"a": {"data": "rows.csv"}}, "found a str; or use `path`"),
        (lambda own: {"a": {"data": []}}, "found an empty list"),
        (lambda own: {"a": {"data": ["a b"]}}, "found a list of str"),
        (lambda own: [{"n": b"text"}], "row 0 holds what JSON cannot .bytes"),
        (lambda own: [{"n": 1}, {"n": object()}], "row 1 holds what JSON cannot"),
        (lambda own: {"a": {"data": [{"n": 1}, {"m": 2}], "columns": ["n"]}}, "row 1: it has no field 'n'"),
        (lambda own: pandas.DataFrame({"n": [1, "a", datetime.date.min]}), "to_dict"),
        (lambda own: {"a": {"data": own, "tokenizer": 3}}, "found a int"),
    ],
)
def test_what_cannot_be_served_is_refused_with_the_remedy(sources, cause):
    with pytest.raises(headrace.HeadraceError, match=cause):
        len(headrace.Loader({"sources": sources(KINDS["dataset"]())} | BATCH))


def test_a_server_refuses_objects_with_the_remedy(server):
    job = headrace.Job(sources=ROWS, **BATCH)
    with pytest.raises(headrace.JobError, match=r"sources\.train\.data .* `to_parquet`"):
        headrace.Loader(job, server=server.address)
    from headrace_proto.v1 import headrace_pb2 as pb
    from headrace_server.cli.queries import ask_server

    with pytest.raises(headrace.JobError, match="a server cannot read"):
        ask_server(server.address, None, pb.InspectRequest(question="plan", job=job.to_json()))


def test_a_function_transforms_the_rows_and_is_never_served_stale(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"n": 1}, {"n": 2}])
    factors = [2]

    def scaled(batch):
        return pa.table({"n": batch["n"].to_numpy() * factors[0]})

    assert served({"path": path, "transform": scaled}) == [{"n": 2}, {"n": 4}]
    factors[0] = 3
    assert served({"path": path, "transform": scaled}) == [{"n": 3}, {"n": 6}]
    with pytest.raises(headrace.DataError, match="the transform '<lambda>' raised KeyError"):
        served({"path": path, "transform": lambda batch: batch["absent"]})


@pytest.mark.slow
@pytest.mark.parametrize("name", [GPT2, BERT, SMOL])
def test_a_tokenizer_brings_its_added_tokens_and_its_template(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.add_special_tokens({"pad_token": "<padding>", "eos_token": "<stop>"})
    tokenizer.add_tokens(["millrace"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    tokenizer(["a", "b c"], padding=True, truncation=True, max_length=4)  # it leaves these settings behind
    texts = [f"{own} millrace  7" for own in sentences(20)]
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": own}] for own in texts]
    columns = {"input_ids": {"text": "text"}, "chat_input_ids": {"chat": "chat", "train_on": "all"}}
    source = {"data": [{"text": a, "chat": b} for a, b in zip(texts, chats)], "tokenizer": tokenizer}
    job = {"sources": {"a": source | {"columns": columns}}, "loss": "rows", "batch": {"max_rows": 20}}
    batch = headrace.Loader(job).step(0)[0]
    rows = [own for _, own in sorted(rows_in(batch).items())]
    assert [row["input_ids"] for row in rows] == tokenizer(texts).input_ids
    assert [row["chat_input_ids"] for row in rows] == tokenizer.apply_chat_template(chats)["input_ids"]
    assert set(batch["input_ids"][~batch.mask("input_ids")].tolist()) == {tokenizer.pad_token_id}

    bare = served(source | {"tokenizer": tokenizer.backend_tokenizer, "columns": {"input_ids": {"text": "text"}}})
    assert [row["input_ids"] for row in bare] == tokenizer(texts).input_ids


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_class_label_is_read_by_its_names(tmp_path, is_saved):
    rows = datasets.Dataset.from_dict({"label": [0, 1, 1, 2], "tags": [[0], [1, 0], [1], [0]]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["pos", "neg", "mixed"]))
    rows = rows.cast_column("tags", datasets.Sequence(datasets.ClassLabel(names=["O", "B"])))
    rows.to_parquet(path := tmp_path / "a.parquet")

    def read(column, **keys):
        source = ({"path": path} if is_saved else {"data": rows}) | {"columns": {"labels": column}} | keys
        with headrace.Loader({"sources": {"a": source}, "loss": "rows", "batch": {"max_rows": 9}}) as loader:
            batch = next(iter(loader))[0]
        return batch["labels"][batch.row_ids.argsort()].tolist()

    by_name = {"from": "label", "classes": ["neg", "pos", "mixed"]}
    assert read(by_name) == [1, 0, 0, 2] and read({"from": "tags", "classes": ["B", "O"]})[1] == [0, 1]
    assert read({"from": "label"}, where={"label": {"not": "neg"}}) == [0, 2]
    assert read({"from": "label"}, where={"label": {"min": 1}}) == [1, 1, 2]
    for column, where, cause in [
        (by_name | {"classes": ["neg", "pos"]}, None, "is a `ClassLabel` that holds 'mixed'"),
        (by_name, {"label": "good"}, "has the classes 'pos', 'neg', 'mixed', and not 'good'"),
        (by_name, {"label": {"min": "neg"}}, "by alphabet"),
    ]:
        with pytest.raises(headrace.DataError, match=cause):
            read(column, where=where)


def test_a_table_whose_array_changes_never_reaches_the_cache():
    def job_over(values):
        return headrace.Job(sources=pa.table({"n": values}), batch={"max_rows": 9})

    job = job_over(values := np.arange(4))
    values += 10
    with pytest.raises(headrace.DataError, match="have changed since the job was made"):
        len(headrace.Loader(job))
    with headrace.Loader(job_over(np.arange(4))) as loader:
        assert sorted(next(iter(loader))[0]["n"].tolist()) == [0, 1, 2, 3]


def test_values_from_numpy_and_pandas_mean_what_they_print():
    whens = [pandas.Timestamp("2024-05-01"), pandas.NaT, np.datetime64("2024-05-02T00:00:00.000000000"), pandas.NA]
    rows = [{"n": n, "score": np.float32(0.7), "when": when} for n, when in enumerate(whens)]
    source = {"data": rows, "columns": ["n"], "where": {"score": {"min": 0.7}, "when": {"min": "2024-01-01"}}}
    with headrace.Loader({"sources": {"a": source}, "batch": {"max_rows": 9}}) as loader:
        assert sorted(next(iter(loader))[0]["n"].tolist()) == [0, 2]
