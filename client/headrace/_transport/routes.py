"""Chooses the feeder that a rank reads from. None stands for the published address, which serves reads too."""

import time
from collections.abc import Sequence

BACKOFF_SECONDS = 30


class FeederRouter:
    def __init__(self, offset: int) -> None:
        self.feeders: Sequence[str] = ()
        self.offset = offset  # differs between ranks and between runs, which spreads both
        self._backoff: dict[str, float] = {}  # feeders that failed, and until when each is passed over
        self._ever_answered = False
        self.failures = 0

    def choose(self) -> str | None:
        now = time.monotonic()
        self._backoff = {feeder: until for feeder, until in self._backoff.copy().items() if until > now}
        # Where no feeder has ever answered, a firewall probably hides them all.
        if self.failures % 2 or (self._backoff and not self._ever_answered) or not (feeders := self.feeders):
            return None
        own = feeders[self.offset % len(feeders)]
        if own not in self._backoff:
            return own
        others = [feeder for feeder in feeders if feeder not in self._backoff]
        if not others:
            return own if self.failures else None
        return others[self.offset // len(feeders) % len(others)]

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
