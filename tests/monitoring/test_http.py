"""The HTTP port alone, on loopback in this process."""

import contextlib
import http.client
import signal
import socket
import ssl
import threading

import pytest

from headrace.errors import UnavailableError
from headrace_server.monitoring.http import HttpServer, Listener
from headrace_server.monitoring.monitor import Monitor
from headrace_server.storage.cache import Cache


@contextlib.contextmanager
def serving(monitor=None, tls=None, **limits):
    listener = Listener("127.0.0.1", 0, **limits)
    with HttpServer(listener, monitor or Monitor(Cache(), sample_seconds=None), [], tls) as server:
        yield server, listener.getsockname()


def fetch(address, path, method="GET"):
    with contextlib.closing(http.client.HTTPConnection(*address, timeout=60)) as link:
        link.request(method, path)
        reply = link.getresponse()
        return reply.status, reply.headers, reply.read()


def test_the_probes_answer_before_the_server_is_ready_and_no_signal_is_taken():
    before = signal.getsignal(signal.SIGTERM)
    with serving() as (server, address):
        assert [fetch(address, path)[0] for path in ("/healthz", "/readyz")] == [200, 503]
        server.ready = True
        assert fetch(address, "/readyz?from=kubelet")[::2] == (200, b"ok\n")
        assert signal.getsignal(signal.SIGTERM) is before


@pytest.mark.parametrize(
    ("path", "kind"), [("/", "text/html"), ("/status.json", "application/json"), ("/metrics", "text/plain")]
)
def test_each_page_has_its_headers(path, kind):
    with serving() as (_, address):
        status, headers, body = fetch(address, path)
        assert (status, headers.get_content_type(), int(headers["Content-Length"])) == (200, kind, len(body))
        assert (headers["Cache-Control"], headers["X-Content-Type-Options"]) == ("no-store", "nosniff")
        assert headers.get_all("Server") == ["Headrace"]
        assert ("frame-ancestors 'none'" in headers.get("Content-Security-Policy", "")) == (path == "/")
        assert fetch(address, path, "HEAD")[::2] == (200, b"")
        assert (fetch(address, path, "POST")[0], fetch(address, path + "x")[0]) == (501, 404)


def test_a_taken_port_names_the_flag():
    with Listener("127.0.0.1", 0) as first, pytest.raises(UnavailableError, match=r"in use\); .* --http-port"):
        Listener(*first.getsockname())


@pytest.mark.parametrize("tls", [None, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)], ids=["plain", "before the handshake"])
@pytest.mark.parametrize("limit", [{"max_connections": 1}, {"connection_seconds": 0.05}])
def test_an_idle_connection_is_cut(tls, limit):
    with (
        serving(tls=tls, **limit) as (_, address),
        socket.create_connection(address, 30) as oldest,
        socket.create_connection(address, 30),
    ):
        assert oldest.recv(1) == b""


def test_a_slow_page_holds_up_no_probe():
    asked, probed = threading.Event(), threading.Event()

    class SlowMonitor:
        def jobs(self, history, viewer):
            asked.set()
            return probed.wait(120)

    with serving(SlowMonitor()) as (_, address):
        (page := threading.Thread(target=fetch, args=[address, "/status.json"])).start()
        try:
            assert asked.wait(60) and fetch(address, "/healthz")[0] == 200
        finally:
            probed.set()
            page.join()
