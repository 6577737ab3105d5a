"""Fetches frames ahead of the trainer, on a thread.

A read is drained at once and the next begins only when there is room, so a trainer that pauses holds nothing open.
"""

import os
import threading
import time
from collections import deque

from headrace._transport.backend import Backend, CancelToken
from headrace._wire.frames import Frame
from headrace._wire.protocol import USUAL_READ_BYTES
from headrace.errors import UnavailableError
from headrace_proto.v1 import headrace_pb2 as pb

FEWEST_FRAMES = 2
RETRY_SECONDS = 0.5
WORLD_BYTES = 2**30
QUICK_SECONDS = 1


def read_bytes(world_size: int) -> int:
    """The usual size of a read. Another begins when less than a read is waiting.

    In a large world it is less, so that all ranks stay within the few windows that a feeder keeps cut.
    """
    return min(max(WORLD_BYTES // world_size, 2**18), USUAL_READ_BYTES)


def next_read_bytes(world_size: int, last: int, seconds: float, starved: bool) -> int:
    """Reads grow while the trainer has to wait, as large frames cost less and a feeder idles between reads."""
    usual = read_bytes(world_size)
    # On a slow link large frames only arrive later, and more is lost with each deadline that passes.
    most = min(4 * usual if seconds < QUICK_SECONDS else USUAL_READ_BYTES, 2 * WORLD_BYTES // world_size)
    return max(usual, min(2 * last, most)) if starved else usual


class Prefetcher:
    def __init__(self, backend: Backend, split: pb.Split, eval_name: str, first: int, end: int | None) -> None:
        self._backend, self._split, self._eval_name, self._end = backend, split, eval_name, end
        self._frames: deque[Frame] = deque()
        self._bytes, self._read_bytes = 0, read_bytes(backend.request.seat.world_size)
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._stop = CancelToken()
        self._process = os.getpid()
        self._closed = self._awaited = self._starved = False
        self._thread = threading.Thread(target=self._fetch, args=[first], name="headrace-prefetch", daemon=True)
        self._thread.start()

    def take(self, wait: bool = True) -> Frame | None:
        """The next frame. An error is raised only after the frames before it have been taken."""
        with self._changed:
            while wait and not self._frames:
                if self._error:
                    raise self._error
                self._stop.check()
                self._awaited = True
                self._changed.wait()
            if not self._frames:
                return None
            frame = self._frames.popleft()
            self._bytes -= frame.size
            if self._has_room():
                self._changed.notify_all()
            return frame

    def close(self) -> None:
        if os.getpid() != self._process:  # a forked child has no thread, and its copies of the locks may be held
            return
        self._stop.set()
        with self._changed:
            self._closed = True
            self._frames.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _has_room(self) -> bool:
        return self._closed or self._bytes < self._read_bytes or len(self._frames) < FEWEST_FRAMES

    def _add(self, frame: Frame) -> int:
        with self._changed:
            self._stop.check()
            self._frames.append(frame)
            self._bytes += frame.size
            self._starved |= self._awaited
            self._awaited = False
            self._changed.notify_all()
        return frame.stop

    def _fetch(self, position: int) -> None:
        max_bytes = 1  # one frame at first, for a loop that wants only a step or two
        try:
            while self._end is None or position < self._end:
                began, self._starved = time.monotonic(), False
                try:
                    for wire_frame in self._backend.frames(self._eval_name, position, self._end, max_bytes, self._stop):
                        position = self._add(Frame(wire_frame, self._split, position))
                except UnavailableError:
                    if self._awaited:
                        raise
                    self._stop.check(RETRY_SECONDS)  # the server may be back before the trainer needs it
                world, seconds = self._backend.request.seat.world_size, time.monotonic() - began
                max_bytes = self._read_bytes = next_read_bytes(world, max_bytes, seconds, self._starved)
                with self._changed:
                    self._changed.wait_for(self._has_room)
                self._stop.check()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
