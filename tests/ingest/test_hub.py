"""`hf://`, against a local server that follows the hub's routes."""

import numpy as np
import pytest
import tokenizers

import headrace
from headrace_server.ingest.files import Roots
from tests.ingest.support import column, contents_of, job_of, refusal, warnings_of, write_jsonl, write_parquet
from tests.support.data import row_ids
from tests.support.hub import Hub
from tests.support.servers import Server

pytest.importorskip("huggingface_hub")

SET = "hf://datasets/org/name"


@pytest.fixture
def hub(monkeypatch):
    with Hub() as running:
        for name, value in running.variables.items():
            monkeypatch.setenv(name, value)
        yield running


@pytest.fixture
def files_of(tmp_path):
    def files_of(first):
        return {
            "README.md": b"# A set",
            ".gitattributes": b"*.parquet filter=lfs",
            "data/train-0.parquet": write_parquet(tmp_path / f"a{first}", {"n": [first, first + 1]}),
            "data/train-1.parquet": write_parquet(tmp_path / f"b{first}", {"n": [first + 2]}),
            "data/test.jsonl": write_jsonl(tmp_path / f"c{first}", [{"n": first + 3}]),
        }

    return files_of


def test_globs_folders_and_revisions_name_the_files(hub, files_of):
    commit = hub.commit("org/name", files_of(0))
    hub.commit("org/name", files_of(10), "v2")
    hub.commit("org/name", files_of(20), "refs/convert/parquet")
    assert column("n", f"{SET}/data/train-*.parquet") == column("n", f"{SET}@{commit}/**/train-*") == [0, 1, 2]
    assert column("n", f"{SET}@v2/data/test.jsonl") == [13]
    assert column("n", f"{SET}@refs/convert/parquet/data/train-1.parquet") == [22]
    assert "holds the splits train (train-0.parquet), test (test.jsonl)" in warnings_of(job_of(SET))


def test_a_revision_keeps_the_commit_of_its_first_open(hub, files_of, tmp_path, monkeypatch):
    first, job = hub.commit("org/name", files_of(0)), job_of(f"{SET}/data/train-*") | {"batch": {"max_rows": 1}}
    with headrace.Loader(job) as loader:
        state, expected = loader.state_dict(1), [step[0]["n"].item() for step in loader]
    latest, hub.sent = hub.commit("org/name", files_of(10)), 0
    assert f"stays at the commit {first}" in (told := warnings_of(job)) and f"org/name@{latest}" in told
    assert hub.sent == 0

    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "another cache"))
    with headrace.Loader(job, state=state) as resumed, pytest.warns(headrace.HeadraceWarning, match="moved on"):
        assert [step[0]["n"].item() for step in resumed] == expected[1:]
    assert column("n", f"{SET}/data/train-*") == [10, 11, 12]


def test_a_tokenizer_in_a_data_set_is_pinned_too(hub, tmp_path):
    def push(vocabulary):
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
        hub.commit("org/name", {"tokenizer.json": tokenizer.to_str().encode()})

    path, keys = write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}]), {"columns": {"input_ids": {"text": "text"}}}
    for number in 1, 2:
        push({"?": 0, "a": number})
        assert column("input_ids", path, tokenizer=f"{SET}/tokenizer.json", **keys) == [[1]]


def test_row_groups_that_a_filter_rules_out_are_not_fetched(hub, tmp_path):
    noise = np.random.default_rng(0).random(400_000)
    path = write_parquet(tmp_path / "a", {"n": np.arange(len(noise)), "x": noise}, row_group_size=20_000)
    hub.commit("org/name", {"a.parquet": path})
    contents = contents_of(SET, where={"n": {"min": 390_000}})
    assert sum(block.rows - block.broken for block in contents.blocks) == 10_000
    assert hub.sent < path.stat().st_size / 5


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("hf://datasets/org/absent/data", "check the name and the revision, and HF_TOKEN"),
        (f"{SET}@absent/data", "check the name and the revision"),
        (f"{SET}/data/valid-*", "no data file was found at"),
        (f"{SET}/absent/train-0.parquet", "no data file was found at"),
        ("hf://org/model/data.parquet", "write it as hf://datasets/org/name"),
        ("hf://datasets/org/*/data", "names no data set"),
    ],
)
def test_what_cannot_be_found_is_named(hub, files_of, path, cause):
    hub.commit("org/name", files_of(0))
    assert cause in refusal(path)


def test_a_wrong_token_is_not_shown(hub, files_of, monkeypatch):
    hub.commit("org/name", files_of(0))
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "HF_TOKEN" in (message := refusal(SET)) and "hf_wrong" not in message


def test_the_hub_is_not_asked_about_what_lies_outside_the_roots(hub, files_of):
    hub.commit("org/name", files_of(0))
    for root in "hf://datasets/org", SET, f"{SET}/data":
        assert contents_of(f"{SET}@main/data/train-*", roots=[root]).file_rows == [2, 1]
    hub.requests.clear()
    for root in "hf://datasets/or", "hf://datasets/org/nam", f"{SET}/docs":
        with pytest.raises(headrace.AccessError):
            contents_of(f"{SET}@main/data/train-*", roots=[root])
    assert hub.requests == []
    with pytest.raises(headrace.UsageError, match="admits every revision"):
        Roots([f"{SET}@main"])


@pytest.mark.slow
def test_a_server_reads_with_its_own_token(hub, files_of, tmp_path, monkeypatch):
    hub.commit("org/name", files_of(0))
    monkeypatch.delenv("HF_TOKEN")
    with (
        Server(tmp_path / "server", "--data-root", "hf://datasets/org", env=hub.variables) as server,
        headrace.Loader(job_of(f"{SET}/data/train-*"), server=server.address) as loader,
    ):
        assert sorted(row_ids(loader.step(0))) == [0, 1, 2]
