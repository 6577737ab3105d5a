"""Ray's memory monitor, set so low that it ends every task. Ray runs in a process of its own, as it sets variables."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from headrace.errors import UnavailableError
from headrace_server.cluster.private import private_ray
from headrace_server.storage.cache import Cache

ALWAYS_FULL = {"RAY_memory_usage_threshold": "0.0001", "RAY_min_memory_free_bytes": "-1"}


def submit_a_task():
    from headrace_server.cluster.nodes import NodeCheck
    from headrace_server.cluster.workers import RayWorkers

    with pytest.raises(UnavailableError, match="out of memory; give the nodes more"):
        RayWorkers(NodeCheck.of(Cache())).submit(time.sleep, 600).result(200)


def test_a_task_that_always_runs_out_of_memory_is_given_up():
    env = os.environ | ALWAYS_FULL | {"RAY_task_oom_retry_delay_base_ms": "1"}
    subprocess.run(
        [sys.executable, "-m", "tests.server.test_memory_kills"], cwd=Path(__file__).parents[2], env=env, check=True
    )


if __name__ == "__main__":
    with private_ray(num_cpus=1):
        submit_a_task()
