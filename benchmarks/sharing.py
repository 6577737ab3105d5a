"""What a small job keeps of its speed while another user saturates the service.

The small job is one real loader that takes steps as fast as it can. The heavy user's ranks always have a read open,
and throw the frames away, as real trainers would pad them on other machines. The two cases take turns, several times
over, so that a busy moment of the machine falls on both alike, and the median counts.
"""

import asyncio
import contextlib
import itertools
import logging
import multiprocessing
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import grpc

import headrace
from benchmarks.corpus import DATA, corpus
from benchmarks.delivery import SLOTS, WARM_TOKENS, dictionary_job
from benchmarks.usage import cpu_seconds
from headrace._transport.channels import OPTIONS
from headrace._wire.frames import READ_METHOD
from headrace._wire.heap import keep_freed_memory
from headrace._wire.protocol import USUAL_READ_BYTES
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_proto.v1 import headrace_pb2_grpc as rpc
from tests.support.data import random_lengths, write_tokens
from tests.support.servers import Server, wait_until
from tests.support.users import token_of, write_users

TURNS, TURN_SECONDS = 3, 2
LOADS = {"one job of 64 ranks": (1, 64), "16 jobs of 4 ranks": (16, 4)}
HEAVY = (("authorization", f"Bearer {token_of('heavy')}"),)


async def open_heavy(channel, job: dict, ranks: int = 1):
    text, seat = headrace.Job.load(job).to_json(), pb.Seat(world_size=ranks)
    request = pb.OpenRequest(protocol=PROTOCOL, job=text, seat=seat, trainer=job["name"])
    call = rpc.CoordinatorStub(channel).Open(request, metadata=HEAVY)
    while not (reply := await call.read()).HasField("opened"):
        pass
    return reply.opened, call


async def saturate(address: str, jobs: int, ranks: int, reading, received, ready) -> None:
    def connect(where: str):
        return grpc.aio.insecure_channel("127.0.0.1:" + where.rpartition(":")[2], list(OPTIONS.items()))

    async def keep_reading(feeder, opened: pb.Opened, rank: int) -> None:
        read = feeder.unary_stream(READ_METHOD, pb.ReadRequest.SerializeToString, len)
        request = pb.ReadRequest(fingerprint=opened.fingerprint, seat=pb.Seat(rank=rank, world_size=ranks))
        async for _ in read(request, metadata=HEAVY):  # one step, which loads the run
            loading.discard((opened.fingerprint, rank))
        if not loading:
            ready.set()
        request.max_bytes = USUAL_READ_BYTES
        while True:
            while not reading.value:
                await asyncio.sleep(0.05)
            with contextlib.suppress(grpc.RpcError):  # the feeder is full
                async for size in (call := read(request, metadata=HEAVY)):
                    received.value += size
                    if not reading.value:
                        call.cancel()
                        break

    server = connect(address)
    runs = [await open_heavy(server, dictionary_job(SLOTS, name=f"heavy-{n}"), ranks) for n in range(jobs)]
    # Whichever feeder the small job reads from is saturated.
    feeders = itertools.cycle(map(connect, runs[0][0].directions.feeders))
    loading = {(run.fingerprint, rank) for run, _ in runs for rank in range(ranks)}
    await asyncio.gather(*(keep_reading(next(feeders), run, rank) for run, _ in runs for rank in range(ranks)))


def run_heavy(*arguments) -> None:
    keep_freed_memory()
    asyncio.run(saturate(*arguments))


def rate_of(steps, tokens_wanted: float = 0, seconds: float = 0) -> float:
    tokens, start = 0, time.perf_counter()
    while tokens < tokens_wanted or time.perf_counter() - start < seconds:
        tokens += next(steps).tokens
    return tokens / (time.perf_counter() - start)


