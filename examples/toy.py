"""What the training examples share: rows that count in steps, a job over them, and a model that soon learns it."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

VOCABULARY, LONGEST = 32, 64


def parser() -> argparse.ArgumentParser:
    options = argparse.ArgumentParser()
    options.add_argument(
        "--output", type=lambda text: Path(text).resolve(), default="toy-output", help="for the data and checkpoints"
    )
    return options


def job(folder: Path) -> dict:
    return {
        "name": "toy",
        "sources": _rows(folder / "train.parquet", 500, seed=0),
        "eval": {"valid": _rows(folder / "valid.parquet", 50, seed=1)},
        "loss": "causal",
        "epochs": 3,
        "batch": {"max_tokens": 256},
        "ramp": {"of": "accumulate", "stages": {0: 1, 1: 2}},
        "lr": {"schedule": "cosine", "warmup_steps": 4},
    }


def model() -> torch.nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM  # slow, and only the processes that train need it

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, use_cache=False, **sizes))


def device() -> torch.device:
    """This process's GPU, made the current one, which is where a Loader pads unless told otherwise."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device("cuda", torch.cuda.current_device())


def report(steps: int, loss: float) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(f"after {steps} steps, the held-out loss is {loss:.3f} (chance is {np.log(VOCABULARY):.3f})", flush=True)


def _rows(path: Path, count: int, seed: int) -> str:
    random = np.random.default_rng(seed)
    lengths = random.lognormal(2.7, 0.7, count).clip(2, LONGEST).astype(int)
    rows = [
        (random.integers(VOCABULARY) + random.integers(1, 3) * np.arange(length)) % VOCABULARY for length in lengths
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    # Every rank gets here at once. The first whole file wins.
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft, contextlib.suppress(FileExistsError):
        pq.write_table(pa.table({"input_ids": rows}), draft.name)
        os.link(draft.name, path)
    return str(path)
