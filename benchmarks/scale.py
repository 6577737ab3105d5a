"""Starting, seeking, 1,024 ranks on one feeder, and data far larger than memory. Arguments choose among them."""

import asyncio
import logging
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import numpy as np

import headrace
from benchmarks.corpus import lengths_of
from benchmarks.delivery import SLOTS, dictionary_job
from benchmarks.synthetic import write_rows
from benchmarks.usage import memory_of, own_memory_of, sampling
from headrace._transport.channels import OPTIONS
from headrace._transport.tuning import Tuning
from headrace._wire.frames import READ_METHOD, WireFrame
from headrace._wire.heap import keep_freed_memory
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from tests.support.faults import feeders_of
from tests.support.servers import Server

RANKS = 1024
LARGE_FILES, LARGE_ROWS, LARGE_LENGTH = 96, 60_000, 1000
FIRST_BATCH = """
import time, torch
start = time.perf_counter()
import headrace
next(iter(headrace.Loader({job})))
print(time.perf_counter() - start)
"""


def write_short_rows(folder: Path, files: int) -> None:
    """Each file has as many rows as the dictionary corpus, of the same lengths."""
    lengths = lengths_of("dictionary")
    folder.mkdir()
    for number in range(files):
        write_rows(folder / f"{number:03}.arrow", lengths[lengths <= 1024])


def start(folder: Path):
    command = [sys.executable, "-c", FIRST_BATCH.format(job=dictionary_job(SLOTS, epochs=3))]
    env = os.environ | {"HEADRACE_CACHE": str(folder / "cache")}
    seconds = [float(subprocess.run(command, env=env, capture_output=True, check=True).stdout) for _ in range(6)]
    yield "first batch in the process after importing torch, prepared data", f"{statistics.median(seconds[1:]):.2f} s"


def seek(folder: Path):
    write_short_rows(folder / "data", 16)
    job = {"sources": "data", "batch": {"max_tokens": SLOTS}, "epochs": 40}
    with Server(folder) as server, headrace.Loader(job, server=server.address, rank=0, world_size=8) as first:
        first.step(0)
        for label, share in ("early", 0.01), ("halfway", 0.5), ("late", 0.95):
            seconds = []
            for step in int(share * len(first)) + 400 * np.arange(5):
                state, began = first.state_dict(step), time.perf_counter()
                with headrace.Loader(job, server=server.address, rank=0, world_size=8, state=state) as resumed:
                    next(iter(resumed))
                    seconds.append(time.perf_counter() - began)
            yield f"a new loader's first batch, {label} in {len(first):,} steps", f"{statistics.median(seconds):.3f} s"


async def read_as_ranks(server: Server, job: str, ranks: int) -> tuple[float, int]:
    """Each rank has its own connections, opens the job, and reads the run as a Loader does, but does not pad it."""

    def connect(port):
        return grpc.aio.insecure_channel(f"127.0.0.1:{port}", list(OPTIONS.items()))

    async def join(seat):
        request = pb.OpenRequest(protocol=1, job=job, seat=seat, trainer=f"{ranks}-{seat.rank}")
        call = rpc.CoordinatorStub(channel := connect(server.port)).Open(request)
        while not (reply := await call.read()).HasField("opened"):
            pass
        return channel, call, reply.opened

    async def read(seat, opened):
        async with connect(port) as channel:
            ask = channel.unary_stream(READ_METHOD, pb.ReadRequest.SerializeToString, WireFrame.from_wire)
            request, tokens = pb.ReadRequest(fingerprint=opened.fingerprint, seat=seat, max_bytes=1), 0
            while request.first_step < opened.train.steps:
                began = time.perf_counter()
                async for frame, _ in ask(request, timeout=120):
                    request.first_step = frame.first_step + len(frame.steps.batches)
                    tokens += sum(frame.batches.tokens)
                request.max_bytes = Tuning().next_read_bytes(
                    ranks, request.max_bytes, time.perf_counter() - began, True
                )
            return tokens

    (port,), seats = feeders_of(server).values(), [pb.Seat(rank=rank, world_size=ranks) for rank in range(ranks)]
    keep_freed_memory()
    joined = await asyncio.gather(*map(join, seats))
    began = time.perf_counter()
    tokens = sum(await asyncio.gather(*(read(seat, opened) for seat, (_, _, opened) in zip(seats, joined))))
    seconds = time.perf_counter() - began
    await asyncio.gather(*(channel.close() for channel, _, _ in joined))
    return tokens / seconds, tokens


def ranks(folder: Path):
    write_short_rows(folder / "data", 104)  # two windows an epoch
    job = headrace.Job(sources="data", batch={"max_tokens": SLOTS}, epochs=4).to_json()
    with Server(folder, "--feeders", 1) as server:
        alone, expected = asyncio.run(read_as_ranks(server, job, 1))
    with Server(folder, "--feeders", 1) as server:
        feeders = feeders_of(server)
        with sampling(lambda: (own_memory_of(feeders), memory_of(feeders)), seconds=1) as samples:
            together, tokens = asyncio.run(read_as_ranks(server, job, RANKS))
    assert tokens == expected
    yield "one rank on one feeder", f"{alone / 1e6:.0f} M tokens/s"
    yield f"{RANKS:,} ranks on it", f"{together / 1e6:.0f} M tokens/s in all, {together / alone:.2f} of that"
    own, mapped = np.max(samples, axis=0) / 1e6
    yield "that feeder's peak memory", f"{own:.0f} MB of its own, {mapped:.0f} MB with the blocks that it has mapped"


def large(folder: Path):
    (folder / "data").mkdir()
    lengths = np.random.default_rng(0).integers(1, 2 * LARGE_LENGTH, LARGE_ROWS)
    size = sum(write_rows(folder / f"data/{number:03}.arrow", lengths) for number in range(LARGE_FILES))
    job, served = {"sources": "data", "batch": {"max_tokens": SLOTS}}, np.zeros(LARGE_FILES * LARGE_ROWS, np.int64)
    with Server(folder, "--feeders", 1) as server, headrace.Loader(job, server=server.address) as loader:
        with sampling(lambda: memory_of(server.family())) as preparing:
            len(loader)
        with sampling(lambda: memory_of(server.family())) as serving:
            for step in loader:
                served[step[0].row_ids] += 1
    assert (served == 1).all() and loader.stats.tokens == size // 2
    quarters = ", ".join(f"{part.max() / 1e6:.0f}" for part in np.array_split(np.array(serving), 4))
    yield f"peak memory of the server with its Ray, preparing {size / 1e9:.1f} GB", f"{max(preparing) / 1e6:.0f} MB"
    yield "the same in each quarter of serving it whole", f"{quarters} MB"
    yield "the data over that peak", f"{size / max(preparing + serving):.1f}"


def main() -> None:
    logging.disable(logging.WARNING)
    parts = {part.__name__: part for part in (start, seek, ranks, large)}
    print("| what | measured |\n|---|---|")
    for name in sys.argv[1:] or parts:
        folder = Path(tempfile.mkdtemp())
        try:
            for what, measured in parts[name](folder):
                print(f"| {what} | {measured} |", flush=True)
        finally:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
