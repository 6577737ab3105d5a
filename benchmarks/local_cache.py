"""A cache in S3, through `headrace serve`, for short text rows. S3 is SeaweedFS on this machine.

First the bytes that each epoch reads from S3, with a local cache of a tenth of the data. Then delivery with a warm
local cache, beside a folder's. Those two take turns with the epochs of one run, and the median counts.
"""

import contextlib
import logging
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil

import headrace
from benchmarks.synthetic import short_text_lengths, write_rows
from benchmarks.usage import cpu_seconds
from tests.support.faults import write_short_rows
from tests.support.s3 import Relay, file_system, running_s3
from tests.support.servers import Server

# Twenty windows, of which a feeder keeps only a few in memory.
ROWS, FILES, EPOCHS, TURNS = 20 * 2**18, 20, 2, 21


def epochs(job, server):
    """For each, tokens a second, and a CPU-second of the trainer and the service.

    Each has a loader of its own, so that none of it is prefetched during another server's turn.
    """
    state = None
    while True:
        with headrace.Loader(job | {"epochs": TURNS + 1}, server=server.address, state=state) as loader:
            len(loader)
            processes = [psutil.Process(), *server.family()]
            start, cpu = time.perf_counter(), cpu_seconds(processes)
            tokens = sum(step.tokens for step in next(loader.epochs()))
            rates = tokens / (time.perf_counter() - start), tokens / (cpu_seconds(processes) - cpu)
            state = loader.state_dict()
        yield rates


def one_epoch(job, server):
    with headrace.Loader(job, server=server.address) as loader:
        return sum(step.tokens for step in loader)


def reads_with_a_tenth(job, server, relay, local, size):
    largest, done = [0], threading.Event()

    def watch():
        while not done.wait(0.01):
            statuses = [path.stat() for path in (local, *local.rglob("*"))]
            largest.append(max(sum(own.st_size for own in statuses), sum(512 * own.st_blocks for own in statuses)))

    threading.Thread(target=watch, daemon=True).start()
    print("| epoch | read from S3, over the data | requests |\n|---|---|---|")
    for epoch in range(EPOCHS):
        relay.reads.clear()
        one_epoch(job | {"seed": epoch + 1}, server)
        print(f"| {epoch + 1} | {relay.bytes_read('/cache/') / size:.2f} | {len(relay.reads):,} |", flush=True)
    done.set()
    print(f"\nThe local cache held at most {max(largest):,} of its {size // 10:,} bytes.\n")


def compare(name, job, plain, warm, relay):
    sides, turns = (epochs(job, plain), epochs(job, warm)), np.empty((TURNS, 2, 2))
    for side in sides:
        next(side)
    relay.reads.clear()
    for turn in range(TURNS):
        for side in turn % 2, 1 - turn % 2:
            turns[turn, side] = next(sides[side])
    rates, ratios = np.median(turns[:, :, 0], axis=0) / 1e6, turns[:, 1] / turns[:, 0]
    low, high = np.quantile(ratios[:, 0], [0.25, 0.75])
    cells = [f"{own:.1f}" for own in rates] + [f"{own:.2f}" for own in np.median(ratios, axis=0)]
    cells += [f"{low:.2f} to {high:.2f}", f"{relay.bytes_read('/blocks/'):,} B"]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main():
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as parts:
        folder = Path(name)
        for own in "data", "s3":
            (folder / own).mkdir()
        write_short_rows(folder / "data", ROWS, FILES)
        job = {"sources": str(folder / "data"), "batch": {"max_tokens": 16_384}}
        variables = parts.enter_context(running_s3(folder / "s3", 1024))
        file_system(variables).create_dir("cache")
        relay = parts.enter_context(Relay(variables))

        def in_s3(name, size):
            flags = (
                "--cache",
                "s3://cache/a",
                "--local-cache",
                folder / name / "local",
                "--local-cache-size",
                f"{size}B",
            )
            return Server(folder / name, "--data-root", folder, *flags, env=relay.variables)

        plain = parts.enter_context(Server(folder / "plain", "--data-root", folder))
        one_epoch(job, plain)
        size = sum(path.stat().st_size for path in plain.cache.glob("*/blocks/*/*"))
        print(f"{ROWS:,} rows in {size / 1e6:.0f} MB of blocks.\n")
        with in_s3("tenth", size // 10) as server:
            with headrace.Loader(job, server=server.address) as loader:
                len(loader)
            reads_with_a_tenth(job, server, relay, folder / "tenth/local", size)
        warm = parts.enter_context(in_s3("warm", 4 * size))
        write_rows(folder / "entries.arrow", short_text_lengths(ROWS // 2))
        print(
            "| rows | a folder, M tokens/s | a warm cache | ratio | a CPU-second | quartiles of the ratio | from S3 |"
        )
        print("|---" * 7 + "|")
        for name, path in {"4 to 40 tokens": "data", "the dictionary's lengths": "entries.arrow"}.items():
            compare(name, job | {"sources": str(folder / path)}, plain, warm, relay)


if __name__ == "__main__":
    main()
