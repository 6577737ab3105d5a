"""The Feeder service."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import grpc

from headrace._wire.frames import WireFrame
from headrace._wire.heap import keep_freed_memory
from headrace._wire.protocol import USUAL_READ_BYTES
from headrace.errors import LimitError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.api.errors import Busy, Context, answering
from headrace_server.core.counters import Counts
from headrace_server.feeding.feeder import Feeder

Result = TypeVar("Result")
Sending = asyncio.Future[None]

# A run has only a few of the threads, so one that is slow to load or to read holds up no other.
THREADS, THREADS_PER_RUN = 256, 2
IDLE_SECONDS = 600


class SendLimits(NamedTuple):
    # Frames are built no faster than the network takes them. One whose reader has stalled soon gives up its place.
    frames_per_run: int = 32
    place_seconds: float = 2
    sending_bytes: int = 512 * 2**20  # of all frames that are built and not yet taken by the network
    congested_bytes: int = 64 * 2**20  # past this, frames are neither enlarged nor built ahead
    send_seconds: float = 60  # a reader this slow is cut off
    read_seconds: float = 2  # a busy feeder ends a read early, or the client would take its deadline for a failure


class StreamLimiter:
    """Counts the calls that are open on one port."""

    def __init__(self, limit: int) -> None:
        self._limit, self.open = limit, 0

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        if self.open >= self._limit:
            raise LimitError(f"the server has its limit of {self._limit:,} streams open; raise --max-streams")
        self.open += 1
        try:
            yield
        finally:
            self.open -= 1


class FeederService:
    def __init__(self, feeder: Feeder, max_streams: int, counts: Counts, limits: SendLimits | None = None) -> None:
        keep_freed_memory()  # each frame is joined into a new buffer
        self.streams = StreamLimiter(max_streams)
        self._feeder, self._counts, self._limits = feeder, counts, limits or SendLimits()
        self._threads = ThreadPoolExecutor(THREADS, "headrace-feed")
        self._turns: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._places: weakref.WeakValueDictionary[str, asyncio.Semaphore] = weakref.WeakValueDictionary()
        self._sending = 0

    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        async with answering(context, self._counts):
            with self.streams.held():
                if self._sending > self._limits.congested_bytes:
                    request.max_bytes = min(request.max_bytes, USUAL_READ_BYTES)
                await self._send_all(request.fingerprint, self._feeder.read(request), context)

    async def Locate(self, request: pb.LocateRequest, context: Context) -> pb.Location:
        async with answering(context, self._counts):
            with self.streams.held():
                return await self._in_turn(request.fingerprint, lambda: self._feeder.locate(request))

    def handlers(self) -> grpc.GenericRpcHandler:
        """Not the generated ones, as Read sends frames that are serialised already."""
        read: Any = grpc.unary_stream_rpc_method_handler(self.Read, pb.ReadRequest.FromString)
        messages = pb.LocateRequest.FromString, pb.Location.SerializeToString
        locate = grpc.unary_unary_rpc_method_handler(self.Locate, *messages)
        return grpc.method_handlers_generic_handler("headrace.v1.Feeder", {"Read": read, "Locate": locate})

    def tidy(self) -> None:
        """To be called now and then."""
        self._feeder.runs.release_idle(IDLE_SECONDS)
        self._counts.set("streams", self.streams.open)
        self._counts.set("plan_bytes", self._feeder.runs.bytes)

    async def _send_all(self, fingerprint: str, frames: Iterator[WireFrame], context: Context) -> None:
        """Each frame is built while the one before it is on its way."""
        end = time.monotonic() + self._limits.read_seconds
        last: Sending = asyncio.ensure_future(asyncio.sleep(0))
        try:
            while time.monotonic() < end and (sending := await self._begin_next(fingerprint, frames, context, last)):
                before, last = last, sending
                await (last if self._sending > self._limits.congested_bytes else before)
        except Exception:
            await asyncio.wait([last])  # a refusal must not overtake a frame
            raise
        await last

    async def _begin_next(
        self, fingerprint: str, frames: Iterator[WireFrame], context: Context, before: Sending
    ) -> Sending | None:
        places = self._places.setdefault(fingerprint, asyncio.Semaphore(self._limits.frames_per_run))
        with contextlib.ExitStack() as building:
            await places.acquire()
            building.callback(places.release)
            if not (frame := await self._in_turn(fingerprint, lambda: self._build(frames))):
                return None
            place = building.pop_all()  # closing it again does nothing
        place.callback(asyncio.get_running_loop().call_later(self._limits.place_seconds, place.close).cancel)
        sending = asyncio.ensure_future(self._send(frame, context, before))
        sending.add_done_callback(lambda _: place.close())
        sending.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs it
        return sending

    def _build(self, frames: Iterator[WireFrame]) -> bytes | None:
        if self._sending > self._limits.sending_bytes:
            raise Busy("this feeder has too much data waiting for the network")
        start = time.perf_counter()
        if (wire_frame := next(frames, None)) is None:
            return None
        wire = wire_frame.to_wire()
        self._counts.observe("frame", time.perf_counter() - start)
        return wire

    async def _send(self, frame: bytes, context: Context, before: Sending) -> None:
        self._sending += (size := len(frame))
        try:
            await before
            start = time.perf_counter()
            await asyncio.wait_for(context.write(frame), self._limits.send_seconds)
        except asyncio.TimeoutError:
            raise Busy(f"the trainer took no data for {self._limits.send_seconds} s") from None
        finally:
            self._sending -= size
        self._counts.observe("send", time.perf_counter() - start)
        self._counts.add("sent_bytes", size)

    async def _in_turn(self, fingerprint: str, work: Callable[[], Result]) -> Result:
        turns = self._turns.setdefault(fingerprint, asyncio.Semaphore(THREADS_PER_RUN))
        start = time.perf_counter()
        await turns.acquire()
        self._counts.observe("queue", time.perf_counter() - start)
        future = asyncio.get_running_loop().run_in_executor(self._threads, work)

        def end_turn(done: asyncio.Future[Result]) -> None:
            turns.release()
            done.exception()  # or asyncio logs it, if the caller has gone

        # A cancelled call keeps its turn until its thread is free, or retries would pile up threads.
        future.add_done_callback(end_turn)
        return await asyncio.shield(future)
