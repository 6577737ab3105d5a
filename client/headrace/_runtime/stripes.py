"""Reads several stripes of steps at once, each from its own feeder, and hands out their frames in order."""

import math
from collections import deque

from headrace._runtime.prefetch import Prefetcher
from headrace._transport.backend import Backend
from headrace._transport.tuning import Tuning
from headrace._wire.frames import Frame
from headrace.errors import UsageError
from headrace_proto.v1 import headrace_pb2 as pb


class StripedPrefetcher:
    """A split without stripes is one stripe."""

    def __init__(self, backend: Backend, split: pb.Split, eval_name: str, first: int, tuning: Tuning) -> None:
        self._backend, self._split, self._eval_name, self._tuning = backend, split, eval_name, tuning
        self._end = split.steps if split.HasField("steps") else None
        self._stripes: deque[Prefetcher] = deque()
        self._finished: deque[Prefetcher] = deque(maxlen=1)  # its thread may still wait for the end of its call
        self._first = self._position = first
        self._unasked: int | None = first  # where the stripes under way end; None if that is never
        self._waits = 0  # of the trainer, in the stripes that it has left behind
        self._has_waited = self._closed = False
        self._begin_stripes()

    def take(self, wait: bool = True) -> Frame | None:
        """The next frame. An error is raised only after the frames before it have been taken."""
        if self._closed and wait:
            raise UsageError("the loader was closed while it was in use; make a new one")
        if self._closed or not self._stripes:
            return None
        stripe = self._stripes[0]
        if (frame := stripe.take(wait=False)) is None and wait:
            self._has_waited |= self._position != self._first
            frame = stripe.take()
        if frame:
            self._position = frame.stop
            if frame.stop == stripe.stop:
                self._finished.append(self._stripes.popleft())
                self._waits = min(self._waits + self._has_waited, self._backend.feeders)
                self._has_waited = False
            self._begin_stripes()
        return frame

    def close(self) -> None:
        self._closed = True
        for stripe in self._stripes.copy() + self._finished:
            stripe.close()

    def _begin_stripes(self) -> None:
        striping, whole = self._split.striping, self._whole_stripes()
        while (first := self._unasked) is not None and first != self._end:
            # A feeder is asked shortly before its stripe, which gives it time to fetch that stripe's first window.
            is_due = first - self._position <= striping.steps / 16
            if len(self._stripes) >= max(whole, 1 + is_due):
                return
            stop = (first // striping.steps + 1) * striping.steps if striping.steps else None
            self._unasked = stop = self._end if stop is None or stop > (self._end or math.inf) else stop
            arguments = self._backend, self._split, self._eval_name, first, stop, self._tuning
            self._stripes.append(stripe := Prefetcher(*arguments, reads_all=whole > 0))
            if self._closed:  # by another thread, which may have missed this one
                stripe.close()
                return

    def _whole_stripes(self) -> int:
        """How many are read to their ends at once. That is how one rank gets the speed of several feeders."""
        striping, world = self._split.striping, self._backend.request.seat.world_size
        fitting = self._tuning.stripe_bytes * world // max(1, striping.bytes)
        if striping.costly:  # each feeder has a second stripe to go on with, and one is being handed out
            return max(2, min(1 + math.ceil(2 * self._backend.feeders / world), fitting))
        count = min(1 + self._waits, self._backend.feeders, fitting)
        return count if count > 1 and striping.steps else 0
