"""Keeps the wanted number of feeders alive, spread over the nodes.

Ray takes up to a minute to notice a lost node and never notices a frozen actor, so this takes each one's pulse itself.
"""

import contextlib
import itertools
import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import ray

from headrace.errors import HeadraceError, UnavailableError
from headrace_server.cluster.feeder_actor import FeederActor, FeederSettings
from headrace_server.cluster.nodes import Node, live_nodes, own_node
from headrace_server.core.counters import Snapshot
from headrace_server.core.errors import logging_errors
from headrace_server.core.settings import is_loopback, join_address

log = logging.getLogger("headrace")

PULSE_SECONDS = 1
# A silent feeder is first left out of the directions, and then replaced.
UNLISTED_AFTER, REPLACED_AFTER, START_SECONDS = 4, 10, 60
# A node where a feeder fell silent or could not start is passed over for this long.
SUSPECT_SECONDS = 60
FEWEST_FEEDERS = 2


class FeederObserver(Protocol):
    """It is told on the supervisor's thread. Whatever it raises is logged, and harms no feeder."""

    def feeder_started(self, name: str, node: str, address: str, pid: int) -> None: ...
    def feeder_reported(self, name: str, counts: Snapshot) -> None: ...
    def feeder_ended(self, name: str, reason: str) -> None: ...


@dataclass(eq=False)
class _Member:
    name: str
    node: Node
    actor: Any
    pending: Any  # the call whose answer is awaited
    asked: float = field(default_factory=time.monotonic)
    address: str | None = None


class FeederPool:
    def __init__(self, settings: FeederSettings, host: str, wanted: int | None, observer: FeederObserver) -> None:
        self.addresses: list[str] = []
        self._settings, self._host, self._wanted, self._observer = settings, host, wanted, observer
        self._private, self._home = is_loopback(host), own_node()
        self._actor: Any = ray.remote(num_cpus=0)(FeederActor)
        self._members: list[_Member] = []
        self._names = (f"feeder-{number}" for number in itertools.count())
        self._suspects: dict[str, float] = {}
        self._failure: HeadraceError | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._supervise, name="headrace-supervisor", daemon=True)

    def start(self, silent: Sequence[Node]) -> None:
        """Waits a while for all feeders to listen. One that fails by itself now is an error; later, it is replaced."""
        for node in silent:
            log.warning("the node %s gave no answer, and gets no feeder for now", node)
            self._suspects[node.id] = time.monotonic() + SUSPECT_SECONDS
        self._balance()
        end = time.monotonic() + START_SECONDS / 2
        while any(member.address is None for member in self._members) and time.monotonic() < end:
            if self._listen(0.05):
                self._balance()
            if self._failure:
                raise self._failure
        self._thread.start()

    def drain(self, seconds: float) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(2)
        self.addresses = []
        if calls := [member.actor.drain.remote(seconds) for member in self._members if member.address]:
            ray.wait(calls, num_returns=len(calls), timeout=seconds + 1)

    def _supervise(self) -> None:
        balanced = time.monotonic()
        while not self._stopping.wait(0.1):
            try:
                if self._listen(0) or time.monotonic() - balanced > 2 * PULSE_SECONDS:
                    balanced = time.monotonic()
                    self._balance()
            except Exception:
                log.exception("watching the feeders failed; trying again")
                self._stopping.wait(PULSE_SECONDS)

    def _listen(self, seconds: float) -> bool:
        """Takes the answers that have come, and asks again. Returns whether a feeder was lost."""
        calls = [member.pending for member in self._members if member.pending]
        answered = set(ray.wait(calls, num_returns=len(calls), timeout=seconds)[0]) if calls else set()
        now, before = time.monotonic(), len(self._members)
        for member in list(self._members):
            if member.pending in answered:
                self._take_answer(member)
            elif member.pending and now - member.asked > (REPLACED_AFTER if member.address else START_SECONDS):
                self._suspects[member.node.id] = now + SUSPECT_SECONDS
                self._remove(member, "silent", f"it gave no answer for {now - member.asked:.0f} s")
            elif not member.pending and now - member.asked > PULSE_SECONDS:
                member.pending, member.asked = member.actor.pulse.remote(), now
        self.addresses = [
            member.address for member in self._members if member.address and now - member.asked < UNLISTED_AFTER
        ]
        return len(self._members) < before

    def _take_answer(self, member: _Member) -> None:
        pending, member.pending = member.pending, None
        try:
            answer = ray.get(pending)
        except ray.exceptions.RayError as error:
            if member.address is None:
                self._suspects[member.node.id] = time.monotonic() + SUSPECT_SECONDS
            cause = str(getattr(error, "cause", None) or error).strip().partition("\n")[0]
            if isinstance(error, ray.exceptions.RayTaskError):
                self._failure = UnavailableError(f"a feeder cannot start on {member.node}: {cause}")
            self._remove(member, "died", cause)
            return
        if member.address:
            with logging_errors():
                self._observer.feeder_reported(member.name, answer)
            return
        port, pid = answer
        nearby = self._private or is_loopback(member.node.ip)
        member.address, member.asked = f":{port}" if nearby else join_address(member.node.ip, port), time.monotonic()
        log.info("%s is process %d on %s, at port %d", member.name, pid, member.node, port)
        with logging_errors():
            self._observer.feeder_started(member.name, str(member.node), member.address, pid)

    def _remove(self, member: _Member, reason: str, cause: str) -> None:
        self._members.remove(member)
        with contextlib.suppress(ray.exceptions.RayError):
            ray.kill(member.actor)
        log.log(
            logging.INFO if reason == "moved" else logging.WARNING,
            "%s on %s ended: %s",
            member.name,
            member.node,
            cause,
        )
        with logging_errors():
            self._observer.feeder_ended(member.name, reason)

    def _balance(self) -> None:
        # Ray's own SPREAD can put every actor on one node just after another joins.
        nodes = [node for node in live_nodes() if not self._private or node.ip == self._home.ip]
        wanted = max(FEWEST_FEEDERS, len(nodes)) if self._wanted is None else self._wanted
        trusted = [node for node in nodes if self._suspects.get(node.id, 0) < time.monotonic()]
        load = Counter(member.node for member in self._members)
        all_listen = all(member.address for member in self._members)
        uneven = bool(trusted and load) and max(load.values()) - min(load[node] for node in trusted) > 1
        if all_listen and len(self._members) > wanted:
            self._remove(max(self._members, key=lambda member: load[member.node]), "moved", "another took its place")
        elif all_listen and uneven and len(self._members) == wanted:
            wanted += 1  # the new one starts before an old one goes
        while len(self._members) < wanted and nodes:
            node = min(trusted or nodes, key=load.__getitem__)
            load[node] += 1
            self._add(node)

    def _add(self, node: Node) -> None:
        self._settings.node_check.renew()
        everywhere = self._host in ("0.0.0.0", "::")
        host = self._host if self._private or everywhere or is_loopback(node.ip) else node.ip
        actor = self._actor.options(scheduling_strategy=node.only_there).remote()
        self._members.append(_Member(next(self._names), node, actor, actor.start.remote(self._settings, host)))
