"""Decides how long to wait between attempts, and when to give up."""

import random
import time

from headrace.backend import Stop
from headrace.errors import UnavailableError

FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
# Not the global generator, whose state a trainer saves and relies on.
_jitter = random.Random()


class Patience:
    def __init__(self, address: str, timeout: float) -> None:
        self._address, self._timeout = address, timeout
        self.progressed()

    def progressed(self) -> None:
        self._since, self._pause = time.monotonic(), FIRST_PAUSE
        self._clock_time = time.strftime("%H:%M:%S")
        self.failure = "it did not answer"

    @property
    def left(self) -> float:
        return self._timeout - (time.monotonic() - self._since)

    def failed(self, what: str) -> None:
        self.failure = f"at {time.strftime('%H:%M:%S')}, {what}"

    def check(self) -> None:
        if self.left <= 0:
            raise UnavailableError(
                f"no progress from the server at {self._address} in {self._timeout:g} s, since {self._clock_time}: "
                f"{self.failure}. Check that `headrace serve` runs there and that both sides agree on TLS, "
                "or raise `timeout`"
            )

    def pause(self, stop: Stop) -> None:
        """Jitter keeps a thousand ranks from returning at once."""
        stop.check(max(0, min(self._pause * _jitter.uniform(0.5, 1), self.left)))
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self.check()
