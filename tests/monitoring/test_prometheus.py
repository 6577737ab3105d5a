"""A real Prometheus scrapes a real server, while trainers read from it and things go wrong."""

import contextlib
import json
import re
import string
import subprocess
import sys
import threading
import time
import urllib.parse
import urllib.request

import psutil
import pytest
import yaml

import headrace
from headrace._transport.tuning import Tuning
from tests.monitoring.support import DASHBOARD, HOSTILE, ROOT, Training, ask, needs, run_command, value, values
from tests.support.data import random_lengths, write_tokens
from tests.support.s3 import file_system, running_s3
from tests.support.servers import Server, wait_until
from tests.support.users import token_of, write_users

pytestmark = pytest.mark.slow

COUNTERS = {f"{name}_served_total": name for name in ("tokens", "rows", "batches", "dummies", "slots")} | {
    "served_bytes_total": "bytes",
    "reconnects_total": "reconnects",
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """One of their own, as these tests freeze and kill its feeders."""
    flags = "--data-root", tmp_path_factory.getbasetemp(), "--pause-seconds", 1
    with Server(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running


@pytest.fixture
def query(server, tmp_path):
    with scraping(server, tmp_path) as ask_prometheus:
        yield ask_prometheus


@contextlib.contextmanager
def scraping(server, tmp_path, **keys):
    scrape = {"job_name": "headrace", "static_configs": [{"targets": [f"127.0.0.1:{server.http_port}"]}]} | keys
    settings = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(ROOT / "deploy/prometheus/alerts.yml")],
        "scrape_configs": [scrape],
    }
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))
    direct, log = urllib.request.build_opener(urllib.request.ProxyHandler({})), tmp_path / "prometheus.log"

    def ask_prometheus(expression):
        body = urllib.parse.urlencode({"query": expression}).encode()
        with direct.open(f"http://{address}/api/v1/query", body, 30) as reply:
            return [(each["metric"], float(each["value"][1])) for each in json.load(reply)["data"]["result"]]

    with log.open("w") as output:
        process = subprocess.Popen(
            [
                "prometheus",
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                "--web.listen-address=127.0.0.1:0",
            ],
            cwd=tmp_path,
            stderr=output,
        )
    try:
        wait_until(lambda: "Server is ready" in log.read_text(), what="Prometheus's start")
        address = wait_until(lambda: re.search(r'Listening on" .*?address=(\S+)', log.read_text()))[1]
        yield ask_prometheus
    finally:
        process.kill()
        process.wait()


def job_of(folder, name, longest=60, **keys):
    path = write_tokens(folder / "rows.parquet", random_lengths(1500, longest))
    return {"name": name, "sources": path, "epochs": "endless", "batch": {"max_tokens": 512}} | keys


def filled_in(query, **variables):
    return string.Template(query).safe_substitute(variables, __rate_interval="1m")


def findings(server, name):
    jobs = ask("jobs", "--server", server.address)["jobs"]
    return [(each["kind"], each["rank"]) for job in jobs if job["name"] == name for each in job["findings"]]


def feeders_of(server):
    feeders = ask("jobs", "--server", server.address)["feeders"]
    return [psutil.Process(feeder["pid"]) for feeder in feeders if feeder["name"] != "server"]


