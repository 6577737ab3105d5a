"""Bytes read from the cache's disk in one epoch, when each feeder is on a machine with a page cache of its own.

Feeders take turns here. Before each turn the blocks are dropped from the page cache, and the kernel counts the reads.
"""

import gc
import os
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.synthetic import short_text_lengths, utterance_lengths, write_rows
from headrace import Job
from headrace._transport.retries import feeder_number
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.tasks import TaskRunner
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec
from headrace_server.storage.cache import Cache

RANKS, FEEDERS = 16, (1, 4, 16)


def requests_by_feeder(opened: pb.Opened, feeders: int) -> list[list[pb.ReadRequest]]:
    """What each feeder is asked for, when trainers choose among them as they do."""
    requests, steps, striping = [[] for _ in range(feeders)], opened.train.steps, opened.train.striping
    for first in range(0, steps, striping.steps or steps):
        for rank in range(RANKS):
            seat, stop = pb.Seat(rank=rank, world_size=RANKS), min(steps, first + (striping.steps or steps))
            requests[feeder_number(opened.fingerprint, striping, first, rank) % feeders].append(
                pb.ReadRequest(fingerprint=opened.fingerprint, seat=seat, first_step=first, stop_step=stop)
            )
    return requests


def bytes_read(cache: Cache, requests: list[pb.ReadRequest]) -> int:
    for path in cache.folder.glob("blocks/*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    feeder, before = Feeder(LoadedRuns(cache, Roots())), psutil.Process().io_counters().read_bytes
    for request in requests:
        request.max_bytes = 2**26
        while request.first_step < request.stop_step:
            request.first_step += sum(len(wire_frame.frame.steps.batches) for wire_frame in feeder.read(request))
    feeder.close()
    return psutil.Process().io_counters().read_bytes - before


def growth(folder: Path, lengths: np.ndarray, speech: bool) -> list[float]:
    size, cache = write_rows(folder / "rows.arrow", lengths, speech), Cache(folder / "cache")
    job = Job(sources=str(folder / "rows.arrow"), batch={"max_tokens": 16_384})
    opened = Opener(LoadedRuns(cache, Roots())).open(RunSpec(job, RANKS), TaskRunner())
    reply = opened.reply_to(pb.OpenRequest(seat=pb.Seat(world_size=RANKS)))
    opened.close()
    del opened  # pages that are still mapped cannot be dropped
    gc.collect()
    return [sum(bytes_read(cache, own) for own in requests_by_feeder(reply, count)) / size for count in FEEDERS]


def main() -> None:
    kinds = {
        # Enough for a stripe on each of 16 feeders.
        "short text rows, 0.2 kB": (short_text_lengths(26_000_000), False),
        "rows of 8,192 tokens, 16 kB": (np.full(10_000, 8192), False),
        "utterances, 350 kB": (utterance_lengths(1500), True),
    }
    print("| bytes read over the data's size, by feeders", *FEEDERS, sep=" | ", end=" |\n")
    print("|---" * (1 + len(FEEDERS)) + "|")
    for name, (lengths, speech) in kinds.items():
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:  # /tmp may be in memory
            print(f"| {name} | {' | '.join(f'{each:.2f}' for each in growth(Path(folder), lengths, speech))} |")


if __name__ == "__main__":
    main()
