"""The monitor under reports made up here, on a clock of their own: what takes an hour or 4,096 ranks to happen."""

import gc
import itertools
import math
import weakref
from concurrent.futures import Future

import pytest

from headrace.errors import DataError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.registry import Lease
from headrace_server.core.counters import Counts
from headrace_server.core.tasks import TaskRunner
from headrace_server.monitoring import status
from headrace_server.monitoring.monitor import CacheSize
from headrace_server.runs.requests import RunSpec
from headrace_server.storage.cache import SEAL_BYTES, Cache
from tests.monitoring.support import samples_in, value, values


def test_a_repeated_or_overtaken_report_is_counted_once(simulated):
    (trainer,) = simulated.world(1)
    for tokens in 100, 100, 300, 200, 300, 350:
        simulated.report(trainer, tokens=tokens)
    assert simulated.tokens() == 350


def test_a_trainer_that_comes_back_is_not_counted_again(simulated):
    (trainer,) = simulated.world(1)
    simulated.report(trainer, tokens=100)
    simulated.monitor.trainer_left(trainer)
    assert simulated.job()["state"] == "lost"
    simulated.report(simulated.join(trainer.run, name=trainer.name, returning=True), tokens=130)
    assert simulated.tokens() == 130
    assert [job["state"] for job in simulated.monitor.jobs()["jobs"]] == ["running"]


def test_a_trainer_from_an_earlier_server_counts_from_its_first_report(simulated):
    trainer = simulated.join(simulated.open(), returning=True)
    simulated.report(trainer, step=4000, tokens=10**9, wait_seconds=500)
    simulated.report(trainer, step=4001, tokens=10**9 + 70, wait_seconds=501)
    assert (simulated.tokens(), value(simulated.scrape(), "wait_seconds_total", run="lm")) == (70, 1)


def test_trainers_that_return_together_are_not_taken_to_be_at_step_0(simulated):
    run = simulated.open()
    first, _ = (simulated.join(run, rank, 2, returning=True) for rank in range(2))
    simulated.report(first, step=4000)
    simulated.now += 4
    simulated.report(first, step=4004)
    assert simulated.findings() == []


def test_model_parallel_peers_are_each_counted_and_shown_as_one_rank(simulated):
    run = simulated.open()
    for wait in 0, 0.5:
        simulated.report(simulated.join(run), tokens=100, wait_seconds=wait, active_seconds=1)
    job = simulated.job()
    assert (simulated.tokens(), job["trainers"], job["connected_ranks"]) == (200, 2, 1)
    assert [rank["wait_share"] for rank in job["ranks"]] == [0.5]
    assert job["trained_tokens"] == run.opened.run.train.schedule.through(1).steps["tokens"][0]


@pytest.mark.parametrize("seconds", [math.nan, math.inf, -5, 1e300])
def test_a_report_of_nonsense_adds_no_series_and_spoils_none(simulated, seconds):
    (trainer,) = simulated.world(1, steps=None, epochs="endless")
    simulated.report(trainer, tokens=10, wait_seconds=1, active_seconds=2)
    before = {
        (sample.name, *sample.labels.values()) for sample in samples_in(simulated.scrape()) if "run" in sample.labels
    }
    times = dict.fromkeys(("wait_seconds", "active_seconds", "pad_seconds", "waiting_for"), seconds)
    strangers = [pb.Received(source=f"source-{n}", eval="x" * (n % 2), tokens=5) for n in range(1000)]
    simulated.report(trainer, step=2**64 - 1, received=strangers, **times)
    samples = [sample for sample in samples_in(simulated.scrape()) if "run" in sample.labels]
    assert {(sample.name, *sample.labels.values()) for sample in samples} == before
    assert all(0 <= sample.value < 1e12 for sample in samples)
    assert (simulated.tokens(), value(simulated.scrape(), "wait_seconds_total", run="lm")) == (10, 1)
    assert len(trainer.run.opened.run.train.schedule.through(0).steps) == 1000  # nothing was planned for it


def test_ranks_in_lockstep_are_not_behind_although_they_report_different_steps(simulated):
    simulated.report_for(simulated.world(8), 20, lambda rank, now: 50 * now)
    ranks = simulated.job()["ranks"]
    assert max(rank["step"] for rank in ranks) - min(rank["step"] for rank in ranks) > 20
    assert {rank["lag_steps"] for rank in ranks} == {0}
    assert simulated.findings() == []
    assert simulated.job()["steps_per_second"] == pytest.approx(50, rel=0.02)


