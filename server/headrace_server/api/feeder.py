"""The Feeder service."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import grpc

from headrace._wire.frames import WireFrame
from headrace._wire.heap import keep_freed_memory
from headrace._wire.protocol import USUAL_READ_BYTES
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.api.callers import CALLER, Caller
from headrace_server.api.errors import Busy, Context, answering
from headrace_server.api.sharing import Held, Places, RecentUse, StreamLimiter, close_after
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
    # While several users are served, each has only so many threads and frames, however many runs they have.
    turns_per_user: int = 1
    user_turn_seconds: float = 2  # what takes longer is probably waiting for storage, and stops counting
    frames_per_user: int = 4
    user_place_seconds: float = 0.25
    recent_seconds: float = 2


class _Read:
    def __init__(self, caller: Caller, fingerprint: str) -> None:
        self.caller, self.user = caller, caller.user.name
        self.run = self.user, fingerprint  # or one who names another's run would wait with its readers


class FeederService:
    def __init__(self, feeder: Feeder, max_streams: int, counts: Counts, limits: SendLimits | None = None) -> None:
        keep_freed_memory()  # each frame is joined into a new buffer
        self.streams = StreamLimiter(max_streams)
        self._feeder, self._counts, self._limits = feeder, counts, limits or SendLimits()
        self._threads = ThreadPoolExecutor(THREADS, "headrace-feed")
        self._turns, self._places = Places(THREADS_PER_RUN), Places(self._limits.frames_per_run)
        self._user_turns, self._user_places = Places(self._limits.turns_per_user), Places(self._limits.frames_per_user)
        self._use = RecentUse(self._limits.recent_seconds)
        self._sending = Held()

    async def Read(self, request: pb.ReadRequest, context: Context) -> None:
        async with answering(context, self._counts):
            with self.streams.held(caller := CALLER.get()):
                if self._sending.is_past(self._limits.congested_bytes, caller.user.name):
                    request.max_bytes = min(request.max_bytes, USUAL_READ_BYTES)
                await self._send_all(
                    _Read(caller, request.fingerprint), self._feeder.read(request, caller.user), context
                )

    async def Locate(self, request: pb.LocateRequest, context: Context) -> pb.Location:
        async with answering(context, self._counts):
            with self.streams.held(caller := CALLER.get()):
                read = _Read(caller, request.fingerprint)
                return await self._in_turn(read, lambda: self._feeder.locate(request, caller.user))

    def handlers(self) -> grpc.GenericRpcHandler:
        """Not the generated ones, as Read sends frames that are serialised already."""
        read: Any = grpc.unary_stream_rpc_method_handler(self.Read, pb.ReadRequest.FromString)
        messages = pb.LocateRequest.FromString, pb.Location.SerializeToString
        locate = grpc.unary_unary_rpc_method_handler(self.Locate, *messages)
        return grpc.method_handlers_generic_handler("headrace.v1.Feeder", {"Read": read, "Locate": locate})

    def tidy(self) -> None:
        """To be called now and then."""
        self._feeder.runs.release_idle(IDLE_SECONDS)
        self._counts.set("streams", self.streams.open.total())
        self._counts.set_by_user("streams", self.streams.open)
        self._feeder.runs.cache.report(self._counts)
        self._counts.set("plan_bytes", self._feeder.runs.bytes)

    async def _send_all(self, read: _Read, frames: Iterator[WireFrame], context: Context) -> None:
        """Each frame is built while the one before it is on its way."""
        end = time.monotonic() + self._limits.read_seconds
        last: Sending = asyncio.ensure_future(asyncio.sleep(0))
        try:
            while time.monotonic() < end and (sending := await self._begin_next(read, frames, context, last)):
                before, last = last, sending
                await (last if self._sending.is_past(self._limits.congested_bytes, read.user) else before)
        except Exception:
            await asyncio.wait([last])  # a refusal must not overtake a frame
            raise
        await last

    async def _begin_next(
        self, read: _Read, frames: Iterator[WireFrame], context: Context, before: Sending
    ) -> Sending | None:
        with contextlib.ExitStack() as building:
            building.enter_context(await self._places.take(read.run))
            await self._take_users(self._user_places, self._limits.user_place_seconds, read, building)
            if not (frame := await self._in_turn(read, lambda: self._build(frames, read.user), is_frame=True)):
                return None
            place = building.pop_all()
        close_after(self._limits.place_seconds, place)
        sending = asyncio.ensure_future(self._send(read, frame, context, before))
        sending.add_done_callback(lambda _: place.close())
        sending.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs it
        return sending

    def _build(self, frames: Iterator[WireFrame], user: str) -> bytes | None:
        start = time.perf_counter()
        if (wire_frame := next(frames, None)) is None:
            return None
        wire = wire_frame.to_wire()
        self._counts.observe("frame", time.perf_counter() - start)
        self._counts.add("broken_rows", wire_frame.broken_rows, user)
        return wire

    async def _send(self, read: _Read, frame: bytes, context: Context, before: Sending) -> None:
        try:
            with self._sending.taking(read.user, len(frame)):
                await before
                read.caller.check()
                start = time.perf_counter()
                await asyncio.wait_for(context.write(frame), self._limits.send_seconds)
        except asyncio.TimeoutError:
            raise Busy(f"the trainer took no data for {self._limits.send_seconds} s") from None
        self._counts.observe("send", time.perf_counter() - start)
        self._counts.add("sent_bytes", len(frame), read.user)

    async def _take_users(self, places: Places, seconds: float, read: _Read, held: contextlib.ExitStack) -> None:
        if self._use.has_others(read.user):
            close_after(seconds, held.enter_context(await places.take(read.user)))

    async def _in_turn(self, read: _Read, work: Callable[[], Result], is_frame: bool = False) -> Result:
        asked, computed = time.perf_counter(), 0.0

        def timed_work() -> Result:
            nonlocal computed
            began = time.thread_time()
            try:
                return work()
            finally:
                computed = time.thread_time() - began

        with contextlib.ExitStack() as waiting:
            waiting.enter_context(await self._turns.take(read.run))
            await self._take_users(self._user_turns, self._limits.user_turn_seconds, read, waiting)
            self._counts.observe("queue", (start := time.perf_counter()) - asked)
            read.caller.check()
            if is_frame and self._sending.is_past(self._limits.sending_bytes, read.user):
                raise Busy("this feeder has too much data waiting for the network")
            future = asyncio.get_running_loop().run_in_executor(self._threads, timed_work)
            turn = waiting.pop_all()

        def end_turn(done: asyncio.Future[Result]) -> None:
            if rest := self._use.add(read.user, computed):
                close_after(min(rest, self._limits.user_turn_seconds), turn)
            else:
                turn.close()
            self._counts.add("work_microseconds", int(1e6 * (time.perf_counter() - start)), read.user)
            done.exception()  # or asyncio logs it, if the caller has gone

        # A cancelled call keeps its turn until its thread is free, or retries would pile up threads.
        future.add_done_callback(end_turn)
        return await asyncio.shield(future)
