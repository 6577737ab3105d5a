"""Finds the steps that serve a row, by cutting only the windows that can hold it."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Ints
from headrace_server.planning.buckets import bucket_of
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.passes import Entries, Pass
from headrace_server.planning.schedule import Schedule


class Search(NamedTuple):
    source: int
    entries: Entries  # ascending ones, such as the pieces of a row
    steps: range
    limit: int  # the search ends with the step in which it has found this many
    is_late: Callable[[], bool]  # or when this says so, as each pass costs the cutting of a window
    part_rounds: int  # looked through at a time, which bounds its memory


class Serving(NamedTuple):
    step: int
    batch: int
    rank: int
    entry: int


def find_servings(schedule: Schedule, search: Search) -> tuple[list[Serving], int]:
    """Also gives the step before which the list is whole."""
    first, stop, catalog, found = search.steps.start, search.steps.stop, schedule.catalog, list[Serving]()
    places: dict[int, dict[int, list[tuple[int, int]]]] = {}  # by pass
    for references, steps in schedule.through(stop).in_parts(first, stop, search.part_rounds):
        numbers, firsts = np.unique(references["pass"], return_index=True)
        for at, number in sorted(zip(firsts.tolist(), numbers.tolist())):
            if catalog.passes[number].source != search.source or number in places:
                continue
            if search.is_late() and steps[at] > first:
                stop = int(steps[at])
                break
            places[number] = _places_in_pass(catalog, number, search.entries)
        wanted = [number << 32 | own for number in numbers.tolist() for own in places.get(number, ())]
        keys = references["pass"].astype(np.int64) << 32 | references["round"]
        for at in np.flatnonzero(np.isin(keys, wanted) & ~references["dummy"]).tolist():
            number, own, step = int(references["pass"][at]), int(references["round"][at]), int(steps[at])
            if step >= stop or (len(found) >= search.limit and step > found[-1].step):
                return found, min(step, stop)
            batch, part = divmod(at - int(steps.searchsorted(step)), schedule.phase_at(step).catalog.parts)
            found += [Serving(step, batch, part + rank, entry) for rank, entry in places[number][own]]
        if stop <= steps[-1]:
            break
    return found, stop


def find_skipped(schedule: Schedule, search: Search) -> list[int]:
    """The steps of the changes whose `skip` passed over some of the entries."""
    catalog, found = schedule.catalog, []
    for phase in schedule.phases:
        references = phase.skipped[~phase.skipped["dummy"]]
        for number in np.unique(references["pass"]).tolist():
            if catalog.passes[number].source == search.source:
                rounds = list(_places_in_pass(catalog, number, search.entries))
                found += [phase.start] * bool(np.isin(references["round"][references["pass"] == number], rounds).any())
    return sorted(set(found))


def _places_in_pass(catalog: PassCatalog, number: int, entries: Entries) -> dict[int, list[tuple[int, int]]]:
    """For each round that holds some of these entries, the rank and the entry of each."""
    _, plan, summary = catalog.passes[number]
    places: dict[int, list[tuple[int, int]]] = {}
    for window in _windows_with(plan, summary.bucket_counts, entries):
        cut = catalog.cut(number, window)
        at = np.flatnonzero(np.isin(cut.rows.entries, entries.entries))
        batches = (cut.starts + cut.sizes).searchsorted(at, "right")
        positions, ranks = np.divmod(np.argsort(cut.grid.ravel())[batches], cut.grid.shape[1])
        own = np.flatnonzero(summary.rounds["window"] == window)
        rounds = own[np.argsort(summary.rounds["position"][own])][positions]
        for each, rank, entry in sorted(zip(rounds.tolist(), ranks.tolist(), cut.rows.entries[at].tolist())):
            places.setdefault(each, []).append((rank, entry))
    return places


def _windows_with(plan: Pass, bucket_counts: Ints | None, entries: Entries) -> list[int]:
    """The windows that may serve these entries."""
    found = []
    for window in range(plan.windows):
        starts, sizes = plan.ranges(window)
        if (entries.entries.searchsorted(starts) < entries.entries.searchsorted(starts + sizes)).any():
            found.append(window)
    if bucket_counts is not None:  # a bucket carries its last rows on to the window in which it next fills a round
        for bucket in np.unique(
            bucket_of(entries.lengths, plan.limits).clip(max=len(plan.limits.buckets) - 1)
        ).tolist():
            filled = np.cumsum(bucket_counts[:, bucket]) // (plan.limits.buckets[bucket][1] * plan.ranks)
            found += filled.searchsorted(filled[found], "right").clip(max=plan.windows - 1).tolist()
    return sorted(set(found))
