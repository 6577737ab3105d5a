"""How runs and users share one port. All of it is used from the event loop alone."""

import asyncio
import contextlib
import math
import time
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator

from headrace.errors import LimitError
from headrace_server.api.callers import Caller
from headrace_server.core.quota import has_room

FORGOTTEN_AFTER = 5  # periods of decay
FULL_REST_AT = 0.2  # what lighter users have had, over what this one has


class Held(Counter[str]):
    """How much of something each user has now. Those who have none are left out."""

    @contextlib.contextmanager
    def taking(self, user: str, amount: int) -> Iterator[None]:
        self[user] += amount
        try:
            yield
        finally:
            self[user] -= amount
            if not self[user]:
                del self[user]

    def is_past(self, limit: int, user: str) -> bool:
        """Whether all have more than the limit together, and this user has more than an equal part of it."""
        return self.total() > limit and self[user] * len(self.keys() | {user}) > limit


class StreamLimiter:
    """Counts the calls that are open on one port."""

    def __init__(self, limit: int) -> None:
        self._limit, self.open = limit, Held()

    def held(self, caller: Caller) -> contextlib.AbstractContextManager[None]:
        if not has_room(self._limit, self.open, caller.user.name, len(caller.users.names)):
            kept = ", with those kept for other users" * (len(caller.users.names) > 1)
            raise LimitError(f"the server has its limit of {self._limit:,} streams open{kept}; raise --max-streams")
        return self.open.taking(caller.user.name, 1)


class Places:
    """Each key has so many places, which go to those who ask in the order that they ask."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._free: weakref.WeakValueDictionary[Hashable, asyncio.Semaphore] = weakref.WeakValueDictionary()

    async def take(self, key: Hashable) -> contextlib.ExitStack:
        """Closing the result gives the place back. Closing it again does nothing."""
        free = self._free.setdefault(key, asyncio.Semaphore(self._count))
        await free.acquire()
        (place := contextlib.ExitStack()).callback(free.release)
        return place


def close_after(seconds: float, place: contextlib.ExitStack) -> None:
    place.callback(asyncio.get_running_loop().call_later(seconds, place.close).cancel)


class RecentUse:
    """The CPU time that each user has had here of late. The past decays by a factor of e in `seconds`."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._seconds, self._clock = seconds, clock
        self._used: dict[str, tuple[float, float]] = {}  # how much, and as of when

    def has_others(self, user: str) -> bool:
        return len(self._used) > (user in self._used)

    def add(self, user: str, seconds: float) -> float:
        """Gives the time for which the user should now rest, in favour of those who have had less.

        Threads take turns at the GIL, so a small job is slow for as long as a large one computes at all. The rest is
        at most as long as the work, and next to nothing if the others ask for little.
        """
        now, forgotten = self._clock(), FORGOTTEN_AFTER * self._seconds
        self._used = {name: own for name, own in self._used.items() if now - own[1] < forgotten}
        recent = {name: used * math.exp((then - now) / self._seconds) for name, (used, then) in self._used.items()}
        own = recent.pop(user, 0) + seconds
        self._used[user] = own, now
        lighter = sum(used for used in recent.values() if used < own)
        return seconds * min(1, lighter / (FULL_REST_AT * own)) if lighter else 0
