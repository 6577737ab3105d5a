"""Packs whole rows into batches of nearly equal size: each row, longest first, joins the emptiest batch."""

import functools
from collections.abc import Callable

import numpy as np

from headrace_server.core.arrays import Array, Ints
from headrace_server.planning.limits import ATTENTION_PARITY, UNLIMITED, Limits, cost_of
from headrace_server.planning.randomness import ascending

# The search for the fewest batches stops within this share of their number.
COUNT_PRECISION, COST_PRECISION = 200, 32
# In tokens' worth. It leaves room in 64 bits for a batch's number beside its load.
LARGEST_COST = 2**32


def pack(lengths: Array, limits: Limits, multiple: int) -> tuple[Ints, Ints]:
    """Packs rows, given longest first, into few batches whose number is a multiple. Returns their order and sizes."""
    widths = limits.widths(lengths).astype(np.int64)
    fill = functools.partial(_fill_emptiest, widths, most_rows=limits.max_rows or UNLIMITED)
    return _fewest_batches(fill, widths, limits, multiple, COUNT_PRECISION)


def pack_by_cost(lengths: Array, limits: Limits, multiple: int) -> tuple[Ints, Ints]:
    """The same, but each row joins the cheapest batch, so that all of them cost alike."""
    widths = limits.widths(lengths).astype(np.int64)
    costs = np.minimum(cost_of(widths) // ATTENTION_PARITY, LARGEST_COST)
    most = max(limits.max_cost // ATTENTION_PARITY, int(costs.max()))

    def fill(count: int) -> tuple[Ints, int]:
        batches, costliest = _fill_emptiest(costs, count, limits.max_rows or UNLIMITED)
        fullest = int(np.bincount(batches, widths).max())
        return batches, max(fullest, -(-costliest * limits.capacity // most)) if limits.max_cost else fullest

    return _fewest_batches(fill, widths, limits, multiple, COST_PRECISION)


def _fewest_batches(
    fill: Callable[[int], tuple[Ints, int]], widths: Ints, limits: Limits, multiple: int, precision: int
) -> tuple[Ints, Ints]:
    """`fill` gives each row's batch among so many, and how full the fullest is."""
    capacity, most_rows = limits.capacity, limits.max_rows or UNLIMITED
    long_rows = int(np.count_nonzero(2 * widths > capacity))
    fewest = max(-(-int(widths.sum()) // capacity), -(-len(widths) // most_rows), long_rows)
    failed = -(-fewest // multiple) - 1
    groups = failed + 1
    while True:
        batches, fullest = fill(groups * multiple)
        if fullest <= capacity:
            break
        # With a batch for each row everything fits, and more would leave whole rounds empty.
        failed, groups = groups, min(max(groups + 1, -(-groups * fullest // capacity)), -(-len(widths) // multiple))
    while groups - failed > max(1, groups // precision):
        middle = (failed + groups) // 2
        attempt, fullest = fill(middle * multiple)
        if fullest <= capacity:
            batches, groups = attempt, middle
        else:
            failed = middle
    return ascending(batches, None), np.bincount(batches, minlength=groups * multiple)


def _fill_emptiest(widths: Ints, count: int, most_rows: int) -> tuple[Ints, int]:
    """Each row's batch, and the tokens of the fullest batch.

    It gives the result of placing one row at a time, but places a wave of rows at once: the k-th emptiest batch takes
    the k-th row for as long as no batch that took a row in this wave would have been emptier.
    """
    if count == 1:
        return np.zeros(len(widths), np.int64), int(widths.sum())
    bits = count.bit_length()
    mask = (1 << bits) - 1
    steps = widths << bits
    loads = np.arange(count)  # tokens in the high bits and the batch in the low ones, so one sort orders both
    rows = np.zeros(count, np.int64)
    batches = np.empty(len(widths), np.int64)
    placed = fullest = 0
    while placed < len(widths):
        loads.sort(kind="stable")  # merges, which is quick on loads that are nearly in order
        wave = min(len(loads), len(widths) - placed)
        after = loads[:wave] + steps[placed : placed + wave]
        overtaken = loads[1:wave] > np.minimum.accumulate(after[:-1])
        if wave > 1 and overtaken[-1]:
            wave = int(overtaken.argmax()) + 1
        chosen = batches[placed : placed + wave] = loads[:wave] & mask
        loads[:wave] = after[:wave]
        placed += wave
        if most_rows < UNLIMITED:
            rows[chosen] += 1
            fullest = max(fullest, int(after[:wave].max()))
            loads = loads[rows[loads & mask] < most_rows]
    return batches, max(fullest, int(loads.max(initial=0))) >> bits