def test_a_rank_that_holds_up_the_lockstep_is_named_with_the_time(simulated):
    simulated.train(simulated.world(8), 60, lambda rank, now: min(10 * now, 100 - (rank == 5)))
    assert simulated.findings() == [("stalled", 5)]
    assert values(simulated.scrape(), "rank_lag_steps", "rank") == {str(rank): rank == 5 for rank in range(8)}
    assert 49 <= values(simulated.scrape(), "rank_lag_seconds", "rank")["5"] <= 51


def test_in_lockstep_the_starved_rank_is_the_one_that_waits(simulated):
    times = {"active_seconds": lambda rank, now: now, "wait_seconds": lambda rank, now: 0.4 * now * (rank == 6)}
    simulated.report_for(simulated.world(8), 20, lambda rank, now: 5 * now, **times)
    assert simulated.findings() == [("starved", 6)]
    assert values(simulated.scrape(), "rank_wait_ratio", "rank")["6"] == pytest.approx(0.4)


def test_waiting_that_has_ended_fades(simulated):
    trainers, active = simulated.world(2), lambda rank, now: now
    times = {"active_seconds": active, "wait_seconds": lambda rank, now: min(now, 20)}
    simulated.report_for(trainers, 20, active, **times)
    assert simulated.findings() == [("starved", None)]
    simulated.report_for(trainers, 40, active, **times)
    assert simulated.findings() == []


def test_going_back_to_a_checkpoint_leaves_no_rank_behind(simulated):
    simulated.report_for(simulated.world(4), 20, lambda rank, now: 1000 + now if now < 10 else now)
    assert {rank["lag_steps"] for rank in simulated.job()["ranks"]} == {0}
    assert simulated.job()["step"] == 20


def test_a_frozen_rank_and_a_killed_one_are_named(simulated):
    trainers = simulated.world(4)
    simulated.report_for(trainers, 3, lambda rank, now: now)
    simulated.monitor.trainer_left(trainers[3])
    simulated.report_for(trainers[:2], 15, lambda rank, now: 4)
    assert simulated.findings() == [("lost", 3), ("silent", 2)]
    assert value(simulated.scrape(), "lost_ranks", run="lm") == 1
    simulated.join(trainers[0].run, 3, 4, step=4)
    assert value(simulated.scrape(), "lost_ranks", run="lm") == 0


def test_a_notebook_that_shares_a_rank_leaves_no_trace(simulated):
    trainers = simulated.world(2)
    simulated.report(notebook := simulated.join(trainers[0].run, 0, 2), step=4000)
    simulated.monitor.trainer_left(notebook)
    simulated.report_for(trainers, 5, lambda rank, now: now)
    assert (simulated.findings(), simulated.job()["step"]) == ([], 5)


def test_an_opening_shows_its_progress_and_then_its_outcome(simulated):
    opening = Lease(RunSpec(simulated.open().opened.run.job, 1), TaskRunner(), Future())
    simulated.monitor.opening_began(opening)
    opening.runner.announce("preparing train", 3, 12)
    assert value(simulated.scrape(), "opening_progress_ratio", run="lm") == 0.25
    opening.future.set_exception(DataError("x" * 10**6))
    simulated.monitor.opening_ended(opening)
    assert values(simulated.scrape(), "openings_total", "outcome") == {"opened": 0, "failed": 1, "abandoned": 0}
    assert 'run="lm"' not in simulated.scrape() and len(simulated.monitor.jobs()["failures"][0]["error"]) == 1000


def test_4096_ranks_add_few_series_and_the_worst_are_among_them(simulated):
    times = {"active_seconds": lambda rank, now: now, "wait_seconds": lambda rank, now: 0.5 * now * (rank == 1234)}
    simulated.report_for(simulated.world(4096), 16, lambda rank, now: now * (1 if rank == 4000 else 10), **times)
    assert simulated.findings() == [("starved", 1234), ("behind", 4000)]
    assert {"1234", "4000"} <= values(text := simulated.scrape(), "rank_lag_steps", "rank").keys()
    assert len([sample for sample in samples_in(text) if "run" in sample.labels]) < 120


def test_sources_past_the_first_64_share_a_label(simulated):
    (trainer,) = simulated.world(1, sources={f"s{number}": simulated.path for number in range(70)})
    simulated.report(trainer, received=[pb.Received(source=f"s{number}", tokens=10) for number in range(70)])
    by_source = values(simulated.scrape(), "source_tokens_served_total", "source")
    assert (len(by_source), by_source["(others)"], simulated.tokens()) == (65, 60, 700)


