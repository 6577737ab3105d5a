"""The monitor's figures as Prometheus metrics. They are worked out at each scrape, so serving pays nothing for them.

Metric names and labels are public: docs/monitoring.md lists them, and a test keeps that list whole.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from headrace.version import VERSION
from headrace_server.core.counters import LATENCY_BOUNDS, Histogram, of_user
from headrace_server.core.users import OPERATOR, User
from headrace_server.datasets.prepared import SKIP_REASONS
from headrace_server.monitoring.feeder_stats import READ_STAGES
from headrace_server.monitoring.monitor import Monitor
from headrace_server.monitoring.status import JobStatus, OpeningStatus, PlacedFinding
from headrace_server.monitoring.trainer_stats import RunCounters, RunLabel

RUN = ["user", "run"]
# Each table gives a metric's name, its key in the monitor's figures, and its help.
SERVED = (
    ("tokens_served", "tokens", "Real tokens that trainers received, without padding."),
    ("rows_served", "rows", "Rows that trainers received, without dummies."),
    ("batches_served", "batches", "Batches that trainers received, with dummies."),
    ("dummies_served", "dummies", "Dummy batches that trainers received."),
    ("slots_served", "slots", "Token slots that trainers received, with padding and dummies."),
    ("served_bytes", "received_bytes", "Bytes of the frames that trainers took."),
    ("wait_seconds", "wait_seconds", "Time that trainers were blocked on data after their first step."),
    ("pad_seconds", "pad_seconds", "Time that trainers spent making tensors."),
    ("active_seconds", "active_seconds", "Time that trainers spent in loops over the loader, waiting or not."),
    ("reconnects", "reconnects", "Times that a trainer gave up on a feeder, or opened its job again."),
)
OF_THE_NEWEST = (
    ("step", "step", "Steps handed out to the furthest rank."),
    ("planned_steps", "steps", "Steps in the whole run. An endless run has none."),
    ("epoch", "epoch", "The epoch under way, from 0."),
    ("trained_tokens", "trained_tokens", "Real tokens in the run's steps so far, each counted once."),
    ("step_rows", "step_rows", "Rows in a step over all ranks, as the mean of the last 100."),
    ("step_tokens", "step_tokens", "Real tokens in a step over all ranks, as the mean of the last 100."),
    ("lr_factor", "lr_factor", "The learning-rate factor of the step under way."),
    ("useful_compute_ratio", "useful_compute", "Cost of the real rows over the cost paid, in the last 100 steps."),
    ("balance_ratio", "balance", "Slots of the mean batch over those of the largest, in the last 100 steps' rounds."),
    ("run_cache_bytes", "cache_bytes", "Size of the run's blocks in the cache."),
)
SUMMED = (
    ("ranks", "world_size", "The world size."),
    ("connected_ranks", "connected_ranks", "Ranks that have a trainer connected."),
    ("lost_ranks", "lost_ranks", "Ranks that left without closing while others go on."),
    ("trainers", "trainers", "Trainers connected, model-parallel peers included. 0 once the job has ended."),
)
BY_RANK = (
    ("rank_wait_ratio", "wait_share", "Recent share of a rank's time that it was blocked on data."),
    ("rank_blocked_seconds", "blocked_seconds", "How long a rank has been blocked on data now."),
    ("rank_lag_steps", "lag_steps", "Steps by which a rank is behind the furthest, at least."),
    ("rank_behind_ratio", "behind_share", "Recent share of a rank's reports that found it behind another."),
    ("rank_late_ratio", "late_share", "Recent share of the time that other ranks waited for this one in collectives."),
    ("rank_lag_seconds", "lag_seconds", "Time since another rank passed this one's step, at least."),
)
CACHE = (
    ("cache_bytes", "bytes", "Size of the files in the cache."),
    ("cache_free_bytes", "free_bytes", "Free space on the cache's disk."),
    ("cache_disk_bytes", "disk_bytes", "Size of the cache's disk."),
)
OF_THE_FULLEST = (
    ("local_cache_bytes", "Size of the local cache, on the machine where it is largest."),
    ("local_cache_limit_bytes", "The size that each machine's local cache may have."),
)
TOTALS = (
    ("sent_bytes", "Bytes that feeders sent, taken or not."),
    ("local_cache_hit_bytes", "Bytes of the cache that were found on the machine that wanted them."),
    ("local_cache_miss_bytes", "Bytes of the cache that had to be fetched from S3."),
    ("local_cache_evicted_bytes", "Bytes that left a local cache to make room."),
    ("local_cache_failed_writes", "Writes to a local cache that failed, as on a full disk."),
    ("s3_read_bytes", "Bytes that feeders and the server read from the cache in S3."),
    ("s3_requests", "Requests of feeders and the server to the cache in S3."),
    ("s3_retries", "Requests to the cache in S3 that had to be made again."),
)
USER_GAUGES = (
    ("user_open_reads", "streams", "A user's reads under way."),
    ("user_tasks", "tasks", "A user's tasks of preparing and planning that Ray has."),
)
USER_TOTALS = (
    ("broken_rows", "broken_rows", 1, "Rows that feeders found broken as they served them, and sent with no targets."),
    ("user_sent_bytes", "sent_bytes", 1, "Bytes that feeders sent to a user."),
    ("user_feeder_seconds", "work_microseconds", 1e6, "Time that feeders' threads spent on a user's reads."),
)
# These start at zero, or Prometheus would not see the first of a kind as an increase.
REFUSALS = "Token", "Access", "Job", "Usage", "Data", "State", "Version", "Limit", "StaleRun", "Cache", "Internal"

Samples = Iterable[tuple[Iterable[object], Any]]  # labels, and a number or None


def exposition(monitor: Monitor, viewer: User = OPERATOR) -> str:
    """The text of /metrics. Only an admin gets those of the server as a whole, which tell what others do."""
    registry = CollectorRegistry()
    registry.register(_Metrics(monitor, viewer))
    if viewer.admin:
        ProcessCollector(registry=registry)
    return generate_latest(registry).decode()


class _Metrics(Collector):
    def __init__(self, monitor: Monitor, viewer: User) -> None:
        self._monitor, self._viewer = monitor, viewer

    def collect(self) -> Iterator[Metric]:
        monitor, viewer, by_run = self._monitor, self._viewer, dict[RunLabel, list[JobStatus]]()
        for job in (statuses := monitor.job_statuses(viewer=viewer)):  # live ones come first, and hide the others
            own = by_run.setdefault((job["user"], job["name"]), [])
            own += [job] if not own or job["trainers"] else []
        openings = monitor.openings.statuses(viewer)
        yield _findings(monitor.findings(statuses, viewer))
        yield from _served({run: own for run, own in monitor.trainers.counters().items() if viewer.sees(run[0])})
        yield from _runs(by_run)
        yield from _sources({run: jobs[0]["sources"] for run, jobs in by_run.items()})
        yield from _openings(openings)
        live = [job for jobs in by_run.values() for job in jobs if job["trainers"]]
        yield from _users(monitor, viewer, Counter([job["user"] for job in live] + [each["user"] for each in openings]))
        if viewer.admin:
            yield from _server(monitor)
            yield from _feeding(monitor)
        yield _gauge("build_info", "The server's version.", ["version"], [([VERSION], 1)])


def _findings(findings: Sequence[PlacedFinding]) -> Metric:
    """A refused job has no series, as its name would be a label without bounds. Its author is told."""
    series = [
        (own["user"], own["job"], own["kind"], own["severity"], "" if own["rank"] is None else own["rank"])
        for own in findings
        if own["kind"] != "refused"
    ]
    help = "1 for each finding that the status page shows."
    return _gauge("finding", help, [*RUN, "kind", "severity", "rank"], dict.fromkeys(series, 1).items())


def _served(by_run: Mapping[RunLabel, RunCounters]) -> Iterator[Metric]:
    counters = by_run.items()
    for metric, key, help in SERVED:
        yield _counter(metric, help, RUN, [(run, own.totals[key]) for run, own in counters])
    by_source = [((*run, source), count) for run, own in counters for source, count in own.source_tokens.items()]
    yield _counter("source_tokens_served", "Real training tokens received, by source.", [*RUN, "source"], by_source)


def _runs(by_run: Mapping[RunLabel, Sequence[Mapping[str, Any]]]) -> Iterator[Metric]:
    """A user's runs of one name share their series. The tables give the keys, so a `JobStatus` is read as a mapping."""
    runs = by_run.items()
    settings = [((*run, jobs[0]["mix"], jobs[0]["mix_unit"]), 1) for run, jobs in runs]
    yield _gauge("run_info", "How a run mixes its sources.", [*RUN, "mix", "unit"], settings)
    for metric, key, help in OF_THE_NEWEST:
        yield _gauge(metric, help, RUN, [(run, jobs[0][key]) for run, jobs in runs])
    for metric, key, help in SUMMED:
        yield _gauge(metric, help, RUN, [(run, sum(job[key] for job in jobs)) for run, jobs in runs])
    for metric, key, help in BY_RANK:
        ranks = [((*run, rank["rank"]), rank[key]) for run, jobs in runs for job in jobs for rank in job["ranks"]]
        yield _gauge(metric, help, [*RUN, "rank"], _highest(ranks))


