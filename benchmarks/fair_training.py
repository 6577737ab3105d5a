"""Trains a small Llama as 8 ranks would with no accumulation: with `stratify`, without it, and on random batches.

One core runs each rank's batch in turn. A step's time is the CPU time of its slowest rank, plus that of the update.
Random batches are the very rows that `stratify` served under that seed, shuffled and dealt evenly into as many steps.
All methods start from the same weights. The mixture has equal shares of tokens, and its loss is the mean of the two.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import headrace
from benchmarks.training import HELD_OUT_ROWS, Inputs, collate, held_out_loss, learner, sample

RANKS, MAX_TOKENS, HEADS = 8, 1024, 2
DATA = {"dictionary": ["dictionary"], "mixture": ["dictionary", "manuals"]}
METHODS = {"random": "random batches", "stratified": "`stratify: true`", "grouped": "Headrace without it"}

Steps = list[list[tuple[Inputs, float]]]  # each rank's batch, and its share of the step's loss


class Result(NamedTuple):
    steps: int
    seconds: float  # as the ranks would take together
    cpu_seconds: float  # of all ranks
    swing: float  # the standard deviation of the training loss from one step to the next, in the second half
    loss: float


def served(job: dict) -> Steps:
    by_rank = []
    for rank in range(RANKS):
        with headrace.Loader(job, rank=rank, world_size=RANKS, device="cpu") as loader:
            by_rank.append([(batch, batch.weight / RANKS) for (batch,) in loader])
    return [list(step) for step in zip(*by_rank)]


def shuffled(steps: Steps, seed: int) -> Steps:
    batches = [batch for step in steps for batch, weight in step if weight]
    rows = [ids[mask.bool()] for batch in batches for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]
    dealt = []
    for step in np.array_split(np.random.default_rng(seed).permutation(len(rows)), len(steps)):
        parts = [[rows[row] for row in own] for own in np.array_split(step, RANKS)]
        targets = np.array([sum(len(row) - 1 for row in own) for own in parts])
        dealt.append(list(zip(map(collate, parts), targets / targets.sum())))
    return dealt


def train(steps: Steps, held_out: list[list[np.ndarray]], seed: int) -> Result:
    model, update = learner(seed, len(steps), HEADS)
    times, losses = np.zeros((len(steps), RANKS + 1)), np.zeros(len(steps))
    for number, step in enumerate(steps):
        marks = [time.thread_time()]
        for batch, weight in step:
            (loss := model(**batch).loss * weight).backward()
            losses[number] += loss.item()
            marks.append(time.thread_time())
        update()
        times[number] = np.diff([*marks, time.thread_time()])
    seconds, swing = times[:, :-1].max(axis=1).sum() + times[:, -1].sum(), np.diff(losses[len(steps) // 2 :]).std()
    return Result(len(steps), seconds, times.sum(), swing, np.mean([held_out_loss(model, own) for own in held_out]))


def measure(names: list[str], folder: Path, options: argparse.Namespace) -> dict[str, list[Result]]:
    rows = sample(names, HELD_OUT_ROWS + options.rows)
    held_out = [own[:HELD_OUT_ROWS] for own in rows.values()]
    for name, own in rows.items():
        pq.write_table(pa.table({"input_ids": own[HELD_OUT_ROWS:]}), folder / f"{name}.parquet")
    job = {"sources": {name: folder / f"{name}.parquet" for name in names}, "loss": "causal"}
    job["batch"] = {"max_tokens": MAX_TOKENS}
    if len(names) > 1:
        job |= {"mix": "weighted", "tokens": sum(map(len, rows[names[0]][HELD_OUT_ROWS:]))}
    results: dict[str, list[Result]] = {method: [] for method in options.methods}
    for seed in range(options.seeds):
        steps = {"stratified": served(job | {"seed": seed, "stratify": True}), "grouped": served(job | {"seed": seed})}
        steps["random"] = shuffled(steps["stratified"], seed)
        for method, runs in results.items():
            runs.append(train(steps[method], held_out, seed))
            print(f"{names}, seed {seed}, {method}: {runs[-1]}", file=sys.stderr, flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=10_000, help="to train on; the mixture gets as many tokens")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--data", nargs="+", choices=DATA, default=list(DATA))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    options = parser.parse_args()
    torch.set_num_threads(1)
    os.environ.pop("HEADRACE_SERVER", None)
    print("| data | batches | steps | time, s | against random | CPU s | swing | held-out loss | its range | by seed |")
    print("|---" * 10 + "|")
    for data in options.data:
        with tempfile.TemporaryDirectory() as folder:
            os.environ["HEADRACE_CACHE"] = str(Path(folder, "cache"))
            results = measure(DATA[data], Path(folder), options)
        means = {method: Result(*np.mean(runs, axis=0)) for method, runs in results.items()}
        for method, mean in means.items():
            losses = [run.loss for run in results[method]]
            share = f"{mean.seconds / means['random'].seconds:.2f}" if "random" in means else ""
            print(
                f"| {data} | {METHODS[method]} | {mean.steps:.0f} | {mean.seconds:.1f} | {share} "
                f"| {mean.cpu_seconds:.1f} | {mean.swing:.3f} | {mean.loss:.3f} "
                f"| {min(losses):.3f} to {max(losses):.3f} | {', '.join(f'{loss:.3f}' for loss in losses)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
