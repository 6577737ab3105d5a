"""Watches how many collectives this rank has begun, which tells a server whom the other ranks wait for.

Under DDP all ranks take each step together, so their positions cannot tell a slow or hung rank from those that it holds
up. The thread that reports does the watching, so the training loop runs no code for it.
"""

import contextlib
import sys
import time
from collections import deque
from collections.abc import Callable

from headrace_proto.v1 import headrace_pb2 as pb

POLL_SECONDS = 0.02
KEPT_INTERVALS = 32


class CollectiveWatch:
    def __init__(self, world_size: int) -> None:
        self._world_size = world_size
        self._intervals: deque[tuple[int, float, float]] = deque(maxlen=KEPT_INTERVALS)
        self._current = 0, 0.0, 0.0  # the count, and when it was first and last seen

    def watch(self, seconds: float, sleep: Callable[[float], None]) -> None:
        until = time.monotonic() + seconds
        while (now := time.monotonic()) < until and (count := self._begun()):
            before, start, stop = self._current
            if count != before and stop > start:
                self._intervals.append(self._current)
            self._current = count, start if count == before else time.monotonic(), now
            sleep(POLL_SECONDS)
        sleep(max(0.0, until - now))

    def add_to(self, report: pb.ReportRequest) -> None:
        if begun := self._begun():
            counts, starts, stops = zip(*intervals) if (intervals := self._intervals.copy()) else ((), (), ())
            own = pb.Collectives(begun=begun, clock=time.monotonic(), counts=counts, starts=starts, stops=stops)
            report.collectives.CopyFrom(own)

    def _begun(self) -> int:
        """0 unless the ranks are the default process group. With model parallelism, some wait for others by design."""
        with contextlib.suppress(Exception):  # no torch, no group, or a backend that does not count
            group = sys.modules["torch.distributed"].group.WORLD
            if group.size() == self._world_size > 1:
                return int(group._get_sequence_number_for_group())
        return 0
