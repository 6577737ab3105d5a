"""Useful compute: the cost of the real rows over the cost paid, beside other samplers, in one epoch.

A row of length L costs L(1 + L/4608). A padded batch costs its rows times the cost of its width, and a packed one
the sum of its rows. A step pays the world size times its costliest rank. Longer rows are skipped. Each peer is given
the best of several settings. Lhotse and transformers are run; the rules of fairseq and multipack are written out here.

    python -m benchmarks.useful_compute [--lengths FILE.json LONGEST MAX_TOKENS]...
"""

import argparse
import bisect
import contextlib
import heapq
import itertools
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.corpus import lengths_of
from headrace.job import Job
from headrace_server.core.arrays import expand_ranges
from headrace_server.core.lru import SizedLruCache
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.dealing import RankSpec
from headrace_server.planning.passes import Shard
from headrace_server.planning.plan import Plan

RANKS = (8, 64)
Batches = list[np.ndarray]  # the lengths in each batch; consecutive batches make a step


def cost(lengths):
    return lengths * (1 + lengths / 4608)


def score(lengths: np.ndarray, batches: Batches, ranks: int, packed: bool = False) -> tuple[float, int]:
    """Useful compute in percent, and the steps taken."""
    assert sum(map(len, batches)) >= len(lengths), "a sampler lost rows"
    costs = [cost(batch).sum() if packed else len(batch) * cost(batch.max(initial=0)) for batch in batches]
    steps = [max(costs[start : start + ranks]) for start in range(0, len(costs), ranks)]
    return 100 * cost(lengths).sum() / (ranks * sum(steps)), len(steps)


class Lengths:
    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths

    def read(self, starts, sizes):
        lengths = self.lengths[expand_ranges(starts, sizes)]
        return lengths, lengths


class Dealt(NamedTuple):
    rows: np.ndarray
    shape: tuple[int, int]
    epoch: int


