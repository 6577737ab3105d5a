"""Locks and pins as objects that their holders keep writing again, and that expire when those stop.

Ages are told by the store's clock alone. Every write is conditional, so a holder learns if it lost its lease.
"""

import atexit
import contextlib
import os
import random
import threading
import time
import uuid
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from typing_extensions import Self

from headrace.errors import CacheError, StaleRunError
from headrace_server.storage.backend import ABANDONED_SECONDS
from headrace_server.storage.s3.client import Client, Stat, tally

RELEASE_SECONDS = 3
_jitter = random.Random()
_releasing: dict[str, threading.Thread] = {}  # pins that are closed, and perhaps still in the store


class Terms(NamedTuple):
    """In seconds. A lock that expires by mistake costs an attempt, and a pin a run's blocks, so pins last longer."""

    renewal: float = 3
    lock: float = 15
    pin: float = 60


class Lease:
    """A lock that is free is an empty object, as a delete cannot be made conditional on every store."""

    def __init__(self, client: Client, path: str, terms: Terms) -> None:
        self._client, self._path, self._terms = client, path, terms
        self._owner, self._writes, self._tag = uuid.uuid4().hex.encode(), 0, ""
        self._is_lost, self._process = False, os.getpid()
        self._writing, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="headrace-lease", daemon=True)

    def take(self, replacing: str = "") -> bool:
        self._tag = replacing
        if is_taken := self._write():
            self._thread.start()
        return is_taken

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: Any) -> None:
        self.close()

    def close(self) -> None:
        self._closed.set()
        if self._process == os.getpid():
            self._thread.join(RELEASE_SECONDS)

    def pulse(self) -> None:
        """Its renewals show that."""

    def confirm(self) -> None:
        if not self._write():
            raise StaleRunError(f"a lock in {self._client.url} expired while it was held; open the job again")

    def _write(self) -> bool:
        with self._writing:
            while not self._is_lost:
                self._writes += 1  # the tag is a hash of the content, and must change
                if tag := self._client.put(self._path, b"%s %d" % (self._owner, self._writes), self._tag, quick=True):
                    self._tag = tag
                    return True
                self._is_lost = not self._find_own_tag()
            return False

    def _find_own_tag(self) -> bool:
        """A write whose answer was lost is tried again, and then fails on its own effect."""
        if not (found := self._client.get(self._path, quick=True)) or not found[0].startswith(self._owner):
            return False
        self._tag = found[1].tag
        return True

    def _keep(self) -> None:
        while not self._closed.wait(self._terms.renewal):
            try:
                self._renew()
            except CacheError as error:
                tally.fault("failed_renewals", f"a lease was not renewed, so a prune may take live blocks: {error}")
        with contextlib.suppress(CacheError), self._writing:
            self._release()

    def _renew(self) -> None:
        self._write()

    def _release(self) -> None:
        if not self._is_lost:
            self._client.put(self._path, b"", self._tag)


class _Share(Lease):
    """Its path is its own, so it can be deleted."""

    def _release(self) -> None:
        self._client.delete([self._path])


class _Pin(_Share):
    def close(self) -> None:
        """It does not wait, as a server closes pins on its event loop."""
        if self._process == os.getpid() and not self._closed.is_set():
            _releasing[self._path] = self._thread
            self._closed.set()

    def _renew(self) -> None:
        """One that a prune took for dead comes back."""
        self._client.put(self._path, uuid.uuid4().hex.encode(), quick=True)

    def _release(self) -> None:
        super()._release()
        _releasing.pop(self._path, None)


@atexit.register
def _finish_releasing() -> None:
    end = time.monotonic() + RELEASE_SECONDS
    for thread in list(_releasing.values()):
        thread.join(max(0, end - time.monotonic()))


