"""The operator's own code, installed as a real entry point."""

import importlib
import sys
import uuid

import pytest

from headrace_server.ingest import transforms
from tests.ingest.support import column, refusal, served, served_by_id, write, write_jsonl

CODE = """
import pyarrow as pa
import pyarrow.compute as pc

def spell(batch):
    return pa.table({"input_ids": [list(word.encode()) for word in batch["word"].to_pylist()], "n": batch["n"]})

def odd(batch):
    return batch.filter(pc.equal(pc.bit_wise_and(batch["n"], 1), 1))

def fail(batch):
    raise ValueError("no such codec")

def forget(batch):
    pass
"""
ROWS = [{"word": f"w{n}", "n": n, "unused": [n, "a"][n % 2]} for n in range(300)]


@pytest.fixture
def install(tmp_path, monkeypatch):
    site, module = tmp_path / "site", f"mill_{uuid.uuid4().hex}"

    def install(version):
        write(site / f"{module}.py", CODE)
        write(site / "mill.dist-info" / "METADATA", f"Name: mill\nVersion: {version}\n")
        points = "".join(f"{name} = {module}:{name}\n" for name in ("spell", "odd", "fail", "forget"))
        write(site / "mill.dist-info" / "entry_points.txt", f"[headrace.transforms]\n{points}")
        monkeypatch.syspath_prepend(site)

    install("1.0")
    yield install
    sys.modules.pop(module, None)


@pytest.fixture
def words(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", ROWS)


def test_a_transform_makes_columns_or_drops_rows(install, words, small_pieces):
    assert served(words, transform="spell") == [{"input_ids": list(r["word"].encode()), "n": r["n"]} for r in ROWS]
    assert column("n", words, transform="odd", columns=["n"]) == list(range(1, 300, 2))


def test_a_new_version_prepares_again_but_not_with_the_old_code(install, words, prepared_pieces):
    for _ in range(2):
        served(words, transform="spell")
    assert len(prepared_pieces) == 1
    install("1.1")
    assert "still runs as mill 1.0; restart" in refusal(words, transform="spell")
    importlib.reload(transforms)  # as a restart does
    served(words, transform="spell")
    assert len(prepared_pieces) == 2


def test_broken_rows_keep_their_place_around_a_transform(install, tmp_path):
    path = write(tmp_path / "b.jsonl", '{"word": "a", "n": 0}\n{broken\n{"word": "b", "n": 2}\n')
    rows = served_by_id(path, transform="spell", on_error="skip")
    assert rows == {0: {"input_ids": [97], "n": 0}, 2: {"input_ids": [98], "n": 2}}


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ({"transform": "os:getcwd"}, "no transform 'os:getcwd' is installed on the server, which has 'fail', 'forget'"),
        ({"transform": "fail", "on_error": "skip"}, "lines 1 to 300: the transform 'fail' raised ValueError: no such"),
        ({"transform": "forget"}, "returned NoneType"),
        ({"transform": "spell", "columns": ["word"]}, "the transform gave no column 'word', only 'input_ids', 'n'"),
    ],
)
def test_a_transform_that_cannot_work_is_explained(source, complaint, install, words):
    assert complaint in refusal(words, **source)