@needs("prometheus")
def test_every_query_of_the_dashboard_has_data_and_the_counters_equal_what_trainers_received(server, query, tmp_path):
    tuning = Tuning(last_report_seconds=30)  # the last report must arrive, however busy the machine
    long = write_tokens(tmp_path / "long.parquet", random_lengths(300, 2000))
    sources = {"books": {"path": long, "weight": 3, "max_length": 1900, "too_long": "skip"}, HOSTILE: long}
    tiny = write_tokens(tmp_path / "tiny.parquet", [5])
    job = job_of(tmp_path, "loaded", sources=sources, mix="weighted", batch={"max_tokens": 65_536}, eval={"tiny": tiny})
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [(panel["title"], target["expr"]) for panel in panels for target in panel.get("targets", [])]

    def without_data():
        filled = [(title, filled_in(each, run="loaded", user=".*")) for title, each in queries]
        return [(title, each) for title, each in filled if not any(number == number for _, number in query(each))]

    def between(rank, step):
        time.sleep(0.02)
        if step.index == 3:
            list(training.loaders[rank].eval("tiny"))  # one row for two ranks, so one gets a dummy

    with Training(job, server, 2, between, _tuning=tuning) as training:
        wait_until(lambda: value(server.get("/metrics"), "sent_bytes_total"))
        wait_until(lambda: min(loader.position for loader in training.loaders) > 10)
        feeders_of(server)[0].kill()
        try:
            wait_until(lambda: not without_data(), 45)
        finally:
            assert len(queries) > 40 and without_data() == []
        wait_until(lambda: query('headrace_feeder_restarts_total{reason="died"} == 1'), what="the feeder's restart")
        checked = subprocess.run(["promtool", "check", "metrics"], input=server.get("/metrics").encode())
        assert checked.returncode == 0

    wait_until(lambda: query('headrace_trainers{run="loaded"} == 0'), what="the last scrape")
    stats = [loader.stats for loader in training.loaders]
    received = {metric: sum(getattr(each, name) for each in stats) for metric, name in COUNTERS.items()}
    assert {metric: query(f'headrace_{metric}{{run="loaded"}}')[0][1] for metric in COUNTERS} == received
    assert received["dummies_served_total"] == 1 and received["tokens_served_total"] > 10**6
    waited = query('headrace_wait_seconds_total{run="loaded"}')[0][1]
    assert waited == pytest.approx(sum(each.wait_seconds for each in stats))
    by_source = {labels["source"]: tokens for labels, tokens in query("headrace_source_tokens_served_total")}
    assert by_source["books"] + by_source[HOSTILE] == received["tokens_served_total"] - 5
    assert by_source["books"] / by_source[HOSTILE] == pytest.approx(3, rel=0.2)
    assert query('headrace_step{run="loaded"}')[0][1] == max(loader.position for loader in training.loaders)
    assert query("resets(headrace_sent_bytes_total[5m])")[0][1] == 0
    assert "monitoring failed" not in server.log


@needs("prometheus")
@needs("weed")
def test_the_dashboard_shows_scaling_the_local_cache_and_each_users_load(tmp_path):
    panels = {panel["title"]: panel.get("targets", []) for panel in json.loads(DASHBOARD.read_text())["panels"]}
    (tmp_path / "status-token").write_text("status")
    flags = ["--users", write_users(tmp_path / "users.yaml", ana=[tmp_path], bob=[tmp_path], cy=[tmp_path])]
    flags += ["--status-token-file", tmp_path / "status-token", "--feeders", "1:2", "--cache", "s3://headrace/cache"]
    flags += ["--local-cache", tmp_path / "local", "--local-cache-size", "50MB"]
    (tmp_path / "s3").mkdir()
    job = job_of(tmp_path, "alike")

    def shown(title, user=".*"):
        """For each of a panel's queries, its values by user."""
        answers = [query(filled_in(target["expr"], run=".*", user=user)) for target in panels[title]]
        return [{labels.get("user"): number for labels, number in answer} for answer in answers]

    def busy(title, user=".*"):
        return {name for name, number in shown(title, user)[0].items() if number > 0}

    with contextlib.ExitStack() as parts:
        variables = parts.enter_context(running_s3(tmp_path / "s3"))
        file_system(variables).create_dir("headrace")
        server = parts.enter_context(Server(tmp_path / "server", *flags, env=variables))
        query = parts.enter_context(scraping(server, tmp_path, authorization={"credentials": "status"}))
        wait_until(lambda: query("headrace_user_jobs"), what="the first scrape")
        with Training(job, server, 1, token=token_of("ana")), Training(job, server, 1, token=token_of("bob")):
            for title in "Bytes a second by user", "Feeders' threads by user", "Tokens a second":
                wait_until(lambda: busy(title) == {"ana", "bob"}, what=title)  # noqa: B023
                assert busy(title, "bob") == {"bob"}
            assert shown("Jobs, reads and tasks by user")[0] == {"ana": 1, "bob": 1, "cy": 0}
            assert all(1 <= each[None] <= 2 for each in shown("Feeders"))
            held, limit = (each[None] for each in shown("The fullest local cache"))
            assert 0 < held <= limit == 50_000_000
            assert busy("Where bytes come from") and busy("Requests and faults")
        assert "monitoring failed" not in server.log


