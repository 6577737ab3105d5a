"""Pretraining from 10 GB of Megatron's files: what opening costs, how fast chunks arrive, and what S3 is asked for.

It writes the files with `megatron-core`, in a temporary folder or the one named by `--folder`. Each loader has a
process of its own, and they take turns, so that a busy moment of the machine falls on all alike. S3 needs `weed`.
"""

import argparse
import contextlib
import itertools
import logging
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import types
import warnings
from pathlib import Path

import numpy as np
import psutil

import headrace
from benchmarks.peers import import_mosaic
from benchmarks.usage import cpu_seconds, own_memory_of, sampling
from headrace_server.ingest.stores import STORES
from headrace_server.storage.cache import Cache
from tests.support.s3 import file_system, running_s3
from tests.support.servers import Server
from tests.tokens.counting import CountingStore

FILES, FILE_TOKENS, EOS = 100, 50_000_000, 50_256
CHUNK, ROWS = 4096, 8
TURNS, TURN_SECONDS = 3, 2
# Twice the most that a Loader prefetches, so that no turn lives on what was fetched while the others ran.
WARM_TOKENS = 130_000_000
# Mosaic needs a copy in its own format. One of a tenth of the files can only favour it.
MOSAIC_FILES = 10


def write_files(folder: Path) -> None:
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    folder.mkdir(parents=True, exist_ok=True)
    for number in range(FILES):
        if Path(f"{folder}/{number:03}.idx").exists():
            continue
        random = np.random.default_rng(number)
        ends = np.cumsum(2 + random.lognormal(np.log(1000) - 0.5, 1, FILE_TOKENS // 900).astype(np.int64))
        ends = ends[: ends.searchsorted(FILE_TOKENS) + 1]
        ids = random.integers(0, EOS, ends[-1], np.uint16)
        ids[ends - 1] = EOS
        builder = IndexedDatasetBuilder(f"{folder}/{number:03}.bin", np.uint16)
        for start, stop in itertools.pairwise([0, *ends.tolist()]):
            builder.add_document(ids[start:stop], [stop - start])
        builder.finalize(f"{folder}/{number:03}.idx")


def job_for(path, epochs=1, **keys) -> dict:
    source = {"path": str(path), "chunk": CHUNK} | keys
    return {"sources": {"web": source}, "loss": "causal", "batch": {"max_rows": ROWS}, "epochs": epochs}


def headrace_batches(folder: Path, cleanup: contextlib.ExitStack, server: str | None, keys: dict):
    loader = cleanup.enter_context(headrace.Loader(job_for(folder / "pairs", 9, **keys), server=server, device="cpu"))
    return (batch["input_ids"] for step in loader for batch in step)


def megatron_batches(folder: Path, _, workers: int):
    """A blend of all files, without the square attention mask, which fused kernels do not need."""
    import torch
    from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
    from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
    from torch.utils.data import DataLoader

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    config = GPTDatasetConfig(
        random_seed=0,
        sequence_length=CHUNK,
        blend=([str(path.with_suffix("")) for path in sorted(folder.glob("pairs/*.idx"))], None),
        split="100,0,0",
        path_to_cache=str(folder / "megatron"),
        tokenizer=types.SimpleNamespace(eod=EOS, vocab_size=EOS + 1, unique_identifiers="gpt2"),
        reset_position_ids=False,
        reset_attention_mask=False,
        eod_mask_loss=False,
        create_attention_mask=False,
    )
    data = BlendedMegatronDatasetBuilder(GPTDataset, [None] * 3, lambda: True, config).build()[0]
    loader = DataLoader(data, ROWS, **_workers(workers))
    return (batch["tokens"] for _ in itertools.count() for batch in loader)


def mosaic_batches(folder: Path, _, workers: int):
    """Chunks are cut beforehand and stored uncompressed, as LLM Foundry does."""
    import torch
    from torch.utils.data import DataLoader

    streaming = import_mosaic()
    if not (copy := folder / "mosaic").exists():
        with streaming.MDSWriter(out=str(copy), columns={"tokens": "bytes"}) as writer:
            for path in sorted(folder.glob("pairs/*.bin"))[:MOSAIC_FILES]:
                for chunk in np.fromfile(path, np.uint16, FILE_TOKENS // CHUNK * CHUNK).reshape(-1, CHUNK):
                    writer.write({"tokens": chunk.tobytes()})

    def collate(samples):
        ids = np.frombuffer(b"".join(each["tokens"] for each in samples), np.uint16).reshape(-1, CHUNK)
        return torch.from_numpy(ids.astype(np.int64))

    data = streaming.StreamingDataset(local=str(copy), shuffle=True, batch_size=ROWS)
    loader = DataLoader(data, ROWS, collate_fn=collate, **_workers(workers))
    return (batch for _ in itertools.count() for batch in loader)


def mapped_batches(folder: Path, _):
    """No loader at all, as in nanoGPT: random slices of memory maps, as ids without labels."""
    import torch

    maps, random = (
        [np.asarray(np.memmap(path, np.uint16, "r")) for path in folder.glob("pairs/*.bin")],
        np.random.default_rng(0),
    )
    while True:
        for places in random.integers(0, (FILES, FILE_TOKENS - CHUNK), (1024, ROWS, 2)).tolist():
            yield torch.from_numpy(np.stack([maps[file][at : at + CHUNK] for file, at in places], dtype=np.int64))


def _workers(count: int) -> dict:
    return {"num_workers": count, "persistent_workers": True, "multiprocessing_context": "fork"} if count else {}


def consume(batches, tokens_wanted: float = 0, seconds: float = 0) -> tuple[int, float]:
    tokens, start = 0, time.perf_counter()
    while tokens < tokens_wanted or time.perf_counter() - start < seconds:
        tokens += next(batches).numel()
    return tokens, time.perf_counter() - start


def take_turns(pipe, make, folder: Path, *arguments) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with contextlib.ExitStack() as cleanup:
        start, batches = time.perf_counter(), make(folder, cleanup, *arguments)
        next(batches)
        pipe.send(time.perf_counter() - start)
        while request := pipe.recv():
            pipe.send(consume(batches, *request))


def load_pages(folder: Path) -> None:
    """Brings the tokens into the page cache, so that no loader pays for the disk."""
    buffer = bytearray(2**24)
    for path in [*folder.glob("pairs/*"), *folder.glob("mosaic/*")]:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def delivery(folder: Path) -> None:
    with Server(folder / "server", "--data-root", folder) as server, contextlib.ExitStack() as cleanup:
        loaders = {
            **{f"Megatron, {count} workers": (megatron_batches, count) for count in (0, 1, 2)},
            **{f"Mosaic Streaming, {count} workers": (mosaic_batches, count) for count in (0, 2)},
            "a bare memory map": (mapped_batches,),
            "Headrace, through the server": (headrace_batches, server.address, {}),
            "the same, with boundaries": (headrace_batches, server.address, {"boundaries": "documents"}),
            "Headrace, in the process": (headrace_batches, None, {}),
        }
        context, running = multiprocessing.get_context("spawn"), {}
        for name, (make, *arguments) in loaders.items():
            print(f"starting {name}", file=sys.stderr, flush=True)
            pipe, other = context.Pipe()
            (process := context.Process(target=take_turns, args=(other, make, folder, *arguments))).start()
            other.close()
            cleanup.callback(process.join)
            cleanup.callback(pipe.send, None)
            own = psutil.Process(process.pid)
            running[name] = pipe, pipe.recv(), [own, *own.children()], server.address in arguments
        load_pages(folder)
        rates = {name: [] for name in loaders}
        for _, (name, (pipe, _, processes, is_served)) in itertools.product(range(TURNS), running.items()):
            processes = processes + server.family() * is_served
            pipe.send((WARM_TOKENS if loaders[name][0] is headrace_batches else 0, 0.3))
            pipe.recv()
            before = cpu_seconds(processes)
            pipe.send((0, TURN_SECONDS))
            tokens, seconds = pipe.recv()
            rates[name].append((tokens / seconds, tokens / (cpu_seconds(processes) - before)))
            time.sleep(0.3)  # for its prefetching to end
    print(f"{'loader':32} M tokens/s (least to most)   M tokens/CPU-s   s to the first batch")
    for name, own in rates.items():
        wall, cpu = np.array(own).T / 1e6
        spread = f"{statistics.median(wall):6.0f} ({wall.min():.0f} to {wall.max():.0f})"
        print(f"{name:32} {spread:28} {statistics.median(cpu):8.0f} {running[name][1]:20.1f}")


def one_epoch(label: str, job: dict, size: int, cache: Cache, processes, server: str | None = None) -> None:
    start, cpu = time.perf_counter(), cpu_seconds(processes())
    with (
        headrace.Loader(job, server=server, device="cpu") as loader,
        sampling(lambda: own_memory_of(processes())) as own,
    ):
        len(loader)
        opened, opening = time.perf_counter() - start, cpu_seconds(processes()) - cpu
        tokens = sum(step.tokens for step in loader)
        seconds, cpu = time.perf_counter() - start, cpu_seconds(processes()) - cpu
    print(
        f"{label}: first open {opened:.1f} s ({opening:.1f} CPU-s); cache {cache.size() / size:.2%} of the data; "
        f"{tokens:,} tokens in {seconds:.0f} s ({cpu:.0f} CPU-s); own memory {own[0] / 1e6:,.0f} MB at first, "
        f"{max(own) / 1e6:,.0f} MB at most",
        flush=True,
    )


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("pairs/*.bin"))


def new_cache(folder: Path) -> Cache:
    os.environ["HEADRACE_CACHE"] = tempfile.mkdtemp(dir=folder)
    return Cache()


def opening(folder: Path) -> None:
    import torch  # noqa: F401 (a trainer has imported it before it opens a job)

    size, this = size_of(folder), [psutil.Process()]
    load_pages(folder)
    one_epoch("in the process", job_for(folder / "pairs"), size, new_cache(folder), lambda: this)
    with Server(Path(tempfile.mkdtemp(dir=folder)), "--data-root", folder) as server:
        one_epoch("the server", job_for(folder / "pairs"), size, Cache(server.cache), server.family, server.address)


def s3(folder: Path, files: int) -> None:
    import torch  # noqa: F401

    with tempfile.TemporaryDirectory(dir=folder) as own, running_s3(Path(own), volume_megabytes=1024) as variables:
        os.environ.update(variables)
        bucket = file_system(variables)
        bucket.create_dir("corpora")
        paths = sorted(folder.glob("pairs/*"))[: 2 * files]
        size = sum(path.stat().st_size for path in paths if path.suffix == ".bin")
        for path in paths:
            with bucket.open_output_stream(f"corpora/{path.name}") as stream:
                stream.write(path.read_bytes())
        store = STORES["s3"] = CountingStore(STORES["s3"])
        one_epoch("from S3", job_for("s3://corpora"), size, new_cache(folder), lambda: [psutil.Process()])
    print(f"S3 sent {sum(store.reads) / size:.3f} times the data, for {len(store.reads):,} requests")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (opening, delivery, s3)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--parts", nargs="*", choices=parts, default=list(parts))
    parser.add_argument("--s3-files", type=int, default=FILES, help="All of them take about a million requests.")
    options = parser.parse_args()
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1")
    with tempfile.TemporaryDirectory() as temporary:
        folder = (options.folder or Path(temporary)).absolute()
        (writer := multiprocessing.get_context("spawn").Process(target=write_files, args=[folder / "pairs"])).start()
        writer.join()
        print(f"{size_of(folder) / 1e9:.2f} GB in {FILES} indexed files", flush=True)
        new_cache(folder)
        for name in options.parts:
            parts[name](folder, *[options.s3_files] * (name == "s3"))
