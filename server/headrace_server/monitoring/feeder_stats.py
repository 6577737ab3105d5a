"""The feeders, and their counts summed so that no total goes down when one ends."""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from headrace_server.core.counters import Counts, Histogram, Snapshot
from headrace_server.monitoring.status import FeederStatus, LocalCacheStatus

READ_STAGES = "queue", "frame", "send"
ENDINGS = "died", "silent", "moved", "idle"
RECENT_SAMPLES = 6
# Trainers read in bursts, so a feeder's speed is taken over longer.
RECENT_REPORTS = 30
# Faults stay in the findings for so long.
RECENT_SECONDS = 900
OWN = "server"


@dataclass
class _Feeder:
    node: str
    address: str
    pid: int
    began: float = field(default_factory=time.time)
    counts: Snapshot = field(default_factory=Snapshot)
    sent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=RECENT_REPORTS))


def _sum(snapshots: Iterable[Snapshot]) -> Snapshot:
    total = Snapshot()
    for each in snapshots:
        total.totals.update(each.totals)
        total.refusals.update(each.refusals)
        total.gauges.update(each.gauges)
        for stage, latency in each.latencies.items():
            before = total.latencies.get(stage) or Histogram()
            buckets = [one + other for one, other in zip(before.buckets, latency.buckets)]
            total.latencies[stage] = Histogram(buckets, before.seconds + latency.seconds)
    return total


class FeederStats:
    """The server's own process is a feeder too: trainers fall back on it."""

    def __init__(self, own: Counts, clock: Callable[[], float]) -> None:
        self._own, self._clock = own, clock
        self.wanted = 0  # the pool sets it
        self.most: int | None = None  # the upper bound, if they scale
        self._lock = threading.Lock()
        self._feeders = {OWN: _Feeder("", "", os.getpid())}
        self._of_ended = Snapshot()
        self._endings = Counter(dict.fromkeys(ENDINGS, 0))
        self._samples: deque[dict[str, Histogram]] = deque([{}], maxlen=RECENT_SAMPLES)
        self._earlier_totals: deque[tuple[float, Counter[str]]] = deque([(clock(), Counter())])
        self._served_at = clock()  # when there last was a feeder, or none was wanted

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
                self._of_ended = _sum([self._of_ended, feeder.counts])
                self._of_ended.gauges.clear()

    def sample(self) -> None:
        """To be called now and then. What is recent is measured between these calls."""
        self.report(OWN, self._own.snapshot())
        self._samples.append(self.total().latencies)
        now, earlier = self._clock(), self._earlier_totals
        if now - earlier[-1][0] >= RECENT_SECONDS / RECENT_REPORTS:
            earlier.append((now, self._totals()))
        while len(earlier) > 1 and now - earlier[0][0] > RECENT_SECONDS:
            earlier.popleft()
        if len(self) or not self.wanted:
            self._served_at = now

    def seconds_without(self) -> float:
        return 0 if len(self) or not self.wanted else self._clock() - self._served_at

    def recent_totals(self) -> Counter[str]:
        return self._totals() - self._earlier_totals[0][1]

    def local_cache(self) -> LocalCacheStatus:
        if not (limit := self.highest("local_cache_limit_bytes")):
            return {}
        recent, held = self.recent_totals(), self.highest("local_cache_bytes")
        hit, missed = recent["local_cache_hit_bytes"], recent["local_cache_miss_bytes"]
        return {"bytes": held, "limit_bytes": limit, "hit_bytes": hit, "miss_bytes": missed}

    def _totals(self) -> Counter[str]:
        endings = self.endings()
        return self.total().totals + Counter(restarts=endings["died"] + endings["silent"])

    def total(self) -> Snapshot:
        with self._lock:
            others = [self._of_ended, *(feeder.counts for name, feeder in self._feeders.items() if name != OWN)]
        return _sum([self._own.snapshot(), *others])

    def highest(self, gauge: str) -> int:
        """For what the feeders of one machine have in common, and so cannot be summed."""
        with self._lock:
            return max(feeder.counts.gauges[gauge] for feeder in self._feeders.values())

    def endings(self) -> dict[str, int]:
        with self._lock:
            return dict(self._endings)

    def recent_stages(self) -> dict[str, dict[str, float]]:
        """The calls of each stage of a read, and the seconds they took."""
        before, now = self._samples[0], self._samples[-1]
        pairs = {stage: (before.get(stage, Histogram()), now.get(stage, Histogram())) for stage in READ_STAGES}
        return {
            stage: {"calls": sum(new.buckets) - sum(old.buckets), "seconds": new.seconds - old.seconds}
            for stage, (old, new) in pairs.items()
        }

    def statuses(self) -> list[FeederStatus]:
        with self._lock:
            return [_status(name, feeder) for name, feeder in self._feeders.items()]

    def __len__(self) -> int:
        return len(self._feeders) - 1


def _status(name: str, feeder: _Feeder) -> FeederStatus:
    (then, before), (now, sent) = (feeder.sent[0], feeder.sent[-1]) if feeder.sent else ((0, 0), (0, 0))
    return {
        "name": name,
        "node": feeder.node,
        "address": feeder.address,
        "pid": feeder.pid,
        "began": feeder.began,
        "reads": feeder.counts.gauges["streams"],
        "plan_bytes": feeder.counts.gauges["plan_bytes"],
        "sent_bytes": sent,
        "bytes_per_second": (sent - before) / (now - then) if now > then else 0.0,
    }
