"""Runs a function on several real processes, set up as torchrun would, on loopback.

They are forked from one process that has imported the frameworks, so each group is fresh and starts at once.
"""

import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as distributed

from tests.integrations.loopback import loopback_store

multiprocessing.set_forkserver_preload(["tests.integrations.preload"])
SECONDS = 240


def on_processes(count, function, *args, start="forkserver"):
    """Each rank's result. With a count of 1, there is no process group and none of torchrun's variables."""
    store = loopback_store()
    shared = dict(os.environ, GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1", CUDA_VISIBLE_DEVICES="", HF_HUB_OFFLINE="1")
    if count > 1:
        shared.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(store.port), TORCHELASTIC_USE_AGENT_STORE="True")
        shared.update(WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count), GROUP_RANK="0", TORCHELASTIC_RUN_ID="test")
    with tempfile.TemporaryDirectory() as folder:
        results = [Path(folder, str(rank)) for rank in range(count)]
        own = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} if count > 1 else {} for rank in range(count)]
        processes = [
            multiprocessing.get_context(start).Process(target=_run, args=(shared | variables, result, function, args))
            for variables, result in zip(own, results)
        ]
        try:
            for process in processes:
                process.start()
            deadline = time.monotonic() + SECONDS
            while (running := [each for each in processes if each.exitcode is None]) and time.monotonic() < deadline:
                if any(each.exitcode for each in processes):
                    break
                wait([each.sentinel for each in running], 1)
        finally:
            codes = [process.exitcode for process in processes]
            for process in processes:
                if process.is_alive():
                    process.kill()
        failures = [path.read_text() for path in sorted(Path(folder).glob("*.failed"))]
        assert codes == [0] * count, "\n".join([f"exit codes: {codes}", *failures])
        return [pickle.loads(result.read_bytes()) for result in results]


def _run(variables, result, function, args):
    os.environ.clear()
    os.environ.update(variables)
    torch.set_num_threads(1)
    faulthandler.dump_traceback_later(SECONDS - 5)
    try:
        result.write_bytes(pickle.dumps(function(*args)))
        if distributed.is_initialized():
            distributed.barrier()
    except BaseException:
        result.with_suffix(".failed").write_text(traceback.format_exc())
        raise
