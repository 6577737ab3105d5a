"""Findings about real DDP runs, with a short limit on pauses. `benchmarks/findings.py` times them at the usual one."""

import json
import time
from collections import defaultdict

import pytest

from tests.monitoring import ddp
from tests.monitoring.support import assert_alerts, needs, run_command
from tests.support.servers import Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    """All runs go on side by side, until each has its finding and the healthy one has made every kind of pause."""
    folder, seen, deadline = tmp_path_factory.mktemp("ddp"), defaultdict(dict), time.monotonic() + 280
    with (
        Server(folder, "--feeders", 0, "--pause-seconds", 10) as server,
        ddp.running(server, folder, [*ddp.EXPECTED, ddp.HEALTHY], pause_seconds=4),
    ):
        while time.monotonic() < deadline:
            scrape, findings = server.get("/metrics"), json.loads(server.get("/status.json"))["findings"]
            for own in findings:
                seen[own["job"]][own["kind"], own["rank"]] = own["text"]
            has_all = all(f'kind="{kind}",rank="1",run="{name}"' in scrape for name, kind in ddp.EXPECTED.items())
            if has_all and len(ddp.events(folder, ddp.HEALTHY)) >= 3:
                return seen, scrape, run_command("jobs", "--server", server.address)
            time.sleep(0.5)
    pytest.fail(f"{dict(seen)}\n{(folder / 'trainers.log').read_text()}")


@pytest.mark.parametrize(("name", "kind"), ddp.EXPECTED.items())
def test_a_fault_gets_its_finding_and_no_other_rank_is_blamed(watched, name, kind):
    seen, _, terminal = watched
    assert (kind, 1) in seen[name] and {rank for _, rank in seen[name]} == {1}
    assert {own for own, _ in seen[name]} <= {kind, *["blocked"] * (kind == "starved")}
    assert f"[{kind}] {name}" in terminal


def test_a_crash_and_a_hang_name_their_step(watched):
    assert "raised FloatingPointError at step 9" in watched[0]["raises"]["crashed", 1]
    assert "at step 9." in watched[0]["hangs-in-a-step"]["stalled", 1]


def test_a_healthy_run_with_pauses_gets_no_finding(watched):
    assert watched[0][ddp.HEALTHY] == {}


@needs("promtool")
def test_the_alerts_agree(watched, tmp_path):
    alerts = {"crashed": "RankLost", "lost": "RankLost", "missing": "RankMissing", "stalled": "RunStalled"}
    alerts |= {"behind": "RankBehind", "starved": "RankStarved"}
    assert_alerts(
        watched[1], tmp_path, {(alerts[kind], name, "1") for name, kind in ddp.EXPECTED.items()}, but="Blocked"
    )
