"""Trains one small Llama for an epoch of dictionary entries, batched in four ways, on one CPU core.

Every method sees the same rows in as many steps, to within the rounding of a row count, from the same first weights
and with the same schedule. The time includes opening the loader, which for Headrace means preparing the file.
Waiting is all the time spent getting the next step, padding included.

Headrace runs twice. With one batch a step, all the rows of an update are of like length. With four smaller ones, an
update sees four lengths.
"""

import argparse
import bisect
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, RandomSampler
from transformers import LlamaConfig, LlamaForCausalLM, get_cosine_schedule_with_warmup
from transformers.trainer_pt_utils import LengthGroupedSampler

import headrace
from benchmarks.corpus import corpus

LONGEST, STEP_TOKENS, HELD_OUT_ROWS = 256, 2048, 1500
# GPT-2's commonest tokens in the corpus, and 0 for all others. With the whole vocabulary, the output layer would be
# nearly all of a model this small.
VOCABULARY = 1024
RATE, WARM_UP = 5e-3, 0.1
METHODS = {
    "random": "random batches",
    "grouped": "Hugging Face length grouping",
    "single": "Headrace, 1 batch a step",
    "mixed": "Headrace, 4 batches a step",
}

Inputs = dict[str, torch.Tensor]


class Result(NamedTuple):
    steps: int
    real_share: float
    wall_seconds: float
    cpu_seconds: float
    wait_share: float
    loss: float


def sample(names: Iterable[str], count: int) -> dict[str, list[np.ndarray]]:
    """Random rows of each corpus, in one vocabulary."""
    columns = {name: pq.read_table(corpus(name), columns=["input_ids"])["input_ids"].combine_chunks() for name in names}
    counts = np.bincount(np.concatenate([column.values.to_numpy() for column in columns.values()]))
    renamed, found = np.zeros(len(counts), np.int64), {}
    renamed[np.argsort(-counts, kind="stable")[: VOCABULARY - 1]] = np.arange(1, VOCABULARY)
    for name, column in columns.items():
        values, offsets = column.values.to_numpy(), column.offsets.to_numpy()
        fitting = np.flatnonzero((np.diff(offsets) > 1) & (np.diff(offsets) <= LONGEST))
        chosen = np.random.default_rng(0).permutation(fitting)[:count]
        found[name] = [renamed[values[offsets[row] : offsets[row + 1]]] for row in chosen]
    return found


