"""Follows the registry and the feeders, and says how things stand.

The registry tells it on the event loop and the supervisor on its own thread, and both only make a note. All work that
grows with the ranks, the run or the cache is done by whoever asks, or on this module's two threads.
"""

import threading
import time
import weakref
from collections import Counter, deque
from collections.abc import Callable
from typing import Any

from headrace.errors import HeadraceError, UnavailableError
from headrace.version import VERSION
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.registry import Lease, Trainer
from headrace_server.core.counters import Counts, Snapshot
from headrace_server.core.errors import logging_errors
from headrace_server.monitoring.disk import CacheGauge
from headrace_server.monitoring.findings import findings_of
from headrace_server.monitoring.fleet import Fleet
from headrace_server.monitoring.ledger import Ledger, TrainerGroup
from headrace_server.monitoring.views import View, Watch
from headrace_server.storage.cache import Cache

LOOK_SECONDS = 2
# Reports slow down as trainers multiply, and so does the verdict that one has fallen silent.
SILENT_SECONDS, SILENT_SECONDS_PER_TRAINER = 8, 0.006
MOST_FAILURES, FAILURE_SECONDS, FAILURE_CHARACTERS = 5, 900, 1000
MOST_HISTORIES = 12
OUTCOMES = "opened", "failed", "abandoned"


class Monitor:
    def __init__(self, cache: Cache, clock: Callable[[], float] = time.monotonic) -> None:
        self.counts = Counts()  # of the server's own process
        self.ledger, self.fleet, self.cache = Ledger(clock), Fleet(self.counts, clock), CacheGauge(cache, clock)
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._cache_root, self._clock, self._began = cache.root, clock, time.time()
        self._openings: dict[Lease, None] = {}
        self._failures: deque[View] = deque(maxlen=MOST_FAILURES)
        self._looking = threading.Lock()
        self._watches: dict[TrainerGroup, Watch | View] = {}  # an ended crew has only its last view
        for name, work in ("headrace-monitor", self.look), ("headrace-cache-size", self.cache.measure):
            threading.Thread(target=_repeat, args=[weakref.WeakMethod(work)], name=name, daemon=True).start()

    def jobs(self, history: bool = False) -> dict[str, Any]:
        """What `headrace jobs --json` prints. docs/monitoring.md describes it."""
        now, total = time.time(), self.fleet.total()
        return {
            "version": VERSION,
            "time": now,
            "began": self._began,
            "jobs": self.views(history=history),
            "opening": self.openings(),
            "failures": [failure for failure in list(self._failures) if now - failure["time"] < FAILURE_SECONDS],
            "feeders": self.fleet.views(),
            "feeder_endings": self.fleet.endings(),
            "stages": self.fleet.recent_stages(),
            "refusals": dict(total.refusals),
            "cache": {"folder": str(self._cache_root), **self.cache.figures},
        }

    def views(self, history: bool = False, note: bool = False) -> list[View]:
        stages, views = self.fleet.recent_stages(), dict[TrainerGroup, View]()
        busiest = max(stages, key=lambda stage: stages[stage]["seconds"]) if stages["frame"]["calls"] else None
        with self._looking:
            crews = self.ledger.crews()
            self._watches = {crew: self._watches[crew] for crew in crews if crew in self._watches}
            for crew in crews:
                with logging_errors():  # one job must not hide the others
                    view = self._view(crew, note)
                    if not _was_only_opened(view):
                        views[crew] = view | {"findings": findings_of(view, busiest)}
            # The page has charts for a few jobs, those in trouble first, and a line for each of the others.
            for crew in sorted(views, key=lambda crew: not views[crew]["findings"])[: MOST_HISTORIES * history]:
                if isinstance(watch := self._watches[crew], Watch):
                    views[crew]["history"] = list(watch.history)
        return list(views.values())

    def openings(self) -> list[View]:
        return [
            {"name": each.spec.job.name, "seconds": time.time() - each.began, **each.runner.progress._asdict()}
            for each in list(self._openings)
        ]

    def look(self) -> None:
        """Adds a point to each history, and lets go of what is old."""
        self.fleet.look()
        self.ledger.forget_old()
        self.views(note=True)

    def opening_began(self, opening: Lease) -> None:
        self._openings[opening] = None

    def opening_ended(self, opening: Lease) -> None:
        del self._openings[opening]
        self.cache.expect_change()
        error = opening.future.exception()
        if error is None:
            self.outcomes["opened"] += 1
            self.counts.observe("open", time.time() - opening.began)
        elif opening.work.cancelled and isinstance(error, UnavailableError):
            self.outcomes["abandoned"] += 1
        else:
            self.outcomes["failed"] += 1
            text = str(error) if isinstance(error, HeadraceError) else "the server failed; see its log"
            self._failures.appendleft(
                {"name": opening.spec.job.name, "time": time.time(), "error": text[:FAILURE_CHARACTERS]}
            )

    def trainer_joined(self, trainer: Trainer) -> None:
        self.ledger.join(trainer)

    def trainer_reported(self, trainer: Trainer, report: pb.ReportRequest) -> None:
        self.ledger.report(trainer, report)

    def trainer_left(self, trainer: Trainer) -> None:
        self.ledger.leave(trainer)

    def feeder_started(self, name: str, node: str, address: str, pid: int) -> None:
        self.fleet.start(name, node, address, pid)

    def feeder_reported(self, name: str, counts: Snapshot) -> None:
        self.fleet.report(name, counts)

    def feeder_ended(self, name: str, reason: str) -> None:
        self.fleet.end(name, reason)

    def _view(self, crew: TrainerGroup, note: bool) -> View:
        if crew not in self._watches:
            assert crew.run
            self._watches[crew] = Watch(crew.run)
        if not isinstance(watch := self._watches[crew], Watch):
            return watch
        roll = self.ledger.roll_of(crew)
        view = watch.view(roll, self._clock(), SILENT_SECONDS + SILENT_SECONDS_PER_TRAINER * self.ledger.trainers)
        if roll.ended:  # its plan may be large, and nothing else holds it now
            self._watches[crew], crew.run = view, None
            return view
        if note:
            watch.note(view)
        return view


def _was_only_opened(view: View) -> bool:
    """As a loader is for its length or its state. One that came back may have had steps from an earlier server."""
    return view["state"] == "stopped" and not (view["received"]["batches"] or view["received"]["reconnects"])


def _repeat(work: "weakref.WeakMethod[Callable[[], None]]") -> None:
    """For as long as the work's owner lives."""
    while (function := work()) is not None:
        with logging_errors():
            function()
        del function
        time.sleep(LOOK_SECONDS)
