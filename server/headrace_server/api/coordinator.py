"""The Coordinator service."""

import asyncio
import json
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

import grpc

from headrace.errors import HeadraceError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from headrace_server.api.errors import Busy, Context, answering
from headrace_server.api.feeder import StreamLimiter
from headrace_server.coordinator.registry import Registry, RunHandle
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
        self._draining = False

    async def Open(self, request: pb.OpenRequest, context: Context) -> None:
        async with answering(context, self._monitor.counts):
            with self._streams.held(), self._registry.hold(await asyncio.to_thread(run_spec_of, request)) as handle:
                opened = await self._enter(handle, context, pb.OpenReply)
                if request.state.step:  # an endless run may have to be planned up to there
                    checking = in_background(lambda: opened.reply_to(request))
                    reply = await self._wait(checking, _busy_with("checking the state"), context, pb.OpenReply)
                else:
                    reply = opened.reply_to(request)
                reply.directions.CopyFrom(self._directions())
                self._registry.add_trainer(handle, request, context.peer())
                await context.write(pb.OpenReply(opened=reply))
                await handle.released.wait()
            if self._draining:
                raise Busy("the server is shutting down")

    async def Report(self, request: pb.ReportRequest, context: Context) -> pb.ReportReply:
        async with answering(context, self._monitor.counts):
            if not self._registry.report(request):
                await context.abort(grpc.StatusCode.NOT_FOUND, "this trainer has no open job; open it again")
            return pb.ReportReply(directions=self._directions())

    async def Inspect(self, request: pb.InspectRequest, context: Context) -> None:
        async with answering(context, self._monitor.counts):
            check_protocol(request.protocol)
            question = await asyncio.to_thread(Query.read, request)
            with self._streams.held():
                if question.spec is None:
                    answer: Any = await asyncio.to_thread(self._monitor.jobs)
                else:
                    with self._registry.hold(question.spec) as handle:
                        opened = await self._enter(handle, context, pb.InspectReply)
                        working = in_background(lambda: question.answer(opened.run, self._cache))
                        answer = await self._wait(working, _busy_with("answering"), context, pb.InspectReply)
                await context.write(pb.InspectReply(answer=json.dumps(answer)))

    def drain(self) -> None:
        """Trainers then try again until a server is back."""
        self._draining = True
        self._registry.dismiss_all()

    async def _enter(self, handle: RunHandle, context: Context, reply: type[Any]) -> OpenedRun:
        assert handle.lease
        await self._wait(handle.lease.future, handle.lease.runner.message, context, reply)
        return self._registry.enter(handle)

    async def _wait(
        self, future: Future[Result], progress: Callable[[], pb.Progress], context: Context, reply: Any
    ) -> Result:
        done, loop = asyncio.Event(), asyncio.get_running_loop()
        future.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
        while not (done.is_set() or self._draining):
            try:
                await asyncio.wait_for(done.wait(), PROGRESS_SECONDS)
            except asyncio.TimeoutError:
                await context.write(reply(progress=progress()))
        if self._draining:
            raise Busy("the server is shutting down")
        if isinstance(error := future.exception(), HeadraceError):
            raise type(error)(*error.args)  # a copy, as every rank's traceback would pile up on the one they share
        return future.result()

    def _directions(self) -> pb.Directions:
        seconds = max(QUICKEST_REPORTS, len(self._registry.trainers) / REPORTS_PER_SECOND)
        return pb.Directions(feeders=self._feeders(), report_seconds=seconds)


def _busy_with(stage: str) -> Callable[[], pb.Progress]:
    return lambda: pb.Progress(stage=stage, pulse=time.monotonic_ns())
