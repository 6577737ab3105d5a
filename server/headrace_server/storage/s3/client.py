"""Requests to the cache's bucket. A store that is down or throttles is waited for, and any other fault is raised."""

import atexit
import contextlib
import functools
import logging
import math
import os
import random
import re
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from headrace.errors import CacheError
from headrace_server.storage.s3 import access

Item = TypeVar("Item")
Result = TypeVar("Result")
log = logging.getLogger("headrace")

# Longer than a trainer waits by default, so that its `timeout` decides.
PATIENCE_SECONDS = 900
FIRST_PAUSE, LONGEST_PAUSE = 0.05, 1.0
PARALLEL_REQUESTS = 32
CLOCK_SECONDS = 60
# A large block may take long to send. A lease would expire meanwhile, so its writes are soon given up and made again.
USUAL_TIMEOUTS = {"connect_timeout": "5s", "read_timeout": "30s", "timeout": "300s"}
QUICK_TIMEOUTS = {"timeout": "4s"}
_STATUS = re.compile(r"status code: (\d{3})[^:\n]*")
_jitter = random.Random()
# Each store's time, and when that was by the monotonic clock.
_clocks: dict[tuple[str, str | None], tuple[float, float]] = {}


class Tally:
    """What this process has done, until it is reported."""

    def __init__(self) -> None:
        self._totals, self._lock, self._warned = Counter[str](), threading.Lock(), dict[str, float]()

    def add(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self._totals[name] += amount

    def fault(self, name: str, message: str) -> None:
        """Counts each, and logs one a minute."""
        self.add(name)
        if time.monotonic() > self._warned.get(name, -1):
            self._warned[name] = time.monotonic() + 60
            log.warning("%s", message)

    def take(self) -> Counter[str]:
        with self._lock:
            taken, self._totals = self._totals, Counter()
        return taken


tally = Tally()
_is_ending = threading.Event()


def stop_waiting() -> None:
    """For a process that is ending. From now on, a request that fails is not made again."""
    _is_ending.set()


# `atexit` would come too late, as Python first waits for the threads of every pool.
getattr(threading, "_register_atexit", atexit.register)(stop_waiting)


class Stat(NamedTuple):
    size: int
    changed: float  # by the store's clock
    tag: str

    @classmethod
    def of(cls, meta: Any) -> "Stat":
        return cls(meta["size"], meta["last_modified"].timestamp(), meta["e_tag"] or "")


def _library() -> Any:
    try:
        import obstore
    except ImportError:
        raise CacheError("a cache in S3 needs obstore; install the `server` extra under Python 3.11 or later") from None
    return obstore


class _Connection:
    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket, self._prefix, self._config = bucket, prefix, dict[str, str]()
        self.refresh()

    def refresh(self) -> None:
        """The keys in a file may have been replaced, and the region may have been a guess."""
        config = access.profile_keys() | {"region": access.region_of(self._bucket), "conditional_put": "etag"}
        if endpoint := access.endpoint():
            config["endpoint"] = endpoint
        if config != self._config:
            make = functools.partial(_library().store.S3Store, self._bucket, prefix=self._prefix, config=config)
            self.usual, self.quick = (
                make(client_options={"allow_http": True, **own}, retry_config={"max_retries": 0})
                for own in (USUAL_TIMEOUTS, QUICK_TIMEOUTS)
            )
            self._config = config


@functools.lru_cache(16)
def _connection(bucket: str, prefix: str, settings: object, process: int) -> _Connection:
    return _Connection(bucket, prefix)


@dataclass(frozen=True)
class Client:
    """It holds no credentials, so it can be sent to another machine, which uses its own."""

    url: str  # for messages
    bucket: str
    prefix: str
    patience: float = PATIENCE_SECONDS

    @functools.cached_property
    def _connection(self) -> _Connection:
        return _connection(self.bucket, self.prefix, access.settings(), os.getpid())

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_connection"}

    def each(self, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """In parallel. The threads are this call's own, so that one job's large read holds up no other's."""
        if len(items) < 2:
            return list(map(function, items))
        with ThreadPoolExecutor(min(PARALLEL_REQUESTS, len(items)), "headrace-s3") as pool:
            return list(pool.map(function, items))

    def get(self, path: str, quick: bool = False) -> tuple[bytes, Stat] | None:
        def whole(store: Any) -> tuple[bytes, Stat]:
            stat = Stat.of((found := store.get(path)).meta)
            return bytes(found.bytes()), stat

        if found := self._call(whole, quick):
            tally.add("s3_read_bytes", len(found[0]))
        return found

    def get_range(self, path: str, start: int, stop: int) -> memoryview | None:
        """Fewer bytes if the object is too short."""
        content = self._call(lambda store: memoryview(store.get_range(path, start=start, end=stop)))
        tally.add("s3_read_bytes", len(content or b""))
        return content

    def head(self, path: str) -> Stat | None:
        return self._call(lambda store: Stat.of(store.head(path)), has_body=False)

    def put(self, path: str, content: Any, replacing: str | None = None, quick: bool = False) -> str | None:
        """The new tag. With `replacing`, None unless the object had that tag, or for "" was absent."""
        mode = "overwrite" if replacing is None else {"e_tag": replacing} if replacing else "create"
        return self._call(lambda store: str(store.put(path, content, mode=mode, use_multipart=False)["e_tag"]), quick)

    def delete(self, paths: Sequence[str], before: Callable[[], None] = lambda: None) -> None:
        """`before` is called ahead of every request, and of every retry."""

        def some(store: Any, start: int) -> None:
            before()
            store.delete(paths[start : start + 1000])

        for start in range(0, len(paths), 1000):
            self._call(functools.partial(some, start=start))

    def listing(self, folder: str) -> dict[str, Stat]:
        """By path, at any depth."""
        found = self._call(lambda store: store.list(folder or None, chunk_size=1000).collect())
        return {meta["path"]: Stat.of(meta) for meta in found or ()}

    def now(self) -> float:
        """The store's time, so that no machine's clock matters. It may be a second or so behind."""
        then, asked = _clocks.get((self.bucket, access.endpoint()), (0, -math.inf))
        while time.monotonic() - asked > CLOCK_SECONDS:
            self.put(path := f"probes/{uuid.uuid4().hex}", b"time")
            if found := self.get(path):
                then, asked = _clocks[self.bucket, access.endpoint()] = found[1].changed, time.monotonic()
                self.delete([path])
            else:
                raise CacheError(f"{self.url} lost an object that was just written; use a store that is consistent")
        return then + time.monotonic() - asked

    def _call(self, request: Callable[[Any], Result], quick: bool = False, has_body: bool = True) -> Result | None:
        """None if the object is missing, or if a condition does not hold."""
        began, pause, may_refresh = time.monotonic(), FIRST_PAUSE, True
        while True:
            tally.add("s3_requests")
            try:
                return request(self._connection.quick if quick else self._connection.usual)
            except (_library().exceptions.BaseError, OSError) as error:
                status, code, reason = _understood(error)
            # A gateway whose store is down says 404 too. To believe that would lose a write, or hide all pins.
            if status in (412, 416) or code == "NoSuchKey" or (status == 404 and not has_body):
                return None
            if not _may_pass(status, code):
                if not may_refresh:
                    raise CacheError(f"cannot use the cache at {self.url} ({reason}); {_remedy(status, code)}")
                may_refresh = False
                with contextlib.suppress(OSError):
                    self._connection.refresh()
                continue
            if time.monotonic() - began >= self.patience or _is_ending.is_set():
                raise CacheError(
                    f"the cache at {self.url} did not answer in {time.monotonic() - began:.0f} s ({reason}); "
                    "check the store, this machine's way to it and its role, and AWS_ENDPOINT_URL"
                )
            tally.fault("s3_retries", f"the cache at {self.url} does not answer ({reason}); trying again")
            time.sleep(pause * _jitter.uniform(0.5, 1))
            pause = min(2 * pause, LONGEST_PAUSE)


def _understood(error: Exception) -> tuple[int, str, str]:
    """The HTTP status or 0, S3's name for the fault, and a short reason. The library gives these only as text."""
    text = str(error).partition("Debug source:")[0].strip()
    code = found[1] if (found := re.search(r"<Code>(\w+)</Code>", text)) else ""
    if found := _STATUS.search(text):
        return int(found[1]), code, " ".join(filter(None, [found[0].partition(": ")[2], code]))
    reason = text.rpartition(" - ")[2][:200]
    return 301 if "redirect" in reason else 404 if isinstance(error, FileNotFoundError) else 0, code, reason


def _may_pass(status: int, code: str) -> bool:
    """409 is S3's answer to conditional writes that meet, and RequestTimeout to a stalled upload."""
    if code in ("NoSuchBucket", "RequestTimeout"):
        return code == "RequestTimeout"
    return status in (0, 404, 408, 409, 429) or (status >= 500 and status != 501)


def _remedy(status: int, code: str) -> str:
    if code == "NoSuchBucket":
        return "make the bucket, or check its name"
    if code == "RequestTimeTooSkewed":
        return "set this machine's clock, as S3 refuses requests that are signed 15 minutes off"
    if status in (401, 403) or "Token" in code:
        return "check this machine's credentials, which must let it read, write, list and delete there"
    if status == 501:
        return "the cache needs conditional writes, so use a store that has them, or a folder"
    return "check the bucket's name, AWS_REGION and AWS_ENDPOINT_URL"
