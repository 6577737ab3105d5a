"""How `headrace serve` starts, refuses to start, and ends."""

import contextlib
import ipaddress
import re
import shutil
import signal
import socket
import subprocess
import time
import urllib.error
from pathlib import Path

import psutil
import pytest

import headrace
from headrace_server.core.settings import bound
from tests.support.data import write_tokens
from tests.support.servers import HEADRACE, Server, end_processes, own_port, survivors, wait_until


def refusal(*flags, cwd, after="\0"):
    free = ["--port", "0", "--http-port", "0"]
    done = subprocess.run(
        [*HEADRACE, "serve", *free, *map(str, flags)], cwd=cwd, capture_output=True, text=True, timeout=60
    )
    assert done.returncode and "Traceback" not in done.stderr.rpartition(after)[2]
    return done.stderr


def of_living(processes, ask):
    """Some of Ray's processes live only for a moment."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield ask(process)


def left_behind(family):
    """A killed process takes a moment to go. Ray's agents, if they were left alone, would stay for a minute."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: not survivors(family), 5)
    end_processes(left := survivors(family))
    return left


@pytest.mark.parametrize("flag", ["--port", "--http-port"])
def test_a_port_in_use(tmp_path, flag):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        port = taken.getsockname()[1]
        assert re.search(rf"127.0.0.1:{port} \(Address already in use\).*{flag}", refusal(flag, port, cwd=tmp_path))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host 0.0.0.0 --insecure", "needs --token-file"),
        ("--host 0.0.0.0 --token-file token", "give --tls-cert and --tls-key, or accept that with --insecure"),
        ("--token-file empty", "a token is 1 to"),
        ("--token-file absent", "cannot read the token at absent"),
        ("--tls-cert token", "needs both"),
        ("--tls-cert token --tls-key token", "must be PEM"),
        ("--data-root absent", "data root absent does not exist"),
        ("--cache token/cache", "cannot use the cache"),
        ("--ray-address ray://head:10001", "give the head's host:port"),
        ("--ray-address 127.0.0.1:{closed}", "no Ray head answers"),
    ],
)
def test_settings_that_are_unsafe_or_cannot_work(tmp_path, flags, message):
    (tmp_path / "token").write_text("0123456789abcdef")
    (tmp_path / "empty").write_text("\n")
    assert message in refusal(*flags.format(closed=own_port()).split(), cwd=tmp_path)


def test_a_ray_that_does_not_start_is_told_in_one_message(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", "not JSON")
    told = refusal(cwd=tmp_path, after="JSONDecodeError(")  # Ray logs its own trace first
    assert told.splitlines()[-1].startswith("headrace: Ray did not start") and "headrace_server/" not in told


def test_the_probes_answer_and_a_foreign_name_gets_no_page(server):
    assert server.get("/healthz") == server.get("/readyz") == "ok\n"
    assert "headrace_" in server.get("/metrics")
    with pytest.raises(urllib.error.HTTPError, match="403"):
        server.get("/metrics", {"Host": "rebound.test"})


def test_idle_connections_cannot_keep_a_probe_out(server):
    with contextlib.ExitStack() as idle:
        for _ in range(300):
            idle.enter_context(socket.create_connection(("127.0.0.1", server.http_port)))
        assert server.get("/healthz") == "ok\n"


def signal_until_ended(process, stop):
    deadline = time.monotonic() + 60
    while process.poll() is None and time.monotonic() < deadline:
        process.send_signal(stop)
        time.sleep(0.002)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_while_ray_starts_the_port_is_held_and_signals_leave_no_process(tmp_path, stop):
    with bound(socket.socket(), "127.0.0.1", 0, "--port") as held:
        port = held.getsockname()[1]
        command = [*HEADRACE, "serve", "--port", str(port), "--http-port", "0"]
        process = subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
        assert "is starting" in process.stderr.readline()
    with process, socket.socket() as other:
        parent = psutil.Process(process.pid)
        wait_until(
            lambda: any("raylet" in name for name in of_living(parent.children(), psutil.Process.name)),
            what="Ray's start",
        )
        family = parent.children(recursive=True)
        try:
            with pytest.raises(OSError, match="in use"):
                other.bind(("127.0.0.1", port))
        finally:
            signal_until_ended(process, stop)
        assert process.wait(1) == 0
        assert not left_behind(family) and "Traceback" not in process.stderr.read()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_it_stays_on_loopback_and_a_signal_leaves_no_process(tmp_path, stop):
    """With SIGTERM, every address that any of its processes binds, connects to or sends to is recorded too."""
    traced = stop == signal.SIGTERM
    if traced and not shutil.which("strace"):
        pytest.skip("strace is not installed")
    # Detached and with no seccomp filter, as strace may fail when Ray kills a worker, and must not end the server.
    strace = ["strace", "-D", "-f", "-e", "trace=bind,connect,sendto", "-o", str(tmp_path / "calls")]
    with Server(tmp_path, command=strace * traced + HEADRACE) as server:
        job = {"sources": write_tokens(tmp_path / "rows.parquet", [3, 4, 5]), "batch": {"max_rows": 1}}
        with headrace.Loader(job, server=server.address) as loader:
            assert len(list(loader)) == 3
            family = server.family()
            listening = [
                link.laddr.ip
                for own in of_living(family, psutil.Process.net_connections)
                for link in own
                if link.status == "LISTEN"
            ]
            assert not traced or "TracerPid:\t0" not in Path(f"/proc/{server.process.pid}/status").read_text()
            server.process.send_signal(stop)
            assert server.process.wait(60) == 0
        assert len(family) > 5 and not left_behind(family)
        assert "Traceback" not in server.log
    named = (
        re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', (tmp_path / "calls").read_text())
        if traced
        else listening
    )
    assert len(named) >= len(listening) >= 4
    assert {
        ip for ip in {*named, *listening} if not ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback
    } == set()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_more_signals_do_not_cut_the_stop_short(tmp_path, stop):
    with Server(tmp_path) as server:
        family = server.family()
        signal_until_ended(server.process, stop)
        assert (left_behind(family), server.process.poll()) == ([], 0)
        assert "INFO stopped" in server.log and "Traceback" not in server.log
