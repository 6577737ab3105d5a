"""Compares padding on a GPU with padding on the host and a pinned copy. It needs a GPU.

Each way is timed with a consumer that does nothing, and then checked with one so slow that the host runs far ahead of
the device, which is when a buffer reused too early would show. Both run with `set_sync_debug_mode("error")`.
`--device cpu` is a rehearsal of this file's code, and its figures say nothing about a GPU.
"""

import argparse
import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import headrace
from headrace._padding import padder_for
from headrace._padding.device import DevicePadder

Inputs = dict[str, torch.Tensor]
Way = Callable[[dict, torch.device], Iterator[Inputs]]
CHECKED_BATCHES = 1000
SLOW_CYCLES = 4_000_000  # about 2 ms for each batch


def tensors_of(job: dict, device: torch.device | str) -> Iterator[Inputs]:
    with headrace.Loader(job, device=device) as loader:
        for step in loader:
            for batch in step:
                yield {name: value for name, value in batch.items() if isinstance(value, torch.Tensor)}


def on_the_device(job: dict, device: torch.device) -> Iterator[Inputs]:
    # Left to itself, a loader would take the host's padder for the rehearsal.
    with mock.patch("headrace._runtime.session.padder_for", lambda _: DevicePadder(device)):
        yield from tensors_of(job, device)


def on_the_host(job: dict, device: torch.device) -> Iterator[Inputs]:
    """As a careful trainer does it: pinned, and copied on a side stream, so that the copy overlaps the model."""
    if device.type != "cuda":
        for batch in tensors_of(job, "cpu"):
            yield {name: value.clone() for name, value in batch.items()}
        return
    side, main = torch.cuda.Stream(device), torch.cuda.current_stream(device)
    for batch in tensors_of(job, "cpu"):
        with torch.cuda.stream(side):
            copies = {name: value.pin_memory().to(device, non_blocking=True) for name, value in batch.items()}
        main.wait_stream(side)
        for copy in copies.values():
            copy.record_stream(main)
        yield copies


@contextlib.contextmanager
def never_waiting(device: torch.device) -> Iterator[None]:
    """Any wait for the device inside is an error. It ends when the device has finished."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize(device)


def checksum(batch: Inputs) -> torch.Tensor:
    """Exact on any device, as it adds up integers, and changed by any value that moves."""
    bits = torch.cat(
        [(each.view(torch.int32) if each.is_floating_point() else each).flatten() for each in batch.values()]
    )
    return (bits * (torch.arange(len(bits), device=bits.device) % 251 + 1)).sum()


def checksums(batches: Iterator[Inputs], device: torch.device) -> list[int]:
    sums = []
    with contextlib.closing(batches), never_waiting(device):
        for batch in itertools.islice(batches, CHECKED_BATCHES):
            if device.type == "cuda":
                torch.cuda._sleep(SLOW_CYCLES)
            sums.append(checksum(batch))
    return torch.stack(sums).tolist()


def timed(batches: Iterator[Inputs], device: torch.device) -> tuple[float, float]:
    """The wall time for each batch, and the part of it for which the trainer's thread was busy."""
    next(batches)
    start, busy = time.perf_counter(), time.thread_time()
    with never_waiting(device):
        count = sum(1 for _ in batches)
        busy = time.thread_time() - busy
    return (time.perf_counter() - start) / count, busy / count


def jobs(folder: Path, rows: int) -> dict[str, dict]:
    """Made up, as the cost of padding depends on lengths alone, and a GPU machine may have no network."""
    random = np.random.default_rng(0)

    def write(name: str, lengths: np.ndarray, values: pa.Array) -> str:
        column = pa.LargeListArray.from_arrays(np.concatenate([[0], np.cumsum(lengths)]), values)
        pq.write_table(pa.table({name: column}), folder / f"{name}.parquet", compression=None, use_dictionary=False)
        return str(folder / f"{name}.parquet")

    lengths = random.lognormal(4.5, 1, rows).clip(2, 2048).astype(np.int64)
    text = {"sources": write("input_ids", lengths, random.integers(0, 50_257, lengths.sum(), np.int32)), "epochs": 3}
    frames = random.integers(100, 1500, max(rows // 100, 50))
    features = pa.FixedSizeListArray.from_arrays(random.random(frames.sum() * 80, np.float32), 80)
    speech = {"path": write("features", frames, features), "columns": {"features": {"mask": "attention_mask"}}}
    return {
        "text, 16,384 slots": text | {"loss": "causal", "batch": {"max_tokens": 16_384}},
        "text, 2,048 slots": text | {"loss": "causal", "batch": {"max_tokens": 2_048}},
        "text, packed": text | {"loss": "causal", "batch": {"max_tokens": 16_384, "layout": "packed"}},
        "speech, 80 features": {"sources": {"speech": speech}, "epochs": 3, "batch": {"max_tokens": 16_384}},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rows", type=int, default=200_000, help="of text; speech gets a hundredth")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU, and torch finds none; `--device cpu` rehearses it without one")
    device, wrong = padder_for(options.device).device, []
    if device.type == "cuda":
        torch.cuda.set_device(device)
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "REHEARSAL, no GPU"
    print(f"| {card} | padded on | µs a batch | trainer's thread, µs | speed against the host | checksums |")
    print("|---|---|---|---|---|---|")
    ways: dict[str, Way] = {"host": on_the_host, "device": on_the_device}
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HEADRACE_CACHE"] = str(Path(folder, "cache"))
        os.environ.pop("HEADRACE_SERVER", None)
        for name, job in jobs(Path(folder), options.rows).items():
            expected, walls = checksums(tensors_of(job, "cpu"), torch.device("cpu")), {}
            for place, way in ways.items():
                right = checksums(way(job, device), device) == expected  # which is also the warm-up
                wrong += [f"{name} on the {place}"] * (not right)
                walls[place], busy = np.median([timed(way(job, device), device) for _ in range(3)], axis=0)
                print(
                    f"| {name} | {place} | {walls[place] * 1e6:.0f} | {busy * 1e6:.0f} "
                    f"| {walls['host'] / walls[place]:.2f} | {len(expected):,} {'equal' if right else 'WRONG'} |"
                )
    if wrong:
        raise SystemExit(f"checksums differ: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
