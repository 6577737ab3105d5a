"""The time from starting `headrace serve` until it is ready, and until a trainer has its first batch.

The first release, or the commit given, takes turns with this tree. The job's rows are in the cache already, as after a
restart, and both trees are compiled beforehand, as pip leaves them.
"""

import compileall
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import headrace
from benchmarks.against import PARTS, ROOT, python_path, unpack
from benchmarks.corpus import DATA
from benchmarks.delivery import SLOTS, dictionary_job
from tests.support.servers import Server

TURNS = 3


def seconds_of(server: Server) -> tuple[float, float]:
    began = time.perf_counter()
    server.start(with_feeders=False)
    ready = time.perf_counter()
    try:
        with headrace.Loader(dictionary_job(SLOTS, epochs=3), server=server.address, device="cpu") as loader:
            next(iter(loader))
            return ready - began, time.perf_counter() - began
    finally:
        server.stop()


def main(commit: str = "be641c2") -> None:
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name:
        unpack(commit, earlier := Path(name))
        servers = []
        for tree in ROOT, earlier:
            for part in PARTS:
                compileall.compile_dir(tree / part, quiet=1)
            servers.append(Server(earlier / tree.name, "--data-root", DATA, env={"PYTHONPATH": python_path(tree)}))
        turns = [list(map(seconds_of, servers)) for _ in range(1 + TURNS)][1:]  # the first prepares the rows
    print(f"| seconds until | now | at {commit} | ratio |\n|---|---|---|---|")
    for at, what in enumerate(("the server is ready", "the first batch")):
        now, before = (statistics.median(turn[side][at] for turn in turns) for side in range(2))
        print(f"| {what} | {now:.1f} | {before:.1f} | {now / before:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
