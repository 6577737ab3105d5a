"""Tells a loader that an exception ends from one that is closed in order, so that a server can show the crash."""

import sys
import threading


class Ending:
    """Only the exception's class is told, as its message may quote data."""

    def __init__(self) -> None:
        # A loader may be opened in the handler of an earlier failure, which is then not its own.
        self._earlier = _identity(sys.exc_info()[1]), _identity(_uncaught())
        self._noted: str | None = None

    def note(self, error: BaseException | None) -> None:
        self._noted = self._name_of(error)

    @property
    def error(self) -> str:
        if self._noted is not None:
            return self._noted
        # A loader that nobody closes is closed as the interpreter exits. A prompt goes on after an exception.
        is_exiting = not threading.main_thread().is_alive() and not hasattr(sys, "ps1")
        return self._name_of(_uncaught()) if is_exiting else ""

    def _name_of(self, error: BaseException | None) -> str:
        failed = error.code not in (None, 0) if isinstance(error, SystemExit) else isinstance(error, Exception)
        failed &= not isinstance(error, StopIteration)  # of a loop that calls `next`
        return type(error).__name__ if failed and _identity(error) not in self._earlier else ""


def _identity(error: BaseException | None) -> object:
    """To keep the exception itself would keep the tensors of its frames."""
    return error and (type(error), id(error), id(error.__traceback__))


def _uncaught() -> BaseException | None:
    return getattr(sys, "last_value", None)
