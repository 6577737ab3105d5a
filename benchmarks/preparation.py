"""How fast files are prepared, beside pyarrow's bare decoding, and how that scales.

Each figure is the best of a few fresh processes, each with an empty cache. The files are in the page cache.
`python -m benchmarks.preparation` prints the table.
"""

import functools
import json
import multiprocessing
import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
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
    cpu_seconds: float  # with those of its children
    summary: Any = None  # of what the task made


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


def open_job(path: Path, cache: str, prepared: str) -> Callable[[], object]:
    """Up to the step count, with the imports of the planner and the readers."""
    import headrace

    os.environ["HEADRACE_CACHE"] = prepared
    job = {"sources": {"data": {"path": path, **TEXT}}, "loss": "causal", "batch": {"max_tokens": 65_536}}
    return lambda: len(headrace.Loader(job))


def read_rows(path: Path, cache: str) -> Callable[[], object]:
    """Up to the last batch. The imports are done before, by a job on other rows."""
    import headrace

    def read(**source: Any) -> int:
        with headrace.Loader(
            {"sources": {"data": source}, "loss": "causal", "batch": {"max_tokens": 65_536}}
        ) as loader:
            return sum(len(batch.row_ids) for step in loader for batch in step)

    os.environ["HEADRACE_CACHE"] = cache
    read(data=[{"input_ids": [1, 2]}])
    return lambda: read(path=path)


def _run(
    summary: Callable[[Any], Any] | None, setup: Callable[..., Callable[[], object]], path: Path, *arguments: Any
) -> Figure:
    with tempfile.TemporaryDirectory() as cache:
        task = setup(path, cache, *arguments)
        start, cpu_start = time.perf_counter(), _cpu_seconds()
        made = task()
        seconds, cpu_seconds = time.perf_counter() - start, _cpu_seconds() - cpu_start
        # Not getrusage, whose peak a process inherits from its parent.
        peak = int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])
        return Figure(seconds, peak / 1000, cpu_seconds, summary and summary(made))


def _cpu_seconds() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def measure(*cases: tuple[Any, ...], tries: int = TRIES, summary: Callable[[Any], Any] | None = None) -> list[Figure]:
    """The cases take turns, so that a busy moment does not fall on one alone."""

    def once(case: tuple[Any, ...]) -> Figure:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(_run, summary, *case).result()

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


def write_arrow(new: Any, table: pa.Table, path: Path, batch_rows: int) -> Path:
    with new(path := path.with_suffix(".arrow"), table.schema) as writer:
        writer.write_table(table, batch_rows)
    return path


def write_parquet(table: pa.Table, path: Path, batch_rows: int) -> Path:
    pq.write_table(table, path := path.with_suffix(".parquet"), batch_rows)
    return path


SMALL_BATCHES = {
    "record batches of an Arrow stream": functools.partial(write_arrow, pa.ipc.new_stream),
    "record batches of an Arrow file": functools.partial(write_arrow, pa.ipc.new_file),
    "Parquet row groups": write_parquet,
}


def small_batches(table: pa.Table, folder: Path, tries: int = TRIES) -> Iterator[list[str]]:
    rows = table.slice(0, 100_000).combine_chunks()
    for name, write in SMALL_BATCHES.items():
        paths = [write(rows, folder / f"{name}-{size}", size) for size in (20, len(rows))]
        many, one = (own.cpu_seconds for own in measure(*((read_rows, path) for path in paths), tries=tries))
        task = f"opening and reading {len(rows):,} rows in {len(rows) // 20:,} {name}"
        yield [task, f"{many:.2f} CPU-s", f"in one: {one:.2f} CPU-s", f"{many / one:.1f}"]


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
    for cells in small_batches(table, folder):
        row(*cells)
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