def test_the_served_mixture_is_counted_anew_when_the_weights_change(simulated):
    sources = {"a": {"path": simulated.path, "weight": {0: 3, 100: 1}}, "b": {"path": simulated.path, "weight": 1}}
    (trainer,) = simulated.world(1, sources=sources, mix={"mode": "weighted", "unit": "rows"})

    def mixture_after(step, a, b):
        simulated.report(trainer, step, received=[pb.Received(source="a", rows=a), pb.Received(source="b", rows=b)])
        return [values(simulated.scrape(), f"mixture_{kind}_ratio", "source").get("a") for kind in ("asked", "served")]

    assert mixture_after(100, 160, 40) == [0.75, 0.8]
    assert mixture_after(101, 161, 41) == [0.5, None]
    assert mixture_after(151, 221, 81) == [0.5, 0.6]


def test_an_ended_job_frees_its_plan_at_once_and_its_series_later(simulated):
    (trainer,) = simulated.world(1)
    plan = weakref.ref(trainer.run.opened.run)
    simulated.report(trainer, step=5000, tokens=100, leaving=True)
    del trainer
    simulated.now += 600
    simulated.monitor.sample()
    gc.collect()
    assert (plan(), simulated.tokens(), simulated.job()["state"]) == (None, 100, "finished")
    assert value(simulated.scrape(), "trainers", run="lm") == 0
    simulated.now += 600
    simulated.monitor.sample()
    assert 'run="lm"' not in simulated.scrape()


def test_runs_of_one_name_share_series_and_the_worst_rank_shows(simulated):
    for seed, wait in (1, 0.5), (2, 0):
        simulated.report(*simulated.world(1, seed=seed), tokens=100, wait_seconds=wait, active_seconds=1)
    series = [(sample.name, *sample.labels.items()) for sample in samples_in(simulated.scrape())]
    assert len(series) == len(set(series))
    assert (simulated.tokens(), values(simulated.scrape(), "rank_wait_ratio", "rank")) == (200, {"0": 0.5})


def test_what_a_feeder_did_stays_counted_after_it_ends(simulated):
    for name, sent in ("feeder-0", 700), ("feeder-1", 50):
        counts = Counts()
        counts.add("sent_bytes", sent)
        counts.observe("frame", 0.01)
        counts.set("streams", 3)
        counts.refused("StaleRunError")
        simulated.monitor.feeders.start(name, "node", ":1", 1)
        for _ in range(2):
            simulated.monitor.feeders.report(name, counts.snapshot())
    simulated.monitor.feeders.end("feeder-0", "died")
    simulated.monitor.feeders.end("one that never started", "died")
    simulated.monitor.counts.add("sent_bytes", 1)
    text = simulated.scrape()
    assert [value(text, name) for name in ("sent_bytes_total", "feeders", "open_reads")] == [751, 1, 3]
    assert value(text, "stage_duration_seconds_count", stage="frame") == 2
    assert value(text, "refusals_total", reason="stale_run") == value(text, "feeder_restarts_total", reason="died") == 2


def test_the_cache_is_walked_rarely_and_the_less_the_longer_it_takes(tmp_path):
    cache = Cache(tmp_path / "cache")
    cache.save_bytes("blocks", "abc", b"x" * (5000 - SEAL_BYTES))
    size = CacheSize(cache, itertools.count(1000, 30).__next__)  # so a walk takes 30 s, as does each pause
    size.measure()
    assert size.status["bytes"] == 5000 < size.status["disk_bytes"]
    cache.save_bytes("blocks", "def", b"x" * (1000 - SEAL_BYTES))
    measured = []
    for _ in range(100):
        size.expect_change()
        size.measure()
        measured.append(size.status["bytes"])
    assert measured == [5000] * 98 + [6000] * 2


def test_the_status_has_exactly_the_keys_of_its_types(simulated):
    trainers = simulated.world(2)
    simulated.monitor.trainer_left(trainers[1])
    simulated.monitor.cache.measure()
    server = simulated.monitor.jobs(history=True)
    (job,) = server["jobs"]
    for kind, own in [
        (status.ServerStatus, server),
        (status.CacheStatus, server["cache"]),
        (status.FeederStatus, server["feeders"][0]),
        (status.JobStatus, job),
        (status.RankStatus, job["ranks"][0]),
        (status.SourceStatus, job["sources"][0]),
        (status.Finding, job["findings"][0]),
        (status.PlacedFinding, server["findings"][0]),
    ]:
        assert own.keys() == kind.__annotations__.keys()


def test_a_run_that_was_only_opened_is_not_listed_once_it_is_closed(simulated):
    (trainer,) = simulated.world(1)
    assert simulated.job()["state"] == "running"
    simulated.report(trainer, step=40, received=[], leaving=True)
    assert simulated.monitor.jobs()["jobs"] == []
    simulated.report(simulated.join(trainer.run), tokens=10, leaving=True)
    assert simulated.job()["state"] == "stopped"
