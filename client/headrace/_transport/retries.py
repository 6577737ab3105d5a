"""Decides how long to wait between attempts, and when to give up."""

import random
import time
from collections.abc import Callable

from headrace._transport.backend import CancelToken
from headrace.errors import UnavailableError
from headrace_proto.v1 import headrace_pb2 as pb

DEFAULT_TIMEOUT = 600
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
# Not the global generator, whose state a trainer saves and relies on.
_jitter = random.Random()


class RetryDeadline:
    """`address` is None in the process. `at_first` holds until the other side is first heard from."""

    def __init__(
        self,
        address: str | None,
        timeout: float | None,
        at_first: float | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._address, self._timeout, self._clock = address, timeout or DEFAULT_TIMEOUT, clock
        self._last: pb.Progress | None = None
        self._pause = FIRST_PAUSE
        self._restart(timeout or at_first or DEFAULT_TIMEOUT)
        self.failed("it gave no answer")

    @property
    def left(self) -> float:
        return self._allowed - (self._clock() - self._since)

    def heard(self, progress: pb.Progress) -> None:
        if progress != self._last:
            self._last = progress
            self._restart(self._timeout)
        self.failure = f"it is still {progress.stage}"
        self._remedy = "See what holds that up"
        self.check()

    def failed(self, what: str) -> None:
        self.failure = f"at {time.strftime('%H:%M:%S')}, {what}"
        self._remedy = "Check that `headrace serve` runs there and that both sides agree on TLS"

    def check(self) -> None:
        if self.left <= 0:
            who = f"the server at {self._address}" if self._address else "the loader's own feeder"
            raise UnavailableError(
                f"no progress from {who} in {self._allowed:g} s, since {self._since_text}: {self.failure}. "
                f"{self._remedy}, or raise `timeout`"
            )

    def pause(self, cancel_token: CancelToken) -> None:
        """Jitter keeps a thousand ranks from returning at once."""
        cancel_token.check(max(0, min(self._pause * _jitter.uniform(0.5, 1), self.left)))
        self._pause = min(2 * self._pause, LONGEST_PAUSE)
        self.check()

    def _restart(self, allowed: float) -> None:
        self._allowed, self._since, self._pause = allowed, self._clock(), FIRST_PAUSE
        self._since_text = time.strftime("%H:%M:%S")
