"""Works on one run's rows in parallel while they are served. Each run has its own, so none holds up another."""

import os
import pickle
import queue
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from headrace.errors import DataError, UnavailableError
from headrace_server.core.row_process import STARTING, ProcessEndedError, RowProcess
from headrace_server.core.stages import Stages, in_stages

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_WORKERS = 16  # unless more are asked for
MOST_ROWS = 64  # handed to a process at once
# A process may also be killed from outside, as for lack of memory.
TRIES = 3


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class RowLimits(NamedTuple):
    workers: int | None = None  # None: one for each core
    row_seconds: float = 30
    idle_seconds: float = 120


@dataclass
class _Task:
    work: bytes | Callable[[Any], Any]  # pickled, unless it must stay in this process
    items: Sequence[Any]
    first: int
    describe: Callable[[int], str]
    result: Future[list[Any]] = field(default_factory=Future)
    running: tuple[int, float] | None = None  # in this process: the row's position, since when

    def turn_to(self, position: int) -> None:
        self.running = position, time.monotonic()


class RowWorkers:
    """Threads that each drive a child process. They start when they are needed, and end when they are idle."""

    def __init__(self, limits: RowLimits | None = None) -> None:
        self._limits = limits = limits or RowLimits()
        self.width = limits.workers or min(MOST_WORKERS, usable_cores())
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._threads, self._lock = set[threading.Thread](), threading.Lock()
        self._busy: dict[threading.Thread, _Task] = {}

    def map(
        self,
        work: Callable[[Item], Result | Stages[Result]],
        items: Sequence[Item],
        describe: Callable[[int], str],
        here: bool = False,
    ) -> list[Result]:
        """`describe` names the row at a position. Of several errors, one of the first task's is raised.

        A process keeps each `work` that pickles alike, so it may hold open files. With `here` it runs on threads
        instead, as a function that exists only in this process must.
        """
        size = max(1, min(MOST_ROWS, -(-len(items) // self.width)))
        sent = work if here else pickle.dumps(work)
        tasks = [_Task(sent, items[first : first + size], first, describe) for first in range(0, len(items), size)]
        with self._lock:
            for task in tasks:
                self._tasks.put(task)
            self._start_threads()
        try:
            return [result for task in tasks for result in self._wait(task)]
        finally:
            for task in tasks:
                task.result.cancel()

    def close(self) -> None:
        """Ends the processes once they have done what was asked."""
        with self._lock:
            for _ in self._threads:
                self._tasks.put(None)

    def _start_threads(self) -> None:
        """Under the lock. A thread that hangs cannot be ended, so another takes its place."""
        busy = self._busy.copy()
        self._threads -= {thread for thread, task in busy.items() if self._is_overdue(task)}
        wanted = min(self.width, len(self._threads & busy.keys()) + self._tasks.qsize())
        while len(self._threads) < wanted:
            self._threads.add(thread := threading.Thread(target=self._drive, name="headrace-rows", daemon=True))
            thread.start()

    def _is_overdue(self, task: _Task) -> bool:
        return task.running is not None and time.monotonic() - task.running[1] > self._limits.row_seconds

    def _wait(self, task: _Task) -> list[Any]:
        while wait([task.result], min(1, self._limits.row_seconds)).not_done:
            with self._lock:
                self._start_threads()  # the rows that hang may be those of another read
            if task.running and self._is_overdue(task):
                raise self._too_slow(task.describe(task.first + task.running[0]))
        return task.result.result()

    def _drive(self) -> None:
        processes: list[RowProcess] = []  # one, or none
        while task := self._next_task():
            self._busy[threading.current_thread()] = task
            if task.result.set_running_or_notify_cancel():
                try:
                    task.result.set_result(self._run(task, processes))
                except BaseException as error:
                    task.result.set_exception(error)
            del task, self._busy[threading.current_thread()]  # its rows may be large
            with self._lock:
                if threading.current_thread() not in self._threads:  # another has taken its place
                    break
        for process in processes:
            process.close()

    def _next_task(self) -> _Task | None:
        """None ends the thread, unless a task came meanwhile that counts on it."""
        while True:
            try:
                if task := self._tasks.get(timeout=self._limits.idle_seconds):
                    return task
                closing = True
            except queue.Empty:
                closing = False
            with self._lock:
                if self._tasks.empty() or (closing and len(self._threads) > 1):
                    self._threads.discard(threading.current_thread())
                    return None

    def _run(self, task: _Task, processes: list[RowProcess]) -> list[Any]:
        if not isinstance(task.work, bytes):
            return in_stages(task.work, task.items, task.turn_to)
        for _ in range(TRIES):
            processes[:] = processes or [RowProcess()]
            try:
                outcome = processes[0].run(task.work, task.items, self._limits.row_seconds)
            except ProcessEndedError as error:
                processes.pop().close()
                if (ended := error).timed_out:
                    raise self._too_slow(task.describe(task.first + ended.position)) from None
                continue
            except BaseException:
                processes.pop().close()
                raise
            if isinstance(outcome, Exception):
                raise outcome
            return outcome
        if ended.position == STARTING:
            raise UnavailableError(f"a process for working on rows cannot start ({ended}); see the feeder's log")
        raise DataError(
            f"{task.describe(task.first + ended.position)}: the process that worked on this row crashed ({ended}), "
            f"on the last of {TRIES} tries; mend the processor or the file, or exclude the row"
        )

    def _too_slow(self, row: str) -> DataError:
        return DataError(
            f"{row}: work on this row did not end in {self._limits.row_seconds:g} s; mend the processor, exclude the "
            "row, or allow more with `serve --row-timeout`, or with `timeout` if there is no server"
        )
