"""What changes cost in a run over many rows, through a loader in the process and a cache that starts empty.

The rows are short and lie in a token file, so that they fit on a disk and a first open is about as cheap as it gets.
Each kind of change is timed at 1% of the run, where nearly all of the pass is left to plan. Then one loader makes a
hundred changes, of which one in ten cuts the rest of the pass anew, and another resumes from its state. A seek is the
time until its step has arrived.

    python -m benchmarks.changes [--rows 1e8] [--changes 100]
"""

import argparse
import contextlib
import json
import os
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import headrace

END, LONGEST, PART_ROWS = 0, 12, 10**7
RANKS, MAX_TOKENS = 8, 2048


def write_rows(path: Path, rows: int) -> None:
    random = np.random.default_rng(rows)
    with path.open("wb") as file:
        for first in range(0, rows, PART_ROWS):
            ends = np.cumsum(random.integers(2, LONGEST + 1, min(PART_ROWS, rows - first)))
            tokens = random.integers(1, 256, ends[-1], np.uint8)
            tokens[ends - 1] = END
            file.write(tokens)


@contextlib.contextmanager
def timed(what: str) -> Iterator[None]:
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    print(f"| {what} | {time.perf_counter() - wall:.2f} | {time.process_time() - cpu:.2f} |", flush=True)


def time_seek(loader: headrace.Loader, step: int) -> None:
    with timed(f"A seek to step {step:,}"):
        loader.seek(step)
        steps = iter(loader)
        assert next(steps).index == step
    steps.close()
    for thread in threading.enumerate():  # what it was reading ahead must not count towards the next
        if thread.name == "headrace-prefetch":
            thread.join()


def change_number(number: int, rows: int) -> dict:
    ids = np.random.default_rng(number).integers(0, rows, 16).tolist()
    recuts = [{"batch": {"max_tokens": MAX_TOKENS + 8 * number}}, {"sources": {"web": {"exclude": ids}}}]
    keeps = [{"skip": 3}, {"accumulate": 1 + number // 2 % 2}]
    return keeps[number % 2] if number % 10 else recuts[number // 10 % 2]


def measure(folder: Path, rows: int, count: int) -> None:
    web, more = folder / "web.bin", folder / "more.bin"
    write_rows(web, rows)
    write_rows(more, rows // 100)
    source = {"path": [str(web)], "flat": {"dtype": "uint8", "eos": END}}
    job = {"sources": {"web": source}, "loss": "causal", "batch": {"max_tokens": MAX_TOKENS}, "lr": "cosine"}

    def loader_of(state: dict | None = None) -> headrace.Loader:
        return headrace.Loader(job, rank=0, world_size=RANKS, device="cpu", state=state)

    print(f"| {rows:,} rows | seconds | CPU seconds |\n|---|---|---|")
    with loader_of() as loader:
        with timed("The first open"):
            steps = len(loader)
        loader.step(0)  # imports torch
        early = loader.state_dict(steps // 100)
    kinds = {
        "`skip`": {"skip": 200},
        "`accumulate`": {"accumulate": 2},
        "`batch`": {"batch": {"max_tokens": MAX_TOKENS // 2}},
        "`exclude`": {"sources": {"web": {"exclude": [17, rows // 2]}}},
        "`path`, with 1% more rows": {"sources": {"web": {"path": [str(web), str(more)]}}},
        "`max_length`, which cuts rows": {"sources": {"web": {"max_length": LONGEST - 2, "too_long": "truncate"}}},
        "rows to `chunk`": {"sources": {"web": {"chunk": 512}}},
    }
    for name, change in kinds.items():
        with loader_of(early) as loader:
            len(loader)
            with timed(f"A change of {name}"):
                loader.change(**change)

    places = [(1 + number) * steps // (2 * count) for number in range(count)]
    with loader_of() as loader:
        for number, step in enumerate(places, 1):
            loader.seek(step)
            with timed(f"Change number {number}") if number >= count - 1 else contextlib.nullcontext():
                loader.change(**change_number(number, rows))
        state = loader.state_dict()
    with loader_of(state) as loader:
        with timed(f"Resuming after {count} changes"):
            length = len(loader)
        for step in 0, places[count // 2], places[-1], length - 1:
            time_seek(loader, step)
    print(f"\nThe state carries all {count} changes, and has {len(json.dumps(state)):,} bytes as JSON.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=float, default=1e8)
    parser.add_argument("--changes", type=int, default=100)
    options = parser.parse_args()
    warnings.simplefilter("ignore", headrace.HeadraceWarning)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HEADRACE_CACHE"] = f"{folder}/cache"
        os.environ.pop("HEADRACE_SERVER", None)
        measure(Path(folder), int(options.rows), options.changes)


if __name__ == "__main__":
    main()
