"""Gives all of one user's jobs together the room in Ray's queue that one job has, so users get equal turns."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from headrace_server.core.counters import Counts, of_user
from headrace_server.core.tasks import WIDTH_SECONDS, Item, Result, Workers


class UserWorkers:
    """Tasks wait here in the order that they came. A thread hands them on, as Ray's callbacks must not."""

    def __init__(self, workers: Workers, user: str, counts: Counts) -> None:
        self._workers, self._counts, self._gauge = workers, counts, of_user("tasks", user)
        self._waiting: deque[tuple[Callable[[Any], Any], Any, Future[Any]]] = deque()
        self._changed = threading.Condition()
        self._running, self._width, self._has_thread = 0, 1, False
        self._measured = -float("inf")

    def width(self) -> int:
        """Every job that has tasks keeps asking, so it stays fresh."""
        if time.monotonic() - self._measured > WIDTH_SECONDS / 2:
            self._width, self._measured = self._workers.width(), time.monotonic()
        return self._width

    def submit(self, function: Callable[[Item], Result], item: Item) -> Future[Result]:
        result: Future[Result] = Future()
        with self._changed:
            self._waiting.append((function, item, result))
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._hand_on, name="headrace-tasks", daemon=True).start()
        return result

    def _hand_on(self) -> None:
        while True:
            with self._changed:
                while self._waiting and self._running >= max(1, self._width):
                    self._changed.wait(WIDTH_SECONDS)
                if not self._waiting:
                    self._has_thread = False
                    return
                function, item, result = self._waiting.popleft()
                self._count(1)
            try:
                task = self._workers.submit(function, item)
            except Exception as error:
                (task := Future[Any]()).set_exception(error)
            task.add_done_callback(partial(self._finish, result))

    def _finish(self, result: Future[Any], task: Future[Any]) -> None:
        with self._changed:
            self._count(-1)
            self._changed.notify()
        if error := task.exception():
            result.set_exception(error)
        else:
            result.set_result(task.result())

    def _count(self, change: int) -> None:
        self._running += change
        self._counts.set(self._gauge, self._running)
