"""Joins a Ray cluster that someone else runs. This machine must be one of its nodes."""

import contextlib
import logging
import os
import signal
import socket
from collections.abc import Iterator
from typing import Any

from headrace.errors import UnavailableError, UsageError

CONNECT_SECONDS = 5
RETRIES = 5
# The process that submits the tasks reads these when it imports Ray.
DRIVER_SETTINGS = {
    # `max_retries` does not count a task that Ray's memory monitor killed, which by default is tried again without end.
    "RAY_task_oom_retries": str(RETRIES),
    # Removing its crash handler at shutdown, Ray would reset SIGTERM, which the server ignores by then.
    "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1",
}


def init_ray(**options: Any) -> None:
    """`ray.init` replaces the handler of SIGTERM with one that exits. A program that has its own keeps it."""
    import ray

    own = signal.getsignal(signal.SIGTERM)
    try:
        ray.init(**options)
    except SystemExit:
        if callable(own):
            own(signal.SIGTERM, None)
        raise
    finally:
        if callable(own):
            signal.signal(signal.SIGTERM, own)


@contextlib.contextmanager
def attached_ray(address: str) -> Iterator[None]:
    host, _, port = address.rpartition(":")
    if address != "auto":
        if "/" in host or not host or not port.isdecimal():
            raise UsageError(f"--ray-address is {address!r}; give the head's host:port, or `auto`, on one of its nodes")
        try:  # Ray itself would keep trying for many minutes
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        except (OSError, OverflowError) as error:
            raise UnavailableError(f"no Ray head answers at {address} ({error}); check the address") from None
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")
    os.environ.update(DRIVER_SETTINGS)
    import ray

    try:
        init_ray(address=address, logging_level=logging.ERROR)
    except Exception as error:
        raise UnavailableError(
            f"cannot join the Ray cluster at {address} ({error}); run `ray start --address` on this machine first, "
            "with the cluster's versions of Ray and Python"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
