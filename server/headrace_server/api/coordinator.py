"""The Coordinator service."""

import asyncio
import json
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from headrace.errors import HeadraceError, JobError, LimitError, StateError, UsageError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from headrace_server.api.callers import CALLER, Caller
from headrace_server.api.errors import Busy, Context, answering
from headrace_server.api.sharing import StreamLimiter
from headrace_server.coordinator.agreement import Agreement
from headrace_server.coordinator.registry import Registry, RunHandle
from headrace_server.core.errors import logging_errors
from headrace_server.core.tasks import in_background
from headrace_server.inspection.queries import Query
from headrace_server.monitoring.monitor import Monitor
from headrace_server.runs.opening import OpenedRun
from headrace_server.runs.requests import check_protocol, run_spec_of
from headrace_server.storage.cache import Cache

Result = TypeVar("Result")

PROGRESS_SECONDS = 0.25
# Reports slow down as trainers multiply, as one Python server takes about 10,000 small calls a second.
QUICKEST_REPORTS, REPORTS_PER_SECOND = 1.0, 500


class CoordinatorService(rpc.CoordinatorServicer):
    def __init__(
        self, registry: Registry, cache: Cache, monitor: Monitor, feeders: Callable[[], Sequence[str]], max_streams: int
    ) -> None:
        self._registry, self._cache, self._monitor, self._feeders = registry, cache, monitor, feeders
        self._streams = StreamLimiter(max_streams)
        self._agreement = Agreement()
        self._waiting: dict[RunHandle, Caller] = {}
        self._draining = False

    async def Open(self, request: pb.OpenRequest, context: Context) -> None:
        async with answering(context, self._monitor.counts):
            caller = CALLER.get()
            with (
                self._streams.held(caller),
                self._registry.hold(await asyncio.to_thread(run_spec_of, request), caller.user) as handle,
            ):
                opened = await self._enter(handle, context, pb.OpenReply)
                reply = await self._reply(opened, request, handle, context)
                reply.directions.CopyFrom(self._directions())
                if not re.fullmatch(r"[\w-]{1,64}", request.trainer, re.ASCII):
                    raise UsageError("`trainer` must be 1 to 64 letters, digits and dashes; choose it at random")
                request.trainer = _own_name(request.trainer)
                with self._agreement.joined(request, opened.run.record):
                    self._registry.add_trainer(handle, request, context.peer())
                    await context.write(pb.OpenReply(opened=reply))
                    self._waiting[handle] = caller
                    try:
                        await handle.released.wait()
                    finally:
                        del self._waiting[handle]
            caller.check()
            if self._draining:
                raise Busy("the server is shutting down")

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportReply:
        async with answering(context, self._monitor.counts):
            request.trainer = _own_name(request.trainer)
            if not self._registry.report(request):
                await context.abort(grpc.StatusCode.NOT_FOUND, "this trainer has no open job; open it again")
            return pb.ReportReply(directions=self._directions(), disagreement=self._agreement.report(request))

    async def Inspect(self, request: pb.InspectRequest, context: Context) -> None:
        async with answering(context, self._monitor.counts):
            check_protocol(request.protocol)
            question = await asyncio.to_thread(Query.read, request)
            with self._streams.held(caller := CALLER.get()):
                if question.spec is None:
                    answer: Any = await asyncio.to_thread(self._monitor.jobs, viewer=caller.user)
                else:
                    with self._registry.hold(question.spec, caller.user) as handle:
                        opened = await self._enter(handle, context, pb.InspectReply)
                        working = in_background(lambda: question.answer(opened.run, self._cache))
                        answer = await self._wait(working, _busy_with("answering"), context, pb.InspectReply)
                caller.check()
                await context.write(pb.InspectReply(answer=json.dumps(answer)))

    def tidy(self) -> None:
        """To be called now and then. It ends the calls of those whom the users file no longer has as they were."""
        for handle, caller in self._waiting.items():
            if not caller.is_current:
                handle.released.set()

    def drain(self) -> None:
        """Trainers then try again until a server is back."""
        self._draining = True
        self._registry.dismiss_all()

    async def _enter(self, handle: RunHandle, context: Context, reply: type[Any]) -> OpenedRun:
        assert handle.lease
        await self._wait(handle.lease.future, handle.lease.runner.message, context, reply)
        return self._registry.enter(handle)

    async def _reply(
        self, opened: OpenedRun, request: pb.OpenRequest, handle: RunHandle, context: Context
    ) -> pb.Opened:
        try:
            if not request.state.step:
                return opened.reply_to(request)
            checking = in_background(lambda: opened.reply_to(request))  # an endless run may be planned up to there
            return await self._wait(checking, _busy_with("checking the state"), context, pb.OpenReply)
        except (StateError, JobError, LimitError) as error:
            with logging_errors():
                assert handle.lease
                self._monitor.job_refused(handle.lease, error)
            raise

    async def _wait(
        self, future: Future[Result], progress: Callable[[], pb.Progress], context: Context, reply: Any
    ) -> Result:
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
        while not (done.is_set() or self._draining) and CALLER.get().is_current:
            try:
                await asyncio.wait_for(done.wait(), PROGRESS_SECONDS)
            except asyncio.TimeoutError:
                await context.write(reply(progress=progress()))
        CALLER.get().check()
        if self._draining:
            raise Busy("the server is shutting down")
        if isinstance(error := future.exception(), HeadraceError):
            raise type(error)(*error.args)  # a copy, as every rank's traceback would pile up on the one they share
        return future.result()

    def _directions(self) -> pb.Directions:
        seconds = max(QUICKEST_REPORTS, len(self._registry.trainers) / REPORTS_PER_SECOND)
        return pb.Directions(feeders=self._feeders(), report_seconds=seconds)


def _own_name(trainer: str) -> str:
    """Trainers choose their names, so one user's must not stand for another's."""
    return f"{CALLER.get().user.name}/{trainer}"


def _busy_with(stage: str) -> Callable[[], pb.Progress]:
    return lambda: pb.Progress(stage=stage, pulse=time.monotonic_ns())
