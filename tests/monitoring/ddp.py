"""Real DDP runs on two processes each, of which rank 1 goes wrong in one way. The model is tiny, and steps are sleep.

Run as a program, this imports torch once and forks every rank.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import headrace
from headrace._transport.tuning import Tuning
from tests.support.data import random_lengths, write_tokens
from tests.support.faults import Forwarder, write_heavy_job

ROOT = Path(__file__).parents[2]
# The finding that each must get, about rank 1.
EXPECTED = {
    "raises": "crashed",
    "killed": "lost",
    "never-opens": "missing",
    "hangs-in-a-step": "stalled",
    "hangs-between-steps": "stalled",
    "slow-in-a-step": "behind",
    "slow-between-steps": "behind",
    "slow-link": "starved",
}
HEALTHY = "healthy"
FAULT_STEP, STEP_SECONDS, LINK_BYTES_PER_SECOND = 9, 0.15, 3e6


class SlowLink(Forwarder):
    def _carry(self, source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**18):
                time.sleep(len(data) / LINK_BYTES_PER_SECOND)
                sink.sendall(data)


@contextlib.contextmanager
def running(server, folder, names, pause_seconds):
    """The healthy run trains for `pause_seconds`, and then evaluates, saves or validates for as long, in turn."""
    path = write_tokens(folder / "rows.parquet", random_lengths(4000))
    job = {"sources": path, "eval": {"valid": path}, "batch": {"max_tokens": 2048}, "epochs": "endless"}
    heavy = write_heavy_job(folder, "endless") | {"batch": {"max_tokens": 262_144}}
    with mock.patch.dict(os.environ, HEADRACE_CACHE=str(server.cache)):  # so that the server starts no workers
        for own in job, heavy:
            with headrace.Loader(own, rank=0, world_size=2) as loader:
                loader.step(0)
    with SlowLink(server.port) as link, (folder / "trainers.log").open("w") as log:
        runs = {
            name: {
                "job": (heavy if name == "slow-link" else job) | {"name": name},
                "servers": [server.address, link.address if name == "slow-link" else server.address],
            }
            for name in names
        }
        launcher = subprocess.Popen(
            [sys.executable, "-m", __name__, str(folder), json.dumps(runs), str(pause_seconds)],
            cwd=ROOT,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            yield
        finally:
            os.killpg(launcher.pid, signal.SIGKILL)
            launcher.wait()


def events(folder, name):
    """The times at which a run's fault began, or at which its pauses ended."""
    file = folder / f"{name}.events"
    return [float(line) for line in file.read_text().split()] if file.exists() else []


def _train(folder, name, rank, job, server, pause_seconds):
    distributed.init_process_group("gloo", f"file://{folder}/{name}.store", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    fault, pauses, resumed = name if rank else "", 0, time.monotonic()

    def note():
        with (folder / f"{name}.events").open("a") as file:
            print(time.time(), file=file)

    if fault == "never-opens":
        time.sleep(3600)
    tuning = Tuning(usual_read_bytes=2**22 if name == "slow-link" else 2**18)  # or all would begin with minutes of data
    loader = headrace.Loader(job, server=server, _tuning=tuning)  # not closed, as in many scripts
    for step in loader:
        is_due = step.index >= FAULT_STEP
        if name != HEALTHY and (rank, step.index) == (
            (0, 0) if name in ("slow-link", "never-opens") else (1, FAULT_STEP)
        ):
            note()
        if is_due and fault == "raises":
            raise FloatingPointError("the loss is not finite")
        if is_due and fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(STEP_SECONDS + is_due * {"hangs-in-a-step": 3600, "slow-in-a-step": 0.3}.get(fault, 0))
        model(torch.ones(1) * step[0].tokens).backward()
        time.sleep(is_due * {"hangs-between-steps": 3600, "slow-between-steps": 0.3}.get(fault, 0))
        if name == HEALTHY and _agreed(time.monotonic() - resumed > pause_seconds):
            _pause(pauses % 3, loader, rank, pause_seconds)
            pauses, resumed = pauses + 1, time.monotonic()
            rank or note()


def _agreed(wish):
    distributed.broadcast(flag := torch.tensor(int(wish)), 0)
    return bool(flag)


def _pause(kind, loader, rank, seconds):
    if kind == 0:  # rank 0 saves, and the other waits in its next step
        time.sleep(seconds * (rank == 0))
    elif kind == 1:  # both validate without Headrace
        time.sleep(seconds)
        distributed.barrier()
    else:  # both evaluate, for longer than any pause may be
        for _ in (valid := loader.eval("valid")):
            time.sleep(2 * seconds / len(valid))
        distributed.barrier()


if __name__ == "__main__":
    import torch
    import torch._dynamo  # or DDP would import it in every rank
    import torch.distributed as distributed

    import headrace._transport.remote

    for name, run in json.loads(sys.argv[2]).items():
        for rank, address in enumerate(run["servers"]):
            if os.fork() == 0:
                _train(Path(sys.argv[1]), name, rank, run["job"], address, float(sys.argv[3]))
                sys.exit()
    time.sleep(3600)
