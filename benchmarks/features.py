"""Bytes a second of float32 features of [frames, 80] that reach a trainer padded, beside bare gRPC in the same run."""

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from pathlib import Path

import grpc

import headrace
from benchmarks.synthetic import FEATURES, utterance_lengths, write_rows
from tests.support.servers import Server

MESSAGE_SIZES = 2**18, 2**20
TURNS, TURN_BYTES = 7, 10**9
# Twice the most that a Loader prefetches, so that no turn lives on what was fetched while bare gRPC ran.
WARM_BYTES = 2**28


def serve_bare(pipe) -> None:
    """Sends one prepared message again and again, with no protobuf and no work."""

    async def send(request, context):
        message = bytes(int(request))
        for _ in range(TURN_BYTES // len(message)):
            await context.write(message)

    async def run():
        handlers = grpc.method_handlers_generic_handler("bare", {"Send": grpc.unary_stream_rpc_method_handler(send)})
        server = grpc.aio.server(handlers=[handlers])
        pipe.send(server.add_insecure_port("127.0.0.1:0"))
        await server.start()
        await server.wait_for_termination()

    asyncio.run(run())


def rate_of(sizes, wanted=TURN_BYTES) -> float:
    start, total = time.perf_counter(), 0
    for size in sizes:
        if (total := total + size) >= wanted:
            break
    return total / (time.perf_counter() - start)


def main() -> None:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve_bare, args=[theirs], daemon=True).start()
    send = grpc.insecure_channel(f"127.0.0.1:{ours.recv()}", [("grpc.enable_http_proxy", 0)]).unary_stream("/bare/Send")
    with tempfile.TemporaryDirectory() as folder, Server(folder) as server:
        write_rows(Path(folder, "speech.arrow"), utterance_lengths(2000), speech=True)
        job = {"sources": "speech.arrow", "batch": {"max_tokens": 16_384}, "epochs": 20}
        with headrace.Loader(job, server=server.address, device="cpu") as loader:
            sizes = (batch.tokens * FEATURES * 4 for step in loader for batch in step)
            rate_of(sizes)
            turns = []
            for _ in range(TURNS):
                rate_of(sizes, WARM_BYTES)
                ours = rate_of(sizes)
                time.sleep(0.5)  # it is prefetching
                turns.append([ours, *(rate_of(map(len, send(b"%d" % size))) for size in MESSAGE_SIZES)])
    served, *bare = map(statistics.median, zip(*turns))
    print("| Headrace, MB/s of real features | bare gRPC at its best message size | ratio |\n|---|---|---|")
    print(f"| {served / 1e6:.0f} | {max(bare) / 1e6:.0f} | {served / max(bare):.2f} |")


if __name__ == "__main__":
    main()
