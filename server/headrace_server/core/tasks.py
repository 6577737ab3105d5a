"""Spreads the tasks of one job over workers, and says how far they are."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple, Protocol, TypeVar

from headrace.errors import UnavailableError
from headrace_proto.v1 import headrace_pb2 as pb

Item = TypeVar("Item")
Result = TypeVar("Result")

# No task is meant to take more than about a minute.
STALL_SECONDS = 1800
# Nodes come and go.
WIDTH_SECONDS = 2


class Workers(Protocol):
    def width(self) -> int:
        """How many tasks one job may have under way, as more would hold up other jobs. 0: there is no worker yet."""

    def submit(self, function: Callable[[Item], Result], item: Item) -> Future[Result]: ...


class Threads:
    """Workers in this process. Arrow, NumPy and the tokenizers all release the GIL."""

    def __init__(self) -> None:
        self._count = min(16, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
        self._pool = ThreadPoolExecutor(self._count, "headrace-work")

    def width(self) -> int:
        return self._count

    def submit(self, function: Callable[[Item], Result], item: Item) -> Future[Result]:
        return self._pool.submit(function, item)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


class Progress(NamedTuple):
    stage: str
    done: int = 0
    total: int = 0


class TaskRunner:
    """Another thread may read `progress` and `pulse`, and may set `cancelled`."""

    def __init__(self, workers: Workers | None = None) -> None:
        self.workers = workers
        self.progress = Progress("opening")
        self.pulse = 0
        self.on_pulse: Callable[[], object] = lambda: None
        self.cancelled = False

    def message(self) -> pb.Progress:
        return pb.Progress(**self.progress._asdict(), pulse=self.pulse)

    def announce(self, stage: str, done: int = 0, total: int = 0, blocked: bool = False) -> None:
        if self.cancelled:
            raise UnavailableError("the job was closed while it was being opened; open it again")
        self.progress = Progress(stage, done, total)
        if not blocked:
            self.pulse += 1
            self.on_pulse()

    def map(
        self, stage: str, function: Callable[[Item], Result], items: Sequence[Item], light: bool = False
    ) -> list[Result]:
        """`light` work is done here, as handing it out costs more. Of several errors, the first item's is raised."""
        if light or (workers := self.workers) is None:
            results = []
            for done, item in enumerate(items):
                self.announce(stage, done, len(items))
                results.append(function(item))
            return results
        futures: list[Future[Result]] = []
        running: set[Future[Any]] = set()
        failed, last_finish, width = False, time.monotonic(), workers.width()
        measured = last_finish
        while running or (len(futures) < len(items) and not failed):
            if time.monotonic() - measured > WIDTH_SECONDS:
                width, measured = workers.width(), time.monotonic()
            label = stage if width else f"waiting for a node with a CPU before {stage}"
            self.announce(label, len(futures) - len(running), len(items), blocked=not width)
            while len(futures) < len(items) and len(running) < max(width, 1) and not failed:
                futures.append(workers.submit(function, items[len(futures)]))
                running.add(futures[-1])
            finished, running = wait(running, 0.1, FIRST_COMPLETED)
            failed = failed or any(future.exception() for future in finished)
            if finished:
                last_finish = time.monotonic()
            elif time.monotonic() - last_finish > STALL_SECONDS:
                raise UnavailableError(
                    f"{stage}: no task ended in {STALL_SECONDS} s; check that the cluster has a free CPU, "
                    "and that the data and the cache can be reached"
                )
        return [future.result() for future in futures]


def in_background(function: Callable[[], Result]) -> Future[Result]:
    """On a thread of its own, which holds up neither other jobs, as a pool's would, nor the end of the process."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="headrace-background", daemon=True).start()
    return future
