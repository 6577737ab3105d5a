"""Chooses the feeder that a rank reads from. None stands for the published address, which serves reads too."""

import time
from collections.abc import Sequence

SHUN_SECONDS = 30


class Routes:
    def __init__(self, number: int) -> None:
        self.feeders: Sequence[str] = ()
        self.number = number  # differs between ranks and between runs, which spreads both
        self._shunned: dict[str, float] = {}
        self._ever_answered = False
        self.failures = 0

    def choose(self) -> str | None:
        now = time.monotonic()
        self._shunned = {feeder: until for feeder, until in self._shunned.copy().items() if until > now}
        # Where no feeder has ever answered, a firewall probably hides them all.
        if self.failures % 2 or (self._shunned and not self._ever_answered) or not (feeders := self.feeders):
            return None
        own = feeders[self.number % len(feeders)]
        if own not in self._shunned:
            return own
        others = [feeder for feeder in feeders if feeder not in self._shunned]
        if not others:
            return own if self.failures else None
        return others[self.number // len(feeders) % len(others)]

    def answered(self, feeder: str | None) -> None:
        self._ever_answered |= feeder is not None
        self.failures = 0

    def failed(self, feeder: str | None) -> None:
        self.failures += 1
        if feeder is not None:
            self._shunned[feeder] = time.monotonic() + SHUN_SECONDS * (1 if self._ever_answered else 10)

    def forgive(self) -> None:
        """The fault was not the feeders'."""
        self._shunned, self.failures = {}, 0
