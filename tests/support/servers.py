"""Starts `headrace serve` as a user does, on loopback."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import psutil

from headrace_server.core.settings import bound

HEADRACE = [sys.executable, "-m", "headrace_server"]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_reserved = []


def own_port():
    """A port to tell a server. The system gives it to nobody else, not even while that server is down."""
    _reserved.append(held := bound(socket.socket(), "127.0.0.1", 0, "--port"))
    return held.getsockname()[1]


def wait_until(condition, seconds=60, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"{what} did not come about in {seconds} s"
        time.sleep(0.05)
    return result


def end_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def survivors(processes):
    alive = []
    for process in processes:
        with contextlib.suppress(psutil.Error):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


class Server:
    """Its cache and its log are in `folder`. After `stop` or `kill`, `start` brings it back on the same ports."""

    def __init__(self, folder, *flags, env=None, command=HEADRACE):
        self.folder = Path(folder)
        self.cache = self.folder / "cache"
        self.port, self.http_port = own_port(), own_port()
        self._command, self._flags, self._env = command, flags, env or {}
        self.process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def log(self):
        return (self.folder / "server.log").read_text()

    def start(self, with_feeders=True):
        self.folder.mkdir(parents=True, exist_ok=True)
        flags = ["--port", self.port, "--http-port", self.http_port, "--cache", self.cache, *self._flags]
        with (self.folder / "server.log").open("w") as log:
            self.process = subprocess.Popen(
                [*self._command, "serve", *map(str, flags)],
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=self.folder,
                env=os.environ | self._env,
            )

        def ready():
            assert self.process.poll() is None, self.log
            return re.search(r"ready: trainers connect to \S+:(\d+), and the status page is at \S+:(\d+)", self.log)

        try:
            self.port, self.http_port = map(int, wait_until(ready, 120, "the server's start").groups())
            if with_feeders and "--ray-address" not in flags:
                least = self._env.get("HEADRACE_FEEDERS", "2")
                least = str(flags[flags.index("--feeders") + 1]) if "--feeders" in flags else least
                count = int(least.partition(":")[0])
                wait_until(lambda: len(re.findall(r"feeder-\d+ is process", self.log)) >= count, 120, "the feeders")
        except BaseException:
            self.stop()
            raise
        return self

    def get(self, route, headers=None):
        request = urllib.request.Request(f"http://127.0.0.1:{self.http_port}{route}", headers=headers or {})
        with _direct.open(request, timeout=30) as reply:
            return reply.read().decode()

    def family(self):
        """The server and every process below it."""
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(self.process.pid)
            return [parent, *parent.children(recursive=True)]
        return []

    def kill(self):
        end_processes(self.family())
        self.process.wait()

    def stop(self):
        if self.process.poll() is None:
            family = self.family()
            self.process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            end_processes(family)
            self.process.wait()
