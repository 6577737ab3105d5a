"""Observes the registry and the feeders, and builds the server's status.

The registry calls it on the event loop and the feeder pool on its own thread, and both only record an event. All work
that grows with the ranks, the run or the cache is done by whoever asks, or on this module's two threads.
"""

import contextlib
import shutil
import threading
import time
from collections.abc import Callable
from weakref import WeakMethod

from headrace.errors import CacheError
from headrace.version import VERSION
from headrace_server.coordinator.registry import Lease, Trainer
from headrace_server.core.counters import Counts
from headrace_server.core.errors import logging_errors
from headrace_server.core.findings import gravest_first
from headrace_server.core.users import OPERATOR, User, Users
from headrace_server.monitoring.feeder_stats import FeederStats
from headrace_server.monitoring.findings import Thresholds
from headrace_server.monitoring.job_status import JobStatusBuilder
from headrace_server.monitoring.openings import Openings
from headrace_server.monitoring.server_findings import feeding_remedy, server_findings
from headrace_server.monitoring.status import CacheStatus, JobStatus, PlacedFinding, ServerStatus, placed
from headrace_server.monitoring.trainer_stats import TrainerGroup, TrainerStats
from headrace_server.storage.cache import Cache

WALK_INTERVAL_SECONDS = 60
# A walk is followed by a rest this many times as long.
REST_PER_WALK = 100
# Reports slow down as trainers multiply, and so does the verdict that one has fallen silent.
SILENT_SECONDS, SILENT_SECONDS_PER_TRAINER = 8, 0.006
MAX_HISTORIES = 12
USUAL_THRESHOLDS = Thresholds()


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
            with contextlib.suppress(CacheError):  # as in an outage of S3, which jobs are told of
                self.status = self.status | {"bytes": self._cache.size()}
            self._not_before = start + (self._clock() - start) * REST_PER_WALK


