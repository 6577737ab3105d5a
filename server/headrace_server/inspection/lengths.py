"""What a sample of a source's lengths tells: their spread, and the cost of random batches."""

from typing import Any

import numpy as np

from headrace_server.core.arrays import Ints
from headrace_server.planning.limits import cost_of
from headrace_server.planning.randomness import permutation

HISTOGRAM_BINS = 48
RANDOM_ROWS = 2**20


def length_edges(shortest: int, longest: int) -> Ints:
    """Bins that grow by a constant factor, as lengths have a long tail. Each includes its lower edge."""
    return np.unique(np.geomspace(max(1, shortest), longest + 1, HISTOGRAM_BINS + 1).round().astype(np.int64))


def spread_of(lengths: Ints, edges: Ints) -> dict[str, Any]:
    median, high = np.percentile(lengths, [50, 99], method="lower").tolist()
    counts = np.histogram(lengths.clip(edges[0], edges[-1] - 1), edges)[0]
    return {"sampled": len(lengths), "median": median, "p99": high, "shares": (counts / len(lengths)).round(5).tolist()}


def random_useful_compute(lengths: Ints, rows: int, ranks: int, budget: int = RANDOM_ROWS) -> float:
    """Of shuffled batches of `rows` rows, each padded to its longest, when a round pays for its costliest batch."""
    # Every rank then pays for the longest row of the whole round.
    round_rows = min(rows * ranks, len(lengths))
    shuffles = range(min(16, max(1, budget // len(lengths))))
    shuffled = np.concatenate([lengths[permutation(("random batches", number), len(lengths))] for number in shuffles])
    rounds = shuffled[: len(shuffled) // round_rows * round_rows].reshape(-1, round_rows).astype(np.float64)
    return float(cost_of(rounds).sum() / (round_rows * cost_of(rounds.max(axis=1).clip(1)).sum()))
