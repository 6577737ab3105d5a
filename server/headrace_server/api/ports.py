"""A listening gRPC server, with the token, TLS, health and reflection that every port has."""

import contextlib
from collections.abc import Sequence
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from headrace._wire.protocol import KEEPALIVE_MS, MAX_FRAME_BYTES, MAX_REQUEST_BYTES
from headrace.errors import UnavailableError, UsageError
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from headrace_server.api.callers import TokenCheck
from headrace_server.api.feeder import FeederService
from headrace_server.core.counters import Counts
from headrace_server.core.settings import Listening, join_address

# A trainer that vanishes without a word is noticed in about two of these, and its job is released.
SERVER_KEEPALIVE_MS = 20_000
OPTIONS = {
    "grpc.so_reuseport": 0,  # or two servers would silently share a port
    "grpc.max_receive_message_length": MAX_REQUEST_BYTES,
    "grpc.max_send_message_length": MAX_FRAME_BYTES,
    "grpc.keepalive_time_ms": SERVER_KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": SERVER_KEEPALIVE_MS,
    "grpc.http2.ping_timeout_ms": SERVER_KEEPALIVE_MS,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.min_ping_interval_without_data_ms": KEEPALIVE_MS // 2,
    "grpc.keepalive_permit_without_calls": 1,
}


class Port:
    def __init__(self, listening: Listening, counts: Counts, feeder: FeederService, coordinator: Any = None) -> None:
        self._listening = listening
        # By default gRPC cancels calls at random once 1,000 are waiting, and all ranks start together.
        pending = {"grpc.server.max_pending_requests": listening.max_streams}
        pending["grpc.server.max_pending_requests_hard_limit"] = 2 * listening.max_streams
        interceptors = [] if listening.users.accounts is None else [TokenCheck(listening.users, counts)]
        self._server = grpc.aio.server(options=list((OPTIONS | pending).items()), interceptors=interceptors)
        self._health = health.aio.HealthServicer()
        self._services = ["headrace.v1.Feeder"]
        self._server.add_generic_rpc_handlers([feeder.handlers()])
        if coordinator:
            rpc.add_CoordinatorServicer_to_server(coordinator, self._server)
            self._services.append("headrace.v1.Coordinator")
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def start(self, host: str, ports: Sequence[int]) -> int:
        """Listens on the first of these ports that is free. 0 stands for any."""
        for port in ports:
            with contextlib.suppress(RuntimeError):
                bound = self._bind(join_address(host, port))
                break
        else:
            raise UnavailableError(f"cannot listen on {join_address(host, ports[0])}; is the port in use?")
        for service in self._services:
            await self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        await self._server.start()
        return bound

    async def drain(self, seconds: float) -> None:
        """Takes no new call, and lets those under way end."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(seconds)

    def _bind(self, address: str) -> int:
        if (own := self._listening.certificate) is None:
            return self._server.add_insecure_port(address)
        try:
            chain, key, authority = own.read()
        except UsageError as error:
            raise UsageError(f"{error}: every node must have the TLS files") from None
        has_authority = authority is not None  # then clients must show a certificate
        credentials = grpc.ssl_server_credentials([(key, chain)], authority, has_authority)
        return self._server.add_secure_port(address, credentials)