class Monitor:
    def __init__(
        self,
        cache: Cache,
        clock: Callable[[], float] = time.monotonic,
        sample_seconds: float | None = 2,
        users: Users | None = None,
        limits: Thresholds = USUAL_THRESHOLDS,
    ) -> None:
        """With no `sample_seconds` it starts no thread, and samples only when it is told to."""
        self.users = users or Users()
        self.counts = Counts()  # of the server's own process
        self.trainers, self.feeders = TrainerStats(clock), FeederStats(self.counts, clock)
        self.trainer_joined, self.trainer_reported = self.trainers.join, self.trainers.report
        self.cache, self.openings = CacheSize(cache, clock), Openings(clock)
        self.opening_began, self.job_refused = self.openings.begin, self.openings.refuse
        self.is_starting = False
        self._clock, self._began, self._limits = clock, time.time(), limits
        self._stopped_at: float | None = None
        self._lock = threading.Lock()
        self._builders: dict[TrainerGroup, JobStatusBuilder | JobStatus] = {}  # an ended job keeps its final status
        if sample_seconds:
            for name, task in ("headrace-monitor", self.sample), ("headrace-cache-size", self.cache.measure):
                threading.Thread(
                    target=_repeat, args=[WeakMethod(task), sample_seconds], name=name, daemon=True
                ).start()

    def jobs(self, history: bool = False, viewer: User = OPERATOR) -> ServerStatus:
        """What `headrace jobs --json` prints."""
        jobs, is_admin = self.job_statuses(history, viewer=viewer), viewer.admin
        return {
            "version": VERSION,
            "time": time.time(),
            "began": self._began,
            "state": "stopping" if self._stopped_at is not None else "starting" if self.is_starting else "ready",
            "findings": self.findings(jobs, viewer),
            "jobs": jobs,
            "opening": self.openings.statuses(viewer),
            "failures": self.openings.failures(viewer),
            "feeders": self.feeders.statuses() if is_admin else [],
            "wanted_feeders": self.feeders.wanted if is_admin else 0,
            "most_feeders": self.feeders.most if is_admin else None,
            "local_cache": self.feeders.local_cache() if is_admin else {},
            "feeder_endings": self.feeders.endings() if is_admin else {},
            "stages": self.feeders.recent_stages() if is_admin else {},
            "refusals": dict(self.feeders.total().refusals) if is_admin else {},
            "cache": self.cache.status if is_admin else {},
            "users_problem": self.users.problem if is_admin else "",
        }

    def job_statuses(self, history: bool = False, record: bool = False, viewer: User = OPERATOR) -> list[JobStatus]:
        """Live jobs first. `record` adds a point to each one's history."""
        remedy, jobs = feeding_remedy(self.feeders), dict[TrainerGroup, JobStatus]()
        opening = {(own["user"], own["name"]) for own in self.openings.statuses(viewer)}
        with self._lock:
            groups = self.trainers.groups()
            self._builders = {group: self._builders[group] for group in groups if group in self._builders}
            for group in (group for group in groups if viewer.sees(group.user)):
                with logging_errors():  # one job must not hide the others
                    job = self._job_status(group, record, remedy)
                    if not _was_only_opened(job):
                        jobs[group] = job.copy()
                        if group.label in opening:  # its trainers wait for a change of theirs to be prepared
                            jobs[group]["findings"] = [own for own in job["findings"] if own["kind"] != "stalled"]
            # The page has charts for a few jobs, those in trouble first, and a line for each of the others.
            live = [group for group, job in jobs.items() if not job["ended"]]
            for group in sorted(live, key=lambda group: not jobs[group]["findings"])[: MAX_HISTORIES * history]:
                if isinstance(builder := self._builders[group], JobStatusBuilder):
                    jobs[group]["history"] = list(builder.history)
        return list(jobs.values())

    def findings(self, jobs: list[JobStatus], viewer: User) -> list[PlacedFinding]:
        """All in one list, the gravest first. A job that keeps failing in one way is told of once."""
        of_jobs: dict[object, PlacedFinding] = {}
        for number, job in enumerate(jobs):
            for own in job["findings"]:
                key = (job["user"], job["name"], own["kind"]) if job["ended"] else (number, own["kind"])
                of_jobs.setdefault(key, placed(own, job["user"], job["name"], job["ended"], 0))["count"] += 1
        is_shown = viewer.admin and self._stopped_at is None
        of_server = server_findings(self.feeders, self.cache.status, self.users.problem) if is_shown else ()
        return gravest_first([*map(placed, of_server), *of_jobs.values(), *self.openings.findings(viewer)])

    def sample(self) -> None:
        """Adds a point to each history, and lets go of what is old."""
        self.feeders.sample()
        self.openings.sample()
        self.trainers.forget_old()
        self.job_statuses(record=self._stopped_at is None)

    def stop(self) -> None:
        """The server is about to dismiss its trainers. They go on, so their jobs stay as they last ran."""
        self._stopped_at = self._clock()

    def trainer_left(self, trainer: Trainer) -> None:
        if self._stopped_at is None:
            self.trainers.leave(trainer)

    def opening_ended(self, opening: Lease) -> None:
        self.cache.expect_change()
        if self.openings.end(opening) == "opened":
            self.counts.observe("open", time.time() - opening.began)

    def _job_status(self, group: TrainerGroup, record: bool, feeding_remedy: str) -> JobStatus:
        if group not in self._builders:
            assert group.run
            self._builders[group] = JobStatusBuilder(group.run, self._limits)
        if not isinstance(builder := self._builders[group], JobStatusBuilder):
            return builder
        silent_seconds = SILENT_SECONDS + SILENT_SECONDS_PER_TRAINER * len(self.trainers)
        now = self._clock() if self._stopped_at is None else self._stopped_at
        job = builder.build(self.trainers.snapshot(group), now, silent_seconds, feeding_remedy)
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
