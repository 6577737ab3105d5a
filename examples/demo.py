"""Starts a real server, and trains a small language model on two ranks, on the Python library's docstrings as bytes."""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from torch import nn

import headrace

RANKS, LONGEST, SLOTS, WIDTH = 2, 512, 2048, 96


def write_docstrings(path: Path) -> np.ndarray:
    """Returns the rows' lengths as they are served."""
    library = Path(sysconfig.get_path("stdlib"))
    files = sorted(
        [*library.glob("*.py"), *(file for file in library.glob("*/*.py") if "test" not in file.parent.name)]
    )
    found = (text for file in files for text in re.findall(rb':\n +"""(.+?)"""', file.read_bytes(), re.DOTALL))
    rows = [list(text) for text in dict.fromkeys(b" ".join(text.split()) for text in found) if len(text) > 8]
    pq.write_table(pa.table({"input_ids": pa.array(rows, pa.list_(pa.uint8()))}), path)
    return np.minimum([len(row) for row in rows], LONGEST)


@contextmanager
def serving(folder: Path, cache: Path) -> Iterator[str]:
    flags = ["--port", "0", "--http-port", "0", "--cache", str(cache), "--data-root", str(folder)]
    with subprocess.Popen([sys.executable, "-m", "headrace_server", "serve", *flags], stderr=subprocess.PIPE) as server:
        try:
            said = ""
            while not (ready := re.search(r"connect to (\S+), .* at (\S+)", said)):
                said += (line := server.stderr.readline().decode())
                if not line:
                    sys.exit(f"the server did not start:\n{said}")
            threading.Thread(target=server.stderr.read, daemon=True).start()
            print(f"The server is at {ready[1]}, and its status page at {ready[2]}")
            yield ready[1]
        finally:
            server.terminate()


class ByteModel(nn.Module):
    """Causal convolutions, which a CPU trains quickly."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.layers = nn.ModuleList(nn.Conv1d(WIDTH, WIDTH, 3, padding=2) for _ in range(3))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor, **_: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(input_ids).transpose(1, 2)
        for layer in self.layers:
            hidden = hidden + layer(hidden)[..., :-2].relu()
        logits = self.head(hidden.transpose(1, 2))
        return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def train(rank: int, job: dict, server: str, folder: Path, random_padding: float) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=RANKS)
    model = nn.parallel.DistributedDataParallel(ByteModel())
    optimizer = headrace.optim.adamw(model, lr=1e-2)
    losses = []
    with headrace.Loader(job, server=server, device="cpu") as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        for step in loader:
            losses.append(0.0)
            for batch in step.no_sync(model):
                loss = model(**batch) * batch.weight
                loss.backward()
                losses[-1] += loss.item()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if step.index == 0 or (step.index + 1) * 8 % len(loader) < 8:
                mean = torch.tensor(np.mean(losses) / RANKS)
                dist.all_reduce(mean)
                losses.clear()
                if rank == 0:
                    print(
                        f"step {step.index + 1:4} of {len(loader)}   epoch {step.epoch}   loss {mean:.3f}", flush=True
                    )
    if rank == 0:
        stats = loader.stats
        print(f"Padding: {stats.padding_share:.1%} of the slots, against {random_padding:.1%} in random batches")
        print(f"Waiting for data: {stats.wait_share:.2%} of the time. Reconnects: {stats.reconnects}")
    dist.destroy_process_group()


def padding_of_random_batches(lengths: np.ndarray) -> float:
    """With as many real tokens in a batch."""
    rows = round(SLOTS / lengths.mean())
    batches = np.random.default_rng(0).permutation(lengths)[: len(lengths) // rows * rows].reshape(-1, rows)
    return 1 - batches.mean() / batches.max(axis=1).mean()


def main() -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", help="use a server that is running already")
    parser.add_argument("--folder", type=Path, help="write the data here, which is that server's first data root")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    with ExitStack() as cleanup:
        scratch = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        folder = options.folder or scratch
        server = options.server or cleanup.enter_context(serving(folder, scratch / "cache"))
        lengths = write_docstrings(folder / "docstrings.parquet")
        print(f"{len(lengths):,} docstrings, {lengths.sum():,} bytes, on {RANKS} ranks", flush=True)
        job = {
            "name": "demo",
            "sources": {"docstrings": {"path": "docstrings.parquet", "max_length": LONGEST, "too_long": "truncate"}},
            "loss": "causal",
            "batch": {"max_tokens": SLOTS},
            "accumulate": 2,
            "stratify": True,
            "epochs": options.epochs,
            "lr": {"schedule": "cosine", "warmup_ratio": 0.05},
        }
        torch.multiprocessing.spawn(train, (job, server, scratch, padding_of_random_batches(lengths)), nprocs=RANKS)


if __name__ == "__main__":
    main()
