"""Planning speed on one core, from a synthetic index that repeats the dictionary's lengths, or the manuals'.

Each line runs in a process of its own, so that its peak memory is its own. A seek is the time to deal one step
with no window in memory.

    python -m benchmarks.planning [--most-rows 1e8]
"""

import argparse
import itertools
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from headrace.job import Job
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.dealing import RankSpec
from headrace_server.planning.passes import Shard
from headrace_server.planning.plan import Plan

MAX_TOKENS = 16_384
LONGEST = 1024
MIXES = "two sources", "two by weight"
CASES = [  # kind, rows, ranks
    ("padded", 10**7, 8),
    ("padded", 10**8, 8),
    ("padded", 10**9, 8),
    ("padded", 10**8, 1024),
    ("packed", 10**7, 8),
    ("packed", 10**8, 8),
    ("packed", 10**9, 8),
    ("packed", 10**8, 1024),
    ("manuals", 10**7, 8),
    *((kind, 10**7, 8) for kind in MIXES),
]


class RepeatingIndex:
    """Any number of rows, in the memory of a few."""

    def __init__(self, lengths: np.ndarray) -> None:
        self._period = len(lengths)
        self._twice = np.tile(lengths.astype(np.int32), 2)

    def read(self, starts, sizes):
        pieces = [
            self._twice[start % self._period :][: min(self._period, size - done)]
            for start, size in zip(starts.tolist(), sizes.tolist())
            for done in range(0, size, self._period)
        ]
        lengths = np.concatenate(pieces)
        return lengths, lengths - 1


def peak_megabytes() -> float:
    # On Linux, ru_maxrss starts from the parent's peak.
    if (status := Path("/proc/self/status")).exists():
        return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def measure(lengths: np.ndarray, kind: str, rows: int, ranks: int, stratify: bool) -> str:
    """Two sources have half the rows each."""
    names, job = ["a", "b"] if kind in MIXES else ["a"], {"loss": "causal", "stratify": stratify}
    job |= {"batch": {"max_tokens": MAX_TOKENS, "layout": "packed" if kind == "packed" else "padded"}}
    job |= {"mix": "weighted", "tokens": int(0.99 * rows * lengths.mean())} if kind == "two by weight" else {}
    shards = [Shard(0, rows // len(names), int(rows // len(names) * lengths.mean()))]
    sources = {name: IndexedSource(RepeatingIndex(lengths), shards, name, longest=int(lengths.max())) for name in names}
    started = time.process_time()
    plan = Plan(Job.load(job | {"sources": {name: name for name in names}}), ranks, sources)
    seconds = time.process_time() - started
    assert plan.steps(0, plan.length)["rows"].sum() == rows or "tokens" in job
    rows = sum(own.plan.shard.rows for own in plan.catalog.passes)

    def seek(step: int) -> str:
        started = time.process_time()
        plan.deal(step, step + 1, RankSpec(0, ranks))
        return f"{1000 * (time.process_time() - started):.0f}"

    figures = f"{plan.length:,} | {seconds:.1f} | {rows / seconds / 1e6:.1f} | {peak_megabytes():.0f}"
    kind += ", `stratify`" * stratify
    return f"| {kind} | {rows:,} | {ranks:,} | {figures} | {seek(0)} | {seek(plan.length * 9 // 10)} |"


def main() -> None:
    from benchmarks.corpus import lengths_of

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--most-rows", type=float, default=1e9, help="leave out larger cases")
    most_rows, dictionary, manuals = parser.parse_args().most_rows, lengths_of("dictionary"), lengths_of("manuals")
    print("| job | rows | ranks | steps | CPU seconds | M rows/s | peak MB | early seek, ms | late seek, ms |")
    print("|---" * 9 + "|")
    for (kind, rows, ranks), stratify in itertools.product(CASES, (False, True)):
        lengths = manuals[manuals <= 4 * LONGEST] if kind == "manuals" else dictionary[dictionary <= LONGEST]
        if rows <= most_rows:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, lengths, kind, rows, ranks, stratify).result(), flush=True)


if __name__ == "__main__":
    main()
