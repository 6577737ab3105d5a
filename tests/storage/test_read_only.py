"""A cache that can only be read serves what it holds, and says why it cannot do more."""

import json
import subprocess
import sys

import pytest

import headrace
from headrace_server.runs.pruning import prune
from headrace_server.storage.cache import Cache
from tests.support.data import random_lengths, row_ids, write_tokens
from tests.support.servers import HEADRACE, Server

pytestmark = pytest.mark.slow

READER = """
import sys, headrace
with headrace.Loader(sys.argv[1], device="cpu") as loader:
    print([[row for batch in step for row in batch.row_ids.tolist()] for step in loader], flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def reader(cache_folder):
    """The start of a command line under which the cache is read-only."""
    probe = ["sh", "-c", '! touch "$0/probe"', str(cache_folder)]
    ways = [
        ["unshare", "-rm", "sh", "-c", 'mount --bind "$0" "$0" && mount -o remount,bind,ro "$0" && exec "$@"'],
        ["sh", "-c", 'chmod -R a-w "$0" && exec "$@"'],
        ["sh", "-c", 'chmod -R a-w "$0" && exec setpriv --bounding-set=-dac_override "$@"'],  # root obeys modes then
    ]
    for way in ways:
        command = [*way, str(cache_folder)]
        works = subprocess.run(["env", *command, *probe], capture_output=True, check=False).returncode == 0
        make_writable(cache_folder)
        if works:
            yield command
            make_writable(cache_folder)
            return
    pytest.skip("no folder can be made read-only here")


def make_writable(folder):
    subprocess.run(["chmod", "-R", "u+w", folder], check=True)


@pytest.fixture
def job(tmp_path):
    return {"sources": write_tokens(tmp_path / "rows.parquet", random_lengths(9000)), "batch": {"max_tokens": 8192}}


def saved(job, folder):
    (path := folder / "job.yaml").write_text(json.dumps(job))
    return str(path)


def rows_of(job, address=None):
    with headrace.Loader(job, server=address) as loader:
        return list(map(row_ids, loader))


def run(*command):
    return subprocess.run(command, input="", capture_output=True, text=True, check=False)


def test_a_warm_cache_serves_other_jobs_over_its_data(job, reader, tmp_path, monkeypatch):
    rows_of(job)
    other = saved(job | {"seed": 7, "batch": {"max_tokens": 4096}}, tmp_path)
    served, planned = run(*reader, sys.executable, "-c", READER, other), run(*reader, *HEADRACE, "plan", other)
    assert (served.returncode, planned.returncode) == (0, 0), served.stderr + planned.stderr
    monkeypatch.setenv("HEADRACE_CACHE", str(tmp_path / "own"))
    assert json.loads(served.stdout) == rows_of(other)


def test_a_reader_keeps_a_prune_from_the_run_that_the_owner_opened(job, reader, tmp_path, cache_folder):
    expected = rows_of(path := saved(job, tmp_path))
    command = [*reader, sys.executable, "-c", READER, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert json.loads(process.stdout.readline()) == expected
        make_writable(cache_folder)
        assert not prune(Cache()).removed
    assert prune(Cache()).removed


@pytest.mark.parametrize("holds_other_data", [False, True])
def test_a_cold_cache_is_refused_with_its_cause(job, reader, tmp_path, holds_other_data):
    if holds_other_data:
        rows_of(job | {"sources": write_tokens(tmp_path / "other.parquet", [5])})
    refused = run(*reader, *HEADRACE, "plan", saved(job, tmp_path))
    assert refused.returncode and "read-only for this user" in refused.stderr and "prune" not in refused.stderr


def test_damage_and_pruning_are_refused_with_their_cause(job, reader, tmp_path, cache_folder):
    rows_of(job)
    block = max(cache_folder.glob("*/blocks/*/*"), key=lambda path: path.stat().st_size)
    block.write_bytes(block.read_bytes()[::-1])
    assert "read-only, so the damaged block" in run(*reader, sys.executable, "-c", READER, saved(job, tmp_path)).stderr
    assert "read-only, so it cannot be pruned" in run(*reader, *HEADRACE, "cache", "prune").stderr


def test_a_server_serves_a_warm_cache(job, reader, tmp_path, cache_folder, monkeypatch):
    expected = rows_of(job)
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("HEADRACE_CACHE", str(tmp_path / "own"))
        reseeded = rows_of(job | {"seed": 7})
    server = Server(tmp_path / "server", "--data-root", tmp_path, "--feeders", 1, command=[*reader, *HEADRACE])
    server.cache = cache_folder
    with server:
        assert rows_of(job, server.address) == expected
        assert rows_of(job | {"seed": 7}, server.address) == reseeded
