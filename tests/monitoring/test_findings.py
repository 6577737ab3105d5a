"""Each finding about a job or the server, and the harmless cases that resemble it, on a clock of their own."""

import json
import math
import random
import subprocess
import sys
import types
from concurrent.futures import Future

import pytest

import headrace
from headrace.stats import StatsRecorder
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.cli import queries
from headrace_server.coordinator.registry import Lease
from headrace_server.core.counters import Counts
from headrace_server.core.tasks import TaskRunner
from headrace_server.core.users import User
from headrace_server.monitoring.metrics import exposition
from headrace_server.runs.requests import RunSpec
from tests.monitoring.support import ask, assert_alerts, needs, run_command, values
from tests.support.data import random_lengths, write_tokens
from tests.support.servers import wait_until


def told(simulated, **options):
    return [(own["job"], own["kind"], own["rank"]) for own in simulated.monitor.jobs(**options)["findings"]]


def test_a_crash_names_the_rank_that_went_first_and_leaves_no_time_left(simulated):
    simulated.train(trainers := simulated.world(2), 1)
    assert simulated.job()["seconds_left"] > 0
    simulated.report(trainers[1], 10, leaving=True, error="ValueError")
    (found,) = simulated.job()["findings"]
    assert found["text"].startswith("Rank 1 (10.0.0.1) raised ValueError at step 9, 0 s ago.")
    assert (found["severity"], simulated.job()["seconds_left"]) == ("critical", None)
    simulated.now += 1
    simulated.report(trainers[0], 10, leaving=True, error="RuntimeError")
    assert (simulated.job()["state"], simulated.findings()) == ("failed", [("crashed", 1)])


def test_a_crash_is_logged_and_ranks_that_do_not_report_get_no_figures(simulated, caplog, monkeypatch):
    run = simulated.open()
    trainers = [simulated.join(run, rank, 3) for rank in range(2)]
    simulated.train(trainers, 2)
    simulated.report(trainers[1], 10, leaving=True, error="ValueError")
    simulated.train(trainers[:1], 60)
    assert caplog.messages == ["job 'lm': rank 1 raised 'ValueError' at step 10"]
    monkeypatch.setattr(queries, "ask_server", lambda *_: simulated.monitor.jobs())
    lines = [" ".join(line.split()) for line in run_command("jobs").splitlines()]
    assert {"1 10.0.0.1 crashed 10 - - - 0", "2 - missing - - - - 0"} <= set(lines)


def test_the_time_before_the_first_batch_does_not_lower_the_rates(simulated):
    simulated.report_for(trainers := simulated.world(1), 30, lambda rank, now: 0)
    began = simulated.now
    simulated.train(trainers, 3, lambda rank, now: round(5 * (now - began)))
    assert simulated.job()["steps_per_second"] == pytest.approx(5)


@pytest.mark.parametrize("is_retry", [True, False])
def test_a_crash_stays_although_another_trainer_has_its_rank(simulated, is_retry):
    simulated.train(trainers := simulated.world(2), 2)
    other = None if is_retry else simulated.join(trainers[1].run, 1, 2)
    simulated.report(trainers[1], 10, leaving=True, error="ValueError")
    trainers[1] = other or simulated.join(trainers[1].run, 1, 2)
    for seconds, expected in (890, [("crashed", 1)]), (20, []):
        simulated.train(trainers, seconds)
        assert simulated.findings() == expected and simulated.job()["seconds_left"]


def test_a_rank_that_seems_to_close_is_named_if_the_others_then_fail(simulated):
    simulated.train(trainers := simulated.world(2), 2)
    simulated.report(trainers[1], 10, leaving=True)
    simulated.now += 1
    simulated.monitor.trainer_left(trainers[0])
    assert simulated.findings() == [("left", 1)]


def test_a_job_is_not_stalled_while_its_change_is_prepared(simulated):
    simulated.train(trainers := simulated.world(2), 60, lambda rank, now: min(now, 5))
    assert simulated.findings() == [("stalled", None)]
    simulated.monitor.opening_began(Lease(RunSpec(trainers[0].run.opened.run.job, 2), TaskRunner(), Future()))
    assert simulated.findings() == []


