"""Keeps the wanted number of feeders alive, spread over the nodes.

Ray takes up to a minute to notice a lost node and never notices a frozen actor, so the pool checks each heartbeat.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import ray

from headrace.errors import HeadraceError, UnavailableError
from headrace_server.api.feeder import FeederService
from headrace_server.api.ports import Port
from headrace_server.cluster.nodes import Node, NodeCheck, live_nodes, own_node
from headrace_server.core.counters import Counts, Snapshot
from headrace_server.core.errors import logging_errors
from headrace_server.core.settings import Listening, is_loopback, join_address
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.monitoring.feeder_stats import FeederStats
from headrace_server.runs.loaded import LoadedRuns

Result = TypeVar("Result")
log = logging.getLogger("headrace")

MIN_FEEDERS = 2


@dataclass(frozen=True)
class FeederSettings:
    node_check: NodeCheck
    listening: Listening
    ports: Sequence[int]
    memory_bytes: int
    roots: Roots


class FeederActor:
    def __init__(self) -> None:
        self._counts = Counts()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="headrace-grpc", daemon=True).start()

    def start(self, settings: FeederSettings, host: str) -> tuple[int, int]:
        """Its port, and its process."""
        settings.node_check.check()
        feeder = Feeder(LoadedRuns(settings.node_check.cache, settings.roots, settings.memory_bytes))

        async def listen() -> int:
            self._service = FeederService(feeder, settings.listening.max_streams, self._counts)
            self._port = Port(settings.listening, self._counts, self._service)
            return await self._port.start(host, settings.ports)

        return self._on_loop(listen()), os.getpid()

    def heartbeat(self) -> Snapshot:
        """It goes through the event loop, so an answer shows that calls are being taken."""

        async def tidy() -> Snapshot:
            self._service.tidy()
            return self._counts.snapshot()

        return self._on_loop(tidy())

    def drain(self, seconds: float) -> None:
        self._on_loop(self._port.drain(seconds))

    def _on_loop(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


class Timing(NamedTuple):
    clock: Callable[[], float] = time.monotonic
    heartbeat_seconds: float = 1
    unlist_seconds: float = 4  # trainers are no longer sent to a feeder that has been silent for this long
    replace_seconds: float = 10
    start_seconds: float = 60
    avoid_node_seconds: float = 60  # after a feeder fell silent or could not start there


@dataclass(eq=False)
class _FeederHandle:
    name: str
    node: Node
    actor: Any
    pending: Any  # the call whose answer is awaited
    asked: float
    address: str | None = None


class FeederPool:
    def __init__(self, own: FeederSettings, host: str, wanted: int | None, stats: FeederStats, timing: Timing) -> None:
        self.addresses: list[str] = []
        self._settings, self._host, self._wanted, self._stats = own, host, wanted, stats
        self._timing, self._clock = timing, timing.clock
        self._loopback_only, self._own_node = is_loopback(host), own_node()
        self._actor: Any = ray.remote(num_cpus=0)(FeederActor)
        self._feeders: list[_FeederHandle] = []
        self._names = (f"feeder-{number}" for number in itertools.count())
        self._avoided: dict[str, float] = {}  # since when, by node
        self._failure: HeadraceError | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="headrace-supervisor", daemon=True)

    def start(self, silent: Sequence[Node]) -> None:
        """Waits a while for all feeders to listen. One that fails by itself now is an error; later, it is replaced."""
        for node in silent:
            log.warning("the node %s gave no answer, and gets no feeder for now", node)
            self._avoided[node.id] = self._clock()
        self._balance()
        end = self._clock() + self._timing.start_seconds / 2
        while any(feeder.address is None for feeder in self._feeders) and self._clock() < end:
            if self._poll(0.05):
                self._balance()
            if self._failure:
                raise self._failure
        self._thread.start()

    def drain(self, seconds: float) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(2)
        self.addresses = []
        if calls := [feeder.actor.drain.remote(seconds) for feeder in self._feeders if feeder.address]:
            ray.wait(calls, num_returns=len(calls), timeout=seconds + 1)

    def _supervise(self) -> None:
        balanced = self._clock()
        while not self._stopping.wait(0.1):
            try:
                if self._poll(0) or self._clock() - balanced > 2 * self._timing.heartbeat_seconds:
                    balanced = self._clock()
                    self._balance()
            except Exception:
                log.exception("watching the feeders failed; trying again")
                self._stopping.wait(self._timing.heartbeat_seconds)

    def _poll(self, seconds: float) -> bool:
        """Takes the answers that have come, and asks again. Returns whether a feeder was lost."""
        calls = [feeder.pending for feeder in self._feeders if feeder.pending]
        answered = set(ray.wait(calls, num_returns=len(calls), timeout=seconds)[0]) if calls else set()
        now, before, timing = self._clock(), len(self._feeders), self._timing
        for feeder in list(self._feeders):
            limit = timing.replace_seconds if feeder.address else timing.start_seconds
            if feeder.pending in answered:
                self._take_answer(feeder)
            elif feeder.pending and now - feeder.asked > limit:
                self._avoided[feeder.node.id] = now
                self._remove(feeder, "silent", f"it gave no answer for {now - feeder.asked:.0f} s")
            elif not feeder.pending and now - feeder.asked > timing.heartbeat_seconds:
                feeder.pending, feeder.asked = feeder.actor.heartbeat.remote(), now
        heard = [each for each in self._feeders if now - each.asked < timing.unlist_seconds]
        self.addresses = [each.address for each in heard if each.address]
        return len(self._feeders) < before

    def _take_answer(self, feeder: _FeederHandle) -> None:
        pending, feeder.pending = feeder.pending, None
        try:
            answer = ray.get(pending)
        except ray.exceptions.RayError as error:
            if feeder.address is None:
                self._avoided[feeder.node.id] = self._clock()
            cause = str(getattr(error, "cause", None) or error).strip().partition("\n")[0]
            if isinstance(error, ray.exceptions.RayTaskError):
                self._failure = UnavailableError(f"a feeder cannot start on {feeder.node}: {cause}")
            self._remove(feeder, "died", cause)
            return
        if feeder.address:
            with logging_errors():
                self._stats.report(feeder.name, answer)
            return
        port, pid = answer
        nearby = self._loopback_only or is_loopback(feeder.node.ip)
        feeder.address, feeder.asked = f":{port}" if nearby else join_address(feeder.node.ip, port), self._clock()
        log.info("%s is process %d on %s, at port %d", feeder.name, pid, feeder.node, port)
        with logging_errors():
            self._stats.start(feeder.name, str(feeder.node), feeder.address, pid)

    def _remove(self, feeder: _FeederHandle, reason: str, cause: str) -> None:
        self._feeders.remove(feeder)
        with contextlib.suppress(ray.exceptions.RayError):
            ray.kill(feeder.actor)
        level = logging.INFO if reason == "moved" else logging.WARNING
        log.log(level, "%s on %s ended: %s", feeder.name, feeder.node, cause)
        with logging_errors():
            self._stats.end(feeder.name, reason)

    def _balance(self) -> None:
        # Ray's own SPREAD can put every actor on one node just after another joins.
        nodes = [node for node in live_nodes() if not self._loopback_only or node.ip == self._own_node.ip]
        wanted = max(MIN_FEEDERS, len(nodes)) if self._wanted is None else self._wanted
        cutoff = self._clock() - self._timing.avoid_node_seconds
        trusted = [node for node in nodes if self._avoided.get(node.id, cutoff) <= cutoff]
        load = Counter(feeder.node for feeder in self._feeders)
        all_listen = all(feeder.address for feeder in self._feeders)
        uneven = bool(trusted and load) and max(load.values()) - min(load[node] for node in trusted) > 1
        if all_listen and len(self._feeders) > wanted:
            self._remove(max(self._feeders, key=lambda feeder: load[feeder.node]), "moved", "another took its place")
        elif all_listen and uneven and len(self._feeders) == wanted:
            wanted += 1  # the new one starts before an old one goes
        while len(self._feeders) < wanted and nodes:
            node = min(trusted or nodes, key=load.__getitem__)
            load[node] += 1
            self._add(node)

    def _add(self, node: Node) -> None:
        self._settings.node_check.renew()
        everywhere = self._host in ("0.0.0.0", "::")
        host = self._host if self._loopback_only or everywhere or is_loopback(node.ip) else node.ip
        actor = self._actor.options(scheduling_strategy=node.affinity).remote()
        starting = actor.start.remote(self._settings, host)
        self._feeders.append(_FeederHandle(next(self._names), node, actor, starting, self._clock()))
