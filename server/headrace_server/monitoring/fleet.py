"""The feeders, and their counts summed so that no total goes down when one ends."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from headrace_server.core.counters import Counts, Latency, Snapshot

READ_STAGES = "queue", "frame", "send"
ENDINGS = "died", "silent", "moved"
RECENT_LOOKS = 6
# Trainers read in bursts, so a feeder's speed is taken over longer.
RECENT_REPORTS = 30
OWN = "server"


@dataclass
class _Feeder:
    node: str
    address: str
    pid: int
    began: float = field(default_factory=time.time)
    counts: Snapshot = field(default_factory=Snapshot)
    sent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=RECENT_REPORTS))


def summed(snapshots: Iterable[Snapshot]) -> Snapshot:
    total = Snapshot()
    for each in snapshots:
        total.totals.update(each.totals)
        total.refusals.update(each.refusals)
        for name, level in each.levels.items():
            total.levels[name] = total.levels.get(name, 0) + level
        for stage, latency in each.latencies.items():
            before = total.latencies.get(stage) or Latency()
            buckets = [one + other for one, other in zip(before.buckets, latency.buckets)]
            total.latencies[stage] = Latency(buckets, before.seconds + latency.seconds)
    return total


class Fleet:
    """The server's own process is a feeder too: trainers fall back on it."""

    def __init__(self, own: Counts, clock: Callable[[], float]) -> None:
        self._own, self._clock = own, clock
        self._lock = threading.Lock()
        self._feeders = {OWN: _Feeder("", "", os.getpid())}
        self._retired = Snapshot()
        self._endings = Counter(dict.fromkeys(ENDINGS, 0))
        self._looks: deque[dict[str, Latency]] = deque([{}], maxlen=RECENT_LOOKS)

    def start(self, name: str, node: str, address: str, pid: int) -> None:
        with self._lock:
            self._feeders[name] = _Feeder(node, address, pid)

    def report(self, name: str, counts: Snapshot) -> None:
        with self._lock:
            self._feeders[name].counts = counts
            self._feeders[name].sent.append((self._clock(), counts.totals["sent_bytes"]))

    def end(self, name: str, reason: str) -> None:
        with self._lock:
            self._endings[reason] += 1
            if feeder := self._feeders.pop(name, None):  # one that could not start was never here
                self._retired = summed([self._retired, feeder.counts])
                self._retired.levels.clear()

    def look(self) -> None:
        """To be called now and then. What is recent is measured between these calls."""
        self.report(OWN, self._own.snapshot())
        self._looks.append(self.total().latencies)

    def total(self) -> Snapshot:
        with self._lock:
            others = [self._retired, *(feeder.counts for name, feeder in self._feeders.items() if name != OWN)]
        return summed([self._own.snapshot(), *others])

    def endings(self) -> dict[str, int]:
        with self._lock:
            return dict(self._endings)

    def recent_stages(self) -> dict[str, dict[str, float]]:
        """The calls of each stage of a read, and the seconds they took."""
        before, now = self._looks[0], self._looks[-1]
        pairs = {stage: (before.get(stage) or Latency(), now.get(stage) or Latency()) for stage in READ_STAGES}
        return {
            stage: {"calls": sum(new.buckets) - sum(old.buckets), "seconds": new.seconds - old.seconds}
            for stage, (old, new) in pairs.items()
        }

    def views(self) -> list[dict[str, Any]]:
        with self._lock:
            return [_view(name, feeder) for name, feeder in self._feeders.items()]

    def __len__(self) -> int:
        return len(self._feeders) - 1


def _view(name: str, feeder: _Feeder) -> dict[str, Any]:
    (then, before), (now, sent) = (feeder.sent[0], feeder.sent[-1]) if feeder.sent else ((0, 0), (0, 0))
    return {
        "name": name,
        "node": feeder.node,
        "address": feeder.address,
        "pid": feeder.pid,
        "began": feeder.began,
        "reads": int(feeder.counts.levels.get("streams", 0)),
        "plan_bytes": int(feeder.counts.levels.get("plan_bytes", 0)),
        "sent_bytes": sent,
        "bytes_per_second": (sent - before) / (now - then) if now > then else 0.0,
    }