def serving(server: Server, jobs: int, ranks: int) -> list[float]:
    """The small job's tokens a second alone and beside the load, its waiting, the load's rate, and the cores used."""
    context, turns = multiprocessing.get_context("spawn"), []
    reading, received, ready = context.RawValue("b"), context.RawValue("q"), context.Event()
    heavy = context.Process(target=run_heavy, args=(server.address, jobs, ranks, reading, received, ready), daemon=True)
    heavy.start()
    assert ready.wait(300)
    job = dictionary_job(SLOTS, name="small", epochs="endless")
    with headrace.Loader(job, server=server.address, token=token_of("small"), device="cpu") as loader:
        steps = iter(loader)
        for _ in range(TURNS):
            reading.value = False
            rate_of(steps, WARM_TOKENS / 2)
            alone = rate_of(steps, seconds=TURN_SECONDS)
            reading.value = True
            rate_of(steps, WARM_TOKENS / 2)  # all that it may have prefetched
            start, before, cpu = time.perf_counter(), received.value, cpu_seconds(server.family())
            waited = loader.stats.wait_seconds
            beside = rate_of(steps, seconds=TURN_SECONDS)
            took = time.perf_counter() - start
            used = loader.stats.wait_seconds - waited, received.value - before, cpu_seconds(server.family()) - cpu
            turns.append((alone, beside, *(amount / took for amount in used)))
    heavy.kill()
    heavy.join()
    return list(map(statistics.median, zip(*turns)))


def preparing(server: Server, folder: Path) -> tuple[float, float]:
    """The seconds that a job of 24 new files takes to open: alone, and while another user prepares 12 large jobs."""

    def new_job(name: str, files: int) -> dict:
        (folder / name).mkdir()
        for number in range(files):
            (folder / name / f"{number}.parquet").symlink_to(folder / "rows.parquet")
        return {"name": name, "sources": str(folder / name), "batch": {"max_tokens": SLOTS}}

    def seconds_to_open(name: str) -> float:
        job, start = new_job(name, 24), time.perf_counter()
        with headrace.Loader(job, server=server.address, token=token_of("small"), device="cpu") as loader:
            len(loader)
            return time.perf_counter() - start

    def is_preparing() -> bool:
        return server.get("/status.json", dict(HEAVY)).count('"stage": "preparing') == 12

    write_tokens(folder / "rows.parquet", random_lengths(20_000, 200))
    alone = statistics.median(seconds_to_open(f"alone-{turn}") for turn in range(TURNS))
    with grpc.insecure_channel(server.address, list(OPTIONS.items())) as channel:
        jobs = [headrace.Job.load(new_job(f"large-{number}", 200)).to_json() for number in range(12)]
        requests = [pb.OpenRequest(protocol=PROTOCOL, job=job, seat=pb.Seat(world_size=1)) for job in jobs]
        calls = [rpc.CoordinatorStub(channel).Open(request, metadata=HEAVY) for request in requests]
        wait_until(is_preparing, 300)
        beside = statistics.median(seconds_to_open(f"beside-{turn}") for turn in range(TURNS))
        assert is_preparing() and calls, "the large jobs were done too soon"
    return alone, beside


def main() -> None:
    corpus("dictionary")
    logging.getLogger("headrace").setLevel(logging.ERROR)
    warnings.simplefilter("ignore", headrace.HeadraceWarning)  # the files to prepare are all alike
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        users = write_users(folder / "users.yaml", heavy=[DATA, folder], small=[DATA, folder])
        with Server(folder / "server", "--users", users) as server:
            print("| the other user has | M tokens/s alone | beside it | kept | waiting | its MB/s | cores used |")
            print("|---|---|---|---|---|---|---|")
            for load, size in LOADS.items():
                alone, beside, waiting, sent, cores = serving(server, *size)
                rates = f"{alone / 1e6:.1f} | {beside / 1e6:.1f} | {beside / alone:.2f} | {waiting:.0%}"
                print(f"| {load} | {rates} | {sent / 1e6:.0f} | {cores:.2f} |", flush=True)
            alone, beside = preparing(server, folder)
    print(f"\nA small job opens in {alone:.1f} s alone, and in {beside:.1f} s beside 12 that are being prepared.")


if __name__ == "__main__":
    main()