def _sources(by_run: Mapping[RunLabel, Sequence[Mapping[str, Any]]]) -> Iterator[Metric]:
    sources = [((*run, source["name"]), source) for run, own in by_run.items() for source in own]
    helps = {
        "asked": "A source's share by the weights in force, or of the epoch under way.",
        "served": "A source's share of what trainers received since the asked shares last changed.",
    }
    for key, help in helps.items():
        yield _gauge(f"mixture_{key}_ratio", help, [*RUN, "source"], [(labels, own[key]) for labels, own in sources])
    reasons = *SKIP_REASONS, "remainder"
    skipped = [((*labels, reason), own["skipped"].get(reason, 0)) for labels, own in sources for reason in reasons]
    yield _gauge("skipped_rows", "Rows that a pass over a source leaves out.", [*RUN, "source", "reason"], skipped)


def _openings(openings: Sequence[OpeningStatus]) -> Iterator[Metric]:
    waited = _highest(((each["user"], each["name"]), each["seconds"]) for each in openings)
    done = _highest(((each["user"], each["name"]), each["done"] / (each["total"] or 1)) for each in openings)
    yield _gauge("opening_jobs", "Jobs that are being prepared or planned.", [], [([], len(openings))])
    yield _gauge("opening_seconds", "How long a job has been opening.", RUN, waited)
    yield _gauge("opening_progress_ratio", "The part done of the stage that an opening is at.", RUN, done)


