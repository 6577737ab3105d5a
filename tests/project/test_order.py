"""Pins what each rank is handed, from Parquet files through a Loader.

Commit be641c2 gave the digests in order.json. If one differs, a run that an earlier release saved would resume on other
rows or weights. Do not update them: undo the change, or give the order a new version and keep this one.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headrace

RANKS = 3
WINDOW_ROWS = 2**18
WORLDS = RANKS, 2, 1
# These are also read by more ranks than were planned for.
WITH_MORE_RANKS = "tokens", "rows", "packed", "buckets", "together", "weighted rows"
# These are also read by two ranks that each feed two devices, which padded batches under `max_tokens` do not allow.
WITH_INFEED = "rows", "packed", "buckets"
# The rows, the longest row and the seed of each file.
FILES = {
    "a": (150, 200, 0),
    "b": (70, 60, 1),
    "tiny": (2, 20, 2),
    "other": (80, 100, 3),
    "large": (2 * WINDOW_ROWS + 1000, 8, 4),
}

COMMON = {"seed": 7, "ranks": RANKS, "loss": "causal", "epochs": 2, "batch": {"max_tokens": 512}}
THREE, TWO = {"a": {}, "b": {}, "tiny": {}}, {"a": {}, "b": {}}
BUCKETS = [{"length": 16, "rows": 8}, {"length": 64, "rows": 4}, {"length": 200, "rows": 2}]
WEIGHTS = {"a": {"weight": {0: 3, 8: 1}}, "b": {"weight": 2}, "tiny": {"weight": 0.5}}
BY_STEPS = {"epochs": None, "steps": 20}
JOBS = {
    "tokens": {"lr": {"schedule": "cosine", "warmup_steps": 3}},
    "multiples": {"batch": {"max_tokens": 1024, "max_rows": 24, "rows_multiple": 4, "pad_multiple": 8}},
    "rows": {"batch": {"max_rows": 8}, "accumulate": 2, "lr": {"schedule": "linear", "warmup_ratio": 0.2}},
    "pooled rows": {"batch": {"max_rows": 8, "pool": 5}, "lr": {"schedule": "inverse_sqrt", "warmup_steps": 4}},
    "pooled tokens": {"batch": {"max_tokens": 512, "pool": 5}, "lr": {"schedule": "polynomial", "power": 2}},
    "unsorted": {"batch": {"max_tokens": 512, "pool": 0}, "lr": {"schedule": "cosine_with_restarts", "cycles": 2}},
    "unshuffled": {"shuffle": False, "mix": "sequential"},
    "packed": {"batch": {"max_tokens": 512, "layout": "packed"}},
    "buckets": {"batch": {"buckets": BUCKETS}},
    "dropped rows": {"batch": {"max_rows": 8, "drop_remainder": True}, "sources": TWO},
    "dropped tokens": {"batch": {"max_tokens": 512, "drop_remainder": True}, "sources": TWO},
    "dropped buckets": {"batch": {"buckets": BUCKETS, "drop_remainder": True}, "sources": TWO},
    "curriculum": {"curriculum": 1},
    "long curriculum": {"curriculum": 1, "epochs": 1, "batch": {"max_rows": 1}, "sources": {"a": {}}},
    "ramp": {"batch": {}, "ramp": {"start": 4, "end": 9, "period": 1}, "sources": THREE | {"a": {"rounds": 15}}},
    "ramp of tokens": {
        "batch": {},
        "epochs": 3,
        "ramp": {"of": "max_tokens", "kind": "exponential", "start": 400, "end": 2000, "gamma": 2, "period": 2},
        "lr": {"scale": "sqrt"},
    },
    "ramp of rounds": {
        "ramp": {"of": "accumulate", "unit": "steps", "stages": {0: 1, 5: 3}},
        "lr": {"scale": "linear"},
        "normalize": "mean",
    },
    "sequential": {"mix": "sequential"},
    "together": {"mix": "together", "epochs": 3, "sources": THREE | {"b": {"loss": "rows", "loss_weight": 0.5}}},
    "fillup": {"mix": {"fillup": True}, "epochs": 1},
    "rotate": {"epochs": 3, "sources": THREE | {"a": {"path": ["a.parquet", "other.parquet"], "rotate": True}}},
    "cut rows": {"sources": {"a": {"max_length": 64, "too_long": "split"}, "b": {"chunk": 48}}},
    "weighted": BY_STEPS | {"mix": {"mode": "weighted", "temperature": 2}, "sources": WEIGHTS},
    "weighted rows": BY_STEPS | {"mix": {"mode": "weighted", "unit": "rows"}, "batch": {"max_rows": 4}},
    "weighted batches": {
        "epochs": None,
        "tokens": 15_000,
        "mix": {"mode": "weighted", "unit": "batches"},
        "sources": TWO,
    },
    "evaluation": {"epochs": 1, "eval": {"held": {"path": "other.parquet"}}},
    "windows": {"epochs": 1, "batch": {"max_tokens": 16_384}, "sources": {"large": {}}},
}


def write_files(folder):
    """Lengths with a long tail, from a stream that NumPy promises to keep."""
    for name, (rows, longest, seed) in FILES.items():
        bits = np.random.PCG64(seed).random_raw(2 * rows).reshape(2, rows) % np.uint64(longest - 1)
        lengths = 2 + bits[0] * bits[1] // np.uint64(longest)
        offsets = np.append(0, np.cumsum(lengths.astype(np.int64))).astype(np.int32)
        ids = pa.ListArray.from_arrays(offsets, np.ones(offsets[-1], np.int32))
        pq.write_table(pa.table({"input_ids": ids}), folder / f"{name}.parquet")


def job_named(name):
    job = COMMON | {"sources": THREE} | JOBS[name]
    return job | {"sources": {source: {"path": f"{source}.parquet"} | own for source, own in job["sources"].items()}}


def described(step):
    """Floats have 12 digits, as the last ones of a cosine depend on the machine."""
    batches = [
        [
            batch.source,
            hashlib.sha256(np.append(batch.row_ids, batch.offsets).astype("<i8").tobytes()).hexdigest(),
            list(batch["input_ids"].shape),
            batch.is_dummy,
            batch.targets,
            f"{batch.weight:.12g}",
        ]
        for batch in step
    ]
    return [step.index, step.epoch, f"{step.lr_factor:.12g}", step.rows, step.tokens, step.targets, batches]


def digest_of(job, world_size, infeed=1):
    ranks = []
    for rank in range(world_size):
        with headrace.Loader(job, rank=rank, world_size=world_size, infeed=infeed) as loader:
            splits = [loader, *map(loader.eval, loader.job.eval)]
            ranks.append([[described(step) for step in steps] for steps in splits])
    return hashlib.sha256(json.dumps(ranks).encode()).hexdigest()[:16]


def digests_of(name):
    job = headrace.Job.load(job_named(name))
    worlds = (*WORLDS, RANKS + 1) if name in WITH_MORE_RANKS else WORLDS
    digests = {f"world of {world_size}": digest_of(job, world_size) for world_size in worlds}
    return digests | ({"infeed": digest_of(job, 2, infeed=2)} if name in WITH_INFEED else {})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    write_files(folder := tmp_path_factory.mktemp("order"))
    return folder


@pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_each_rank_gets_the_batches_it_always_has(name, data, monkeypatch):
    monkeypatch.chdir(data)
    assert digests_of(name) == json.loads(Path(__file__).with_name("order.json").read_text())[name]
