"""What one process has done since it started. A feeder sends a snapshot with each heartbeat."""

import bisect
import copy
import threading
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

LATENCY_BOUNDS = (0.0005, 0.002, 0.008, 0.032, 0.128, 0.5, 2, 8, 32, 128)


@dataclass
class Histogram:
    buckets: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))
    seconds: float = 0


@dataclass
class Snapshot:
    totals: Counter[str] = field(default_factory=Counter)
    gauges: Counter[str] = field(default_factory=Counter)
    refusals: Counter[str] = field(default_factory=Counter)
    latencies: dict[str, Histogram] = field(default_factory=dict)


def of_user(name: str, user: str) -> str:
    return f"{name}/{user}"


class Counts:
    def __init__(self) -> None:
        self._now = Snapshot()
        self._lock = threading.Lock()

    def add(self, name: str, amount: int, user: str | None = None) -> None:
        with self._lock:
            self._now.totals[name] += amount
            if user is not None:
                self._now.totals[of_user(name, user)] += amount

    def set_by_user(self, name: str, values: Mapping[str, int]) -> None:
        """Those who are left out have none."""
        with self._lock:
            for key in [key for key in self._now.gauges if key.startswith(of_user(name, ""))]:
                del self._now.gauges[key]
            self._now.gauges.update({of_user(name, user): value for user, value in values.items()})

    def set(self, name: str, value: int) -> None:
        with self._lock:
            self._now.gauges[name] = value

    def refused(self, reason: str) -> None:
        with self._lock:
            self._now.refusals[reason] += 1

    def observe(self, stage: str, seconds: float) -> None:
        with self._lock:
            latency = self._now.latencies.get(stage) or self._now.latencies.setdefault(stage, Histogram())
            latency.buckets[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1
            latency.seconds += seconds

    def snapshot(self) -> Snapshot:
        with self._lock:
            return copy.deepcopy(self._now)
