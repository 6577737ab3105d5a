"""What a trainer received, and how long it waited for it."""

import contextlib
import time
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from headrace.errors import HeadraceWarning
from headrace_proto.v1 import headrace_pb2 as pb

USUAL_FIRST_WAIT = 30  # seconds. A first step may have to be planned and fetched, so a short wait for it is no fault
# So many broken rows of each source draw a warning, and after them every one whose number is a power of two.
FIRST_WARNINGS = 8


class BrokenRow(NamedTuple):
    source: str
    id: int
    reason: str


@dataclass(frozen=True)
class Stats:
    """This rank's totals since the loader was opened, evaluation included."""

    steps: int = 0
    batches: int = 0
    dummies: int = 0
    rows: int = 0
    tokens: int = 0  # without padding
    slots: int = 0  # with padding and dummies
    bytes: int = 0  # of the frames taken
    startup_seconds: float = 0  # opening, and the wait for the very first step
    wait_seconds: float = 0  # blocked on data since then
    pad_seconds: float = 0  # making tensors, or on a GPU launching that work
    active_seconds: float = 0  # inside loops over the loader since then, waiting or not
    reconnects: int = 0
    skipped: dict[str, dict[str, int]] = field(default_factory=dict)  # rows an epoch leaves out, by source and reason
    # Rows that were found broken only as they were served, each once. `skipped` counts them too.
    broken: list[BrokenRow] = field(default_factory=list)

    @property
    def wait_share(self) -> float:
        """Above a few percent, the server or the network is holding the GPUs back."""
        return self.wait_seconds / self.active_seconds if self.active_seconds else 0.0

    @property
    def padding_share(self) -> float:
        return 1 - self.tokens / self.slots if self.slots else 0.0


class SourceCounts:
    """What was handed out from one source."""

    __slots__ = ("batches", "dummies", "rows", "slots", "tokens")

    def __init__(self) -> None:
        self.batches = self.dummies = self.rows = self.tokens = self.slots = 0


class Stopwatch:
    """Adds up intervals of time, which may nest. Another thread may read it while it runs."""

    def __init__(self) -> None:
        self._state: tuple[float, float | None] = 0.0, None  # one value, so a reader never sees half a change
        self._depth = 0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._depth += 1
        if self._depth == 1:
            self._state = self._state[0], time.perf_counter()
        try:
            yield
        finally:
            self._depth -= 1
            if self._depth == 0:
                self._state = self.seconds, None

    @property
    def seconds(self) -> float:
        total, since = self._state
        return total if since is None else total + time.perf_counter() - since

    @property
    def current(self) -> float:
        since = self._state[1]
        return 0.0 if since is None else time.perf_counter() - since


class StatsRecorder:
    """The trainer's thread writes to it, and the thread that reports reads it."""

    def __init__(self) -> None:
        self.steps = self.bytes = 0
        self.by_source: dict[tuple[str, str], SourceCounts] = {}
        self.opening, self.first_wait, self.waiting, self.padding = Stopwatch(), Stopwatch(), Stopwatch(), Stopwatch()
        self.looping = Stopwatch()
        self.broken: dict[str, dict[int, str]] = {}

    @property
    def active_seconds(self) -> float:
        first_wait = self.first_wait.seconds
        return max(0.0, self.looping.seconds - first_wait)

    def counts(self, eval_name: str, source: str) -> SourceCounts:
        return self.by_source.setdefault((eval_name, source), SourceCounts())

    def note_broken(self, source: str, rows: dict[int, str]) -> None:
        for row, reason in rows.items():
            if row not in (known := self.broken.setdefault(source, {})):
                known[row] = reason
                if (count := len(known)) <= FIRST_WARNINGS or count.bit_count() == 1:
                    told = f"source {source!r}: a broken row is served with no targets ({count:,} so far on this rank)"
                    warnings.warn(f"{told}: {reason}. `loader.stats.broken` has them all", HeadraceWarning, 2)

    def report(self, position: int) -> pb.ReportRequest:
        received = [
            pb.Received(eval=eval_name, source=source, **{name: getattr(own, name) for name in SourceCounts.__slots__})
            for (eval_name, source), own in self.by_source.copy().items()
        ]
        return pb.ReportRequest(
            step=position,
            wait_seconds=self.waiting.seconds,
            waiting_for=first if (first := self.first_wait.current) > USUAL_FIRST_WAIT else self.waiting.current,
            pad_seconds=self.padding.seconds,
            active_seconds=self.active_seconds,
            received_bytes=self.bytes,
            received=received,
            broken_rows=sum(map(len, self.broken.copy().values())),
        )

    def stats(self, reconnects: int, skipped: dict[str, dict[str, int]]) -> Stats:
        for source, rows in self.broken.items():
            own = skipped.get(source, {})
            skipped = skipped | {source: own | {"broken": own.get("broken", 0) + len(rows)}}
        return Stats(
            steps=self.steps,
            bytes=self.bytes,
            startup_seconds=self.opening.seconds + self.first_wait.seconds,
            wait_seconds=self.waiting.seconds,
            pad_seconds=self.padding.seconds,
            active_seconds=self.active_seconds,
            reconnects=reconnects,
            skipped=skipped,
            broken=[BrokenRow(source, *row) for source, rows in self.broken.items() for row in rows.items()],
            **{name: sum(getattr(own, name) for own in self.by_source.values()) for name in SourceCounts.__slots__},
        )
