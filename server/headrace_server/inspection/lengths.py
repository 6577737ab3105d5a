"""What a sample of a source's lengths tells: their spread, the cost of random batches, and the best buckets."""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace_server.core.arrays import Floats, Ints, round_up
from headrace_server.planning.limits import cost_of
from headrace_server.planning.passes import Index
from headrace_server.planning.randomness import permutation

SPAN_ROWS = 64
HISTOGRAM_BINS = 48
RANDOM_ROWS = 2**20
# Bounds are chosen among all widths that occur, or among this many if there are more.
MOST_WIDTHS = 8192


def sample_lengths(index: Index, entries: int, most: int) -> Ints:
    """All of them, or short spans from all over the source."""
    if entries <= most:
        return index.read(np.zeros(1, np.int64), np.array([entries]))[0].astype(np.int64)
    starts = np.linspace(0, entries - SPAN_ROWS, most // SPAN_ROWS).astype(np.int64)
    return index.read(starts, np.full(len(starts), SPAN_ROWS))[0].astype(np.int64)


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


def best_bounds(lengths: Ints, weights: Floats, longest: int, count: int, multiple: int) -> tuple[list[int], Floats]:
    """The bounds at which padded rows cost the least, and the weight that falls in each bucket."""
    own = round_up(lengths.clip(1), multiple)
    widths = np.unique(np.append(own, round_up(max(1, longest), multiple)))
    if len(widths) > MOST_WIDTHS:
        widths = widths[np.linspace(0, len(widths) - 1, MOST_WIDTHS).astype(np.int64)]
    below = np.append(0, np.cumsum(np.bincount(widths.searchsorted(own), weights, len(widths))))
    costs, totals = cost_of(widths.astype(np.float64)).tolist(), below.tolist()
    cheapest, choices = [0.0] + [total * cost for total, cost in zip(totals[1:], costs)], []
    for _ in range(min(count, len(widths)) - 1):
        cheapest, choice = _with_one_more_bucket(cheapest, totals, costs)
        choices.append(choice)
    cuts = [len(widths)]
    for choice in reversed(choices):
        cuts.append(choice[cuts[-1]])
    ends = np.unique([cut for cut in cuts if cut])
    return widths[ends - 1].tolist(), np.diff(below[np.append(0, ends)])


def _with_one_more_bucket(
    cheapest: Sequence[float], totals: Sequence[float], costs: Sequence[float]
) -> tuple[list[float], list[int]]:
    """For the first j widths, the least of cheapest[i] + (totals[j] - totals[i]) * costs[j - 1], and that i.

    Each i is a line in the cost, and costs ascend, so one walk along the lines' lower envelope finds them all.
    """
    best, choice, lines = [0.0], [0], deque[int]()

    def at(line: int, cost: float) -> float:
        return cheapest[line] - totals[line] * cost

    def is_hidden(left: int, middle: int, right: int) -> bool:
        to_right = (cheapest[right] - cheapest[left]) * (totals[middle] - totals[left])
        return to_right <= (cheapest[middle] - cheapest[left]) * (totals[right] - totals[left])

    for line, cost in enumerate(costs):
        if not lines or totals[line] > totals[lines[-1]]:
            while len(lines) > 1 and is_hidden(lines[-2], lines[-1], line):
                lines.pop()
            lines.append(line)
        while len(lines) > 1 and at(lines[1], cost) <= at(lines[0], cost):
            lines.popleft()
        best.append(at(lines[0], cost) + totals[line + 1] * cost)
        choice.append(lines[0])
    return best, choice
