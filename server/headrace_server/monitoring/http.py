"""The HTTP port. The two probes are open; all else names jobs and files, and needs the token if there is one."""

import base64
import contextlib
import ipaddress
import logging
import socket
import socketserver
import ssl
import threading
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import urlsplit

from headrace.errors import UnavailableError
from headrace_server.core.settings import Token, join_address
from headrace_server.monitoring.routes import Page

log = logging.getLogger("headrace")

MOST_CONNECTIONS = 256
CONNECTION_SECONDS = 10


class HttpPort(socketserver.ThreadingTCPServer):
    """`tokens` is None for pages that are public on purpose, and empty on loopback with no token."""

    daemon_threads = allow_reuse_address = True
    block_on_close = False
    request_queue_size = 128

    def __init__(
        self,
        host: str,
        port: int,
        routes: Mapping[str, Callable[[], Page]],
        tokens: Sequence[Token] | None,
        tls: ssl.SSLContext | None,
    ) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.routes, self.tokens, self.host, self.ready = routes, tokens, host, False
        self._tls = tls
        self._connections: dict[socket.socket, None] = {}
        try:
            super().__init__((host, port), _Handler)
        except OSError as error:
            raise UnavailableError(
                f"cannot listen on {join_address(host, port)} ({error.strerror}); choose another with --http-port"
            ) from None
        self.url = f"{'https' if tls else 'http'}://{join_address(host, self.server_address[1])}"
        threading.Thread(target=self.serve_forever, args=[0.1], name="headrace-http", daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def finish_request(self, request: Any, client_address: Any) -> None:
        """When there are too many connections the oldest is cut, so idle ones cannot keep a probe out."""
        with contextlib.suppress(OSError), request.dup() as handle:
            self._connections[handle] = None
            try:
                for oldest in list(self._connections)[:-MOST_CONNECTIONS]:
                    with contextlib.suppress(OSError):
                        oldest.shutdown(socket.SHUT_RDWR)
                request.settimeout(CONNECTION_SECONDS)
                with self._tls.wrap_socket(request, True) if self._tls else request as own:
                    super().finish_request(own, client_address)
            finally:
                del self._connections[handle]


class _Handler(BaseHTTPRequestHandler):
    server: HttpPort
    server_version, sys_version = "Headrace", ""

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path in ("/healthz", "/readyz"):
            well = path == "/healthz" or self.server.ready
            self._say(HTTPStatus.OK if well else HTTPStatus.SERVICE_UNAVAILABLE, "ok" if well else "not ready")
        elif self.server.tokens and not any(token.matches(self._token()) for token in self.server.tokens):
            challenge = (("WWW-Authenticate", 'Basic realm="Headrace"'),)
            self._say(HTTPStatus.UNAUTHORIZED, "give the token as a bearer token, or as any user's password", challenge)
        elif self.server.tokens is not None and not self.server.tokens and not self._is_named_locally():
            self._say(HTTPStatus.FORBIDDEN, "use localhost or an IP address, or start with --public-status")
        elif path not in self.server.routes:
            self._say(HTTPStatus.NOT_FOUND, "no such page")
        else:
            try:
                page = self.server.routes[path]()
            except Exception:
                log.exception("monitoring failed")
                self._say(HTTPStatus.INTERNAL_SERVER_ERROR, "monitoring failed; see the server's log")
            else:
                self._send(HTTPStatus.OK, page)

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def _token(self) -> str:
        scheme, _, value = self.headers.get("Authorization", "").partition(" ")
        with contextlib.suppress(ValueError):
            return base64.b64decode(value).decode().partition(":")[2] if scheme.lower() == "basic" else value
        return ""

    def _is_named_locally(self) -> bool:
        """A web page can point its own domain at 127.0.0.1, and then read this port from its visitor's browser."""
        try:
            name = urlsplit("//" + self.headers.get("Host", "localhost")).hostname or ""
            return name in ("localhost", self.server.host) or bool(ipaddress.ip_address(name))
        except ValueError:
            return False

    def _say(self, status: HTTPStatus, text: str, headers: tuple[tuple[str, str], ...] = ()) -> None:
        self._send(status, Page("text/plain; charset=utf-8", f"{text}\n".encode(), headers))

    def _send(self, status: HTTPStatus, page: Page) -> None:
        self.send_response(status)
        fixed = {"Content-Type": page.content_type, "Content-Length": str(len(page.body)), "Cache-Control": "no-store"}
        for name, value in (*fixed.items(), ("X-Content-Type-Options", "nosniff"), *page.headers):
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(page.body)
