"""The planner and a feeder in the trainer's own process, with no Ray and no network."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import TypeVar

from headrace._transport.backend import Backend, CancelToken
from headrace._transport.retries import RetryDeadline
from headrace._wire.encoding import WireFrame
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.tasks import TaskRunner, Threads, in_background
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.runs.admission import OpenedRun, discard
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec, run_spec_of
from headrace_server.storage.cache import Cache

Result = TypeVar("Result")


def open_here(
    opener: Opener, spec: RunSpec, ask: Callable[[OpenedRun], Result], follow: Callable[[pb.Progress], None]
) -> tuple[OpenedRun, Result]:
    """Opens a job on this process's threads and asks it something. `follow` may raise, which gives both up."""
    runner = TaskRunner(threads := Threads())
    opening = in_background(lambda: OpenedRun(opener.open(spec, runner)))

    def answer() -> Result:
        admission = opening.result()
        runner.announce("answering")
        return ask(admission)

    answering = in_background(answer)
    try:
        while wait([answering], 0.25).not_done:
            follow(pb.Progress(**runner.progress._asdict(), pulse=runner.pulse))
        return opening.result(), answering.result()
    except BaseException:
        runner.cancelled = True
        opening.add_done_callback(discard)
        raise
    finally:
        runner.workers = None  # an endless run plans on without them
        threads.close()


class LocalBackend(Backend):
    def __init__(
        self, request: pb.OpenRequest, show: Callable[[pb.Progress | None], None], timeout: float | None
    ) -> None:
        super().__init__(request, show, timeout)
        self._feeder = Feeder(Cache())
        self._opener = Opener(self._feeder, Roots())
        self._admission: OpenedRun | None = None

    def _open(self, cancel_token: CancelToken) -> pb.Opened:
        deadline = RetryDeadline(None, self.timeout)

        def follow(progress: pb.Progress) -> None:
            cancel_token.check()
            deadline.heard(progress)
            self.show(progress)

        admission, opened = open_here(
            self._opener, run_spec_of(self.request), lambda own: own.admit(self.request), follow
        )
        self._leave()
        self._admission = admission
        return opened

    def _read(self, request: pb.ReadRequest, cancel_token: CancelToken) -> Iterator[WireFrame]:
        return self._feeder.read(request)

    def _locate(self, request: pb.LocateRequest, cancel_token: CancelToken) -> pb.Location:
        return self._feeder.locate(request)

    def _leave(self) -> None:
        if self._admission:
            self._admission.opened.close()

    def close(self) -> None:
        self._leave()
        self._admission = None
        self._feeder.release_idle(0)
