"""A Ray of the server's own, which listens on loopback only and connects to nothing else.

Ray reads some of these variables when it is imported, so nothing may import it before `private_ray` is entered.
"""

import contextlib
import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from headrace.errors import UnavailableError, UsageError
from headrace_server.cluster.attached import DRIVER_SETTINGS, init_ray

QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # not a URL, so no connection is tried
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this means loopback only
    "RAY_worker_niceness": "0",  # or trainers on this machine would starve their own feeders
    # Workers that Ray starts beforehand lack the real HOME, so it would wait for them and never use them.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# An operator who wants the AWS SDK to take the machine's own role sets the first to false.
QUIET_UNLESS_SET = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true"}
# Ray's sockets lie in its folder, and a socket's path is short.
LONGEST_TEMP_PARENT = 25
OBJECT_STORE_BYTES = 256 * 2**20


@contextlib.contextmanager
def private_ray(**options: Any) -> Iterator[None]:
    """`options` go to `ray.init`. Every process that it started is gone when this ends."""
    if "ray" in sys.modules and os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER") != "0":
        raise UsageError("ray was imported before its settings were made; import it inside `with private_ray():`")
    os.environ.update(QUIET_UNLESS_SET | dict(os.environ) | QUIET | DRIVER_SETTINGS)
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
    import ray  # noqa: F401 (while HOME is the real one)

    parent = tempfile.gettempdir() if len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMP_PARENT else "/tmp"
    before, home, started = set(psutil.Process().children(recursive=True)), str(Path.home()), set()
    with tempfile.TemporaryDirectory(prefix="ray-", dir=parent, ignore_cleanup_errors=True) as folder, _no_dashboard():
        # A head node asks three metadata addresses which cloud it is on, unless it finds this file in HOME.
        (Path(folder) / "ray_bootstrap_config.yaml").write_text("{}")
        defaults: dict[str, Any] = {
            "include_dashboard": False,
            "object_store_memory": OBJECT_STORE_BYTES,
            "logging_level": logging.ERROR,
            "num_gpus": 0,
            # Workers keep their crash handler, which logs the native stack.
            "runtime_env": {"env_vars": {"HOME": home, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "0"}},
        }
        try:
            os.environ["HOME"] = folder
            try:
                init_ray(address="local", _temp_dir=folder, **defaults | options)
            except Exception as error:
                raise UnavailableError(
                    f"Ray did not start ({error}); if this machine is very busy, try again when it is less so"
                ) from None
            os.environ["HOME"] = home
            started = set(psutil.Process().children()) - before
            yield
        finally:
            os.environ["HOME"] = home
            _end(started or set(psutil.Process().children()) - before)


@contextlib.contextmanager
def _no_dashboard() -> Iterator[None]:
    """Ray's libraries would look for any dashboard on this machine. They get a port that is held and never answered."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        os.environ["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{held.getsockname()[1]}"
        direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        os.environ["no_proxy"] = ",".join(filter(None, [direct, "127.0.0.1"]))
        yield


def _end(started: set[psutil.Process]) -> None:
    """Some of Ray's agents would outlive its shutdown by a minute."""
    import ray

    family = set(started)
    for process in started:
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in family:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(family, timeout=0.5)
