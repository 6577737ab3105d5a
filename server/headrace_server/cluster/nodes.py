"""The cluster's nodes, and the check that each can work for this server."""

import contextlib
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.errors import CacheError, HeadraceError, UnavailableError, VersionError
from headrace.version import VERSION
from headrace_server.storage.backend import Lock
from headrace_server.storage.cache import Cache

CHECK_SECONDS = 20
LOST_NODE = (
    ray.exceptions.TaskUnschedulableError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.WorkerCrashedError,
)
_held: dict[str, Lock] = {}  # in a server's process, by marker


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    hostname: str
    cpus: float = 0
    is_head: bool = False

    def __str__(self) -> str:
        return f"{self.hostname} ({self.ip}, Ray node {self.id[:8]})"

    @property
    def affinity(self) -> Any:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


def live_nodes() -> list[Node]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    return [
        Node(
            node["NodeID"],
            node["NodeManagerAddress"],
            node["NodeManagerHostname"],
            node["Resources"].get("CPU", 0),
            "node:__internal_head__" in node["Resources"],
        )
        for node in alive
    ]


def own_node() -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), socket.gethostname())


@dataclass(frozen=True)
class NodeCheck:
    """Goes with every task and feeder, as nodes may join at any time. It proves a shared cache, locks and code."""

    cache: Cache
    marker: str
    version: str
    has_marker: bool = True  # a read-only cache takes no marker file, so it only has to be there

    @classmethod
    def of(cls, cache: Cache) -> "NodeCheck":
        """Servers that share a cache each leave a marker file of their own."""
        node_check = cls(cache, uuid.uuid4().hex, VERSION, not cache.is_read_only)
        node_check.renew()
        return node_check

    def renew(self) -> None:
        """Someone may have emptied the cache."""
        if self._proves_locks:  # before the marker, as whoever finds that expects the lock
            with contextlib.suppress(BlockingIOError):
                _held[self.marker] = self.cache.lock(self.marker, wait=False)
        if self.has_marker and self.cache.load_bytes("servers", self.marker) is None:
            self.cache.save_bytes("servers", self.marker, self.version.encode())

    def withdraw(self) -> None:
        if self.has_marker:
            with contextlib.suppress(CacheError):  # a marker that stays does no harm
                self.cache.remove("servers", self.marker)
        if lock := _held.pop(self.marker, None):
            lock.close()

    @property
    def _proves_locks(self) -> bool:
        """Locks in S3 are objects, which every node sees that sees the marker."""
        return self.has_marker and self.cache.is_folder

    def check(self) -> None:
        if self.version != VERSION:
            raise VersionError(f"{own_node()} has Headrace {VERSION}, and the server {self.version}; install the same")
        if not (self.cache.load_bytes("servers", self.marker) if self.has_marker else self.cache.backend.exists()):
            remedy = (
                "mount the same folder there, at the same path"
                if self.cache.is_folder
                else "give it the server's AWS_ENDPOINT_URL"
            )
            raise CacheError(f"the node {own_node()} does not see the cache at {self.cache.root}; {remedy}")
        if self._proves_locks and self._gets_lock():
            raise CacheError(
                f"the node {own_node()} does not see the server's locks in {self.cache.root}, so a prune could remove "
                "what a live run needs; on NFS, mount it without `nolock` and `local_lock`, or keep the cache in S3"
            )

    def _gets_lock(self) -> bool:
        try:
            self.cache.lock(self.marker, shared=True, wait=False).close()
        except BlockingIOError:
            return False
        except CacheError as error:
            raise CacheError(f"on the node {own_node()}: {error}") from None
        return not self.cache.is_read_only  # where a reader cannot open a lock's file, it goes on without


def run_checked(node_check: NodeCheck, function: Callable[[Any], Any], item: Any) -> Any:
    """The body of every Ray task."""
    try:
        node_check.check()
        return function(item)
    except HeadraceError as error:
        return error  # raised, it would come back wrapped in Ray's own class and traceback


def check_nodes(node_check: NodeCheck) -> list[Node]:
    """Returns the nodes that gave no answer. That is no fault, as Ray lists a dead one for up to a minute."""
    task, arguments = ray.remote(num_cpus=0)(run_checked), (node_check, bool, None)
    checks = {task.options(scheduling_strategy=node.affinity).remote(*arguments): node for node in live_nodes()}
    answered, _ = ray.wait(list(checks), num_returns=len(checks), timeout=CHECK_SECONDS)
    for check in answered:
        try:
            fault = ray.get(check)
        except LOST_NODE:
            continue
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            fault = UnavailableError(f"{checks[check]} cannot run a task ({cause}); install `headrace[server]` there")
        if fault:
            raise fault
        del checks[check]
    return list(checks.values())
