"""Installs Headrace as users do, in fresh environments outside the checkout. `make installs` runs this.

It needs a package index and takes minutes, so `make test` leaves it out. It checks the last commit.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.data import random_lengths, write_tokens
from tests.support.servers import Server

pytestmark = pytest.mark.timeout(1800)

REPOSITORY = Path(__file__).parents[2]
# The oldest that pyproject.toml declares. Trainers' environments often pin old versions of these.
OLDEST = ["grpcio==1.62.0", "protobuf==3.20.3", "numpy==1.26.0", "pyarrow==18.0.0", "pydantic==2.7.0"]
TRAINER = """
import sys, headrace
with headrace.Loader({"sources": sys.argv[1], "batch": {"max_tokens": 512}}, server=sys.argv[2] or None) as loader:
    print(sum(int(batch["attention_mask"].sum()) for step in loader for batch in step))
"""


def run(*command, cwd):
    done = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment(folder, *requirements):
    run(os.environ.get("PYTHON", sys.executable), "-m", "venv", folder, cwd=folder.parent)
    run(folder / "bin/pip", "install", *requirements, cwd=folder)
    return folder / "bin"


def packages(programs):
    return {
        line.partition("==")[0].lower() for line in run(programs / "pip", "list", "--format=freeze", cwd="/").split()
    }


def test_a_server_from_git_feeds_a_trainer_from_a_wheel_with_the_oldest_libraries(tmp_path):
    run("git", "clone", REPOSITORY, tmp_path / "clone", cwd=tmp_path)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", tmp_path / "clone", cwd=tmp_path)
    (wheel,) = tmp_path.glob("headrace-*.whl")
    serving = environment(tmp_path / "server", f"headrace[server,text] @ git+file://localhost{tmp_path / 'clone'}")
    training = environment(tmp_path / "trainer", f"{wheel}[torch]", "torch==2.13.0", *OLDEST)
    assert "torch" not in packages(serving) and "ray" not in packages(training)

    lengths = random_lengths(500)
    path = write_tokens(tmp_path / "rows.parquet", lengths)
    with Server(tmp_path / "run", "--data-root", tmp_path, command=[serving / "headrace"]) as server:
        assert "Headrace" in server.get("/")
        for address in server.address, "":
            assert int(run(training / "python", "-c", TRAINER, path, address, cwd=tmp_path)) == sum(lengths)
    (tmp_path / "job.yaml").write_text("{sources: rows.parquet, batch: {max_rows: 100}}")
    assert '"steps": 5' in run(training / "headrace", "plan", "job.yaml", "--json", cwd=tmp_path)
    refusal = subprocess.run([training / "headrace", "serve"], capture_output=True, text=True)
    assert refusal.returncode == 1 and "with its extra `server`" in refusal.stderr