def _users(monitor: Monitor, viewer: User, jobs: Mapping[str, int]) -> Iterator[Metric]:
    """Those who have left the users file have no series."""
    names, total = sorted(filter(viewer.sees, monitor.users.names)), monitor.feeders.total()
    yield _gauge("user_jobs", "A user's jobs that run or are opening.", ["user"], [([own], jobs[own]) for own in names])
    for metric, key, help in USER_GAUGES:
        yield _gauge(metric, help, ["user"], [([own], total.gauges[of_user(key, own)]) for own in names])
    for metric, key, unit, help in USER_TOTALS:
        yield _counter(metric, help, ["user"], [([own], total.totals[of_user(key, own)] / unit) for own in names])


def _server(monitor: Monitor) -> Iterator[Metric]:
    yield _counter(
        "openings", "Attempts to open a job that have ended.", ["outcome"], _labelled(monitor.openings.outcomes)
    )
    for metric, key, help in CACHE:
        yield _gauge(metric, help, [], [([], monitor.cache.status.get(key))])
    for metric, help in OF_THE_FULLEST:
        yield _gauge(metric, help, [], [([], monitor.feeders.highest(metric))])
    is_broken = int(bool(monitor.users.problem))
    yield _gauge("users_file_broken", "1 while the users file is faulty, and not in force.", [], [([], is_broken)])


def _feeding(monitor: Monitor) -> Iterator[Metric]:
    feeders, total = monitor.feeders, monitor.feeders.total()
    yield _gauge("feeders", "Feeders that listen, besides the server's own process.", [], [([], len(feeders))])
    yield _gauge("wanted_feeders", "Feeders that the server means to have.", [], [([], feeders.wanted)])
    yield _counter(
        "feeder_restarts", "Feeders that were replaced, or no longer needed.", ["reason"], _labelled(feeders.endings())
    )
    for metric, help in TOTALS:
        yield _counter(metric, help, [], [([], total.totals[metric])])
    yield _gauge("open_reads", "Reads under way.", [], [([], total.gauges["streams"])])
    yield _gauge("plan_memory_bytes", "Plans that feeders hold.", [], [([], total.gauges["plan_bytes"])])
    refusals = dict.fromkeys(map(_reason, REFUSALS), 0) | {_reason(key): count for key, count in total.refusals.items()}
    yield _counter("refusals", "Calls that were refused.", ["reason"], _labelled(refusals))
    stages = HistogramMetricFamily("headrace_stage_duration_seconds", "Time taken by one stage.", labels=["stage"])
    for stage, latency in (dict.fromkeys(("open", *READ_STAGES), Histogram()) | total.latencies).items():
        bounds = *(str(float(bound)) for bound in LATENCY_BOUNDS), "+Inf"
        stages.add_metric([stage], list(zip(bounds, itertools.accumulate(latency.buckets))), latency.seconds)
    yield stages


def _reason(error_name: str) -> str:
    return re.sub("(?<=.)(?=[A-Z])", "_", error_name.removesuffix("Error")).lower()


def _labelled(values: Mapping[str, float]) -> Samples:
    return [([label], value) for label, value in values.items()]


def _highest(samples: Iterable[tuple[tuple[object, ...], float]]) -> Samples:
    return dict(sorted(samples, key=lambda sample: sample[1])).items()


def _counter(name: str, help: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(CounterMetricFamily(f"headrace_{name}", help, labels=labels), samples)


def _gauge(name: str, help: str, labels: list[str], samples: Samples) -> Metric:
    return _filled(GaugeMetricFamily(f"headrace_{name}", help, labels=labels), samples)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, samples: Samples) -> Metric:
    for labels, value in samples:
        if value is not None:
            family.add_metric([str(label) for label in labels], value)
    for sample in family.samples:
        for label in [label for label, text in sample.labels.items() if not text]:  # to Prometheus that is no label
            del sample.labels[label]
    return family
