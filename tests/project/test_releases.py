"""The first release, taken from git, works with this one: as its client, as its server, and on the same cache."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.project import trainer
from tests.project.trainer import train
from tests.support.byte_tokens import text_source
from tests.support.data import random_lengths, write_tokens
from tests.support.servers import Server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")]

COMMIT = "be641c2"
PACKAGES = "client", "server", "protos"
SAVE_AT = 5


class Release:
    def __init__(self, folder):
        self.folder = folder
        self.env = {"PYTHONPATH": os.pathsep.join(str(folder / name) for name in PACKAGES)}

    def train(self, calls, cache):
        """Makes these calls of `train` in one child process, and gives their results by the same names."""
        done = subprocess.run(
            [sys.executable, trainer.__file__],
            input=json.dumps(list(calls.values())).encode(),
            stdout=subprocess.PIPE,
            env=os.environ | self.env | {"HEADRACE_CACHE": str(cache)},
            check=True,
        )
        answer = json.loads(done.stdout)
        assert Path(answer["client"]).is_relative_to(self.folder)
        return dict(zip(calls, answer["results"]))


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    try:
        archive = subprocess.run(
            ["git", "archive", COMMIT, *PACKAGES], cwd=Path(__file__).parents[2], capture_output=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has commit {COMMIT}")
    folder = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return Release(folder)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(scope="module")
def job(data):
    web = write_tokens(data / "web.parquet", random_lengths(200), title=[f"page {row}" for row in range(200)])
    rated = write_tokens(data / "rated.parquet", random_lengths(41, seed=1), score=[row / 8 for row in range(41)])
    text = text_source(data, [{"text": "grain " * (1 + row % 7)} for row in range(50)], {"input_ids": {"text": "text"}})
    return {
        "seed": 3,
        "ranks": 2,
        "epochs": 2,
        "accumulate": 2,
        "loss": "causal",
        "batch": {"max_tokens": 256},
        "lr": {"schedule": "cosine", "warmup_steps": 2},
        "sources": {
            "web": {"path": web, "max_length": 40, "too_long": "split"},
            "rated": {"path": rated, "loss": "rows", "batch": {"max_rows": 4}},
            "text": text | {"batch": {"layout": "packed"}},
        },
        "eval": {"held": {"path": write_tokens(data / "held.parquet", random_lengths(25, seed=2))}},
    }


@pytest.fixture(scope="module")
def first_server(release, data, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("first-server"), "--data-root", data, env=release.env) as running:
        yield running


def calls_of(job, data, **options):
    """Both ranks of the run, a rank of another world, and a request for each kind of refusal."""
    options |= {"job": job, "rank": 0, "world_size": 2}
    missing = {"sources": {"web": {"path": str(data / "missing.parquet")}}}
    unknown_column = {"sources": {"web": job["sources"]["web"] | {"length": "nothing"}}}
    return {
        "rank 0": options | {"save_at": SAVE_AT},
        "rank 1": options | {"rank": 1},
        "another world": options | {"rank": 2, "world_size": 3},
        "DataError": options | {"job": job | missing},
        "JobError": options | {"job": job | unknown_column},
    }


def resumes_of(job, state, **options):
    options |= {"job": job, "rank": 0, "world_size": 2, "state": state}
    return {"resumed": options, "StateError": options | {"job": job | {"seed": 4}}}


def train_today(calls):
    return {name: train(**call) for name, call in calls.items()}


def check_agreement(found, expected):
    assert found.keys() == expected.keys()
    for name, result in found.items():
        if name.endswith("Error"):
            assert result.get("error") == expected[name].get("error") == name
        else:
            assert "error" not in result, result
            assert result["steps"] == expected[name]["steps"] != []
            assert result["eval"] == expected[name]["eval"] and result["eval"]["held"]
    assert found["resumed"]["steps"] == found["rank 0"]["steps"][SAVE_AT:]


def test_the_first_client_works_with_this_server(release, server, job, data, tmp_path):
    expected = train_today(calls_of(job, data))
    state = expected["rank 0"]["state"]
    expected |= train_today(resumes_of(job, state))
    calls = calls_of(job, data, server=server.address) | resumes_of(job, state, server=server.address)
    found = release.train(calls, tmp_path)
    check_agreement(found, expected)
    assert found["rank 0"]["state"] == state


def test_this_client_works_with_the_first_server(release, first_server, job, data, tmp_path):
    found = train_today(calls_of(job, data, server=first_server.address))
    state = found["rank 0"]["state"]
    found |= train_today(resumes_of(job, state, server=first_server.address))
    expected = release.train(calls_of(job, data) | resumes_of(job, state), tmp_path)
    check_agreement(found, expected)
    assert expected["rank 0"]["state"] == state
    assert "reader" not in json.loads(state["identity"])  # so it was the first release that answered


def test_a_state_of_either_release_resumes_in_the_other(release, job, tmp_path):
    call = {"job": job, "rank": 1, "world_size": 2}
    today = train(**call, save_at=SAVE_AT)
    first = release.train({"saved": call | {"save_at": SAVE_AT}, "resumed": call | {"state": today["state"]}}, tmp_path)
    rest = today["steps"][SAVE_AT:]
    assert train(**call, state=first["saved"]["state"]).get("steps") == rest != []
    assert first["resumed"].get("steps") == rest, first["resumed"]


def test_a_cache_of_the_first_release_gives_the_same_batches_from_its_own_plans(release, job, tmp_path, cache_folder):
    # A plan is kept from 8,192 rows on, and a file is split from 8 MiB on.
    rows = ({"input_ids": [1 + row % 99] * (2 + row % 9), "unused": "x" * 1000} for row in range(9000))
    (path := tmp_path / "large.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    large = {"path": str(path), "columns": ["input_ids"], "batch": {"max_tokens": 4096}}
    call = {"job": job | {"sources": job["sources"] | {"large": large}}, "rank": 0, "world_size": 2}

    def files(kind):
        """A file that is written again gets another inode, as it is moved into place."""
        return {path.name: (path.stat().st_ino, path.read_bytes()) for path in cache_folder.glob(f"v1/{kind}/*/*")}

    first = release.train({"run": call}, cache_folder)["run"]
    before = {kind: files(kind) for kind in ("plans", "splits", "vocabularies", "tokenizers", "blocks", "runs")}
    assert all(before.values())
    today = train(**call)
    assert (today["steps"], today["eval"]) == (first["steps"], first["eval"])
    assert files("plans") == before["plans"]
    for kind in "blocks", "tokenizers", "runs":
        assert files(kind).keys() == before[kind].keys()
