"""The HTTP port. The two probes are open; all else names jobs and files, and needs a token if there are any."""

import asyncio
import base64
import contextlib
import ipaddress
import json
import socket
import ssl
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import uvicorn

from headrace_server.core.errors import logging_errors
from headrace_server.core.settings import bound, join_address
from headrace_server.core.tasks import in_background
from headrace_server.core.users import OPERATOR, User, Users
from headrace_server.monitoring.metrics import exposition
from headrace_server.monitoring.monitor import Monitor
from headrace_server.pages import status_page

HEADERS = {"Server": "Headrace", "Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Response(NamedTuple):
    status: int
    text: str
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()


def _status_page(monitor: Monitor, viewer: User) -> Response:
    html, policy = status_page(monitor.jobs(history=True, viewer=viewer))
    header = "Content-Security-Policy", f"{policy}; frame-ancestors 'none'"
    return Response(200, html, "text/html; charset=utf-8", (header,))


def _status(monitor: Monitor, viewer: User) -> Response:
    return Response(200, json.dumps(monitor.jobs(history=True, viewer=viewer)), "application/json")


def _metrics(monitor: Monitor, viewer: User) -> Response:
    return Response(200, exposition(monitor, viewer), "text/plain; version=0.0.4; charset=utf-8")


ROUTES: dict[str, Callable[[Monitor, User], Response]] = {
    "/": _status_page,
    "/status.json": _status,
    "/metrics": _metrics,
}


class Listener(socket.socket):
    """Cuts a connection that is too old, or the oldest of too many, so that idle ones cannot keep a probe out.

    uvicorn would wait for a request forever, and its own limit refuses the newest and misses TLS handshakes.
    """

    def __init__(self, host: str, port: int, max_connections: int = 256, connection_seconds: float = 60) -> None:
        super().__init__(socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.host, self._max_connections, self._connection_seconds = host, max_connections, connection_seconds
        self._connections: list[socket.socket] = []
        bound(self, host, port, "--http-port").listen()

    def accept(self) -> tuple[socket.socket, Any]:
        connection, address = super().accept()
        self._connections = [each for each in self._connections if each.fileno() >= 0] + [connection]
        if len(self._connections) > self._max_connections:
            _cut(self._connections.pop(0))
        asyncio.get_running_loop().call_later(self._connection_seconds, _cut, connection)
        return connection, address

    def close(self) -> None:
        super().close()
        _cut(*self._connections)


def _cut(*connections: socket.socket) -> None:
    for connection in connections:
        with contextlib.suppress(OSError):  # it has ended already
            connection.shutdown(socket.SHUT_RDWR)


class HttpServer(contextlib.AbstractContextManager["HttpServer"]):
    """Runs uvicorn on a thread, where it answers probes while Ray starts and leaves the signals alone.

    `tokens` is None for pages that are public on purpose, and empty on loopback with no token.
    """

    def __init__(
        self, listener: Listener, monitor: Monitor, tokens: Sequence[Users] | None, tls: ssl.SSLContext | None
    ) -> None:
        self._host, self._monitor, self._tokens, self.ready = listener.host, monitor, tokens, False
        self.url = f"{'https' if tls else 'http'}://{join_address(listener.host, listener.getsockname()[1])}"
        config = uvicorn.Config(
            self._application,
            interface="asgi3",
            loop="asyncio",  # uvloop would not call the listener's `accept`
            http="h11",  # httptools, if it is installed, would take headers of any size
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            backlog=128,
            headers=[*HEADERS.items(), ("Connection", "close")],  # or a connection's age could cut a later request
        )
        config.load()
        config.ssl = tls
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=[[listener]], name="headrace-http", daemon=True)
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._server.should_exit = self._server.force_exit = True
        self._thread.join(2)

    async def _application(self, scope: Any, _: Any, send: Callable[[Any], Awaitable[None]]) -> None:
        asked = {name.decode(): value.decode("latin-1") for name, value in scope["headers"]}
        response = await self._respond(scope["method"], scope["path"], asked)
        body = response.text.encode()
        headers = ("Content-Type", response.content_type), ("Content-Length", str(len(body))), *response.headers
        encoded = [(name.encode(), value.encode()) for name, value in headers]
        await send({"type": "http.response.start", "status": response.status, "headers": encoded})
        await send({"type": "http.response.body", "body": body})

    async def _respond(self, method: str, path: str, headers: dict[str, str]) -> Response:
        if method not in ("GET", "HEAD"):
            return Response(501, "use GET\n")
        if path in ("/healthz", "/readyz"):
            return Response(200, "ok\n") if path == "/healthz" or self.ready else Response(503, "not ready\n")
        found = (users.find(_token_in(headers)) for users in self._tokens or ())
        if not (viewer := next(filter(None, found), None) if self._tokens else OPERATOR):
            # The page's own requests get no challenge, or the browser would hold each of them behind a dialog.
            challenge = () if "x-requested-with" in headers else (("WWW-Authenticate", 'Basic realm="Headrace"'),)
            return Response(401, "give the token as a bearer token, or as any user's password\n", headers=challenge)
        if self._tokens is not None and not self._tokens and not _is_named_locally(headers, self._host):
            return Response(403, "use localhost or an IP address, or start with --public-status\n")
        if path not in ROUTES:
            return Response(404, "no such page\n")
        with logging_errors(), contextlib.suppress(asyncio.CancelledError):  # a slow page holds up no other
            return await asyncio.wrap_future(in_background(lambda: ROUTES[path](self._monitor, viewer)))
        return Response(500, "monitoring failed; see the server's log\n")


def _token_in(headers: dict[str, str]) -> str:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    with contextlib.suppress(ValueError):
        return base64.b64decode(value).decode().partition(":")[2] if scheme.lower() == "basic" else value
    return ""


def _is_named_locally(headers: dict[str, str], own_host: str) -> bool:
    """A web page can point its own domain at 127.0.0.1, and then read this port from its visitor's browser."""
    try:
        name = urlsplit("//" + headers.get("host", "localhost")).hostname or ""
        return name in ("localhost", own_host) or bool(ipaddress.ip_address(name))
    except ValueError:
        return False
