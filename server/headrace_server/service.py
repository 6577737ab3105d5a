"""Starts the parts of a server in order, and stops them in reverse."""

import asyncio
import contextlib
import functools
import logging
import socket
import sys
import threading
import time
from pathlib import Path
from typing import TYPE_CHECKING

from headrace.version import VERSION
from headrace_server.api.coordinator import CoordinatorService
from headrace_server.api.feeder import FeederService
from headrace_server.api.ports import Port
from headrace_server.cluster.attached import attached_ray
from headrace_server.cluster.private import private_ray
from headrace_server.cluster.scaling import Scaler, Usage
from headrace_server.coordinator.registry import Registry
from headrace_server.coordinator.users_file import UsersFile
from headrace_server.core.errors import logging_errors
from headrace_server.core.row_workers import RowLimits
from headrace_server.core.settings import Listening, Settings, bound, holder_of, join_address
from headrace_server.core.stop_signals import StopSignals
from headrace_server.core.user_workers import UserWorkers
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.monitoring.findings import Thresholds
from headrace_server.monitoring.http import HttpServer, Listener
from headrace_server.monitoring.monitor import Monitor
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.storage.cache import Cache

if TYPE_CHECKING:
    from headrace_server.cluster.feeders import FeederPool
    from headrace_server.core.tasks import Workers

log = logging.getLogger("headrace")

USERS_SECONDS = 0.25


class Service:
    """Whatever can be checked is checked before Ray starts, as that takes seconds."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._listening: Listening = settings.listening()
        self._users = users = self._listening.users
        self._users_file = UsersFile(settings.users, users, users.accounts or {}) if settings.users else None
        if settings.users and settings.data_root and not settings.token_file:
            log.warning("--data-root has no effect, as each user has the `data_roots` of %s", settings.users)
        self._roots = Roots(settings.data_root or [str(Path.cwd())])
        self._cache = Cache(settings.cache, settings.local_cache, settings.local_cache_size)
        self._rows = RowLimits(settings.row_workers, settings.row_timeout)
        self._monitor = Monitor(self._cache, users=users, limits=Thresholds.for_pause(settings.pause_seconds))
        self._monitor.is_starting = True
        self._signals = StopSignals()

    def run(self) -> None:
        settings = self._settings
        _allow_many_connections()
        self._cache.check()
        viewers = self._users, holder_of(settings.status_token_file)
        tokens = None if settings.public_status else [each for each in viewers if each.accounts is not None]
        if self._users_file:  # on a thread, as its disk may hang
            threading.Thread(target=_watch, args=[self._users_file], name="headrace-users", daemon=True).start()
        with contextlib.ExitStack() as parts:
            # Ray's processes ask the system for any free port, and might be given this one if it were not held.
            unbound = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
            reserved = parts.enter_context(bound(unbound, settings.host, settings.port, "--port"))
            tls, listener = settings.https(), parts.enter_context(Listener(settings.host, settings.http_port))
            http = parts.enter_context(HttpServer(listener, self._monitor, tokens, tls))
            log.info("Headrace %s is starting, with its cache in %s", VERSION, self._cache.root)
            try:
                self._signals.call(sys.exit)
                parts.enter_context(attached_ray(settings.ray_address) if settings.ray_address else private_ray())
                workers, feeders = self._start_cluster(parts)
                asyncio.run(self._serve(reserved, http, workers, feeders))
            finally:
                self._signals.ignore()
                self._cache.stop_waiting()
        log.info("stopped")

    def _start_cluster(self, parts: contextlib.ExitStack) -> tuple["Workers", "FeederPool"]:
        # These import Ray, which has to wait until its settings are made.
        from headrace_server.cluster.feeder_actor import FeederSettings
        from headrace_server.cluster.feeders import FeederPool, Timing
        from headrace_server.cluster.nodes import NodeCheck, check_nodes
        from headrace_server.cluster.workers import RayWorkers

        settings, node_check = self._settings, NodeCheck.of(self._cache)
        parts.callback(node_check.withdraw)
        silent = check_nodes(node_check) if settings.ray_address else []
        ports, memory = settings.feeder_ports or [0], settings.feeder_memory * 2**20
        own = FeederSettings(node_check, self._listening, ports, memory, self._roots, self._rows)
        count = settings.feeders
        wanted = Scaler(count[0], count[-1], self._usage) if isinstance(count, range) else count
        self._monitor.feeders.most = count[-1] if isinstance(count, range) else None
        feeders = FeederPool(own, settings.host, wanted, self._monitor.feeders, Timing())
        # Only another machine or a taken port can keep a feeder from starting. Until one has, the server's port serves.
        feeders.start(silent, waits=bool(settings.ray_address or settings.feeder_ports))
        return RayWorkers(node_check), feeders

    def _usage(self) -> Usage:
        frames, jobs = self._monitor.feeders.total().latencies.get("frame"), self._monitor.trainers.counters().items()
        waits = {job: (own.totals["wait_seconds"], own.totals["active_seconds"]) for job, own in jobs}
        return Usage(frames.seconds if frames else 0, waits)

    async def _serve(self, reserved: socket.socket, http: HttpServer, workers: "Workers", pool: "FeederPool") -> None:
        settings, monitor, stopping = self._settings, self._monitor, asyncio.Event()
        # Not the loop's own handlers: it puts back the default ones as it closes.
        self._signals.call(functools.partial(asyncio.get_running_loop().call_soon_threadsafe, stopping.set))
        runs = LoadedRuns(self._cache, self._roots, settings.feeder_memory * 2**20)
        feeding = FeederService(Feeder(runs, rows=self._rows), settings.max_streams, monitor.counts)

        def workers_of(user: str) -> "Workers":
            return UserWorkers(workers, user, monitor.counts) if settings.users else workers

        registry = Registry(
            lambda user: Opener(runs.of(user), self._rows), workers_of, settings.max_jobs, monitor, self._users
        )
        coordinator = CoordinatorService(registry, self._cache, monitor, lambda: pool.addresses, settings.max_streams)
        port = Port(self._listening, monitor.counts, feeding, coordinator)
        reserved.close()
        address = join_address(settings.host, await port.start(settings.host, [settings.port]))
        http.ready, monitor.is_starting = True, False
        log.info("ready: trainers connect to %s, and the status page is at %s", address, http.url)
        while not stopping.is_set():
            feeding.tidy()
            coordinator.tidy()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(stopping.wait(), 1)
        log.info("draining")
        http.ready = False
        with logging_errors():
            monitor.stop()
        coordinator.drain()
        await asyncio.gather(port.drain(settings.drain_seconds), asyncio.to_thread(pool.drain, settings.drain_seconds))


def _watch(users_file: UsersFile) -> None:
    while True:
        time.sleep(USERS_SECONDS)
        try:
            users_file.refresh()
        except Exception:
            log.exception("reading the users file failed; the last good one stays in force")


def _allow_many_connections() -> None:
    """Each trainer is a connection, and the usual soft limit is 1,024 files."""
    import resource

    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
