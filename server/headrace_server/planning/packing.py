"""Packs whole rows into batches of nearly equal size: each row, longest first, joins the emptiest batch."""

import numpy as np

from headrace_server.core.arrays import Array, Ints
from headrace_server.planning.limits import UNLIMITED, Limits
from headrace_server.planning.randomness import ascending

# The search for the fewest batches stops within this share of their number.
COUNT_PRECISION = 200


def pack(lengths: Array, limits: Limits, multiple: int) -> tuple[Ints, Ints]:
    """Packs rows, given longest first, into few batches whose number is a multiple. Returns their order and sizes."""
    widths = limits.widths(lengths).astype(np.int64)
    capacity, most_rows = limits.capacity, limits.max_rows or UNLIMITED
    long_rows = int(np.count_nonzero(2 * widths > capacity))
    fewest = max(-(-int(widths.sum()) // capacity), -(-len(widths) // most_rows), long_rows)
    failed = -(-fewest // multiple) - 1
    groups = failed + 1
    while True:
        batches, fullest = _fill_emptiest(widths, groups * multiple, most_rows)
        if fullest <= capacity:
            break
        # With a batch for each row everything fits, and more would leave whole rounds empty.
        failed, groups = groups, min(max(groups + 1, -(-groups * fullest // capacity)), -(-len(widths) // multiple))
    while groups - failed > max(1, groups // COUNT_PRECISION):
        middle = (failed + groups) // 2
        attempt, fullest = _fill_emptiest(widths, middle * multiple, most_rows)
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
