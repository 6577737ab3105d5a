"""Keeps what was costly to make, within a budget of bytes."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

Value = TypeVar("Value")

# The newest entries stay even past the budget: one window of a huge run may be larger than all of it.
ALWAYS_KEPT = 2
# When a dropped entry is wanted again within this many times what it took to make, the limit grows to hold it, up to
# this many budgets. A mix of many sources in a large world needs a window of each at once, and would otherwise cut
# them all again for every frame.
WORTH_KEEPING, OVERDRAFT = 30, 8
# Each entry that was not missed gives back this share of its size, so the limit follows the need down again.
REPAYMENT = 1 / 16


@dataclass
class _Entry:
    value: Future[Any] = field(default_factory=Future)
    size: int = 0
    used: float = 0
    cost: float = 0  # seconds


class SizedLruCache:
    """Callers that want the same key wait for one of them to make it. Other keys are not held up."""

    def __init__(self, budget: int, worth_keeping: float = WORTH_KEEPING) -> None:
        self._budget, self._limit, self._worth_keeping = budget, float(budget), worth_keeping
        self.bytes = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._missed_until: dict[Hashable, float] = {}  # of dropped entries
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Value], size_of: Callable[[Value], int]) -> Value:
        with self._lock:
            known = self._entries.get(key)
            entry = self._entries[key] = known or _Entry()
            entry.used = time.monotonic()
            self._entries.move_to_end(key)
        if known is None:
            try:
                began, made = time.thread_time(), make()
                entry.cost = time.thread_time() - began
                self._admit(key, entry, size_of(made))
                entry.value.set_result(made)
            except BaseException as error:
                self.forget(key)
                entry.value.set_exception(error)
        value: Value = entry.value.result()
        return value

    def forget(self, key: Hashable) -> None:
        with self._lock:
            self.bytes -= self._entries.pop(key, _Entry()).size

    def forget_idle(self, seconds: float) -> None:
        with self._lock:
            while self._entries and next(iter(self._entries.values())).used <= time.monotonic() - seconds:
                self.bytes -= self._entries.popitem(last=False)[1].size
                self._limit = max(self._budget, self.bytes)

    def _admit(self, key: Hashable, entry: _Entry, size: int) -> None:
        with self._lock:
            if self._entries.get(key) is entry:
                entry.size = size
                self.bytes += size
            if self._missed_until.pop(key, 0) > entry.used:
                self._limit = min(self._limit + size, OVERDRAFT * self._budget)
            else:
                self._limit = max(self._limit - REPAYMENT * size, self._budget)
            if self.bytes > self._limit:
                self._make_room()

    def _make_room(self) -> None:
        now = time.monotonic()
        self._missed_until = {key: until for key, until in self._missed_until.items() if until > now}
        while self.bytes > self._limit and len(self._entries) > ALWAYS_KEPT:
            key, oldest = self._entries.popitem(last=False)
            self.bytes -= oldest.size
            self._missed_until[key] = oldest.used + self._worth_keeping * oldest.cost