def test_a_hang_after_the_last_step_is_found(simulated):
    simulated.train(simulated.world(1), 1810, lambda rank, now: 5000)
    assert simulated.findings() == [("stalled", 0)]


def test_a_long_wait_for_the_first_step_is_reported(monkeypatch):
    recorder, clock = StatsRecorder(), [0]
    monkeypatch.setattr("headrace.stats.time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    with recorder.first_wait.running():
        assert [recorder.report(0).waiting_for for clock[0] in (20, 40)] == [0, 40]


def test_ranks_that_take_turns_at_starving_most_keep_one_name(simulated):
    def waited(rank, now):
        return (now / 2 + math.sin(now / 9 + rank)) * (rank in (5, 6, 7))

    simulated.train(trainers := simulated.world(8), 30, wait_seconds=waited)
    for _ in range(30):
        simulated.train(trainers, 2, wait_seconds=waited)
        assert simulated.findings() == [("starved", 5)]


def test_rows_that_begin_to_break_late_in_a_run_are_found_at_once(simulated):
    (trainer,) = simulated.world(1)
    for rows, broken, samples, expected in (10**7, 0, 150, []), (10**7 + 2000, 1000, 1, [("broken_rows", None)]):
        simulated.report(trainer, received=[pb.Received(source="train", batches=rows, rows=rows)], broken_rows=broken)
        for _ in range(samples):
            simulated.monitor.sample()
        assert simulated.findings() == expected


@pytest.mark.parametrize("is_training", [True, False])
def test_a_rank_that_closes_early_is_a_finding_only_while_another_trains_on(simulated, is_training):
    simulated.train(trainers := simulated.world(2), 2)
    simulated.report(trainers[1], 10, leaving=True)
    for seconds, expected in (15, []), (10, [("left", 1)] * is_training):
        (simulated.train if is_training else simulated.report_for)(trainers[:1], seconds, lambda rank, now: 10)
        assert simulated.findings() == expected


@pytest.mark.parametrize(("step", "seconds"), [(1, 20), (0, 225)])
def test_a_rank_that_never_connects_is_named_and_has_longer_before_the_first_step(simulated, step, seconds):
    first = simulated.join(simulated.open(), 0, 40)
    simulated.train([first], seconds - 2, lambda rank, now: step)
    assert simulated.findings() == []
    simulated.train([first], 4, lambda rank, now: step)
    assert (simulated.findings(), simulated.job()["missing_ranks"]) == ([("missing", 1)], 39)
    assert "38 more ranks" in simulated.job()["findings"][0]["text"]


@pytest.mark.parametrize(
    ("world", "collectives", "rank"), [(1, None, 0), (2, None, None), (2, [31, 30], 1), (2, [30, 30], None)]
)
def test_a_hang_within_a_step_is_laid_to_the_rank_with_the_fewest_collectives(simulated, world, collectives, rank):
    fields = {"collectives": lambda rank, now: pb.Collectives(begun=collectives[rank])} if collectives else {}
    trainers = simulated.world(world)
    for seconds, expected in (44, []), (6, [("stalled", rank)]):
        simulated.train(trainers, seconds, lambda rank, now: min(5 * now, 10), **fields)
        assert simulated.findings() == expected


def test_a_rank_that_hangs_while_the_others_go_on_alone_is_named(simulated):
    simulated.train(simulated.world(2), 55, lambda rank, now: min(5 * now, 10 if rank else math.inf))
    assert simulated.findings() == [("stalled", 1)]


@pytest.mark.parametrize(
    ("step_of", "fields"),
    [
        pytest.param(lambda rank, now: 1, {}, id="compiling"),
        pytest.param(lambda rank, now: 5000, {}, id="saving after the last step"),
        pytest.param(
            lambda rank, now: min(now, 5),
            {"received": lambda rank, now: [pb.Received(source="train", batches=int(now) if rank == 0 else 5)]},
            id="rank 0 evaluates",
        ),
        pytest.param(
            lambda rank, now: min(now, 5),
            {"collectives": lambda rank, now: pb.Collectives(begun=int(now))},
            id="validating together without the loader",
        ),
    ],
)
def test_a_long_pause_with_a_cause_is_no_hang(simulated, step_of, fields):
    simulated.train(simulated.world(2), 200, step_of, **fields)
    assert simulated.findings() == []


def test_a_job_may_pause_for_twice_as_long_as_it_has_before(simulated):
    trainers = simulated.world(2)
    for seconds, step, expected in (5, None, 0), (100, 30, 1), (190, 31, 0), (20, 31, 1):
        simulated.train(trainers, seconds, lambda rank, now, step=step: step or 5 * now)
        assert len(simulated.findings()) == expected


@pytest.mark.parametrize("steps_per_second", [0.1, 0.73, 1, 5, 50])
@pytest.mark.parametrize("apart", [0.7, 1, 30])
def test_ranks_at_one_speed_never_get_a_finding_however_far_apart(simulated, steps_per_second, apart):
    trainers = simulated.world(2)
    for _ in range(40):
        simulated.train(trainers, 2, lambda rank, now: steps_per_second * now + apart * (rank == 0))
        assert simulated.findings() == [] or (
            apart == 30 and simulated.now < 70
        )  # while the head start counts as speed


def lockstep(work, delay=lambda rank, now: 0):
    """Reports of ranks that each work for a time, and then wait in a collective for the slowest."""
    intervals, start = {0: [], 1: []}, 0.0
    for step in range(1, 2000):
        begun = [start + work(rank, step) for rank in intervals]
        for rank, own in intervals.items():
            own.append((step, own[-1][2] if own else 0, begun[rank]))
        start = max(begun)

    def collectives(rank, now):
        now, clock = now - delay(rank, now), 1000 * rank
        counts, starts, stops = zip(*[own for own in intervals[rank] if own[2] <= now][-32:] or [(1, 0, 0)])
        starts, stops = ([clock + own for own in times] for times in (starts, stops))
        return pb.Collectives(begun=counts[-1] + 1, clock=clock + now, counts=counts, starts=starts, stops=stops)

    return collectives


@pytest.mark.parametrize("seconds", [0.1, 1.37])
def test_a_rank_that_is_late_for_every_step_of_the_lockstep_is_named(simulated, seconds):
    simulated.train(simulated.world(2), 40, collectives=lockstep(lambda rank, step: seconds * (1 + rank)))
    assert simulated.findings() == [("behind", 1)]
    assert values(simulated.scrape(), "rank_late_ratio", "rank") == pytest.approx({"0": 0, "1": 0.5}, abs=0.01)


@pytest.mark.parametrize(
    ("work", "delay"),
    [
        pytest.param(lambda rank, step: 0.2 + 20 * (rank == 0 and step % 40 == 0), 0, id="checkpoints"),
        pytest.param(lambda rank, step: random.Random(2 * step + rank).uniform(0.15, 0.25), 0, id="uneven batches"),
        pytest.param(lambda rank, step: 0.2, 0.15, id="reports that are held up"),
    ],
)
def test_ranks_that_are_late_only_now_and_then_are_not(simulated, work, delay):
    trainers, collectives = simulated.world(2), lockstep(work, lambda rank, now: delay * rank * (now > 3))
    for _ in range(30):
        simulated.train(trainers, 2, collectives=collectives)
        assert simulated.findings() == []


@pytest.mark.parametrize("number", [math.nan, math.inf, -1e308, 0])
@pytest.mark.filterwarnings("error")
def test_intervals_of_nonsense_spoil_no_figure(simulated, number):
    own = pb.Collectives(begun=2**64 - 1, counts=range(900), starts=[number, 1] * 9, stops=[1e308, number] * 10)
    simulated.train(simulated.world(3), 2, collectives=lambda rank, now: own if rank else pb.Collectives(clock=number))
    json.dumps(simulated.monitor.jobs(), allow_nan=False)
    assert all(0 <= rank["late_share"] <= 1 for rank in simulated.job()["ranks"])


def test_one_wait_at_each_evaluation_is_not_starving(simulated):
    trainers = simulated.world(2)
    for _ in range(100):
        simulated.train(trainers, 2, wait_seconds=lambda rank, now: 3 * (now // 60))
        assert simulated.findings() == []


def test_the_time_left_holds_through_a_pause(simulated):
    simulated.train(trainers := simulated.world(1), 400)
    simulated.train(trainers, 40, lambda rank, now: 2000)
    assert simulated.job()["seconds_left"] == pytest.approx(3000 / 5, rel=0.2)


@pytest.mark.parametrize(
    ("stage", "most", "wanted", "evicted", "remedy"),
    [
        ("queue", None, 1, 0, "raise `--feeders`"),
        ("queue", 4, 1, 0, "adds feeders by itself"),
        ("queue", 4, 3, 0, "more are wanted than have started"),
        ("frame", 1, 1, 0, "raise the upper bound"),
        ("frame", None, 1, 10**9, "`--local-cache-size`"),
        ("send", None, 1, 0, "network"),
    ],
)
def test_the_remedy_for_starving_follows_the_feeders(simulated, stage, most, wanted, evicted, remedy):
    feeders, counts = simulated.monitor.feeders, Counts()
    feeders.most, feeders.wanted = most, wanted
    counts.observe("frame", 0.1)
    counts.observe(stage, 5)
    counts.add("local_cache_evicted_bytes", evicted)
    feeders.start("feeder-0", "node", ":1", 1)
    feeders.report("feeder-0", counts.snapshot())
    feeders.sample()
    simulated.train(simulated.world(2), 20, wait_seconds=lambda rank, now: now / 2)
    assert simulated.findings() == [("starved", None)] and remedy in simulated.job()["findings"][0]["remedy"]


def test_a_crash_and_refusals_stay_for_15_minutes_whatever_follows(simulated):
    crashing, small = simulated.open(name="crashes"), simulated.open(name="small")
    for _ in range(2):
        simulated.report(simulated.join(crashing), 10, leaving=True, error="ValueError")
    simulated.refuse("typo")
    for number in range(300):
        simulated.refuse("retried", "the same")
        simulated.refuse("changing", f"reason {number}")
        simulated.report(simulated.join(small), 5000, leaving=True)
    simulated.report(simulated.join(crashing), 5000, leaving=True)  # run again, and it goes well
    simulated.now += 890
    simulated.monitor.sample()
    counts = {own["job"]: own["count"] for own in simulated.monitor.jobs()["findings"]}
    assert counts == {"crashes": 2, "typo": 1, "retried": 300, "changing": 1}
    assert values(simulated.scrape(), "finding", "run") == {"crashes": 1}
    simulated.now += 20
    simulated.monitor.sample()
    assert told(simulated) == []


def test_a_server_that_stops_keeps_its_jobs_as_they_ran(simulated):
    simulated.train(trainers := simulated.world(2), 5)
    before = simulated.job()
    simulated.monitor.stop()
    for trainer in trainers:
        simulated.monitor.trainer_left(trainer)
    simulated.now += 60
    assert (simulated.job(), simulated.monitor.jobs()["state"]) == (before, "stopping")


def break_everything(simulated):
    monitor, bad = simulated.monitor, pb.Received(source="a", batches=5000, rows=9000, tokens=10, slots=100)
    sources = {"sources": {"a": simulated.path, "b": simulated.path}, "mix": "weighted"}
    trainers = simulated.world(1, lr={"schedule": "linear", "steps": 100}, **sources)
    monitor.sample()
    monitor.opening_began(Lease(RunSpec(simulated.open(name="slow").opened.run.job, 1), TaskRunner(), Future()))
    monitor.feeders.wanted = 2
    monitor.sample()
    simulated.now += 900
    simulated.report(trainers[0], 2000, received=[bad], broken_rows=100)
    for number in range(3):
        monitor.feeders.end(f"feeder-{number}", "died")
    monitor.counts.add("local_cache_failed_writes", 1)
    monitor.cache.status = {"folder": "cache", "disk_bytes": 1000, "free_bytes": 10}
    monitor.users.problem = "line 3 is faulty"


@needs("promtool")
@pytest.mark.slow
def test_findings_about_data_and_the_server_reach_the_alerts(simulated, tmp_path):
    break_everything(simulated)
    of_server = "NoFeeders", "FeedersRestarting", "CacheDiskFull", "LocalCacheFailing", "UsersFileBroken"
    expected = [(name, "lm", "") for name in ("ZeroRate", "BrokenRows", "MuchPadding", "MixtureOff")]
    expected += [("OpeningStuck", "slow", ""), *((name, "", "") for name in of_server)]
    assert len(told(simulated)) == len(expected)
    assert_alerts(simulated.scrape(), tmp_path, expected)


def test_the_terminal_begins_with_the_same_findings(simulated, monkeypatch):
    monkeypatch.setattr(queries, "ask_server", lambda *_: simulated.monitor.jobs())
    assert run_command("jobs").startswith("No findings.")
    break_everything(simulated)
    shown = run_command("jobs")
    assert shown.startswith("critical [no_feeders] the server: There has been no feeder")
    assert all(own[key] in shown for own in ask("jobs")["findings"] for key in ("text", "remedy", "setting"))


def test_the_servers_faults_fade(simulated):
    simulated.monitor.counts.add("local_cache_failed_writes", 1)
    for seconds, expected in (800, [("", "local_cache", None)]), (200, []):
        for _ in range(seconds // 10):
            simulated.now += 10
            simulated.monitor.sample()
        assert told(simulated) == expected


def test_a_user_sees_no_finding_of_another_or_of_the_server(simulated, tmp_path):
    break_everything(simulated)
    users = {name: User(name, (str(tmp_path),)) for name in ("ana", "bob")}
    for name, user in users.items():
        simulated.report(simulated.join(simulated.open(user, name=f"{name}-lm")), leaving=True, error=f"{name}Error")
        simulated.refuse(f"{name}-typo", user=user)
    assert told(simulated, viewer=users["bob"]) == [("bob-lm", "crashed", 0), ("bob-typo", "refused", None)]
    assert "ana" not in json.dumps(simulated.monitor.jobs(viewer=users["bob"]))
    assert values(exposition(simulated.monitor, users["bob"]), "finding", "run") == {"bob-lm": 1}
    assert {"ana-lm", "bob-lm", ""} <= {job for job, _, _ in told(simulated)}


ENDINGS = """
import sys, headrace

def loader(name):
    made = headrace.Loader({"name": name, "sources": sys.argv[2], "batch": {"max_rows": 2}}, server=sys.argv[1])
    next(iter(made))
    return made

def within(name, error):
    with loader(name):
        raise error

def closed_in_finally(name, error):
    own = loader(name)
    try:
        raise error
    finally:
        own.close()

for end, name, error in [
    (within, "with", KeyError("secret")),
    (within, "exit-1", SystemExit(1)),
    (within, "exit-0", SystemExit(0)),
    (within, "ctrl-c", KeyboardInterrupt()),
    (closed_in_finally, "next", StopIteration()),
    (closed_in_finally, "finally", OSError("secret")),
]:
    try:
        end("ending-" + name, error)
    except BaseException:
        pass
try:
    with loader("ending-changed") as changed:
        try:
            raise MemoryError
        except MemoryError:
            changed.change(accumulate=2)
    raise MemoryError
except MemoryError:
    loader("ending-retried").close()
left_open = loader("ending-uncaught")
1 / 0
"""


def test_a_loader_tells_the_class_of_the_exception_that_ends_it(server, tmp_path):
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(50))
    result = subprocess.run([sys.executable, "-c", ENDINGS, server.address, path], capture_output=True, text=True)
    assert "ZeroDivisionError" in result.stderr
    jobs = [job for job in ask("jobs", "--server", server.address)["jobs"] if job["name"].startswith("ending-")]
    raised = {job["name"][7:]: own["text"].split()[4] for job in jobs for own in job["findings"]}
    assert raised == {"with": "KeyError", "exit-1": "SystemExit", "finally": "OSError", "uncaught": "ZeroDivisionError"}
    assert sorted(job["state"] for job in jobs) == ["failed"] * 4 + ["stopped"] * 5 and "secret" not in str(jobs)


def test_a_state_that_is_refused_is_a_finding(server, tmp_path):
    job = {
        "name": "resumed-wrongly",
        "sources": write_tokens(tmp_path / "rows.parquet", [3] * 9),
        "batch": {"max_rows": 2},
    }
    with headrace.Loader(job) as loader:
        state = loader.state_dict(2)
    with (
        pytest.raises(headrace.StateError),
        headrace.Loader(job | {"seed": 1}, server=server.address, state=state) as own,
    ):
        len(own)
    found = wait_until(
        lambda: [own for own in ask("jobs", "--server", server.address)["findings"] if own["job"] == job["name"]]
    )
    assert found[0]["kind"] == "refused" and "`seed`" in found[0]["text"]
