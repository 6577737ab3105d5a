"""Reads from a server. Every failure is answered by asking again, there or elsewhere, from the same position."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import grpc

from headrace._transport.backend import Backend, CancelToken, ShowProgress
from headrace._transport.channels import Channels, Endpoint, refusal_in
from headrace._transport.collectives import CollectiveWatch
from headrace._transport.retries import FeederRouter, RetryDeadline, feeder_number
from headrace._transport.tuning import Tuning
from headrace._wire.frames import READ_METHOD, WireFrame
from headrace._wire.heap import keep_freed_memory
from headrace.errors import HeadraceError, StaleRunError, UnavailableError, VersionError
from headrace.version import OLDEST_PROTOCOL, VERSION
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc

Reply = TypeVar("Reply")
Call = Callable[[grpc.Channel, float], Reply]  # on a channel, within so many seconds
log = logging.getLogger("headrace")

REPORT_TIMEOUT_SECONDS = 5
SILENCE_WARNING_SECONDS = 15


class RemoteBackend(Backend):
    def __init__(
        self,
        request: pb.OpenRequest,
        show: ShowProgress,
        timeout: float | None,
        endpoint: Endpoint,
        report: Callable[[], pb.ReportRequest],
        tuning: Tuning,
    ) -> None:
        super().__init__(request, show, timeout)
        keep_freed_memory()  # gRPC allocates every frame anew
        self._endpoint, self._totals, self._tuning = endpoint, report, tuning
        self._channels = Channels(endpoint)
        self._coordinator = rpc.CoordinatorStub(self._channels.to())
        self._router = FeederRouter()
        self._opened = pb.Opened()
        self._report_seconds = 1.0
        self._collectives = CollectiveWatch(request.seat.world_size)
        self._closing = CancelToken()
        self._open_call: Any = None  # it stays open, which keeps the job live
        self._reporter: threading.Thread | None = None

    @property
    def feeders(self) -> int:
        return max(1, len(self._router.feeders))

    def _open(self, cancel_token: CancelToken) -> pb.Opened:
        deadline = self._deadline(None if self.request.fingerprint else self._tuning.first_contact_seconds)
        while True:
            call = self._coordinator.Open(self.request, metadata=self._endpoint.metadata)
            try:
                for reply in _replies(call, cancel_token):
                    if reply is None:
                        deadline.check()
                    elif reply.HasField("opened"):
                        return self._on_opened(reply.opened, call)
                    else:
                        deadline.heard(reply.progress)
                        self.show(reply.progress)
            except BaseException as error:
                call.cancel()
                if not isinstance(error, grpc.RpcError):
                    raise
                self._raise_if_refused(error, None, deadline)
            deadline.pause(cancel_token)

    def _on_opened(self, opened: pb.Opened, call: Any) -> pb.Opened:
        if opened.protocol < OLDEST_PROTOCOL:
            raise VersionError(
                f"the server speaks protocol {opened.protocol}, and this client, Headrace {VERSION}, needs "
                f"{OLDEST_PROTOCOL} or later; upgrade the server"
            )
        earlier, self._open_call = self._open_call, call
        if earlier:
            earlier.cancel()
        self._opened = opened
        self._apply_directions(opened.directions)
        if self._reporter is None:
            self._reporter = threading.Thread(target=self._keep_reporting, name="headrace-report", daemon=True)
            self._reporter.start()
        return opened

    def _read(self, request: pb.ReadRequest, cancel_token: CancelToken) -> Iterator[WireFrame]:
        def begin(channel: grpc.Channel, seconds: float) -> tuple[WireFrame, Any]:
            read = channel.unary_stream(READ_METHOD, pb.ReadRequest.SerializeToString, WireFrame.from_wire)
            call = read(request, timeout=seconds, metadata=self._endpoint.metadata)
            cancel_token.on_cancel(call.cancel)
            return next(call), call

        (frame, call), feeder = self._call_with_failover(begin, request.eval, request.first_step, cancel_token)
        try:
            yield frame
            yield from call
        except grpc.RpcError:
            cancel_token.check()  # else the caller asks again from where it stands, and learns the cause if it lasts
            self._mark_failed(feeder)
        finally:
            call.cancel()

    def _locate(self, request: pb.LocateRequest, cancel_token: CancelToken) -> pb.Location:
        def ask(channel: grpc.Channel, seconds: float) -> Any:
            return rpc.FeederStub(channel).Locate(request, timeout=seconds, metadata=self._endpoint.metadata)

        return cast(pb.Location, self._call_with_failover(ask, "", request.step, cancel_token)[0])

    def _call_with_failover(
        self, ask: Call[Reply], eval_name: str, step: int, cancel_token: CancelToken
    ) -> tuple[Reply, str | None]:
        striping = (self._opened.eval[eval_name] if eval_name else self._opened.train).striping
        number = feeder_number(self._opened.fingerprint, striping, step, self.request.seat.rank)
        deadline = self._deadline()
        seconds = self._tuning.costly_call_seconds if striping.costly else self._tuning.call_seconds
        warn_at = time.monotonic() + SILENCE_WARNING_SECONDS
        tries = 0
        while True:
            feeder = self._router.choose(number, tries)
            # One frozen feeder must leave time to try the published address.
            allowed = min(seconds, max(deadline.left, 0.1) / (2 if feeder else 1))
            try:
                reply = ask(self._channels.to(feeder), allowed)
                self._router.answered(feeder)
                return reply, feeder
            except grpc.RpcError as error:
                cancel_token.check()
                seconds *= 2 if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED else 1
                try:
                    self._raise_if_refused(error, feeder, deadline)
                except HeadraceError as refusal:
                    # Something else may have taken a feeder's address, so only the published one is believed.
                    if feeder is None:
                        if isinstance(refusal, StaleRunError):
                            self._router.reset()
                        raise
            self._mark_failed(feeder)
            tries += 1
            if time.monotonic() > warn_at:
                log.warning("headrace: still waiting for data, for up to %.0f s: %s", deadline.left, deadline.failure)
                warn_at = time.monotonic() + 4 * SILENCE_WARNING_SECONDS
            if feeder is None:
                deadline.pause(cancel_token)

    def _mark_failed(self, feeder: str | None) -> None:
        self.reconnects += not self._router.failures  # once for each outage, however many attempts it takes
        self._router.failed(feeder)
        if feeder:
            self._channels.forget(feeder)

    def _raise_if_refused(self, error: grpc.RpcError, feeder: str | None, deadline: RetryDeadline) -> None:
        address = feeder or self._endpoint.address
        if refusal := refusal_in(error, address):
            raise refusal from None
        deadline.failed(f"{'the feeder at ' if feeder else ''}{address} gave {error.code().name} ({error.details()})")

    def _deadline(self, at_first: float | None = None) -> RetryDeadline:
        return RetryDeadline(self._endpoint.address, self.timeout, self._tuning.clock, at_first)

    def _apply_directions(self, directions: pb.Directions) -> None:
        self._router.feeders = list(directions.feeders)
        self._report_seconds = max(0.1, directions.report_seconds)

    def _keep_reporting(self) -> None:
        """Reports also bring the feeders' addresses, and find out that a restarted server must be told the job."""
        with contextlib.suppress(HeadraceError, ValueError):  # closed, as the loader or gRPC reports it
            while True:
                self._collectives.watch(self._report_seconds, self._closing.check)
                try:
                    self._apply_directions(self._report(REPORT_TIMEOUT_SECONDS).directions)
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.NOT_FOUND:
                        self._reopen()

    def _reopen(self) -> None:
        try:
            self.open(self._closing)
        except HeadraceError as error:
            self._closing.check()
            # Reads may go on for now, and raise this themselves if it comes to matter.
            if not isinstance(error, UnavailableError):
                log.warning("headrace: the server did not take the job back: %s", error)
                self._closing.check(60)

    def _report(self, seconds: float, leaving: bool = False) -> pb.ReportReply:
        report = self._totals()
        report.trainer, report.reconnects, report.leaving = self.request.trainer, self.reconnects, leaving
        seconds = max(seconds, REPORT_TIMEOUT_SECONDS) if report.error else seconds  # a crash is worth the wait
        self._collectives.add_to(report)
        reply: pb.ReportReply = self._coordinator.Report(report, timeout=seconds, metadata=self._endpoint.metadata)
        self.disagreement = self.disagreement or reply.disagreement
        return reply

    def flush(self, leaving: bool = False) -> None:
        with contextlib.suppress(grpc.RpcError, ValueError):
            self._report(self._tuning.last_report_seconds, leaving)

    def close(self) -> None:
        self._closing.set()
        if self._open_call:
            self.flush(leaving=True)
        self._channels.close()
        if self._reporter and self._reporter is not threading.current_thread():
            self._reporter.join(self._tuning.last_report_seconds)


def _replies(call: Any, cancel_token: CancelToken) -> Iterator[pb.OpenReply | None]:
    """The replies up to `opened`, with None several times a second, as gRPC cannot wait for one with a timeout."""
    inbox: queue.SimpleQueue[pb.OpenReply | Exception | None] = queue.SimpleQueue()

    def receive() -> None:
        try:
            for reply in call:
                inbox.put(reply)
                if reply.HasField("opened"):
                    return
            inbox.put(None)
        except grpc.RpcError as error:
            inbox.put(error)

    threading.Thread(target=receive, name="headrace-open", daemon=True).start()
    while True:
        cancel_token.check()
        try:
            received = inbox.get(timeout=0.1)
        except queue.Empty:
            yield None
            continue
        if received is None:
            return
        if isinstance(received, Exception):
            raise received
        yield received
