"""Where a loader's frames come from: a server, or a feeder in the process."""

import abc
import threading
from collections.abc import Callable, Iterator
from typing import TypeVar

from headrace._wire.frames import WireFrame
from headrace.errors import CacheError, StaleRunError, UsageError
from headrace_proto.v1 import headrace_pb2 as pb

Result = TypeVar("Result")
ShowProgress = Callable[[pb.Progress | None], None]  # None ends it

# The client's only link to the server's package. It is imported by name when a loader without a server opens.
LOCAL_BACKEND = "headrace_server.local:LocalBackend"

# A cache that loses the same things again this often, with no frame between, is not being repaired by opening again.
MOST_REOPENS = 50
# NFS remembers for up to a minute that a file was not there, so the pauses together last longer than that.
LONGEST_PAUSE = 2


class CancelToken:
    """Ends, from another thread, whatever a backend is doing for one caller."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._cancel: Callable[[], object] = lambda: None

    def set(self) -> None:
        self._event.set()
        self._cancel()

    def on_cancel(self, cancel: Callable[[], object]) -> None:
        """Registers how to cancel the call under way."""
        self._cancel = cancel
        if self._event.is_set():
            cancel()

    def check(self, after_seconds: float = 0) -> None:
        if self._event.wait(after_seconds):
            raise UsageError("the loader was closed while it was in use; make a new one")


class Backend(abc.ABC):
    """If the other side has lost the run or a block of it, the job is opened again, which rebuilds both."""

    def __init__(self, request: pb.OpenRequest, show: ShowProgress, timeout: float | None) -> None:
        self.request, self.show, self.timeout = request, show, timeout
        self.reconnects = 0
        self.disagreement = ""  # what a server has said, if the ranks did not make the same changes
        self._opening = threading.Lock()

    @property
    def feeders(self) -> int:
        """How many there are to read from at the moment."""
        return 1

    def open(self, cancel_token: CancelToken) -> pb.Opened:
        while not self._opening.acquire(timeout=0.1):
            cancel_token.check()
        try:
            opened = self._open(cancel_token)
        finally:
            self.show(None)
            self._opening.release()
        self.reconnects += bool(self.request.fingerprint)
        self.request.fingerprint = opened.fingerprint
        self.request.state.CopyFrom(opened.state)
        return opened

    def frames(
        self, eval_name: str, first: int, end: int | None, max_bytes: int, cancel_token: CancelToken
    ) -> Iterator[WireFrame]:
        """At least one frame, from `first` on, and about `max_bytes` of them unless the call is cut short."""
        request = pb.ReadRequest(
            fingerprint=self.request.fingerprint,
            eval=eval_name,
            seat=self.request.seat,
            first_step=first,
            stop_step=end,
            max_bytes=max_bytes,
        )

        def begin() -> tuple[WireFrame, Iterator[WireFrame]]:
            rest = self._read(request, cancel_token)
            return next(rest), rest

        frame, rest = self._repairing(begin, cancel_token)
        yield frame
        try:
            yield from rest
        except StaleRunError:
            return  # the caller asks again from where it stands

    def locate(self, step: int, cancel_token: CancelToken) -> pb.Location:
        request = pb.LocateRequest(fingerprint=self.request.fingerprint, step=step)
        return self._repairing(lambda: self._locate(request, cancel_token), cancel_token)

    def _repairing(self, call: Callable[[], Result], cancel_token: CancelToken) -> Result:
        causes, repeats = set[str](), 0
        while repeats < MOST_REOPENS:
            try:
                return call()
            except StaleRunError as error:
                cause = str(error)
            repeats += cause in causes
            causes.add(cause)
            cancel_token.check(min(0.01 * repeats**2, LONGEST_PAUSE))
            self.open(cancel_token)
        raise CacheError(f"the cache keeps losing data ({cause}); check its disk, and that all machines share it")

    def flush(self) -> None:  # noqa: B027
        """Tells the server at once what the trainer has received."""

    @abc.abstractmethod
    def _open(self, cancel_token: CancelToken) -> pb.Opened: ...

    @abc.abstractmethod
    def _read(self, request: pb.ReadRequest, cancel_token: CancelToken) -> Iterator[WireFrame]: ...

    @abc.abstractmethod
    def _locate(self, request: pb.LocateRequest, cancel_token: CancelToken) -> pb.Location: ...

    @abc.abstractmethod
    def close(self) -> None: ...
