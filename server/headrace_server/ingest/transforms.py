"""Runs the user's own code on rows. A server takes only the name of an installed entry point."""

import functools
from collections.abc import Callable, Iterator
from importlib import metadata
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import DataError, JobError
from headrace.job.memory import MEMORY
from headrace_server.ingest.raw_batch import RawBatch, listed
from headrace_server.ingest.recipe import Transform
from headrace_server.ingest.stores import held_at

GROUP = "headrace.transforms"


def find_transform(name: str) -> Transform:
    """Imports nothing, so opening prepared data stays quick."""
    if name.startswith(MEMORY):
        function = held_at(name).content
        return Transform(getattr(function, "__name__", type(function).__name__), name, "")
    point = _entry_point(name)
    return Transform(name, point.value, f"{point.dist.name} {point.dist.version}" if point.dist else "")


def transformed(rows: RawBatch, transform: Transform, file_name: str) -> Iterator[RawBatch]:
    """Rows that could not be read keep their place between the others."""
    function = held_at(transform.target).content if transform.target.startswith(MEMORY) else _load(transform)
    start = 0
    for stop in [*sorted(rows.unread), len(rows)]:
        if start < stop:
            yield from _apply(function, rows.only(np.arange(start, stop)), transform, file_name)
        if stop < len(rows):
            yield RawBatch({}, rows.places[stop : stop + 1], rows.unit, unread={0: rows.unread[stop]})
        start = stop + 1


def _apply(function: Callable[[Any], Any], rows: RawBatch, transform: Transform, file_name: str) -> Iterator[RawBatch]:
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
        raise DataError(f"{where} raised {type(error).__name__}: {error}{note}; fix it, or those rows") from None
    if not isinstance(result, pa.RecordBatch | pa.Table):
        raise DataError(f"{where} returned {type(result).__name__}; it must return a pyarrow RecordBatch or Table")
    one_for_one, done = result.num_rows == len(rows), 0
    unit = rows.unit if one_for_one else f"a row made at or after {rows.unit}"
    for batch in result.to_batches() if isinstance(result, pa.Table) else [result]:
        fields, count = dict(zip(batch.schema.names, batch.columns)), batch.num_rows
        places = rows.places[done : done + count] if one_for_one else np.full(count, rows.places[0])
        yield RawBatch(fields, places, unit, rows.are_cells)
        done += count


def _entry_point(name: str) -> metadata.EntryPoint:
    installed = metadata.entry_points(group=GROUP)
    found = {point.value: point for point in installed.select(name=name)}
    if not found:
        raise JobError(
            f"no transform {name!r} is installed on the server, which has {listed(sorted(installed.names))}; "
            f"install a package with that entry point in the group {GROUP}"
        )
    if len(found) > 1:
        raise JobError(f"the transform {name!r} is installed twice, as {listed(found)}; uninstall one")
    return next(iter(found.values()))


@functools.cache
def _load(transform: Transform) -> Callable[[Any], Any]:
    if (own := find_transform(transform.name)) != transform:
        raise JobError(
            f"the transform {transform.name!r} comes from {own.version} on a worker, and from {transform.version} "
            "where the job was opened; install one version on every machine"
        )
    # An upgrade does not change a module that is already imported, and its results must not pass for the new one's.
    if (running := _imported.setdefault(transform.target, transform.version)) != transform.version:
        raise JobError(f"the transform {transform.name!r} still runs as {running}; restart to use {transform.version}")
    try:
        function: Callable[[Any], Any] = _entry_point(transform.name).load()
    except Exception as error:
        raise JobError(f"the transform {transform.name!r} cannot be imported ({error!r}); repair its package") from None
    return function


_imported: dict[str, str] = {}
