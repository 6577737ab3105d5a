"""Planning speed on one core, from a synthetic index that repeats the dictionary's lengths.

Each line runs in a process of its own, so that its peak memory is its own. A seek is the time to deal one step
with no window in memory.

    python -m benchmarks.planning [--most-rows 1e8]
"""

import argparse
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
CASES = [  # layout, rows, ranks
    ("padded", 10**7, 8),
    ("padded", 10**8, 8),
    ("padded", 10**9, 8),
    ("padded", 10**8, 1024),
    ("packed", 10**7, 8),
    ("packed", 10**8, 8),
    ("packed", 10**9, 8),
    ("packed", 10**8, 1024),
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


def measure(lengths: np.ndarray, layout: str, rows: int, ranks: int) -> str:
    job = Job.load({"sources": "rows", "loss": "causal", "batch": {"max_tokens": MAX_TOKENS, "layout": layout}})
    source = IndexedSource(RepeatingIndex(lengths), [Shard(0, rows, int(rows * lengths.mean()))], key="rows")
    started = time.process_time()
    plan = Plan(job, ranks, {"train": source})
    seconds = time.process_time() - started
    assert plan.steps(0, plan.length)["rows"].sum() == rows

    def seek(step: int) -> str:
        started = time.process_time()
        plan.deal(step, step + 1, RankSpec(0, ranks))
        return f"{1000 * (time.process_time() - started):.0f}"

    figures = f"{plan.length:,} | {seconds:.1f} | {rows / seconds / 1e6:.1f} | {peak_megabytes():.0f}"
    return f"| {layout} | {rows:,} | {ranks:,} | {figures} | {seek(0)} | {seek(plan.length * 9 // 10)} |"


def main() -> None:
    from benchmarks.corpus import lengths_of

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--most-rows", type=float, default=1e9, help="leave out larger cases")
    most_rows, lengths = parser.parse_args().most_rows, lengths_of("dictionary")
    print("| layout | rows | ranks | steps | CPU seconds | M rows/s | peak MB | early seek, ms | late seek, ms |")
    print("|---" * 9 + "|")
    for layout, rows, ranks in CASES:
        if rows <= most_rows:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, lengths[lengths <= LONGEST], layout, rows, ranks).result(), flush=True)


if __name__ == "__main__":
    main()
