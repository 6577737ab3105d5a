"""Keeps the wanted number of feeders alive, spread over the nodes.

Ray takes up to a minute to notice a lost node and never notices a frozen actor, so the pool checks each heartbeat.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.autoscaler.sdk import request_resources

from headrace.errors import HeadraceError, UnavailableError
from headrace_server.cluster.feeder_actor import FeederActor, FeederSettings
from headrace_server.cluster.nodes import Node, live_nodes, own_node
from headrace_server.cluster.scaling import Scaler
from headrace_server.core.errors import logging_errors
from headrace_server.core.row_workers import MOST_WORKERS
from headrace_server.core.settings import is_loopback, join_address
from headrace_server.core.tasks import in_background
from headrace_server.monitoring.feeder_stats import FeederStats

log = logging.getLogger("headrace")

MIN_FEEDERS = 2
RETIRED = {"moved": "another took its place", "idle": "it is no longer needed"}


class Timing(NamedTuple):
    clock: Callable[[], float] = time.monotonic
    heartbeat_seconds: float = 1
    unlist_seconds: float = 4  # trainers are no longer sent to a feeder that has been silent for this long
    replace_seconds: float = 10
    start_seconds: float = 60
    avoid_node_seconds: float = 60  # after a feeder fell silent or could not start there
    retire_seconds: float = 10  # for trainers to learn that a feeder is going, and for their reads to end


@dataclass(eq=False)
class _FeederHandle:
    name: str
    node: Node
    actor: Any
    pending: Any  # the call whose answer is awaited
    asked: float
    address: str | None = None
    retired: tuple[float, str] | None = None  # since when it is unlisted, and why it will end


class FeederPool:
    def __init__(
        self, own: FeederSettings, host: str, wanted: int | Scaler | None, stats: FeederStats, timing: Timing
    ) -> None:
        self.addresses: list[str] = []
        self._settings, self._host, self._wanted, self._stats = own, host, wanted, stats
        self._timing, self._clock = timing, timing.clock
        self._loopback_only, self._own_node = is_loopback(host), own_node()
        self._actor: Any = ray.remote(num_cpus=0)(FeederActor)
        self._feeders: list[_FeederHandle] = []
        self._names = (f"feeder-{number}" for number in itertools.count())
        self._avoided: dict[str, float] = {}  # since when, by node
        self._requested: list[dict[str, float]] | None = None  # of Ray's autoscaler
        self._is_moving = False
        self._failure: HeadraceError | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="headrace-supervisor", daemon=True)

    def start(self, silent: Sequence[Node], waits: bool = True) -> None:
        """Waits a while for all feeders to listen. One that fails by itself now is an error; later, it is replaced."""
        for node in silent:
            log.warning("the node %s gave no answer, and gets no feeder for now", node)
            self._avoided[node.id] = self._clock()
        self._balance()
        end = self._clock() + self._timing.start_seconds / 2
        while waits and any(feeder.address is None for feeder in self._feeders) and self._clock() < end:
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
        if self._requested:
            request_resources(bundles=[])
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
            elif feeder.retired and now - feeder.retired[0] > timing.retire_seconds:
                self._remove(feeder, feeder.retired[1], RETIRED[feeder.retired[1]])
            elif not feeder.pending and now - feeder.asked > timing.heartbeat_seconds:
                accounts = self._settings.listening.users.accounts
                feeder.pending, feeder.asked = feeder.actor.heartbeat.remote(accounts), now
        heard = [each for each in self._feeders if now - each.asked < timing.unlist_seconds]
        self.addresses = [each.address for each in heard if each.address and not each.retired]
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
        level = logging.INFO if reason in RETIRED else logging.WARNING
        log.log(level, "%s on %s ended: %s", feeder.name, feeder.node, cause)
        with logging_errors():
            self._stats.end(feeder.name, reason)

    def _balance(self) -> None:
        # Ray's own SPREAD can put every actor on one node just after another joins.
        nodes = [node for node in live_nodes() if not self._loopback_only or node.ip == self._own_node.ip]
        cutoff = self._clock() - self._timing.avoid_node_seconds
        trusted = [node for node in nodes if self._avoided.get(node.id, cutoff) <= cutoff]
        # The head has the whole cluster to run, and a node without CPUs is not meant for work.
        usable = [node for node in trusted if node.cpus and not node.is_head] or trusted
        self._stats.wanted = wanted = self._count(nodes)
        serving = [feeder for feeder in self._feeders if not feeder.retired]
        load = Counter(feeder.node for feeder in serving)
        misplaced = [feeder for feeder in serving if usable and feeder.node not in usable and feeder.node in trusted]
        all_listen = all(feeder.address for feeder in serving)
        uneven = bool(usable and load) and max(load.values()) - min(load[node] for node in usable) > 1
        while all_listen and len(serving) > wanted:
            serving.remove(going := max(serving, key=lambda feeder: (feeder in misplaced, load[feeder.node])))
            going.retired = self._clock(), "moved" if self._is_moving else "idle"
            load[going.node] -= 1
            self._is_moving = uneven = False
            misplaced = []
        if all_listen and (uneven or misplaced) and len(serving) == wanted:
            wanted, self._is_moving = wanted + 1, True  # the new one starts before an old one goes
        for _ in range(wanted - len(serving) if nodes else 0):
            node = min(usable or nodes, key=load.__getitem__)
            load[node] += 1
            self._add(node)

    def _count(self, nodes: Sequence[Node]) -> int:
        if self._wanted is None:
            return max(MIN_FEEDERS, sum(bool(node.cpus) and not node.is_head for node in nodes))
        if isinstance(self._wanted, int):
            return self._wanted
        scaler, rows = self._wanted, self._settings.rows
        before = scaler.wanted
        scaler.observe(self._clock(), len(self.addresses))
        if scaler.wanted != before:
            log.info("scaling from %d to %d feeders", before, scaler.wanted)
        # Feeders reserve no CPU, or they would starve tasks, so Ray must be told that they need machines.
        cpus = min(rows.workers if rows and rows.workers else MOST_WORKERS, max((n.cpus for n in nodes), default=0))
        bundles = [{"CPU": max(1.0, cpus)}] * (scaler.wanted if scaler.wanted > scaler.least else 0)
        if bundles != self._requested:
            request_resources(bundles=bundles)
            self._requested = bundles
        return scaler.wanted

    def _add(self, node: Node) -> None:
        in_background(self._settings.node_check.renew)  # heartbeats must go on while the cache does not answer
        everywhere = self._host in ("0.0.0.0", "::")
        host = self._host if self._loopback_only or everywhere or is_loopback(node.ip) else node.ip
        actor = self._actor.options(scheduling_strategy=node.affinity).remote()
        starting = actor.start.remote(self._settings, host)
        self._feeders.append(_FeederHandle(next(self._names), node, actor, starting, self._clock()))
