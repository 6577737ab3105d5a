"""Starts the parts of a server in order, and stops them in reverse."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.version import VERSION
from headrace_server.api.coordinator import CoordinatorService
from headrace_server.api.feeder import FeederService
from headrace_server.api.ports import Port
from headrace_server.cluster.attached import attached_ray
from headrace_server.cluster.private import private_ray
from headrace_server.coordinator.registry import Registry
from headrace_server.core.settings import Listening, Settings, Token, bound, join_address
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.monitoring.http import HttpServer, Listener
from headrace_server.monitoring.monitor import Monitor
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.storage.cache import Cache

if TYPE_CHECKING:
    from headrace_server.cluster.feeders import FeederPool
    from headrace_server.core.tasks import Workers

log = logging.getLogger("headrace")


class Service:
    """Whatever can be checked is checked before Ray starts, as that takes seconds."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._listening: Listening = settings.listening()
        self._roots = Roots(settings.data_root or [str(Path.cwd())])
        self._cache = Cache(settings.cache)
        self._monitor = Monitor(self._cache)
        hangs_up = signal.getsignal(signal.SIGHUP) != signal.SIG_IGN  # nohup keeps its meaning
        self._signals = [signal.SIGINT, signal.SIGTERM] + [signal.SIGHUP] * hangs_up

    def run(self) -> None:
        settings = self._settings
        _allow_many_connections()
        self._cache.lock("start").close()
        status_token = Token.read(settings.status_token_file) if settings.status_token_file else None
        tokens = None if settings.public_status else [each for each in (self._listening.token, status_token) if each]
        with contextlib.ExitStack() as parts:
            # Ray's processes ask the system for any free port, and might be given this one if it were not held.
            unbound = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
            reserved = parts.enter_context(bound(unbound, settings.host, settings.port, "--port"))
            tls, listener = settings.https(), parts.enter_context(Listener(settings.host, settings.http_port))
            http = parts.enter_context(HttpServer(listener, self._monitor, tokens, tls))
            log.info("Headrace %s is starting, with its cache in %s", VERSION, self._cache.root)
            _handle(self._signals)
            parts.enter_context(attached_ray(settings.ray_address) if settings.ray_address else private_ray())
            _handle(self._signals)  # Ray has put in a handler of its own
            try:
                workers, feeders = self._start_cluster(parts)
                asyncio.run(self._serve(reserved, http, workers, feeders))
            finally:
                _handle(self._signals, signal.SIG_IGN)  # a second Ctrl-C must not leave Ray's processes behind
        log.info("stopped")

    def _start_cluster(self, parts: contextlib.ExitStack) -> tuple["Workers", "FeederPool"]:
        # These import Ray, which has to wait until its settings are made.
        from headrace_server.cluster.feeders import FeederPool, FeederSettings, Timing
        from headrace_server.cluster.nodes import NodeCheck, RayWorkers, check_nodes

        settings, node_check = self._settings, NodeCheck.of(self._cache)
        parts.callback(node_check.withdraw)
        silent = check_nodes(node_check) if settings.ray_address else []
        ports, memory = settings.feeder_ports or [0], settings.feeder_memory * 2**20
        own = FeederSettings(node_check, self._listening, ports, memory, self._roots)
        feeders = FeederPool(own, settings.host, settings.feeders, self._monitor.feeders, Timing())
        feeders.start(silent)
        return RayWorkers(node_check), feeders

    async def _serve(self, reserved: socket.socket, http: HttpServer, workers: "Workers", pool: "FeederPool") -> None:
        settings, monitor, stopping = self._settings, self._monitor, asyncio.Event()
        for number in self._signals:
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        runs = LoadedRuns(self._cache, self._roots, settings.feeder_memory * 2**20)
        feeding = FeederService(Feeder(runs), settings.max_streams, monitor.counts)
        registry = Registry(Opener(runs), workers, settings.max_jobs, monitor)
        coordinator = CoordinatorService(registry, self._cache, monitor, lambda: pool.addresses, settings.max_streams)
        port = Port(self._listening, monitor.counts, feeding, coordinator)
        reserved.close()
        address = join_address(settings.host, await port.start(settings.host, [settings.port]))
        http.ready = True
        log.info("ready: trainers connect to %s, and the status page is at %s", address, http.url)
        while not stopping.is_set():
            feeding.tidy()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(stopping.wait(), 1)
        log.info("draining")
        http.ready = False
        coordinator.drain()
        await asyncio.gather(port.drain(settings.drain_seconds), asyncio.to_thread(pool.drain, settings.drain_seconds))


def _handle(signals: list[signal.Signals], handler: Any = lambda *_: sys.exit(0)) -> None:
    for number in signals:
        signal.signal(number, handler)


def _allow_many_connections() -> None:
    """Each trainer is a connection, and the usual soft limit is 1,024 files."""
    import resource

    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
