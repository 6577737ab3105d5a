"""Bytes read from the cache's disk in one epoch, when each feeder is on a machine with a page cache of its own.

Feeders take turns here. Before each turn the blocks are dropped from the page cache, and the kernel counts the reads.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import psutil

from benchmarks.corpus import lengths_of
from benchmarks.synthetic import utterance_lengths, write_rows
from headrace import Job
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.tasks import TaskRunner
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec
from headrace_server.storage.cache import Cache

RANKS, FEEDERS = 16, (1, 2, 4, 8, 16)


def bytes_read(cache: Cache, fingerprint: str, steps: int, ranks: range) -> int:
    for path in cache.folder.glob("blocks/*/*"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    feeder, before = Feeder(LoadedRuns(cache, Roots())), psutil.Process().io_counters().read_bytes
    for rank in ranks:
        request = pb.ReadRequest(fingerprint=fingerprint, seat=pb.Seat(rank=rank, world_size=RANKS), max_bytes=2**26)
        while request.first_step < steps:
            request.first_step += sum(len(wire_frame.frame.steps.batches) for wire_frame in feeder.read(request))
    feeder.release_idle(0)
    return psutil.Process().io_counters().read_bytes - before


def growth(folder: Path, lengths: np.ndarray, speech: bool) -> list[float]:
    size, cache = write_rows(folder / "rows.arrow", lengths, speech), Cache(folder / "cache")
    job = Job(sources=str(folder / "rows.arrow"), batch={"max_tokens": 16_384})
    opened = Opener(LoadedRuns(cache, Roots())).open(RunSpec(job, RANKS), TaskRunner())
    run = opened.run.record.fingerprint, opened.run.train.schedule.length
    opened.close()
    del opened  # pages that are still mapped cannot be dropped
    return [sum(bytes_read(cache, *run, range(own, RANKS, count)) for own in range(count)) / size for count in FEEDERS]


def main() -> None:
    dictionary = lengths_of("dictionary")
    kinds = {
        "short text rows, 0.2 kB": (np.tile(dictionary[dictionary <= 1024], 4), False),
        "rows of 8,192 tokens, 16 kB": (np.full(10_000, 8192), False),
        "utterances, 350 kB": (utterance_lengths(1500), True),
    }
    print("| bytes read over the data's size, by feeders", *FEEDERS, sep=" | ", end=" |\n")
    print("|---" * (1 + len(FEEDERS)) + "|")
    for name, (lengths, speech) in kinds.items():
        with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as folder:  # /tmp may be in memory
            print(f"| {name} | {' | '.join(f'{each:.1f}' for each in growth(Path(folder), lengths, speech))} |")


if __name__ == "__main__":
    main()
