"""How much a loader reads ahead, and how long it waits. Tests pass other values, as `Loader(job, _tuning=...)`."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from headrace._wire.protocol import USUAL_READ_BYTES

# What all ranks together read at once, so that they stay within the few windows that a feeder keeps cut.
WORLD_BYTES = 2**30


@dataclass(frozen=True)
class Tuning:
    usual_read_bytes: int = USUAL_READ_BYTES
    min_frames: int = 2  # prefetched, however large they are
    stripe_bytes: int = 128 * 2**20  # of all the stripes that a rank reads at once
    slow_read_seconds: float = 1
    # Without a `timeout`, a mistyped address fails soon, and a run that has begun outlasts a server's restart.
    first_contact_seconds: float = 10
    # Keepalive does not notice a feeder whose Python is stuck. The deadline doubles each time that it passes.
    call_seconds: float = 12
    costly_call_seconds: float = 120  # longer than a feeder allows for one row, so that its message arrives
    retry_seconds: float = 0.5
    last_report_seconds: float = 1
    clock: Callable[[], float] = time.monotonic  # times the reads, the progress shown and a server's `timeout`

    def read_bytes(self, world_size: int) -> int:
        return min(max(WORLD_BYTES // world_size, 2**18), self.usual_read_bytes)

    def next_read_bytes(self, world_size: int, last: int, seconds: float, starved: bool) -> int:
        """Reads grow while the trainer has to wait, as large frames cost less and a feeder idles between reads."""
        usual = self.read_bytes(world_size)
        # On a slow link large frames only arrive later, and more is lost with each deadline that passes.
        most = 4 * usual if seconds < self.slow_read_seconds else self.usual_read_bytes
        # They shrink slowly, as a feeder pauses again at its next window.
        return max(usual, min(2 * last if starved else last * 7 // 8, most, 2 * WORLD_BYTES // world_size))

    def has_room(self, frames: int, size: int, read_bytes: int) -> bool:
        """Another read begins when less than a read is waiting."""
        return size < read_bytes or frames < self.min_frames
