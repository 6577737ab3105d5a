"""The dashboard, the alerts and their documents agree with their tools, and with the metrics that exist."""

import json
import re
import runpy
import subprocess

import pytest
import yaml

from headrace_server.core.findings import OF_JOBS, OF_PLANS, OF_SERVERS
from headrace_server.monitoring.metrics import exposition
from headrace_server.monitoring.monitor import Monitor
from headrace_server.storage.cache import Cache
from tests.monitoring.support import DASHBOARD, ROOT, needs

ALERTS = ROOT / "deploy/prometheus/alerts.yml"
RULES = [rule for group in yaml.safe_load(ALERTS.read_text())["groups"] for rule in group["rules"]]


@pytest.fixture
def metrics():
    return set(re.findall(r"# TYPE (headrace_\w+)", exposition(Monitor(Cache(), sample_seconds=None))))


def named_in(path):
    return {name.removesuffix("_bucket") for name in re.findall(r"\bheadrace_[a-z0-9_]+", path.read_text())}


@needs("promtool")
@pytest.mark.parametrize("arguments", ["check rules --lint-fatal alerts.yml", "test rules alerts.test.yml"])
@pytest.mark.slow
def test_promtool_passes_the_rules(arguments):
    result = subprocess.run(["promtool", *arguments.split()], cwd=ALERTS.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_is_tested_both_silent_and_firing():
    tests = yaml.safe_load(ALERTS.with_name("alerts.test.yml").read_text())["tests"]
    cases = {(case["alertname"], bool(case["exp_alerts"])) for test in tests for case in test["alert_rule_test"]}
    assert cases == {(rule["alert"], firing) for rule in RULES for firing in (False, True)}


def test_each_alert_has_its_entry_in_the_runbook():
    assert re.findall(r"^## (Headrace\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M) == [
        r["alert"] for r in RULES
    ]
    assert all(rule["annotations"]["runbook"] == f"docs/runbook.md#{rule['alert'].lower()}" for rule in RULES)


def test_each_finding_but_a_refusal_has_an_alert_and_all_are_documented():
    alerted = {kind for rule in RULES for own in re.findall(r'kind=~?"(.*?)"', rule["expr"]) for kind in own.split("|")}
    assert alerted == {*OF_JOBS, *OF_SERVERS} - {"refused"}
    for page, kinds in ("monitoring.md", OF_JOBS | OF_SERVERS), ("inspecting.md", OF_PLANS):
        rows = re.findall(r"^\| `(\w+)` \| (critical|warning|info) \|", (ROOT / "docs" / page).read_text(), re.M)
        assert dict(rows) == kinds


def test_only_metrics_that_exist_are_used_and_all_are_documented(metrics):
    assert named_in(ALERTS) | named_in(DASHBOARD) <= metrics
    assert named_in(ROOT / "docs/runbook.md") <= metrics == named_in(ROOT / "docs/monitoring.md")


def test_the_dashboard_is_what_grafanas_sdk_builds_and_reads_back():
    pytest.importorskip("grafana_foundation_sdk")
    from grafana_foundation_sdk.cog.encoder import JSONEncoder
    from grafana_foundation_sdk.cog.plugins import register_default_plugins
    from grafana_foundation_sdk.models.dashboard import Dashboard

    committed = json.loads(DASHBOARD.read_text())
    assert committed == runpy.run_path(ROOT / "deploy/grafana/dashboard.py")["build"](), "run dashboard.py again"
    register_default_plugins()

    def read_back(board):
        return json.loads(JSONEncoder().encode(Dashboard.from_json(board)))

    assert read_back(committed) == committed
    committed["panels"][1]["options"]["notInTheSchema"] = 1
    assert read_back(committed) != committed


def test_the_top_row_asks_the_four_questions():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    assert [panel["title"] for panel in panels if panel["gridPos"]["y"] == 1] == [
        "Are trainers starved?",
        "How much compute is padding?",
        "Is a rank behind?",
        "Is the mixture right?",
    ]
