"""A real Ray cluster of several nodes, all on this machine's loopback."""

import contextlib
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from headrace_server.cluster.private import QUIET, QUIET_UNLESS_SET
from tests.support.servers import end_processes, own_port, wait_until

RAY = str(Path(sys.executable).with_name("ray"))
STORE_BYTES = 100 * 2**20
# `ray start` adds a node only to a cluster that listens on all addresses, so this does as Ray's own test cluster does.
WORKER = f"""
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
ports = dict(node_manager_port=0, min_worker_port=0, max_worker_port=0, dashboard_agent_listen_port=0)
sizes = dict(num_cpus=1, num_gpus=0, object_store_memory={STORE_BYTES})
node = Node(RayParams(gcs_address=sys.argv[1], include_log_monitor=False, **ports, **sizes), head=False)
print("Ray runtime started")
signal.pause()
"""


def quiet_environment(home):
    """Without this file in HOME, a head node asks cloud metadata addresses where it is."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    return QUIET | QUIET_UNLESS_SET | token | {"HOME": str(home), "PYTHONUNBUFFERED": "1"}


def can_mount():
    return bool(shutil.which("unshare")) and not subprocess.run([*on_own_disk("/mnt", 4096), "true"]).returncode


def on_own_disk(folder, size):
    """Goes before a command. It and its children then have an empty disk there, which no other process sees."""
    return ["unshare", "-rm", "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', str(folder)]


def as_seen_by(process, folder):
    return Path(f"/proc/{process.pid}/root{folder}")


class Node:
    def __init__(self, command, folder, env):
        folder.mkdir()
        self.folder = folder
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd=folder, env=os.environ | env)
        self._known = set()

    def wait(self):
        def started():
            log = (self.folder / "log").read_text()
            assert self.process.poll() is None, log
            return "Ray runtime started" in log

        wait_until(started, 120, "a Ray node's start")
        return self

    def family(self):
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(self.process.pid)
            self._known |= {parent, *parent.children(recursive=True)}
        return self._known

    def runs(self, pid):
        return pid in {process.pid for process in self.family()}

    def kill(self):
        end_processes(self.family())
        self.process.wait()


class Cluster:
    def __init__(self, env=None):
        self._folder = tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp", ignore_cleanup_errors=True)
        self.folder = Path(self._folder.name)
        self.env = quiet_environment(self.folder) | (env or {})
        self.address = f"127.0.0.1:{own_port()}"
        self.nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.kill()
        self._folder.cleanup()

    def add_node(self, prefix=()):
        """The first is the head. `prefix` goes before its command."""
        number = len(self.nodes)
        head = [RAY, "start", "--block", "--head", "--port", self.address.partition(":")[2], "--temp-dir", self.folder]
        head += ["--include-dashboard=false", "--num-cpus=1", f"--object-store-memory={STORE_BYTES}"]
        head += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        command = [sys.executable, "-c", WORKER, self.address] if number else head
        self.nodes.append(Node([*prefix, *command], self.folder / f"node-{number}", self.env))
        return self.nodes[-1].wait()
