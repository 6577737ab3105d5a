"""Cuts one source's rows in a step again, for a world size other than the one planned for."""

import dataclasses

import numpy as np

from headrace_server.core.arrays import Ints, expand_ranges, round_up
from headrace_server.planning.cutting import cut_greedily, share_out
from headrace_server.planning.limits import Limits
from headrace_server.planning.passes import Entries
from headrace_server.planning.rounds import Rounds, cut_sorted


def redeal(planned: list[tuple[Rounds, int]], devices: int, infeed: int, sort: bool) -> tuple[Rounds, Ints]:
    """`planned` names each round by its window and its position there. Also gives which of them each row was in."""
    (rounds, order), window = _recut(planned, devices, infeed, sort), planned[0][0].rows
    origins = np.repeat(np.arange(len(planned)), [own.sizes[own.grid[at]].sum() for own, at in planned])[order]
    if rounds.rows.targets.any() or not window.targets.any():
        return rounds, origins
    # A dummy needs targets, so a row that has some comes along, outside every batch.
    spare = window.at(np.lexsort((window.lengths, window.targets == 0))[:1])
    return dataclasses.replace(rounds, rows=Entries.joined([rounds.rows, spare])), np.append(origins, 0)


def _recut(planned: list[tuple[Rounds, int]], devices: int, infeed: int, sort: bool) -> tuple[Rounds, Ints | slice]:
    members = [(rounds, rounds.grid[position]) for rounds, position in planned]
    rows = Entries.joined(
        [rounds.rows.at(expand_ranges(rounds.starts[at], rounds.sizes[at])) for rounds, at in members]
    )
    sizes = np.concatenate([rounds.sizes[at] for rounds, at in members])
    limits, filled = planned[0][0].limits, sizes > 0
    if limits.buckets:
        buckets = np.concatenate([rounds.buckets[at] for rounds, at in members if rounds.buckets is not None])
        return _deal_whole(rows, sizes[filled], buckets[filled], limits, devices, infeed), slice(None)
    if sort:
        order, recut, _ = cut_sorted(rows.lengths, limits, devices, None)
    else:
        order, recut = np.arange(len(rows.lengths)), cut_greedily(rows.lengths, limits)
    # Cutting is greedy, so on rare rows it needs more rounds than the planned batches would.
    if round_up(len(recut), devices) <= round_up(int(filled.sum()), devices):
        rows, sizes = rows.at(order), recut
    else:
        order, sizes = np.arange(len(order)), sizes[filled]
    if devices > 1 and not (limits.packed and len(sizes) % devices == 0 and sort):
        sizes = share_out(rows.lengths, limits, round_up(len(sizes), devices), sizes)
    return Rounds.of(rows, sizes, np.arange(len(sizes)).reshape(-1, devices), limits), order


def _deal_whole(rows: Entries, sizes: Ints, buckets: Ints, limits: Limits, devices: int, infeed: int) -> Rounds:
    """Fixed shapes, widest first. Empty batches fill the last round, and keep each infeed to one shape."""
    order: list[int] = []
    empty: list[int] = []

    def fill_to(multiple: int, bucket: int) -> None:
        missing = -len(order) % multiple
        order.extend(range(len(sizes) + len(empty), len(sizes) + len(empty) + missing))
        empty.extend([bucket] * missing)

    for bucket in np.unique(buckets)[::-1].tolist():
        order += np.flatnonzero(buckets == bucket).tolist()
        fill_to(infeed, bucket)
    fill_to(devices, int(buckets.min()))
    extra = np.array(empty, np.int64)
    grid = np.array(order).reshape(-1, devices)
    return Rounds.of(rows, np.concatenate([sizes, extra * 0]), grid, limits, np.concatenate([buckets, extra]))
