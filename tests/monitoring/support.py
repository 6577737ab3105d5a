"""What the tests of monitoring share."""

import contextlib
import json
import shutil
import subprocess
import threading
import time
from pathlib import Path

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

import headrace
from headrace_server.cli.main import headrace as command

ROOT = Path(__file__).parents[2]
DASHBOARD = ROOT / "deploy/grafana/dashboards/headrace.json"
# Markup for a browser, for rich, for a terminal and for Prometheus.
HOSTILE = '</script><img src=x onerror="document.title=1">[bold red]\x1b[2J"\\\n{}'


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed; Debian has it")


def samples_in(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def values(text, name, by, **labels):
    """One metric's values, by one of its labels."""
    return {
        sample.labels.get(by): sample.value
        for sample in samples_in(text)
        if sample.name == f"headrace_{name}" and labels.items() <= sample.labels.items()
    }


def value(text, name, **labels):
    return values(text, name, "run", **labels).get(labels.get("run"))


def assert_alerts(scrape, folder, expected, but="none"):
    """Has promtool check which alerts fire, as (name, run, rank), if a server gives this scrape for an hour."""

    def series(name, labels):
        return name + "{" + ", ".join(f"{key}={json.dumps(text)}" for key, text in labels.items() if text) + "}"

    inputs = [{"series": series(own.name, own.labels), "values": f"{own.value}x60"} for own in samples_in(scrape)]
    wanted = [{"alertname": f"Headrace{name}", "run": run, "rank": rank} for name, run, rank in expected]
    case = {
        "expr": f'group by (alertname, run, rank) (ALERTS{{alertstate="firing", alertname!~".*{but}"}})',
        "eval_time": "1h",
        "exp_samples": [{"labels": series("", labels), "value": 1} for labels in wanted],
    }
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [case]}]
    rules = [str(ROOT / "deploy/prometheus/alerts.yml")]
    (file := folder / "alerts.test.yml").write_text(json.dumps({"rule_files": rules, "tests": tests}))
    result = subprocess.run(["promtool", "test", "rules", file], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def run_command(*arguments):
    """Its output. What it refuses is raised."""
    result = CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def ask(*arguments):
    return json.loads(run_command(*arguments, "--json"), parse_constant=pytest.fail)


def saved(folder, job):
    (path := folder / "job.yaml").write_text(json.dumps(job))
    return path


def served(job, ranks, eval_name=None):
    """Each rank's steps, as loaders in the process hand them out."""
    by_rank = []
    for rank in range(ranks):
        with headrace.Loader(job, rank=rank, world_size=ranks) as loader:
            by_rank.append(list(loader.eval(eval_name) if eval_name else loader))
    return by_rank


class Training(contextlib.AbstractContextManager):
    """A loader on a thread for each rank. Each calls `between(rank, step)` after every step, until it is stopped."""

    def __init__(self, job, server, ranks, between=lambda rank, step: time.sleep(0.02), **options):
        self.loaders = [
            headrace.Loader(job, server=server.address, rank=at, world_size=ranks, **options) for at in range(ranks)
        ]
        self._between, self._stopping, self._errors = between, threading.Event(), []
        self._threads = [threading.Thread(target=self._train, args=[rank], daemon=True) for rank in range(ranks)]
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join(60)
        assert not self._errors

    def _train(self, rank):
        try:
            with self.loaders[rank] as loader:
                for step in loader:
                    self._between(rank, step)
                    if self._stopping.is_set():
                        break
        except Exception as error:
            self._errors.append(error)
