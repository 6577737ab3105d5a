"""What `stratify` and `shapes` do to one epoch's steps, at 16,384 slots a batch. Every figure is from dealt batches.

Each line gives the mean over the seeds, and the worst of them in brackets.
"""

import argparse

import numpy as np

from benchmarks.corpus import lengths_of
from benchmarks.useful_compute import cost, dealt, score

MAX_TOKENS, SHAPES = 16_384, 16
LONGEST = {"dictionary": 1024, "manuals": 4096}


def between_steps(steps: list[np.ndarray]) -> float:
    """The share of the variance of log length, weighted by tokens, that lies between steps."""
    means = [np.average(np.log(own), weights=own) for own in steps]
    rows = np.concatenate(steps)
    return np.cov(means, aweights=list(map(np.sum, steps)), ddof=0) / np.cov(np.log(rows), aweights=rows, ddof=0)


def figures(lengths: np.ndarray, ranks: int, seed: int, stratify: bool, **batch) -> list[float]:
    batches = dealt(lengths, ranks, seed=seed, stratify=stratify, batch={"max_tokens": MAX_TOKENS, **batch})
    rows, shapes = [lengths[own.rows] for own in batches], np.array([own.shape for own in batches])
    useful, steps = score(lengths, rows, ranks, packed=batch.get("layout") == "packed")
    if "shapes" in batch:
        useful = (
            100 * cost(lengths).sum() / (ranks * (shapes[:, 0] * cost(shapes[:, 1])).reshape(-1, ranks).max(1).sum())
        )
    share = between_steps([np.concatenate(rows[at : at + ranks]) for at in range(0, len(rows), ranks)])
    return [steps, share, useful, 100 * lengths.sum() / shapes.prod(axis=1).sum(), len(np.unique(shapes, axis=0))]


def kept_members(lengths: np.ndarray, max_tokens: int, ranks: int, seed: int, stratify: bool) -> float:
    """The share of the second epoch's batches that the first had too."""
    batches = dealt(lengths, ranks, seed=seed, stratify=stratify, epochs=2, batch={"max_tokens": max_tokens})
    first, second = ([frozenset(own.rows.tolist()) for own in batches if own.epoch == epoch] for epoch in (0, 1))
    return 100 * len(set(first) & set(second)) / len(second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    cases = [(ranks, stratify, {}) for ranks in (8, 64) for stratify in (False, True)]
    cases += [(8, True, {"layout": "packed"})]
    cases += [(ranks, stratify, {"shapes": SHAPES}) for ranks, stratify in ((1, False), (8, False), (8, True))]
    print("| data | ranks | keys | steps | variance between steps | useful compute | real slots | shapes |")
    print("|---" * 8 + "|")
    for name, longest in LONGEST.items():
        lengths = (own := lengths_of(name).astype(np.int64))[own <= longest]
        for ranks, stratify, batch in cases:
            found = np.array([figures(lengths, ranks, seed, stratify, **batch) for seed in seeds])
            (steps, share, useful, real, shapes), low, high = found.mean(axis=0), found.min(axis=0), found.max(axis=0)
            keys = ", ".join(["`stratify`"] * stratify + [f"`{key}: {value}`" for key, value in batch.items()])
            print(
                f"| {name} | {ranks} | {keys} | {steps:.0f} | {share:.3f} ({high[1]:.3f}) "
                f"| {useful:.1f} ({low[2]:.1f}) | {real:.1f} ({low[3]:.1f}) | {shapes:.0f} |",
                flush=True,
            )
    print("\n| rows, all of different lengths | `max_tokens` | ranks | same members, % | with `stratify` |")
    print("|---" * 5 + "|")
    # Utterances of 2 to 20 seconds, in frames at 100 a second, and in samples at 16 kHz.
    for count, unit, seconds in (1500, 100, 200), (1500, 100, 60), (20_000, 16_000, 200):
        lengths = 2 * unit + np.random.default_rng(0).permutation(18 * unit)[:count]
        for ranks in 1, 8:
            cells = [
                [kept_members(lengths, seconds * unit, ranks, seed, key) for seed in seeds] for key in (False, True)
            ]
            shown = " | ".join(f"{np.mean(own):.1f} ({max(own):.1f})" for own in cells)
            print(
                f"| {count:,} of {2 * unit:,} to {20 * unit:,} | {seconds * unit:,} | {ranks} | {shown} |", flush=True
            )


if __name__ == "__main__":
    main()
