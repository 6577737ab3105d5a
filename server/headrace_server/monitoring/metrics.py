"""The monitor's figures as Prometheus metrics. They are worked out at each scrape, so serving pays nothing for them.

Metric names and labels are public: docs/monitoring.md lists them, and a test keeps that list whole.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from headrace.version import VERSION
from headrace_server.core.counters import LATENCY_BOUNDS, Histogram
from headrace_server.datasets.prepared import SKIP_REASONS
from headrace_server.monitoring.feeder_stats import READ_STAGES
from headrace_server.monitoring.monitor import Monitor
from headrace_server.monitoring.status import JobStatus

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
    ("rank_lag_seconds", "lag_seconds", "Time since another rank passed this one's step, at least."),
)
CACHE = (
    ("cache_bytes", "bytes", "Size of the files in the cache."),
    ("cache_free_bytes", "free_bytes", "Free space on the cache's disk."),
    ("cache_disk_bytes", "disk_bytes", "Size of the cache's disk."),
)
# These start at zero, or Prometheus would not see the first of a kind as an increase.
REFUSALS = "Token", "Access", "Job", "Usage", "Data", "State", "Version", "Limit", "StaleRun", "Cache", "Internal"

Samples = Iterable[tuple[Iterable[object], Any]]  # labels, and a number or None


def exposition(monitor: Monitor) -> str:
    """The text of /metrics."""
    registry = CollectorRegistry()
    registry.register(_Metrics(monitor))
    ProcessCollector(registry=registry)
    return generate_latest(registry).decode()


class _Metrics(Collector):
    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor

    def collect(self) -> Iterator[Metric]:
        by_name: dict[str, list[JobStatus]] = {}
        for job in self._monitor.job_statuses():  # live ones come first, and then hide those that have ended
            own = by_name.setdefault(job["name"], [])
            own += [job] if not own or job["trainers"] else []
        yield from _served(self._monitor)
        yield from _runs(by_name)
        yield from _sources({name: jobs[0]["sources"] for name, jobs in by_name.items()})
        yield from _preparation(self._monitor)
        yield from _feeding(self._monitor)
        yield _gauge("build_info", "The server's version.", ["version"], [([VERSION], 1)])


def _served(monitor: Monitor) -> Iterator[Metric]:
    counters = monitor.trainers.counters().items()
    for metric, key, help in SERVED:
        yield _counter(metric, help, ["run"], [([name], own.totals[key]) for name, own in counters])
    by_source = [((name, source), count) for name, own in counters for source, count in own.source_tokens.items()]
    yield _counter("source_tokens_served", "Real training tokens received, by source.", ["run", "source"], by_source)


def _runs(by_name: Mapping[str, Sequence[Mapping[str, Any]]]) -> Iterator[Metric]:
    """Runs that share a name share its series. The tables give the keys, so each `JobStatus` is read as a mapping."""
    runs = by_name.items()
    settings = [((name, jobs[0]["mix"], jobs[0]["mix_unit"]), 1) for name, jobs in runs]
    yield _gauge("run_info", "How a run mixes its sources.", ["run", "mix", "unit"], settings)
    for metric, key, help in OF_THE_NEWEST:
        yield _gauge(metric, help, ["run"], [([name], jobs[0][key]) for name, jobs in runs])
    for metric, key, help in SUMMED:
        yield _gauge(metric, help, ["run"], [([name], sum(job[key] for job in jobs)) for name, jobs in runs])
    for metric, key, help in BY_RANK:
        ranks = [((name, rank["rank"]), rank[key]) for name, jobs in runs for job in jobs for rank in job["ranks"]]
        yield _gauge(metric, help, ["run", "rank"], _highest(ranks))


def _sources(by_name: Mapping[str, Sequence[Mapping[str, Any]]]) -> Iterator[Metric]:
    sources = [((name, source["name"]), source) for name, own in by_name.items() for source in own]
    helps = {
        "asked": "A source's share by the weights in force, or of the epoch under way.",
        "served": "A source's share of what trainers received since the asked shares last changed.",
    }
    for key, help in helps.items():
        yield _gauge(f"mixture_{key}_ratio", help, ["run", "source"], [(labels, own[key]) for labels, own in sources])
    reasons = *SKIP_REASONS, "remainder"
    skipped = [((*labels, reason), own["skipped"].get(reason, 0)) for labels, own in sources for reason in reasons]
    yield _gauge("skipped_rows", "Rows that a pass over a source leaves out.", ["run", "source", "reason"], skipped)


def _preparation(monitor: Monitor) -> Iterator[Metric]:
    openings = monitor.openings()
    waited = _highest(((each["name"],), each["seconds"]) for each in openings)
    done = _highest(((each["name"],), each["done"] / (each["total"] or 1)) for each in openings)
    yield _gauge("opening_jobs", "Jobs that are being prepared or planned.", [], [([], len(openings))])
    yield _gauge("opening_seconds", "How long a job has been opening.", ["run"], waited)
    yield _gauge("opening_progress_ratio", "The part done of the stage that an opening is at.", ["run"], done)
    yield _counter("openings", "Attempts to open a job that have ended.", ["outcome"], _labelled(monitor.outcomes))
    for metric, key, help in CACHE:
        yield _gauge(metric, help, [], [([], monitor.cache.status.get(key))])


def _feeding(monitor: Monitor) -> Iterator[Metric]:
    feeders, total = monitor.feeders, monitor.feeders.total()
    yield _gauge("feeders", "Feeders that listen, besides the server's own process.", [], [([], len(feeders))])
    yield _counter("feeder_restarts", "Feeders that were replaced.", ["reason"], _labelled(feeders.endings()))
    yield _counter("sent_bytes", "Bytes that feeders sent, taken or not.", [], [([], total.totals["sent_bytes"])])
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
    return family
