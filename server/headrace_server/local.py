"""The planner and a feeder in the trainer's own process, with no Ray and no network."""

from collections.abc import Callable, Iterator
from concurrent.futures import wait

from headrace.backend import Backend, Stop
from headrace.parcels import Parcel
from headrace.patience import Patience
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.feeding.feeder import Feeder
from headrace_server.runs.admission import Admission, discard, wish_of
from headrace_server.runs.opening import Opener
from headrace_server.sources.files import Roots
from headrace_server.storage.cache import Cache
from headrace_server.work import Threads, Work, in_background


class LocalBackend(Backend):
    def __init__(
        self, request: pb.OpenRequest, show: Callable[[pb.Progress | None], None], timeout: float | None
    ) -> None:
        super().__init__(request, show, timeout)
        self._feeder = Feeder(Cache())
        self._opener = Opener(self._feeder, Roots())
        self._admission: Admission | None = None

    def _open(self, stop: Stop) -> pb.Opened:
        wish, threads = wish_of(self.request), Threads()
        work, patience = Work(threads), Patience(None, self.timeout)
        future = in_background(lambda: Admission(self._opener.open(wish, work)))
        try:
            while wait([future], 0.25).not_done:
                stop.check()
                patience.heard(progress := pb.Progress(**work.progress._asdict(), pulse=work.pulse))
                self.show(progress)
            admission = future.result()
            opened = admission.admit(self.request)
        except BaseException:
            work.cancelled = True
            future.add_done_callback(discard)
            raise
        finally:
            work.workers = None  # an endless run plans on without them
            threads.close()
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
