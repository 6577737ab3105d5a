"""A child process that works on rows, so that user code or a decoder that hangs or crashes takes nothing with it."""

import contextlib
import faulthandler
import math
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from headrace._wire.heap import keep_freed_memory
from headrace.errors import DataError
from headrace_server.core.shared_memory import SharedMemory, new_file
from headrace_server.core.stages import in_stages

STARTING = -1  # in place of a row's position
# A row may get this much more time, so that the timer need not be set for each: that takes longer than a short stage.
TIMER_SLACK = 0.01
_is_child = False


class ProcessEndedError(Exception):
    def __init__(self, position: int, status: int) -> None:
        self.position, self.timed_out = position, status == -signal.SIGALRM
        super().__init__(f"signal {-status}, {signal.strsignal(-status)}" if status < 0 else f"exit status {status}")


class RowProcess:
    """It ends when its socket closes, so it does not outlive a parent that was killed."""

    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        for end in ours, theirs:
            end.settimeout(None)  # the program may have set a default
        with theirs, new_file() as shared:
            self._shared = SharedMemory(shared)
            self._shared.position[0] = STARTING
            descriptors = theirs.fileno(), shared
            start = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve{descriptors}"
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, *sys.path],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},  # there is one for each core
                start_new_session=True,  # Ctrl-C is for the parent
            )
        self._socket, self._answers = ours, ours.makefile("rb")

    def run(self, work: bytes, items: Sequence[Any], seconds: float) -> list[Any] | Exception:
        """The results, or what `work` raised: a pickled function, which has `seconds` for each stage of each item.

        If this itself raises, the process must be closed, as its answer may still be on the way.
        """
        try:
            self._socket.sendall(pickle.dumps((work, items, seconds, slot := self._shared.lend()), 5))
            packed = pickle.load(self._answers)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise ProcessEndedError(self._shared.position[0], self._process.wait()) from None
        outcome: list[Any] | Exception = self._shared.unpack(packed, slot)
        return outcome

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)  # with any program that a processor started, such as ffmpeg
        self._process.wait()
        self._answers.close()
        self._socket.close()
        del self._shared  # or a traceback would keep its memory


@contextlib.contextmanager
def untimed() -> Iterator[None]:
    """Stops the row's clock. For reading files, as slow storage is no fault of the row's."""
    left = signal.setitimer(signal.ITIMER_REAL, 0)[0] if _is_child else 0
    try:
        yield
    finally:
        if left:
            signal.setitimer(signal.ITIMER_REAL, left)


def serve(descriptor: int, shared_descriptor: int) -> None:
    """The child's side."""
    global _is_child
    _is_child = True
    os.set_inheritable(descriptor, False)  # or a program that it starts would hide its end from the parent
    faulthandler.enable()
    # The signal's default action ends the process, which needs neither the GIL nor the parent.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, chain=True)
    keep_freed_memory()
    parent, shared = socket.socket(fileno=descriptor), SharedMemory(shared_descriptor)
    os.close(shared_descriptor)
    requests = parent.makefile("rb")
    works: dict[bytes, Callable[[Any], Any]] = {}  # kept, with whatever files they have open
    with contextlib.suppress(EOFError, ConnectionError, pickle.UnpicklingError):
        while True:
            pickled, items, seconds, slot = pickle.load(requests)
            try:
                if pickled not in works:
                    works[pickled] = pickle.loads(pickled)
                answer = shared.pack(in_stages(works[pickled], items, _timing(shared, seconds)), slot)
            except Exception as error:
                answer = shared.pack(_picklable(error), None)
            except SystemExit as error:  # at once, as a slow shutdown would pass for a hang
                os._exit(error.code if isinstance(error.code, int) else 1)
            signal.setitimer(signal.ITIMER_REAL, 0)
            shared.position[0] = STARTING
            parent.sendall(pickle.dumps(answer, 5))


def _timing(shared: SharedMemory, seconds: float) -> Callable[[int], None]:
    set_at = -math.inf

    def turn_to(position: int) -> None:
        nonlocal set_at
        shared.position[0] = position
        if (now := time.monotonic()) - set_at > seconds * TIMER_SLACK:
            signal.setitimer(signal.ITIMER_REAL, seconds * (1 + TIMER_SLACK))
            set_at = now

    return turn_to


def _picklable(error: Exception) -> Exception:
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return DataError(f"{type(error).__name__}: {error}")
    return error
