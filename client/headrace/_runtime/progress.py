"""Shows what the server is doing while a job opens, so that a first run never looks hung."""

import sys
import time
from collections.abc import Callable
from typing import Any

from headrace_proto.v1 import headrace_pb2 as pb

QUIET_SECONDS = 1
# In a log file, a line this often takes the place of a bar.
LOG_SECONDS = 15


def printable(text: str) -> str:
    """Text from files and jobs must not steer a terminal."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class ProgressBar:
    def __init__(self, shown: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._shown, self._clock = shown, clock
        self._bar: Any = None
        self._stage = ""
        self._next_line: float | None = None

    def __call__(self, progress: pb.Progress | None) -> None:
        """None ends it."""
        if self._bar is not None and (progress is None or progress.stage != self._stage):
            self._bar.stop()
            self._bar = None
        if progress is None or not self._shown:
            self._next_line = None
            return
        now = self._clock()
        self._next_line = self._next_line or now + QUIET_SECONDS
        if now < self._next_line:
            return
        self._stage = progress.stage
        label = "headrace: " + printable(progress.stage)
        if not sys.stderr.isatty():
            print(label + f" ({progress.done:,} of {progress.total:,})" * bool(progress.total), file=sys.stderr)
            self._next_line = now + LOG_SECONDS
            return
        if self._bar is None:
            from rich.console import Console  # here, as rich is slow to import
            from rich.markup import escape
            from rich.progress import Progress

            console = Console(stderr=True)
            self._bar = Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
            self._bar.add_task(escape(label), total=None)
            self._bar.start()
            console.show_cursor()  # or it would stay hidden if the process were killed
        self._bar.update(self._bar.task_ids[0], completed=progress.done, total=progress.total or None)