def test_slowing_the_server_raises_the_waiting_metric(server, tmp_path):
    # A larger buffer could last until the frozen feeders are passed over.
    tuning = Tuning(usual_read_bytes=2**20)

    def metric(name):
        return max(values(server.get("/metrics"), name, "rank", run="starved").values(), default=0)

    wait_until(lambda: len(feeders_of(server)) == 2)
    with Training(job_of(tmp_path, "starved", 2000, batch={"max_tokens": 131_072}), server, 1, _tuning=tuning):
        wait_until(lambda: metric("active_seconds_total") > 1.5)
        before, share_before, feeders = metric("wait_seconds_total"), metric("rank_wait_ratio"), feeders_of(server)
        try:
            for feeder in feeders:
                feeder.suspend()
            wait_until(lambda: metric("rank_blocked_seconds") > 1.5, what="the trainer's being blocked")
            assert metric("wait_seconds_total") > before + 1
            assert metric("rank_wait_ratio") > max(share_before, 0.1)
            wait_until(lambda: ("starved", None) in findings(server, "starved"), 10)
        finally:
            for feeder in feeders:
                with contextlib.suppress(psutil.NoSuchProcess):  # it has been replaced
                    feeder.resume()
        wait_until(lambda: metric("rank_blocked_seconds") < 1, what="the trainer's recovery")


def test_slowing_one_rank_names_that_rank(server, tmp_path):
    with Training(job_of(tmp_path, "uneven"), server, 3, lambda rank, step: time.sleep(0.2 if rank == 1 else 0.02)):
        wait_until(lambda: ("behind", 1) in findings(server, "uneven"))
        wait_until(lambda: values(server.get("/metrics"), "rank_lag_steps", "rank", run="uneven")["1"] > 50)
        lags = values(server.get("/metrics"), "rank_lag_steps", "rank", run="uneven")
        assert max(lags, key=lags.get) == "1"
        assert re.search(r"uneven: Rank 1 \(127.0.0.1\) is \d+ steps", run_command("jobs", "--server", server.address))


def test_a_rank_that_holds_up_ranks_in_lockstep_is_named(server, tmp_path):
    all_reduce, saved = threading.Barrier(3), threading.Event()

    def between(rank, step):
        if step.index <= 20:
            all_reduce.wait(60)
        if step.index > 20 or (rank, step.index) == (2, 20):  # it saves a checkpoint, and they wait in the next step
            saved.wait(60)

    with Training(job_of(tmp_path, "lockstep"), server, 3, between):
        try:
            lags = {"0": 0, "1": 0, "2": 1}
            wait_until(lambda: values(server.get("/metrics"), "rank_lag_steps", "rank", run="lockstep") == lags)
            wait_until(lambda: ("stalled", 2) in findings(server, "lockstep"))
        finally:
            saved.set()


def test_a_job_that_is_refused_is_counted_and_shown_as_text(server, tmp_path):
    before = value(server.get("/metrics"), "refusals_total", reason="data")
    with (
        pytest.raises(headrace.HeadraceError),
        headrace.Loader(
            job_of(tmp_path, HOSTILE, sources=str(tmp_path / "absent.parquet")), server=server.address
        ) as loader,
    ):
        loader.step(0)
    assert value(server.get("/metrics"), "refusals_total", reason="data") == before + 1
    wait_until(lambda: value(server.get("/metrics"), "openings_total", outcome="failed"))
    shown = run_command("jobs", "--server", server.address)
    assert "absent.parquet" in shown and "[bold red]\\x1b[2J" in shown and "\x1b" not in shown


BROKEN_MONITOR = """
from headrace_server.cli.main import main
from headrace_server.monitoring.monitor import Monitor
from headrace_server.monitoring.feeder_stats import FeederStats

for kind in Monitor, FeederStats:
    for name in dir(kind):
        if not name.startswith("_"):
            setattr(kind, name, lambda *_, **__: 1 / 0)
main()
"""


def test_monitoring_that_fails_stops_no_batch(tmp_path):
    job = job_of(tmp_path, "unwatched", epochs=1)
    command = [sys.executable, "-c", BROKEN_MONITOR]
    with Server(tmp_path / "server", "--data-root", tmp_path, "--feeders", 1, command=command) as broken:
        with pytest.raises(OSError, match="500"):
            broken.get("/metrics")
        with headrace.Loader(job, server=broken.address) as loader:
            assert sum(step.rows for step in loader) == 1500
        assert "monitoring failed" in broken.log and broken.get("/readyz") == "ok\n"
