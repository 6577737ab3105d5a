"""Turns SIGINT, SIGTERM and SIGHUP into one request to stop."""

import signal
from collections.abc import Callable


class StopSignals:
    """Only the first counts. A later one would cut the stop short, and leave Ray's processes behind."""

    def __init__(self) -> None:
        hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # nohup keeps its meaning
        self._numbers = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * hangs_up
        self._has_come = False

    def call(self, stop: Callable[[], object]) -> None:
        """At the first signal, or now if it has come: Python drops an exit that is raised inside a finalizer."""

        def handle(*_: object) -> None:
            if not self._has_come:
                self._has_come = True
                stop()

        for number in self._numbers:
            signal.signal(number, handle)
        if self._has_come:
            stop()

    def ignore(self) -> None:
        """Unlike a handler, this holds while the interpreter shuts down."""
        self._has_come = True
        for number in self._numbers:
            signal.signal(number, signal.SIG_IGN)
