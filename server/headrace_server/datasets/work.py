"""Settles, when a job is opened, what a source serves once its files are decoded and `process` has run."""

import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import replace
from typing import Any

import numpy as np

from headrace.errors import DataError, JobError
from headrace.job import Source
from headrace.job.roles import is_labels
from headrace_server.core.columns import ColumnType
from headrace_server.core.hashing import derived, seed_of
from headrace_server.core.row_workers import RowLimits, RowWorkers
from headrace_server.core.tasks import in_background
from headrace_server.datasets.cached import CachedDataset
from headrace_server.datasets.prepared import AUDIO, PreparedSource, Work
from headrace_server.datasets.processing import items_of, run_on
from headrace_server.datasets.row_work import Fault, Probe
from headrace_server.datasets.rules import RowRules, SourceUsage, role_of
from headrace_server.ingest.files import Roots
from headrace_server.ingest.media.augment import SPEEDS
from headrace_server.ingest.media.references import HIDDEN
from headrace_server.ingest.transforms import BUILT_IN, PROCESSORS, find_function, is_built_in
from headrace_server.planning.passes import Entries
from headrace_server.storage.cache import Cache

PROBED_ROWS = 16
START_SECONDS = 60  # for a process to start, and to import the processor

Described = dict[str, tuple[ColumnType, int]]  # each column's type, and its length in one row


def headroom_of(source: Source) -> float:
    needed = BUILT_IN[source.process][1] if source.process in BUILT_IN else 1
    if source.headroom and source.headroom * min(SPEEDS) < 1 < needed:
        raise JobError(f"`process: {source.process}` slows rows down; raise `headroom` to {needed}, or remove it")
    return source.headroom or needed


def with_work(
    cache: Cache,
    prepared: PreparedSource,
    source: Source,
    usage: SourceUsage,
    rules: RowRules,
    roots: Roots,
    limits: RowLimits,
    announce: Callable[[], object],
) -> PreparedSource:
    """`prepared` has the stored columns, and the rules of the index. `rules` have the job's own limits.

    `announce` tells trainers that `process` is still being tried.
    """
    media = {name: own.rate for name, own in prepared.listing.recipe.media.items()}
    given = {
        name: AUDIO if media.get(name) else own for name, own in prepared.types.items() if not name.startswith(HIDDEN)
    }
    process = find_function(source.process, PROCESSORS) if source.process else None
    work = Work(prepared.rules, prepared.types, given, media, process, source.on_error == "skip", usage.training)
    found: Described = {name: (own, 0) for name, own in given.items() if media.get(name, 1)}
    length = 1
    if process and is_built_in(process):
        if not media or not all(media.values()):
            raise JobError(f"`process: {process.name}` changes `audio` columns, and decodes no `file`; name your own")
    elif process:
        shaped, length = _probed(cache, replace(prepared, work=work), roots, limits, announce)
        found = {name: (own, shape[0] if shape else 0) for name, (own, shape) in shaped.items()}
        work = replace(work, shapes={name: list(shape[1:]) for name, (_, shape) in shaped.items() if len(shape) > 2})
    types = {name: own for name, (own, _) in found.items()}
    for name in [*rules.targets_from, *source.tasks.values()]:
        if name not in types or types[name].kind != given[name].kind:
            raise JobError(f"the processor does not return {name!r} as it got it, and that holds the targets; keep it")
    if not types:
        raise JobError("the processor returns no column; return a dict of what to serve")
    made = [name for name, own in types.items() if own.kind == "list" and own != given.get(name)]
    served = _served_rules(source, usage, rules, found, made)
    per_row = per_token = 0.0
    for name in served.groups:
        width = np.dtype(types[name].dtype).itemsize * (types[name].features or 1)
        if name not in made:
            per_token += width * (name in media)
        elif name in served.measured:
            per_token += width * (found[name][1] / max(length, 1) if source.rate else 1)
        else:
            per_row += width * found[name][1]
    labels = [name for name, own in types.items() if role_of(name, source).is_label and own.dtype.startswith("int")]
    labels = list(dict.fromkeys(labels + list(filter(is_labels, rules.targets_from))))
    usual = {name: found[name][1] for name in made}
    work = replace(work, labels=labels, usual_lengths=usual, bytes_per_row=per_row, bytes_per_token=per_token)
    return replace(prepared, types=types, rules=served, work=work)


def _served_rules(source: Source, usage: SourceUsage, rules: RowRules, found: Described, made: list[str]) -> RowRules:
    """What `process` makes counts towards a row's length, unless that is the length of columns which it keeps."""
    kept = [name for name in rules.groups if name in found and found[name][0].kind == "list" and name not in made]
    measured = [name for name in rules.measured if name in kept or name in made]
    has_files = any(own.file for own in (source.columns or {}).values())
    if len(measured) < len(rules.measured) or not (source.length or has_files):
        measured += [name for name in made if name not in measured and not is_labels(name) and rules.measured]
    groups = {name: rules.groups[name] for name in kept}
    for number, name in enumerate(made, max(rules.groups.values(), default=0) + 1):
        is_joined = rules.packed or (name in rules.groups and name not in rules.lengths_from)
        groups[name] = rules.groups.get(name, min(rules.groups.values(), default=0)) if is_joined else number
    limits = {name: own for name, own in rules.limits.items() if name in groups}
    if usage.batch.has_fixed_shapes:
        limits = {name: max(found[name][1], 1) for name in made if name not in measured} | limits
    sides, answers = ([name for name in own if name in groups] for own in (rules.sides, rules.answers))
    return replace(
        rules, groups=groups, measured=measured, limits=limits, sides=sides, answers=answers, lengths_from={}
    )


def _probed(
    cache: Cache, prepared: PreparedSource, roots: Roots, limits: RowLimits, announce: Callable[[], object]
) -> tuple[dict[str, tuple[ColumnType, tuple[int, ...]]], int]:
    """What `process` makes of the first of some rows that it can work on, and that row's planned length."""
    assert prepared.work
    dataset, workers = CachedDataset(cache, prepared), RowWorkers(limits._replace(workers=1))
    entries = np.unique(np.linspace(0, prepared.entry_count - 1, PROBED_ROWS).astype(np.int64))
    rows = Entries.read(dataset.index, entries)
    items, describe = items_of(dataset, rows, dataset.take(rows), derived(seed_of("probe"), entries))

    def tried(probe: Probe, at: int) -> Any:
        """A trainer's `timeout` must not run out before the row's own does, whose message names the row."""
        outcome = in_background(lambda: run_on(workers, probe, [items[at]], lambda _: describe(at)))
        until = time.monotonic() + START_SECONDS + limits.row_seconds
        while not outcome.done() and time.monotonic() < until:
            announce()
            wait([outcome], 0.1)
        return outcome.result()[0]

    try:
        for uses_noise in [True, False] if any(prepared.work.media.values()) else [False]:
            probe, faults = Probe(prepared.work, {}, prepared.rules, roots, uses_noise), []
            for at, item in enumerate(items):
                found = tried(probe, at)
                if not isinstance(found, Fault):
                    return found, item.length
                faults.append(f"{describe(at)}: {found.reason}")
                if not found.is_broken:
                    raise DataError(faults[-1])
    finally:
        workers.close()
    raise DataError(f"`process` gave no result for any of {len(items)} rows. The first is {faults[0]}")
