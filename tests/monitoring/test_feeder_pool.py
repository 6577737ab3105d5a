"""The pool's heartbeats on a clock that the test moves. Ray runs in a process of its own, as it sets variables."""

import subprocess
import sys

import psutil
import pytest

from headrace_server.cluster.private import private_ray
from headrace_server.core.counters import Counts
from headrace_server.core.settings import Settings
from headrace_server.ingest.files import Roots
from headrace_server.monitoring.feeder_stats import FeederStats
from headrace_server.storage.cache import Cache
from tests.monitoring.support import ROOT
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow


def freeze_a_feeder():
    from headrace_server.cluster.feeder_actor import FeederSettings
    from headrace_server.cluster.feeders import FeederPool, Timing
    from headrace_server.cluster.nodes import NodeCheck

    now, timing = [0], Timing(lambda: now[0], replace_seconds=10_000, start_seconds=10**9)
    settings = FeederSettings(NodeCheck.of(Cache()), Settings().listening(), [0], 2**20, Roots())
    stats = FeederStats(Counts(), timing.clock)
    pool = FeederPool(settings, "127.0.0.1", 1, stats, timing)
    pool.start([])
    frozen = stats.statuses()[1]
    assert pool.addresses == [frozen["address"]]
    psutil.Process(frozen["pid"]).suspend()

    def is_unlisted_a_second_later():
        now[0] += 1
        return not pool.addresses

    wait_until(is_unlisted_a_second_later)
    assert stats.endings()["silent"] == 0
    now[0] += timing.replace_seconds
    wait_until(lambda: pool.addresses, 120)
    assert (stats.endings()["silent"], [each["name"] for each in stats.statuses()]) == (1, ["server", "feeder-1"])
    pool.drain(0)


def test_a_frozen_feeder_is_unlisted_first_and_replaced_later():
    subprocess.run([sys.executable, "-m", "tests.monitoring.test_feeder_pool"], cwd=ROOT, check=True)


if __name__ == "__main__":
    with private_ray():
        freeze_a_feeder()
