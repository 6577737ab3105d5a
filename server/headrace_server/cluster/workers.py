"""Runs the tasks of preparing and planning on the cluster's nodes."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import ray

from headrace.errors import UnavailableError
from headrace_server.cluster.attached import RETRIES
from headrace_server.cluster.nodes import NodeCheck, run_checked

Item = TypeVar("Item")
Result = TypeVar("Result")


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
            result.set_exception(_lost(outcome))

        reference.future().add_done_callback(finish)
        return result


def _lost(error: Exception) -> UnavailableError:
    """Ray's own report on memory lists the node's processes, which is not for a user to see."""
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return UnavailableError(
            "a task was ended each time that it ran, as its node was out of memory; give the nodes more memory for "
            "each CPU, or split the largest rows or row groups"
        )
    cause = str(error).strip().splitlines()[0]
    return UnavailableError(f"a task was lost {RETRIES + 1} times ({cause}); check Ray's logs")
