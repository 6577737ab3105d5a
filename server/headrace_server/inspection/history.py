"""Follows one row through a run's changes, which may add it, cut it anew or leave it out."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from headrace.job import Job
from headrace_server.inspection.options import RowsOptions
from headrace_server.inspection.origins import Found, RowDescriber
from headrace_server.planning.passes import Entries
from headrace_server.runs.run import Split

LEFT_OUT = "excluded", "removed"


class History(NamedTuple):
    described: dict[str, Any]
    entries: Entries | None  # all that have held it, ascending
    offsets: dict[int, int]
    stop: int | None  # from this step on its id means something else, as `chunk` changes


def history_of(split: Split, source: int, options: RowsOptions, describer: Callable[[Split], RowDescriber]) -> History:
    assert options.row is not None
    views, stop = list(_views(split, source)), None
    if not options.document:
        chunks = [own.datasets[source].source.rules.chunk for _, own in views]
        at = max(0, sum(start <= options.from_step for start, _ in views) - 1)
        others = [number for number, own in enumerate(chunks) if own != chunks[at]]
        first, last = (
            max((own + 1 for own in others if own < at), default=0),
            min((own for own in others if own > at), default=None),
        )
        views, stop = views[first:last], None if last is None else views[last][0]
    found = list[tuple[int, Found]]()
    for start, view in views:
        own = describer(view)
        is_joined = options.document and bool(view.datasets[source].source.rules.chunk)
        if own.has(options.row, is_joined) or (view is views[-1][1] and not found):  # which then refuses the id
            chars = 0 if any(each[1] for _, each in found) else options.chars
            found.append((start, own.document(options.row) if is_joined else own.row(options.row, chars)))
    served = [own for _, own in found if own[1]]
    described = (served[0] if served else found[-1][1])[0]
    for start, (row, *_) in reversed(found):
        if row.get("skipped") not in LEFT_OUT:
            break
        described = described | {"left_out": {"reason": row["skipped"], "step": start}}
    if not served:
        return History(described, None, {}, stop)
    joined = Entries.joined([own[1] for own in served if own[1]])
    offsets = {entry: offset for own in served for entry, offset in own[2].items()}
    described |= {"pieces": max(len(own[2]) for own in served), "skipped": None}
    return History(described, joined.at(np.unique(joined.entries, return_index=True)[1]), offsets, stop)


def _views(split: Split, source: int) -> Iterator[tuple[int, Split]]:
    """The run from each step at which the source's rows become others."""
    dataset = None
    for start in dict.fromkeys(own.start for own in split.schedule.phases):
        view = split.at(start)
        if source < len(view.datasets) and view.datasets[source] is not dataset:
            dataset = view.datasets[source]
            yield start, view


def excluded_after(job: Job, step: int, name: str) -> dict[int, int]:
    """By the id that a row has in this step, the step from which a change excludes it."""
    found, now = dict[int, int](), job.at(step).sources[name].chunk
    for change in job.changes:
        if change.step > step and (own := change.sources.get(name)):
            found = dict.fromkeys(own.exclude, change.step) | found
            if (own.chunk or now) != now:
                break
    return found
