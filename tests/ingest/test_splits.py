"""Held-out files are not trained on in silence, and the warning's `path` leaves them out."""

import os
import re

import pytest

from headrace.job import Source
from headrace_server.ingest.files import Roots
from headrace_server.ingest.listing import list_source
from headrace_server.storage.cache import Cache
from tests.ingest.support import column, job_of, warnings_of, write, write_jsonl, write_parquet


def listing_of(path, training=True):
    return list_source(Source(path=path, format="text"), Roots(), Cache(), training=training)


def filled(folder, names):
    for name in names.split():
        write(folder / name, "x")
    return folder


def advised(message):
    return re.search(r"write `path: (.*?)`", message)[1]


@pytest.mark.parametrize("pattern", ["", "**/*.*"])
@pytest.mark.parametrize(
    ("kept", "others", "glob"),
    [
        ("data/train-00000-of-00002.pq data/train-00001-of-00002.pq", "data/test-00000-of-00001.pq", "data/train-*.pq"),
        ("train-00000-of-00001.pq", "validation-00000-of-00001.pq", "train-*.pq"),
        ("train.jsonl", "valid.jsonl test.jsonl", "train.jsonl"),
        ("train/a.txt train/b/test.txt", "test/a.txt", "train"),
        ("x_train.csv y_train.csv", "x_val.csv", "*train*.csv"),
        ("TRAIN.csv", "Dev.csv", "TRAIN.csv"),
        ("TrainData.csv", "EvalData.csv", "TrainData.csv"),
        ("de/train/0.txt en/train/0.txt", "de/test/0.txt en/test/0.txt", "*/train"),
        ("dev-chat-train.txt", "dev-chat-test.txt", "dev-chat-train.txt"),
        ("train.de train.en", "dev.de dev.en", "train.*"),
        ("part1.txt part2.txt", "test.txt", "part*.txt"),
    ],
)
def test_splits_in_one_folder_are_noted_with_the_glob_for_training(kept, others, glob, pattern, tmp_path):
    folder = filled(tmp_path / "set", f"{kept} {others}")
    (note,) = listing_of(folder / pattern).notes
    assert others.split()[0].removeprefix("data/") in note and "all are trained on" in note
    assert advised(note) == f"{folder}/{glob}"
    listing = listing_of(advised(note))
    assert [file.name for file in listing.files] == [f"{folder}/{name}" for name in kept.split()]
    assert not listing.notes or "b/test" in kept


@pytest.mark.parametrize(
    "names",
    [
        "train.jsonl latest.jsonl",
        "train/a.txt contest/a.txt",
        "train-00000-of-00002.pq train-00001-of-00002.pq extra.pq",
        "constraints.txt devices.txt interval.txt values.txt attest.txt",
        "blood_test.txt x_ray.txt",
        "test/a.txt test/b.txt",
        "eval_train_1.txt eval_train_2.txt",
    ],
)
def test_other_names_raise_no_alarm(names, tmp_path):
    assert not listing_of(filled(tmp_path / "test" / "dev", names)).notes


def test_splits_that_are_listed_one_by_one_are_meant(tmp_path):
    filled(tmp_path, "train.txt test.txt train/0.txt train/1.txt val/0.txt")
    assert not listing_of([tmp_path / name for name in ("train.txt", "test.txt", "train", "val/*")]).notes


def test_a_folder_as_on_the_hub_warns_as_a_source_and_as_an_evaluation_set(tmp_path):
    for split, numbers in {"train": [1, 2], "test": [3]}.items():
        write_parquet(tmp_path / "set" / "data" / f"{split}-00000-of-00001.parquet", {"n": numbers})
    assert column("n", advised(warnings_of(job_of(tmp_path / "set")))) == [1, 2]
    told = warnings_of(job_of(write_jsonl(tmp_path / "a.jsonl", [{"n": 0}])) | {"eval": {"held": tmp_path / "set"}})
    assert "evaluated together" in told and column("n", advised(told)) == [3]


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_a_source_that_holds_an_evaluation_file_warns(link, tmp_path):
    for n, name in enumerate(["part1", "part2", "spare"]):
        held = write_jsonl(tmp_path / "set" / f"{name}.jsonl", [{"n": n}])
        os.utime(held, (0, 0))
    if link:
        link(held, held := tmp_path / "held.jsonl")
    told = warnings_of(job_of(tmp_path / "set") | {"eval": {"held": held}})
    assert "spare.jsonl is trained on, and is also in the evaluation set 'held'" in told
    assert column("n", advised(told)) == [0, 1]
    assert not warnings_of(job_of(advised(told)) | {"eval": {"held": held}})
