"""Decides at which feeder to try again, how long to wait before that, and when to give up."""

import random
import time
from collections.abc import Callable, Sequence

from headrace._transport.backend import CancelToken
from headrace.errors import UnavailableError
from headrace_proto.v1 import headrace_pb2 as pb

DEFAULT_TIMEOUT = 600
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 2.0
# Not the global generator, whose state a trainer saves and relies on.
_jitter = random.Random()
BACKOFF_SECONDS = 30


class RetryDeadline:
    """`address` is None in the process. `at_first` holds until the other side is first heard from."""

    def __init__(
        self, address: str | None, timeout: float | None, clock: Callable[[], float], at_first: float | None = None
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


def feeder_number(fingerprint: str, striping: pb.Striping, step: int, rank: int) -> int:
    """Runs begin at different feeders. Ranks do too, unless one feeder is to read a stripe's rows for all."""
    stripe = step // striping.steps if striping.steps else 0
    return int(fingerprint[:4], 16) + stripe + (rank if striping.costly or not striping.steps else 0)


class FeederRouter:
    """Chooses the feeder to read from. None stands for the published address, which serves reads too."""

    def __init__(self) -> None:
        self.feeders: Sequence[str] = ()
        self._backoff: dict[str, float] = {}  # feeders that failed, and until when each is passed over
        self._ever_answered = False
        self.failures = 0  # since any call was last answered

    def choose(self, number: int, tries: int) -> str | None:
        """`number` counts through the feeders, round and round. Every second try goes to the published address."""
        now = time.monotonic()
        self._backoff = {feeder: until for feeder, until in self._backoff.copy().items() if until > now}
        # Where no feeder has ever answered, a firewall probably hides them all.
        if tries % 2 or (self._backoff and not self._ever_answered) or not (feeders := self.feeders):
            return None
        own = feeders[number % len(feeders)]
        if own not in self._backoff:
            return own
        others = [feeder for feeder in feeders if feeder not in self._backoff]
        if not others:
            return own if tries else None
        return others[number // len(feeders) % len(others)]

    def answered(self, feeder: str | None) -> None:
        self._ever_answered |= feeder is not None
        self.failures = 0

    def failed(self, feeder: str | None) -> None:
        self.failures += 1
        if feeder is not None:
            self._backoff[feeder] = time.monotonic() + BACKOFF_SECONDS * (1 if self._ever_answered else 10)

    def reset(self) -> None:
        """The fault was not the feeders'."""
        self._backoff, self.failures = {}, 0