@dataclass(frozen=True)
class Leases:
    client: Client
    terms: Terms

    def lock(self, key: str, shared: bool, wait: bool) -> Lease:
        """Each side first shows itself and then looks for the other, so of two that meet at least one gives way."""
        while not (lease := self._share(key) if shared else self._take(key)):
            if not wait:
                raise BlockingIOError
            time.sleep(_jitter.uniform(0.1, 0.4))
        return lease

    def _take(self, key: str) -> Lease | None:
        lease = Lease(self.client, f"locks/{key}", self.terms)
        if (free := self._free_tag(key)) is None or self._is_shared(key) or not lease.take(free):
            return None
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(lease)
            if self._is_shared(key):
                return None
            on_failure.pop_all()
        return lease

    def _share(self, key: str) -> Lease | None:
        lease = _Share(self.client, f"shares/{key}/{uuid.uuid4().hex}", self.terms)
        if self._free_tag(key) is None or not lease.take():
            return None
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(lease)
            if self._free_tag(key) is None:
                return None
            on_failure.pop_all()
        return lease

    def _free_tag(self, key: str) -> str | None:
        """None if the lock is held. One that has expired is freed first, so that its holder finds out."""
        if not (found := self.client.get(f"locks/{key}")):  # `head` cannot tell a missing object from a missing store
            return ""
        if not (stat := found[1]).size:
            return stat.tag
        return self.client.put(f"locks/{key}", b"", stat.tag) if self._is_older(stat, self.terms.lock) else None

    def _is_shared(self, key: str) -> bool:
        shares = self.client.listing(f"shares/{key}")
        expired = [path for path, stat in shares.items() if self._is_older(stat, self.terms.lock)]
        self.client.delete(expired)
        return len(shares) > len(expired)

    def pin(self, job_key: str, fingerprint: str) -> Lease:
        path = f"pins/{job_key}/{fingerprint}-{self.client.now() * 1000:.0f}-{uuid.uuid4().hex}"
        if not (pin := _Pin(self.client, path, self.terms)).take():
            raise CacheError(f"{self.client.url} refused to make a new object; use a store with conditional writes")
        return pin

    def pinned(self, job_key: str | None) -> list[str]:
        ages = _ages_of_pins(self.client, job_key)
        live = (path.rpartition("/")[2].split("-") for path, age in ages.items() if age <= self.terms.pin)
        return list(dict.fromkeys(name[0] for name in sorted(live, key=lambda name: name[1:], reverse=True)))

    def surely_pinned(self) -> list[str]:
        """After an outage every pin looks expired. So the store must answer for a while before that is believed."""
        impatient, calm_since = replace(self.client, patience=0), time.monotonic()
        while True:
            asked = time.monotonic()
            try:
                ages = _ages_of_pins(impatient, None)
            except CacheError:
                self.client.listing("pins")
                calm_since = time.monotonic()
                continue
            if time.monotonic() - asked > self.terms.pin / 2:  # a store that hangs takes no renewals either
                calm_since = time.monotonic()
            if max(ages.values(), default=0) <= self.terms.pin or asked - calm_since > 3 * self.terms.renewal:
                return [path.rpartition("/")[2].split("-")[0] for path, age in ages.items() if age <= self.terms.pin]
            time.sleep(self.terms.renewal / 6)

    def remove_expired(self) -> None:
        ages = {"pins": 2 * self.terms.pin} | dict.fromkeys(("locks", "shares", "probes"), ABANDONED_SECONDS)
        for folder, age in ages.items():
            self.client.delete([path for path, own in self.client.listing(folder).items() if self._is_older(own, age)])

    def _is_older(self, stat: Stat, seconds: float) -> bool:
        return self.client.now() - stat.changed > seconds


def _ages_of_pins(client: Client, job_key: str | None) -> dict[str, float]:
    closed, now = set(_releasing), client.now()
    pins = client.listing(f"pins/{job_key}" if job_key else "pins")
    return {path: now - stat.changed for path, stat in pins.items() if path not in closed}