def dealt(lengths: np.ndarray, ranks: int, **keys) -> list[Dealt]:
    """Headrace's batches for a job with these keys, step by step and rank by rank. A dummy has no rows."""
    job = Job.load({"sources": "rows", "loss": "tokens", **keys})
    shards = [Shard(0, len(lengths), int(lengths.sum()))]
    source = IndexedSource(Lengths(lengths), shards, key="rows", longest=int(lengths.max()))
    plan, by_rank = Plan(job, ranks, {"train": source}, memoize=SizedLruCache(2**30).get), []
    for rank in range(ranks):
        own = plan.deal(0, plan.length, RankSpec(rank, ranks))
        counts = np.where(own.shapes[:, 1], own.shapes[:, 1], 1 if job.batch.layout == "packed" else own.sizes)
        parts = np.split(own.rows[0].entries, own.sizes.cumsum()[:-1])
        rows = [part[:0] if is_dummy else part for part, is_dummy in zip(parts, own.dummies)]
        by_rank.append(map(Dealt, rows, zip(counts, own.slots // counts), plan.steps(0, plan.length)["epoch"]))
    return [batch for step in zip(*by_rank) for batch in step]


def headrace(lengths: np.ndarray, max_tokens: int, ranks: int, layout: str) -> Batches:
    return [lengths[own.rows] for own in dealt(lengths, ranks, batch={"max_tokens": max_tokens, "layout": layout})]


def hugging_face(lengths: np.ndarray, max_tokens: int, ranks: int) -> Iterator[Batches]:
    """Length grouping, with the row count that the longest row allows."""
    import torch
    from transformers.trainer_pt_utils import get_length_grouped_indices

    rows = max_tokens // int(lengths.max())
    for grouped_rows in (rows, rows * ranks):
        order = get_length_grouped_indices(lengths.tolist(), grouped_rows, generator=torch.Generator().manual_seed(0))
        yield np.split(lengths[order], range(rows, len(lengths), rows))


def fairseq(lengths: np.ndarray, max_tokens: int) -> Batches:
    """Sort, cut at the token limit, and shuffle the batches."""
    batches, start, ordered = [], 0, np.sort(lengths)
    for end, length in enumerate(ordered.tolist()):
        if (end + 1 - start) * length > max_tokens:
            batches.append(ordered[start:end])
            start = end
    batches.append(ordered[start:])
    return [batches[at] for at in np.random.default_rng(0).permutation(len(batches))]


def lhotse(lengths: np.ndarray, max_tokens: int, ranks: int) -> Iterator[Batches]:
    """Its sampler draws a step's batches in turn and keeps one, so one sampler shows what every rank gets.

    It is told the world size, so that it draws the batches of a step from one bucket.
    """
    from lhotse import CutSet
    from lhotse.dataset.sampling import DynamicBucketingSampler
    from lhotse.testing.dummies import dummy_cut

    shuffled = np.random.default_rng(0).permutation(lengths).tolist()
    cuts = CutSet([dummy_cut(number, duration=float(length)) for number, length in enumerate(shuffled)])
    for buckets, quadratic in itertools.product((10, 30, 100), (None, 4608)):
        limits = {"max_duration": max_tokens, "quadratic_duration": quadratic, "num_buckets": buckets}
        with warnings.catch_warnings(), contextlib.suppress(StopIteration):
            warnings.simplefilter("ignore")
            sampler = iter(DynamicBucketingSampler(cuts, buffer_size=len(cuts), world_size=ranks, rank=0, **limits))
            batches = []
            while True:
                batches.append(np.array([round(cut.duration) for cut in sampler._next_batch()]))
        yield from (batches, share_last_step(batches, ranks))


def share_last_step(batches: Batches, ranks: int) -> Batches:
    """As Lhotse does when the batches run out in the middle of a step."""
    left = len(batches) % ranks
    return batches[:-left] + np.array_split(np.concatenate(batches[-left:]), ranks) if left else batches


def multipack(lengths: np.ndarray, max_tokens: int, ranks: int) -> Batches:
    """Each step takes the most shuffled rows that fit when each, longest first, joins the emptiest rank."""

    def place(rows: np.ndarray) -> list[tuple[int, int, list[int]]]:
        loads = [(0, rank, []) for rank in range(ranks)]
        for length in sorted(rows.tolist(), reverse=True):
            load, rank, own = loads[0]
            own.append(length)
            heapq.heapreplace(loads, (load + length, rank, own))
        return loads

    batches, rest = [], np.random.default_rng(0).permutation(lengths)
    while len(rest):
        most = int(np.cumsum(rest).searchsorted(ranks * max_tokens, "right"))
        taken = bisect.bisect(range(1, most + 1), False, key=lambda n: max(place(rest[:n]))[0] > max_tokens)
        batches += [np.array(own) for _, _, own in place(rest[:taken])]
        rest = rest[taken:]
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--lengths", nargs=3, action="append", default=[], help="also measure a JSON list of lengths")
    cases = [("dictionary", lengths_of("dictionary"), 1024, 16384), ("manuals", lengths_of("manuals"), 4096, 16384)]
    for file, longest, max_tokens in parser.parse_args().lengths:
        cases.append((Path(file).stem, np.array(json.loads(Path(file).read_text())), int(longest), int(max_tokens)))

    peers = "Hugging Face | fairseq's rule | Lhotse | **Headrace, padded** | multipack's rule | **Headrace, packed**"
    print(f"| useful compute (steps): data, longest row, `max_tokens` | ranks | {peers} |\n{'|---' * 8}|")
    for name, lengths, longest, max_tokens in cases:
        lengths = lengths[lengths <= longest].astype(np.int64)
        for ranks in RANKS:
            scores = [
                max(score(lengths, batches, ranks) for batches in hugging_face(lengths, max_tokens, ranks)),
                score(lengths, fairseq(lengths, max_tokens), ranks),
                max(score(lengths, batches, ranks) for batches in lhotse(lengths, max_tokens, ranks)),
                score(lengths, headrace(lengths, max_tokens, ranks, "padded"), ranks),
                score(lengths, multipack(lengths, max_tokens, ranks), ranks, packed=True),
                score(lengths, headrace(lengths, max_tokens, ranks, "packed"), ranks, packed=True),
            ]
            cells = " | ".join(f"{useful:.1f}% ({steps})" for useful, steps in scores)
            print(f"| {name}, {longest:,}, {max_tokens:,} | {ranks} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
