"""Observes the registry and the feeders, and builds the server's status.

The registry calls it on the event loop and the feeder pool on its own thread, and both only record an event. All work
that grows with the ranks, the run or the cache is done by whoever asks, or on this module's two threads.
"""

import contextlib
import shutil
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from weakref import WeakMethod

from headrace.errors import HeadraceError, UnavailableError
from headrace.version import VERSION
from headrace_server.coordinator.registry import Lease
from headrace_server.core.counters import Counts
from headrace_server.core.errors import logging_errors
from headrace_server.monitoring.feeder_stats import FeederStats
from headrace_server.monitoring.findings import findings_of
from headrace_server.monitoring.job_status import JobStatusBuilder
from headrace_server.monitoring.status import CacheStatus, FailedOpening, JobStatus, OpeningStatus, ServerStatus
from headrace_server.monitoring.trainer_stats import TrainerGroup, TrainerStats
from headrace_server.storage.cache import Cache

WALK_INTERVAL_SECONDS = 60
# A walk is followed by a rest this many times as long.
REST_PER_WALK = 100
# Reports slow down as trainers multiply, and so does the verdict that one has fallen silent.
SILENT_SECONDS, SILENT_SECONDS_PER_TRAINER = 8, 0.006
MAX_FAILURES, FAILURE_SECONDS, FAILURE_CHARACTERS = 5, 900, 1000
MAX_HISTORIES = 12
OUTCOMES = "opened", "failed", "abandoned"


class CacheSize:
    def __init__(self, cache: Cache, clock: Callable[[], float]) -> None:
        self._cache, self._clock = cache, clock
        self._not_before = self._due = 0.0
        self.status: CacheStatus = {"folder": str(cache.root)}  # replaced whole, as other threads read it

    def expect_change(self) -> None:
        self._due = 0

    def measure(self) -> None:
        """To be called now and then, on a thread that nothing waits for."""
        with contextlib.suppress(OSError):
            disk = shutil.disk_usage(self._cache.root)
            self.status = self.status | {"disk_bytes": disk.total, "free_bytes": disk.free}
        if (start := self._clock()) >= max(self._not_before, self._due):
            self._due = start + WALK_INTERVAL_SECONDS
            self.status = self.status | {"bytes": self._cache.size()}
            self._not_before = start + (self._clock() - start) * REST_PER_WALK


class Monitor:
    def __init__(
        self, cache: Cache, clock: Callable[[], float] = time.monotonic, sample_seconds: float | None = 2
    ) -> None:
        """With no `sample_seconds` it starts no thread, and samples only when it is told to."""
        self.counts = Counts()  # of the server's own process
        self.trainers, self.feeders = TrainerStats(clock), FeederStats(self.counts, clock)
        self.trainer_joined, self.trainer_left = self.trainers.join, self.trainers.leave
        self.trainer_reported = self.trainers.report
        self.cache = CacheSize(cache, clock)
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._clock, self._began = clock, time.time()
        self._openings: dict[Lease, None] = {}
        self._failures: deque[FailedOpening] = deque(maxlen=MAX_FAILURES)
        self._lock = threading.Lock()
        self._builders: dict[TrainerGroup, JobStatusBuilder | JobStatus] = {}  # an ended job keeps its final status
        if sample_seconds:
            for name, task in ("headrace-monitor", self.sample), ("headrace-cache-size", self.cache.measure):
                threading.Thread(
                    target=_repeat, args=[WeakMethod(task), sample_seconds], name=name, daemon=True
                ).start()

    def jobs(self, history: bool = False) -> ServerStatus:
        """What `headrace jobs --json` prints."""
        now, total = time.time(), self.feeders.total()
        return {
            "version": VERSION,
            "time": now,
            "began": self._began,
            "jobs": self.job_statuses(history),
            "opening": self.openings(),
            "failures": [failure for failure in list(self._failures) if now - failure["time"] < FAILURE_SECONDS],
            "feeders": self.feeders.statuses(),
            "feeder_endings": self.feeders.endings(),
            "stages": self.feeders.recent_stages(),
            "refusals": dict(total.refusals),
            "cache": self.cache.status,
        }

    def job_statuses(self, history: bool = False, record: bool = False) -> list[JobStatus]:
        """Live jobs first. `record` adds a point to each one's history."""
        stages, jobs = self.feeders.recent_stages(), dict[TrainerGroup, JobStatus]()
        busiest = max(stages, key=lambda stage: stages[stage]["seconds"]) if stages["frame"]["calls"] else None
        with self._lock:
            groups = self.trainers.groups()
            self._builders = {group: self._builders[group] for group in groups if group in self._builders}
            for group in groups:
                with logging_errors():  # one job must not hide the others
                    job = self._job_status(group, record)
                    if not _was_only_opened(job):
                        jobs[group] = job | {"findings": findings_of(job, busiest)}
            # The page has charts for a few jobs, those in trouble first, and a line for each of the others.
            for group in sorted(jobs, key=lambda group: not jobs[group]["findings"])[: MAX_HISTORIES * history]:
                if isinstance(builder := self._builders[group], JobStatusBuilder):
                    jobs[group]["history"] = list(builder.history)
        return list(jobs.values())

    def openings(self) -> list[OpeningStatus]:
        now, openings = time.time(), [(each.name, each.began, *each.runner.progress) for each in list(self._openings)]
        return [
            {"name": name, "seconds": now - began, "stage": stage, "done": done, "total": total}
            for name, began, stage, done, total in openings
        ]

    def sample(self) -> None:
        """Adds a point to each history, and lets go of what is old."""
        self.feeders.sample()
        self.trainers.forget_old()
        self.job_statuses(record=True)

    def opening_began(self, opening: Lease) -> None:
        self._openings[opening] = None

    def opening_ended(self, opening: Lease) -> None:
        del self._openings[opening]
        self.cache.expect_change()
        error = opening.future.exception()
        if error is None:
            self.outcomes["opened"] += 1
            self.counts.observe("open", time.time() - opening.began)
        elif opening.runner.cancelled and isinstance(error, UnavailableError):
            self.outcomes["abandoned"] += 1
        else:
            self.outcomes["failed"] += 1
            text = str(error) if isinstance(error, HeadraceError) else "the server failed; see its log"
            self._failures.appendleft({"name": opening.name, "time": time.time(), "error": text[:FAILURE_CHARACTERS]})

    def _job_status(self, group: TrainerGroup, record: bool) -> JobStatus:
        if group not in self._builders:
            assert group.run
            self._builders[group] = JobStatusBuilder(group.run)
        if not isinstance(builder := self._builders[group], JobStatusBuilder):
            return builder
        silent_seconds = SILENT_SECONDS + SILENT_SECONDS_PER_TRAINER * len(self.trainers)
        job = builder.build(self.trainers.snapshot(group), self._clock(), silent_seconds)
        if job["ended"]:  # its plan may be large, and nothing else holds it now
            self._builders[group], group.run = job, None
        elif record:
            builder.record(job)
        return job


def _was_only_opened(job: JobStatus) -> bool:
    """As a loader is for its length or its state. One that came back may have had steps from an earlier server."""
    return job["state"] == "stopped" and not (job["received"]["batches"] or job["received"]["reconnects"])


def _repeat(method: "WeakMethod[Callable[[], None]]", seconds: float) -> None:
    while task := method():  # for as long as its owner lives
        with logging_errors():
            task()
        del task
        time.sleep(seconds)
