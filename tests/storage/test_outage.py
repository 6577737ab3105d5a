"""A server whose cache in S3 does not answer."""

import pytest

from tests.support.faults import await_feeders
from tests.support.servers import Server, wait_until

pytestmark = pytest.mark.slow


def test_it_still_watches_its_feeders_and_stops_when_told(url, relay, tmp_path):
    with Server(tmp_path, "--cache", url, "--feeders", 2, env=relay.variables) as server:
        feeders = await_feeders(server, 2)
        relay.fault = lambda method, path: "drop"
        for count, feeder in enumerate(feeders, 1):  # by the second, the first one's successor is waiting for S3
            feeder.kill()
            wait_until(lambda count=count: server.log.count(" ended: ") == count, 40)
        server.process.terminate()
        assert server.process.wait(60) == 0