def collate(rows: list[torch.Tensor]) -> Inputs:
    labels = pad_sequence(rows, batch_first=True, padding_value=-100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


def peer_steps(method: str, rows: list[np.ndarray], steps: int, seed: int) -> Iterator[list[tuple[Inputs, float]]]:
    size, generator = round(len(rows) / steps), torch.Generator().manual_seed(seed)
    if method == "random":
        sampler = RandomSampler(rows, generator=generator)
    else:
        sampler = LengthGroupedSampler(size, lengths=[len(row) for row in rows], generator=generator)
    for batch in DataLoader(list(map(torch.from_numpy, rows)), size, sampler=sampler, collate_fn=collate):
        yield [(batch, 1.0)]


def headrace_steps(job: dict) -> Iterator[list[tuple[Inputs, float]]]:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["HEADRACE_CACHE"] = cache
        with headrace.Loader(job, device="cpu") as loader:
            for step in loader:
                yield [(batch, batch.weight) for batch in step]
        print(f"  loader.stats.wait_share is {loader.stats.wait_share:.3%}", file=sys.stderr)


def length_of(job: dict) -> int:
    with headrace.Loader(job) as loader:
        return len(loader)


def accumulating(job: dict, batches: int, steps: int) -> dict:
    """The job with the smallest batches that need no more steps. A plain share of the limit would need more."""
    limits = range(STEP_TOKENS // batches, STEP_TOKENS)
    jobs = [job | {"accumulate": batches, "batch": {"max_tokens": limit}} for limit in limits]
    return jobs[bisect.bisect_left(jobs, True, key=lambda each: length_of(each) <= steps)]


def learner(seed: int, steps: int, heads: int = 3) -> tuple[LlamaForCausalLM, Callable[[], None]]:
    """A model, and the function that makes an update from its gradients."""
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32 * heads, "intermediate_size": 256 * heads // 3, "num_attention_heads": heads}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, use_cache=False, **sizes))
    optimizer = headrace.optim.adamw(model, RATE, weight_decay=0.01, betas=(0.9, 0.95))
    schedule = get_cosine_schedule_with_warmup(optimizer, int(WARM_UP * steps), steps)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()

    return model, update


def train(batches: Iterable[list[tuple[Inputs, float]]], steps: int, held_out: list[np.ndarray], seed: int) -> Result:
    model, update = learner(seed, steps)
    done = tokens = slots = waited = 0
    cpu_start = time.process_time()
    start = asked = time.perf_counter()
    for step in batches:
        waited += time.perf_counter() - asked
        for batch, weight in step:
            (model(**batch).loss * weight).backward()
            tokens, slots = tokens + int(batch["attention_mask"].sum()), slots + batch["input_ids"].numel()
        update()
        done += 1
        asked = time.perf_counter()
    wall, cpu = time.perf_counter() - start, time.process_time() - cpu_start
    return Result(done, tokens / slots, wall, cpu, waited / wall, held_out_loss(model, held_out))


@torch.no_grad()
def held_out_loss(model: LlamaForCausalLM, rows: list[np.ndarray]) -> float:
    model.eval()
    rows, total = sorted(map(torch.from_numpy, rows), key=len), 0.0
    for group in (rows[start : start + 32] for start in range(0, len(rows), 32)):
        total += model(**collate(group)).loss.item() * sum(len(row) - 1 for row in group)
    return total / sum(len(row) - 1 for row in rows)


def show(results: dict[str, list[Result]]) -> None:
    print("| method | steps | real slots | wall s | CPU s | time against random | waiting | held-out loss | by seed |")
    print("|---|---|---|---|---|---|---|---|---|")
    means = {method: Result(*np.mean(runs, axis=0)) for method, runs in results.items()}
    for method, mean in means.items():
        share = f"{mean.wall_seconds / means['random'].wall_seconds:.2f}" if "random" in means else ""
        print(
            f"| {METHODS[method]} | {mean.steps:.0f} | {mean.real_share:.1%} "
            f"| {mean.wall_seconds:.1f} | {mean.cpu_seconds:.1f} "
            f"| {share} | {mean.wait_share:.2%} | {mean.loss:.3f} "
            f"| {', '.join(f'{run.loss:.3f}' for run in results[method])} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=9_000, help="to train on")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.pop("HEADRACE_SERVER", None)
    everything = sample(["dictionary"], HELD_OUT_ROWS + options.rows)["dictionary"]
    held_out, rows = everything[:HELD_OUT_ROWS], everything[HELD_OUT_ROWS:]
    results: dict[str, list[Result]] = {method: [] for method in options.methods}
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(pa.table({"input_ids": rows}), path := Path(folder, "train.parquet"))
        for seed in range(options.seeds):
            job = {"sources": path, "seed": seed, "loss": "causal", "batch": {"max_tokens": STEP_TOKENS}}
            os.environ["HEADRACE_CACHE"] = str(Path(folder, "cache"))
            steps = length_of(job)
            jobs = {"single": job, "mixed": accumulating(job, 4, steps)}
            lengths = {method: length_of(each) for method, each in jobs.items()}
            for method, runs in results.items():
                if method in jobs:
                    runs.append(train(headrace_steps(jobs[method]), lengths[method], held_out, seed))
                else:
                    own = -(-len(rows) // round(len(rows) / steps))
                    runs.append(train(peer_steps(method, rows, steps, seed), own, held_out, seed))
                print(f"seed {seed}, {method}: {runs[-1].wall_seconds:.1f} s, {runs[-1].loss:.4f}", file=sys.stderr)
    show(results)


if __name__ == "__main__":
    main()
