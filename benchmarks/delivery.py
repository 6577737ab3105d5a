"""Real tokens a second that reach one trainer as padded int64 tensors, through `headrace serve` and from peers.

Each loader has a process of its own. They take turns, several times over, so that a busy moment of the machine
falls on all alike, and the median counts. Arguments choose among the peers.
"""

import atexit
import contextlib
import itertools
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.corpus import DATA, corpus, lengths_of
from benchmarks.peers import GATHERING, PEERS, STREAMING
from benchmarks.usage import cpu_seconds
from tests.support.servers import Server

LONGEST, SLOTS, SMALL_SLOTS = 1024, 16_384, 2048
TURNS, TURN_SECONDS = 5, 1.5
# Twice the most that a Loader prefetches, so that no turn lives on what was fetched while the others ran.
WARM_TOKENS = 130_000_000
EPOCHS = 600


class Turn(NamedTuple):
    rate: float  # real tokens a second
    share: float  # of the slots that are real
    own_cpu: float  # seconds a token, of the trainer's process
    all_cpu: float  # and of the loader's other processes too


def dictionary_job(slots: int, **keys) -> dict:
    source = {"path": str(corpus("dictionary")), "columns": ["input_ids"], "max_length": LONGEST, "too_long": "skip"}
    return {"sources": {"dictionary": source}, "batch": {"max_tokens": slots}, "epochs": EPOCHS} | keys


def headrace_batches(server: str | None, slots: int, cleanup: contextlib.ExitStack):
    import headrace

    logging.getLogger("headrace").setLevel(logging.ERROR)
    loader = cleanup.enter_context(headrace.Loader(dictionary_job(slots), server=server, device="cpu"))
    return ((batch["input_ids"], batch["attention_mask"].numpy()) for step in loader for batch in step)


def peer_batches(name: str, slots: int, cleanup: contextlib.ExitStack):
    table = pq.read_table(corpus("dictionary"), columns=["input_ids"])
    table = table.filter(pc.less_equal(pc.list_value_length(table[0]), LONGEST))
    table = table.cast(pa.schema({"input_ids": pa.list_(pa.uint16())}))
    epoch = PEERS[name](table, pc.list_value_length(table[0]).to_numpy(), slots, cleanup)
    return (batch for _ in itertools.count() for batch in epoch())


def consume(batches, tokens_wanted: float = 0, seconds: float = 0, others=()) -> Turn:
    """Reads every mask."""
    tokens = slots = 0
    others_cpu, own_cpu, start = cpu_seconds(others), time.process_time(), time.perf_counter()
    for _, mask in batches:
        tokens, slots = tokens + np.count_nonzero(mask), slots + mask.size
        if tokens >= tokens_wanted and (took := time.perf_counter() - start) >= seconds:
            own_cpu = time.process_time() - own_cpu
            all_cpu = own_cpu + cpu_seconds(others) - others_cpu
            return Turn(tokens / took, tokens / slots, own_cpu / tokens, all_cpu / tokens)
    raise RuntimeError("the run ended early; raise EPOCHS")


def take_turns(make, arguments, server: int | None, pipe) -> None:
    """`server` is the process of the server that it reads from, if any."""
    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as cleanup:
        batches = make(*arguments, cleanup)
        lengths = lengths_of("dictionary")
        # At least an epoch, as some peers do much of an epoch's work at its start.
        epoch_tokens = int(lengths[lengths <= LONGEST].sum())
        consume(batches, epoch_tokens)
        pipe.send(None)
        cleanup.callback(batches.close)
        while pipe.recv():
            others = psutil.Process(server).children(recursive=True) + [psutil.Process(server)] * bool(server)
            consume(batches, WARM_TOKENS if make is headrace_batches else epoch_tokens)
            pipe.send(consume(batches, epoch_tokens, TURN_SECONDS, others))


def compare(loaders: dict, server: Server) -> dict[str, Turn]:
    context, running = multiprocessing.get_context("spawn"), {}
    atexit.register(lambda: [pipe.close() for _, pipe in running.values()])  # or a failure would wait for the others
    for name, (make, *arguments) in loaders.items():
        ours, theirs = context.Pipe()
        pid = server.process.pid if server.address in arguments else None
        running[name] = context.Process(target=take_turns, args=(make, arguments, pid, theirs)), ours
        running[name][0].start()
        theirs.close()
        ours.recv()
    results = {name: [] for name in loaders}
    for _, (name, (_, pipe)) in itertools.product(range(TURNS), running.items()):
        pipe.send(True)
        results[name].append(pipe.recv())
        time.sleep(0.3)  # it may be prefetching
    for process, pipe in running.values():
        pipe.send(False)
        process.join()
    return {name: Turn(*map(statistics.median, zip(*turns))) for name, turns in results.items()}


def main() -> None:
    corpus("dictionary")
    with tempfile.TemporaryDirectory() as folder, Server(folder, "--data-root", DATA) as server:
        os.environ["HEADRACE_CACHE"] = str(server.cache)
        results = compare(
            {
                "Headrace, through the server": (headrace_batches, server.address, SLOTS),
                f"the same, at {SMALL_SLOTS:,} slots": (headrace_batches, server.address, SMALL_SLOTS),
                "Headrace, in the process": (headrace_batches, None, SLOTS),
            }
            | {name: (peer_batches, name, SLOTS) for name in sys.argv[1:] or PEERS},
            server,
        )
    ours = next(iter(results.values()))
    print("| loader | M real tokens/s | real share of slots | CPU-s a billion tokens: trainer | in all |")
    print("|---" * 5 + "|")
    for name, own in results.items():
        print(
            f"| {name} | {own.rate / 1e6:.1f} | {own.share:.1%} | {own.own_cpu * 1e9:.1f} | {own.all_cpu * 1e9:.1f} |"
        )
    for kind, names in {"gathers rows": GATHERING, "streams whole batches": STREAMING}.items():
        if best := max(results.keys() & names, key=lambda name: results[name].rate, default=None):
            print(
                f"\nAgainst {best}, the fastest that {kind}: {ours.rate / results[best].rate:.2f} times the rate, "
                f"for {ours.own_cpu / results[best].own_cpu:.2f} of the trainer's CPU."
            )


if __name__ == "__main__":
    main()
