"""How fast files are prepared, beside pyarrow's bare decoding and `datasets.map`, and how that scales.

Each figure is the best of a few fresh processes, each with an empty cache. The files are in the page cache.
`python -m benchmarks.preparation` prints the table.
"""

import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.corpus import ROW_GROUP, TOKENIZER, corpus

TRIES = 3
CORES = len(os.sched_getaffinity(0))
TOKENS = {"columns": ["input_ids"]}
TEXT = {"tokenizer": TOKENIZER, "columns": {"input_ids": {"text": "text"}}}


class Figure(NamedTuple):
    seconds: float
    megabytes: float  # the process's peak


def decode(path: Path, cache: str, threads: int) -> Callable[[], object]:
    def group(number: int) -> int:
        return sum(map(len, pq.ParquetFile(path).iter_batches(8192, [number], ["input_ids"], use_threads=False)))

    return lambda: sum(ThreadPoolExecutor(threads).map(group, range(pq.read_metadata(path).num_row_groups)))


def prepare(path: Path, cache: str, threads: int, settings: dict[str, Any]) -> Callable[[], object]:
    """Lists the files, writes the blocks and indexes them."""
    from headrace.job import Batching, Source
    from headrace_server.core.tasks import TaskRunner, Threads
    from headrace_server.datasets.prepare import prepare_source
    from headrace_server.datasets.rules import SourceUsage
    from headrace_server.ingest.files import Roots
    from headrace_server.ingest.listing import list_source
    from headrace_server.storage.cache import Cache

    source, use, own = Source(path=path, **settings), SourceUsage("causal", Batching(max_rows=64), True), Cache(cache)
    list_source(source, Roots(), own)  # fetches the tokenizer, which `datasets` too has before its clock starts
    runner = TaskRunner(Threads() if threads > 1 else None)
    return lambda: prepare_source(own, "data", source, use, list_source(source, Roots(), own), runner)


def map_with_datasets(path: Path, cache: str, processes: int | None) -> Callable[[], object]:
    """The text is already loaded as Arrow, and only the ids are written: both favour `datasets`."""
    import datasets
    from transformers import AutoTokenizer, logging

    datasets.disable_progress_bars()
    logging.set_verbosity_error()
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    texts = datasets.Dataset.from_parquet(str(path), columns=["text"], cache_dir=cache)
    return lambda: texts.map(
        lambda batch: tokenizer(batch["text"], return_attention_mask=False),
        batched=True,
        remove_columns=["text"],
        num_proc=processes,
    )


def open_job(path: Path, cache: str, prepared: str) -> Callable[[], object]:
    """Up to the step count, with the imports of the planner and the readers."""
    import headrace

    os.environ["HEADRACE_CACHE"] = prepared
    job = {"sources": {"data": {"path": path, **TEXT}}, "loss": "causal", "batch": {"max_tokens": 65_536}}
    return lambda: len(headrace.Loader(job))


def _run(setup: Callable[..., Callable[[], object]], path: Path, *arguments: Any) -> Figure:
    with tempfile.TemporaryDirectory() as cache:
        task = setup(path, cache, *arguments)
        start = time.perf_counter()
        task()
        seconds = time.perf_counter() - start
    # Not getrusage, whose peak a process inherits from its parent.
    return Figure(seconds, int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1000)


def measure(*cases: tuple[Any, ...], tries: int = TRIES) -> list[Figure]:
    """The cases take turns, so that a busy moment does not fall on one alone."""

    def once(case: tuple[Any, ...]) -> Figure:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_run, *case).result()

    return [min(figures) for figures in zip(*([once(case) for case in cases] for _ in range(tries)))]


def write_copies(table: pa.Table, path: Path, copies: int) -> Path:
    if path.suffix == ".parquet":
        with pq.ParquetWriter(path, table.schema) as writer:
            for _ in range(copies):
                writer.write_table(table, ROW_GROUP)
    else:  # gzip files may be joined
        lines = "".join(json.dumps(row) + "\n" for row in table.to_pylist())
        path.write_bytes(pa.compress(lines.encode(), "gzip", asbytes=True) * copies)
    return path


def main(folder: Path) -> None:
    def row(*cells: str) -> None:
        print(f"| {' | '.join(cells)} |", flush=True)

    dictionary = corpus("dictionary")
    table = pq.read_table(dictionary, columns=["input_ids"])
    millions = sum(len(chunk.flatten()) for chunk in table["input_ids"].chunks) / 1e6
    small, large = (write_copies(table, folder / f"{copies}.parquet", copies) for copies in (3, 30))
    row("task", "Headrace", "beside", "ratio")
    row(*["---"] * 4)
    for threads in sorted({1, CORES}):
        ours, bare = measure((prepare, large, threads, TOKENS), (decode, large, threads))
        rates = [f"{30 * millions / each.seconds:.0f} M tokens/s" for each in (ours, bare)]
        task = f"tokenized Parquet, {threads} thread{'s' * (threads > 1)}"
        row(task, rates[0], f"pyarrow's decoding: {rates[1]}", f"{bare.seconds / ours.seconds:.2f}")
    mapped = [(map_with_datasets, dictionary, processes) for processes in (None, CORES)]
    ours, *peers = measure((prepare, dictionary, CORES, TEXT), *mapped, tries=2)
    for peer, how in zip(peers, ["", f", num_proc={CORES}"]):
        rates = [f"{millions / each.seconds:.2f} M tokens/s" for each in (ours, peer)]
        beside = f"`datasets.map(batched=True{how})`: {rates[1]}"
        row(f"tokenizing, {CORES} cores", rates[0], beside, f"{peer.seconds / ours.seconds:.2f}")
    first, again = (measure((open_job, dictionary, str(folder / "cache")), tries=tries)[0] for tries in (1, TRIES))
    task = f"opening {table.num_rows:,} prepared rows of text"
    row(
        task, f"{again.seconds:.2f} s", f"the first time: {first.seconds:.1f} s", f"{again.seconds / first.seconds:.2f}"
    )
    packed = [write_copies(table, folder / f"{copies}.jsonl.gz", copies) for copies in (1, 10)]
    for name, paths in {"Parquet": [small, large], "gzipped JSON Lines": packed}.items():
        one, ten = measure(*((prepare, path, 1, TOKENS) for path in paths), tries=2)
        for what, unit, more, less in ("time", "s", ten[0], one[0]), ("peak memory", "MB", ten[1], one[1]):
            cells = f"{more:.3g} {unit}", f"a tenth of it: {less:.3g} {unit}", f"{more / less:.1f}"
            row(f"{what} for one large file of {name}", *cells)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
