"""Fetches frames ahead of the trainer, on a thread.

A read is drained at once and the next begins only when there is room, so a trainer that pauses holds nothing open.
"""

import os
import threading
from collections import deque

from headrace._transport.backend import Backend, CancelToken
from headrace._transport.tuning import Tuning
from headrace._wire.frames import Frame
from headrace.errors import UnavailableError
from headrace_proto.v1 import headrace_pb2 as pb


class Prefetcher:
    """Reads the steps from `first` to `stop`. With `reads_all` it goes on while the trainer is not there yet."""

    def __init__(
        self,
        backend: Backend,
        split: pb.Split,
        eval_name: str,
        first: int,
        stop: int | None,
        tuning: Tuning,
        reads_all: bool = False,
    ) -> None:
        self.stop, self._reads_all = stop, reads_all
        self._backend, self._split, self._eval_name, self._tuning = backend, split, eval_name, tuning
        self._frames: deque[Frame] = deque()
        self._bytes, self._read_bytes = 0, tuning.read_bytes(backend.request.seat.world_size)
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._cancel = CancelToken()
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
                self._cancel.check()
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
        self._cancel.set()
        with self._changed:
            self._closed = True
            self._frames.clear()
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join(1)

    def _has_room(self) -> bool:
        if self._closed or (self._reads_all and self._bytes < self._tuning.stripe_bytes):
            return True
        return self._tuning.has_room(len(self._frames), self._bytes, self._read_bytes)

    def _add(self, frame: Frame) -> int:
        with self._changed:
            self._cancel.check()
            self._frames.append(frame)
            self._bytes += frame.size
            self._starved |= self._awaited
            self._awaited = False
            self._changed.notify_all()
        return frame.stop

    def _fetch(self, position: int) -> None:
        tuning, end = self._tuning, self.stop
        # One frame at first, for a loop that wants only a step or two.
        max_bytes = self._read_bytes if self._reads_all else 1
        try:
            while end is None or position < end:
                began, self._starved = tuning.clock(), False
                try:
                    for wire_frame in self._backend.frames(self._eval_name, position, end, max_bytes, self._cancel):
                        position = self._add(Frame(wire_frame, self._split, position))
                except UnavailableError:
                    if self._awaited:
                        raise
                    self._cancel.check(tuning.retry_seconds)  # the server may be back before the trainer needs it
                world, seconds = self._backend.request.seat.world_size, tuning.clock() - began
                max_bytes = self._read_bytes = tuning.next_read_bytes(world, max_bytes, seconds, self._starved)
                with self._changed:
                    self._changed.wait_for(lambda: self._has_room() or position == end)  # noqa: B023
                self._cancel.check()
        except BaseException as error:
            with self._changed:
                self._error = error
                self._changed.notify_all()
