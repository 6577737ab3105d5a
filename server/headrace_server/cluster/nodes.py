"""The cluster's nodes, the check that each can work for this server, and the tasks that run on them."""

import socket
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from headrace.errors import CacheError, HeadraceError, UnavailableError, VersionError
from headrace.version import VERSION
from headrace_server.storage.cache import Cache

CHECK_SECONDS = 20
LOST_NODE = (
    ray.exceptions.TaskUnschedulableError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.WorkerCrashedError,
)
Item = TypeVar("Item")
Result = TypeVar("Result")

RETRIES = 5


@dataclass(frozen=True)
class Node:
    id: str
    ip: str
    hostname: str

    def __str__(self) -> str:
        return f"{self.hostname} ({self.ip}, Ray node {self.id[:8]})"

    @property
    def affinity(self) -> Any:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


def live_nodes() -> list[Node]:
    alive = [node for node in ray.nodes() if node["Alive"]]
    return [Node(node["NodeID"], node["NodeManagerAddress"], node["NodeManagerHostname"]) for node in alive]


def own_node() -> Node:
    return Node(ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address(), socket.gethostname())


@dataclass(frozen=True)
class NodeCheck:
    """Goes with every task and feeder, as nodes may join at any time. It proves that they share cache and code."""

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
        if self.has_marker and self.cache.load_bytes("servers", self.marker) is None:
            self.cache.save_bytes("servers", self.marker, self.version.encode())

    def withdraw(self) -> None:
        if self.has_marker:
            self.cache.remove("servers", self.marker)

    def check(self) -> None:
        if self.version != VERSION:
            raise VersionError(f"{own_node()} has Headrace {VERSION}, and the server {self.version}; install the same")
        if not (self.cache.load_bytes("servers", self.marker) if self.has_marker else self.cache.folder.is_dir()):
            raise CacheError(
                f"the node {own_node()} does not see the cache at {self.cache.root}; mount the same folder there, "
                "at the same path"
            )


def run_checked(node_check: NodeCheck, function: Callable[[Any], Any], item: Any) -> Any:
    """The body of every Ray task."""
    try:
        node_check.check()
        return function(item)
    except HeadraceError as error:
        return error  # raised, it would come back wrapped in Ray's own class and traceback


def _try_lock(node_check: NodeCheck) -> None:
    try:
        node_check.cache.lock(node_check.marker, shared=True).close()
    except CacheError as error:
        raise CacheError(f"on the node {own_node()}: {error}") from None


def check_nodes(node_check: NodeCheck) -> list[Node]:
    """Returns the nodes that gave no answer. That is no fault, as Ray lists a dead one for up to a minute."""
    task, arguments = ray.remote(num_cpus=0)(run_checked), (node_check, _try_lock, node_check)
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


class RayWorkers:
    def __init__(self, node_check: NodeCheck) -> None:
        self._node_check = node_check
        self._task: Any = ray.remote(num_cpus=1, max_retries=RETRIES, scheduling_strategy="SPREAD")(run_checked)

    def width(self) -> int:
        """One more than there are CPUs, so that none idles between tasks and an autoscaler sees demand."""
        cpus = int(ray.cluster_resources().get("CPU", 0))
        return cpus and cpus + 1

    def submit(self, function: Callable[[Item], Result], item: Item) -> Future[Result]:
        self._node_check.renew()
        result: Future[Result] = Future()
        reference: Any = self._task.remote(self._node_check, function, item)

        def finish(done: Future[Any], _kept: Any = reference) -> None:
            outcome = done.exception() or done.result()
            if isinstance(outcome, ray.exceptions.RayTaskError) or not isinstance(outcome, ray.exceptions.RayError):
                (result.set_exception if isinstance(outcome, BaseException) else result.set_result)(outcome)  # type: ignore[arg-type]
                return
            cause = str(outcome).strip().splitlines()[0]
            result.set_exception(UnavailableError(f"a task was lost {RETRIES + 1} times ({cause}); check Ray's logs"))

        reference.future().add_done_callback(finish)
        return result
