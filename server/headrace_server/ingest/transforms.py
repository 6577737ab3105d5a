"""Runs the user's own code on rows. A server takes only the name of an installed entry point."""

import functools
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import DataError, JobError
from headrace.job.memory import MEMORY
from headrace_server.core.row_process import untimed
from headrace_server.ingest.failures import may_pass
from headrace_server.ingest.media import augment
from headrace_server.ingest.raw_batch import RawBatch, listed
from headrace_server.ingest.recipe import Transform
from headrace_server.ingest.stores import held_at

TRANSFORMS, PROCESSORS = "headrace.transforms", "headrace.processors"
# If a transform fails on more rows than this, and on all that it is given, the fault is its own.
MOST_FAILING = 8
# The processors that come with Headrace, each with the headroom that it needs.
BUILT_IN = {name: (f"{augment.__name__}:{name}", augment.HEADROOM) for name in ("augment", "speed")}


def find_function(name: str, group: str) -> Transform:
    """Imports nothing, so opening prepared data stays quick."""
    if name.startswith(MEMORY):
        function = held_at(name).content
        return Transform(getattr(function, "__name__", type(function).__name__), name, "")
    point = _entry_point(name, group)
    return Transform(name, point.value, f"{point.dist.name} {point.dist.version}" if point.dist else "")


def is_built_in(found: Transform) -> bool:
    return found.target.startswith(f"{augment.__name__}:")


def function_of(found: Transform, group: str) -> Callable[..., Any]:
    function: Callable[..., Any] = (
        held_at(found.target).content if found.target.startswith(MEMORY) else _load(found, group)
    )
    return function


def transformed(rows: RawBatch, transform: Transform, file_name: str, skips: bool) -> Iterator[RawBatch]:
    """Rows that could not be read keep their place between the others."""
    function = function_of(transform, TRANSFORMS)
    start = 0
    for stop in [*sorted(rows.unread), len(rows)]:
        if start < stop:
            own = rows.only(np.arange(start, stop))
            made = list(_apply(function, own, transform, file_name, skips))
            is_at_fault = len(made) == len(own) > MOST_FAILING and all(each.unread for each in made)
            yield from _apply(function, own, transform, file_name, skips=False) if is_at_fault else made
        if stop < len(rows):
            yield RawBatch({}, rows.places[stop : stop + 1], rows.unit, unread={0: rows.unread[stop]})
        start = stop + 1


def _apply(
    function: Callable[[Any], Any], rows: RawBatch, transform: Transform, file_name: str, skips: bool
) -> Iterator[RawBatch]:
    """With `skips`, rows on which it raises are found by halving, and are broken."""
    arrays, mixed = {}, []
    for name, values in rows.fields.items():
        try:
            arrays[name] = pa.array(values) if isinstance(values, list) else values
        except (pa.ArrowException, OverflowError):  # no fault unless the transform wants this field
            mixed.append(name)
    where = f"{file_name}, {rows.unit}s {rows.places[0]} to {rows.places[-1]}: the transform {transform.name!r}"
    try:
        result = function(pa.record_batch(arrays))
    except Exception as error:
        note = f" (it was not given {listed(mixed)}, whose values differ in type)" if mixed else ""
        fault = f"raised {type(error).__name__}: {error}{note}; fix it, or"
        if not skips or may_pass(error, opens_named_files=True):
            raise DataError(f"{where} {fault} those rows") from None
        if len(rows) == 1:
            yield RawBatch({}, rows.places, rows.unit, unread={0: f"the transform {transform.name!r} {fault} the row"})
        for half in np.array_split(np.arange(len(rows)), 2) if len(rows) > 1 else ():
            yield from _apply(function, rows.only(half), transform, file_name, skips)
        return
    if not isinstance(result, pa.RecordBatch | pa.Table):
        raise DataError(f"{where} returned {type(result).__name__}; it must return a pyarrow RecordBatch or Table")
    one_for_one, done = result.num_rows == len(rows), 0
    unit = rows.unit if one_for_one else f"a row made at or after {rows.unit}"
    for batch in result.to_batches() if isinstance(result, pa.Table) else [result]:
        fields, count = dict(zip(batch.schema.names, batch.columns)), batch.num_rows
        places = rows.places[done : done + count] if one_for_one else np.full(count, rows.places[0])
        yield RawBatch(fields, places, unit, rows.are_cells, place_of=rows.place_of, why_copied=rows.why_copied)
        done += count


def _entry_point(name: str, group: str) -> metadata.EntryPoint:
    built_in = BUILT_IN if group == PROCESSORS else {}
    if name in built_in:
        return metadata.EntryPoint(name, built_in[name][0], group)
    installed = metadata.entry_points(group=group)
    found = {point.value: point for point in installed.select(name=name)}
    if not found:
        raise JobError(
            f"no {_kind(group)} {name!r} is installed on the server, which has "
            f"{listed(sorted({*installed.names, *built_in}))}; "
            f"install a package with that entry point in the group {group}"
        )
    if len(found) > 1:
        raise JobError(f"the {_kind(group)} {name!r} is installed twice, as {listed(found)}; uninstall one")
    return next(iter(found.values()))


def _kind(group: str) -> str:
    return "processor" if group == PROCESSORS else "transform"


@functools.cache
def _load(found: Transform, group: str) -> Callable[..., Any]:
    what = f"the {_kind(group)} {found.name!r}"
    if (own := find_function(found.name, group)) != found:
        raise JobError(
            f"{what} comes from {own.version} on a worker, and from {found.version} "
            "where the job was opened; install one version on every machine"
        )
    # An upgrade does not change a module that is already imported, and its results must not pass for the new one's.
    if (running := _imported.setdefault(found.target, found.version)) != found.version:
        raise JobError(f"{what} still runs as {running}; restart to use {found.version}")
    try:
        with untimed():
            function: Callable[..., Any] = _entry_point(found.name, group).load()
    except Exception as error:
        raise JobError(f"{what} cannot be imported ({error!r}); repair its package") from None
    return function


_imported: dict[str, str] = {}
