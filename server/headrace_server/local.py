"""The planner and a feeder in the trainer's own process, with no Ray and no network."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import TypeVar

from headrace._transport.backend import Backend, CancelToken, ShowProgress
from headrace._transport.retries import RetryDeadline
from headrace._wire.frames import WireFrame
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.row_workers import RowLimits
from headrace_server.core.tasks import TaskRunner, Threads, in_background
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import OpenedRun, Opener
from headrace_server.runs.requests import RunSpec, run_spec_of
from headrace_server.storage.cache import Cache

Result = TypeVar("Result")


def open_here(
    opener: Opener, spec: RunSpec, ask: Callable[[OpenedRun], Result], follow: Callable[[pb.Progress], None]
) -> tuple[OpenedRun, Result]:
    """Opens a job on this process's threads and asks it something. `follow` may raise, which gives both up."""
    runner = TaskRunner(threads := Threads())
    opening = in_background(lambda: opener.open(spec, runner))

    def answer() -> Result:
        opened = opening.result()
        runner.announce("answering")
        return ask(opened)

    answering = in_background(answer)
    try:
        while wait([answering], 0.25).not_done:
            follow(runner.message())
        return opening.result(), answering.result()
    except BaseException:
        runner.cancelled = True
        opening.add_done_callback(lambda done: None if done.exception() else done.result().close())
        raise
    finally:
        runner.workers = None  # an endless run plans on without them
        threads.close()


class LocalBackend(Backend):
    def __init__(self, request: pb.OpenRequest, show: ShowProgress, timeout: float | None) -> None:
        super().__init__(request, show, timeout)
        runs, rows = LoadedRuns(Cache(), Roots()), RowLimits(row_seconds=timeout) if timeout else None
        self._feeder, self._opener = (
            Feeder(runs, rows=rows),
            Opener(runs, rows),
        )
        self._pins = contextlib.ExitStack()  # it holds the open run

    def _open(self, cancel_token: CancelToken) -> pb.Opened:
        deadline = RetryDeadline(None, self.timeout, time.monotonic)

        def follow(progress: pb.Progress) -> None:
            cancel_token.check()
            deadline.heard(progress)
            self.show(progress)

        spec = run_spec_of(self.request)
        opened_run, opened = open_here(self._opener, spec, lambda own: own.reply_to(self.request), follow)
        self._pins.close()
        self._pins.callback(opened_run.close)
        return opened

    def _read(self, request: pb.ReadRequest, cancel_token: CancelToken) -> Iterator[WireFrame]:
        return self._feeder.read(request)

    def _locate(self, request: pb.LocateRequest, cancel_token: CancelToken) -> pb.Location:
        return self._feeder.locate(request)

    def close(self) -> None:
        self._pins.close()
        self._feeder.close()
