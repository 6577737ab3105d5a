"""gRPC channels to a server and its feeders, and the errors that come back over them."""

from __future__ import annotations

import os
import re
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace._wire.protocol import ERROR_KEY, KEEPALIVE_MS, MAX_FRAME_BYTES, MESSAGE_KEY
from headrace.errors import AccessError, HeadraceError, LimitError, UsageError, VersionError, error_named
from headrace.version import VERSION

if TYPE_CHECKING:
    import grpc

DEFAULT_PORT = 7070
OPTIONS = {
    "grpc.max_receive_message_length": MAX_FRAME_BYTES,
    # Frames are megabytes, and are read faster in large pieces.
    "grpc.http2.max_frame_size": 2**24 - 1,
    "grpc.experimental.tcp_read_chunk_size": 2**20,
    "grpc.experimental.tcp_min_read_chunk_size": 2**18,
    "grpc.max_metadata_size": 2**16,
    # It takes all four to notice a frozen peer.
    "grpc.keepalive_time_ms": KEEPALIVE_MS,
    "grpc.keepalive_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.ping_timeout_ms": KEEPALIVE_MS,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 2000,
    "grpc.use_local_subchannel_pool": 1,  # or a new loader inherits an old one's backoff
    "grpc.enable_http_proxy": 0,  # `http_proxy` would capture loopback too
}
# Despite its name, this is how long an attempt to connect may take. A feeder behind a firewall must fail quickly.
CONNECT_TIMEOUT = "grpc.min_reconnect_backoff_ms"
FEEDER_CONNECT_MS, SERVER_CONNECT_MS = 2000, 10_000


@dataclass(frozen=True)
class Tls:
    """The PEM files of a TLS connection. Without `ca`, the system's authorities are trusted."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None  # with `key`, for a server that asks for the client's certificate
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None  # the name in the server's certificate, if it is not the one dialled

    @classmethod
    def from_environment(cls) -> Tls | None:
        names = "HEADRACE_CA", "HEADRACE_CLIENT_CERT", "HEADRACE_CLIENT_KEY", "HEADRACE_SERVER_NAME"
        values = [os.environ.get(name) or None for name in names]
        return cls(*values) if any(values) else None


def read_secret(path: str | os.PathLike[str], what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the {what} at {os.fspath(path)} ({error.strerror}); check its path") from None


def checked_token(token: str) -> str:
    """Without the line end that a token file has."""
    if not re.fullmatch(r"[!-~]{1,4096}", token := token.strip()):
        raise UsageError("a token is 1 to 4,096 ASCII characters with no space; make one with `openssl rand -hex 32`")
    return token


def read_token(path: str | os.PathLike[str]) -> str:
    return checked_token(read_secret(path, "token").decode("utf-8-sig", "replace"))


@dataclass(frozen=True, repr=False)
class Endpoint:
    """A server's published address, and what it takes to get in."""

    address: str
    token: str | None
    tls: Tls | None

    @classmethod
    def of(cls, server: str, token: str | None = None, tls: Tls | None = None) -> Endpoint:
        found = re.fullmatch(r"(?:(grpcs?)://)?([\w.-]+|\[[\w:.%]+\])(?::(\d{1,5}))?/?", server.strip(), re.IGNORECASE)
        if not found or not 0 < int(found[3] or DEFAULT_PORT) < 2**16:
            raise UsageError(f"the server's address is {server!r}; write it as host:port, or grpcs://host:port for TLS")
        token = token or os.environ.get("HEADRACE_TOKEN")
        if not token and (path := os.environ.get("HEADRACE_TOKEN_FILE")):
            token = read_token(path)
        tls = tls or Tls.from_environment() or (Tls() if (found[1] or "").lower() == "grpcs" else None)
        if tls and bool(tls.cert) != bool(tls.key):
            raise UsageError("a client's certificate and its key go together; give both or neither")
        return cls(f"{found[2]}:{found[3] or DEFAULT_PORT}", checked_token(token) if token else None, tls)

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def channel(self, feeder: str | None = None) -> grpc.Channel:
        import grpc

        options: dict[str, Any] = OPTIONS | {CONNECT_TIMEOUT: FEEDER_CONNECT_MS if feeder else SERVER_CONNECT_MS}
        host = self.address.rpartition(":")[0]
        address = host + feeder if feeder and feeder.startswith(":") else feeder or self.address
        target = f"dns:///{address}"  # or a host named `unix` would be taken for a scheme
        if self.tls is None:
            return grpc.insecure_channel(target, list(options.items()))
        if feeder or self.tls.server_name:
            # Feeders are reached by number, and show the certificate of the published name.
            options["grpc.ssl_target_name_override"] = self.tls.server_name or host.strip("[]")
        files = (self.tls.ca, "authority"), (self.tls.key, "client's key"), (self.tls.cert, "client's certificate")
        credentials = grpc.ssl_channel_credentials(*(read_secret(path, what) if path else None for path, what in files))
        return grpc.secure_channel(target, credentials, list(options.items()))


class Channels:
    """One channel to each address in use."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._open: dict[str | None, grpc.Channel] = {}
        self._lock = threading.Lock()
        self._closed = False

    def to(self, feeder: str | None = None) -> grpc.Channel:
        with self._lock:
            if self._closed:
                raise UsageError("the loader was closed while it was in use; make a new one")
            if feeder not in self._open:
                self._open[feeder] = self._endpoint.channel(feeder)
            return self._open[feeder]

    def forget(self, feeder: str) -> None:
        """The channel closes with its last call."""
        self._open.pop(feeder, None)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._open:
                self._open.popitem()[1].close()


def refusal_in(error: grpc.RpcError, address: str) -> HeadraceError | None:
    """The server's answer, if that is what the error is. Otherwise the call may be tried again."""
    trailers: dict[str, Any] = dict(error.trailing_metadata() or ())  # type: ignore[arg-type]
    code, details = error.code().name, error.details() or ""
    if ERROR_KEY in trailers and code != "UNAVAILABLE":
        return error_named(trailers[ERROR_KEY])(trailers.get(MESSAGE_KEY, b"").decode(errors="replace") or details)
    if code == "UNIMPLEMENTED":
        remedy = "check the address, or upgrade the server"
        return VersionError(f"{address} does not speak the protocol of Headrace {VERSION}; {remedy}")
    if code == "RESOURCE_EXHAUSTED" and "larger than max" in details:
        return LimitError(f"a message is past the size limit ({details}); shorten the job, or use smaller steps")
    if code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return AccessError(f"{address} refused the call ({details}); check the token")
    if re.search("CERTIFICATE_VERIFY_FAILED|Peer name .* is not in|Hostname Verification", details):
        return AccessError(f"the certificate of {address} is not trusted ({details}); check `ca` and `server_name`")
    return None
