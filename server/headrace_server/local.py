"""The planner and a feeder in the trainer's own process, with no Ray and no network."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait
from typing import TypeVar

from headrace.backend import Backend, Stop
from headrace.parcels import Parcel
from headrace.patience import Patience
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.feeding.feeder import Feeder
from headrace_server.runs.admission import Admission, discard, wish_of
from headrace_server.runs.opening import Opener, Wish
from headrace_server.sources.files import Roots
from headrace_server.storage.cache import Cache
from headrace_server.work import Threads, Work, in_background

Result = TypeVar("Result")


def open_here(
    opener: Opener, wish: Wish, ask: Callable[[Admission], Result], follow: Callable[[pb.Progress], None]
) -> tuple[Admission, Result]:
    """Opens a job on this process's threads and asks it something. `follow` may raise, which gives both up."""
    work = Work(threads := Threads())
    opening = in_background(lambda: Admission(opener.open(wish, work)))

    def answer() -> Result:
        admission = opening.result()
        work.announce("answering")
        return ask(admission)

    answering = in_background(answer)
    try:
        while wait([answering], 0.25).not_done:
            follow(pb.Progress(**work.progress._asdict(), pulse=work.pulse))
        return opening.result(), answering.result()
    except BaseException:
        work.cancelled = True
        opening.add_done_callback(discard)
        raise
    finally:
        work.workers = None  # an endless run plans on without them
        threads.close()


class LocalBackend(Backend):
    def __init__(
        self, request: pb.OpenRequest, show: Callable[[pb.Progress | None], None], timeout: float | None
    ) -> None:
        super().__init__(request, show, timeout)
        self._feeder = Feeder(Cache())
        self._opener = Opener(self._feeder, Roots())
        self._admission: Admission | None = None

    def _open(self, stop: Stop) -> pb.Opened:
        patience = Patience(None, self.timeout)

        def follow(progress: pb.Progress) -> None:
            stop.check()
            patience.heard(progress)
            self.show(progress)

        admission, opened = open_here(self._opener, wish_of(self.request), lambda own: own.admit(self.request), follow)
        self._leave()
        self._admission = admission
        return opened

    def _read(self, request: pb.ReadRequest, stop: Stop) -> Iterator[Parcel]:
        return self._feeder.read(request)

    def _locate(self, request: pb.LocateRequest, stop: Stop) -> pb.Location:
        return self._feeder.locate(request)

    def _leave(self) -> None:
        if self._admission:
            self._admission.opened.close()

    def close(self) -> None:
        self._leave()
        self._admission = None
        self._feeder.release_idle(0)
