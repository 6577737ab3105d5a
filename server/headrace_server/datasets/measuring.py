"""Looks at the files that rows name, each time a job is opened, as they may change while their manifest stays.

Their paths must lie under the data roots, and audio without a `duration` gets its length from its header. A length
is kept in the cache under its file's version.
"""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headrace.errors import AccessError, DataError
from headrace_server.core.arrays import Ints, offsets_of
from headrace_server.core.columns import ABSENCES, Column
from headrace_server.core.digests import key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.files import File, Roots
from headrace_server.ingest.media import audio, fetching
from headrace_server.ingest.media.references import UNMEASURED, BrokenFileError, Reference, samples_of
from headrace_server.ingest.recipe import MediaRecipe
from headrace_server.ingest.records import Contents, Listing, place_of
from headrace_server.storage.blocks import Block, BlockWriter, empty_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table, absences_in, columns_at

ROWS_PER_TASK = 1024
PARALLEL_REQUESTS = 16
SAMPLED_ROWS = 4
HEADER_BYTES = 2**16


class _Rows(NamedTuple):
    """Some rows of a block, in one column."""

    number: int  # of the block
    block: Block
    holder: File
    column: str
    positions: Ints

    def references(self, cache: Cache) -> list[Reference]:
        types = {self.column: self.block.columns[self.column].type}
        stored = columns_at(Table(cache, [self.block]), types, self.positions)[self.column]
        return list(map(Reference.decode, split_bytes(stored)))


class Sampled(NamedTuple):
    present: list[list[str]]  # for each column, a few of its files
    notes: list[str]  # for the user


@dataclass(frozen=True)
class _Measured:
    samples: list[int]  # UNMEASURED for a broken row
    first_fault: str


def split_bytes(column: Column) -> list[bytes]:
    content, bounds = column.values.tobytes(), offsets_of(column.lengths).tolist()
    return [content[start:stop] for start, stop in itertools.pairwise(bounds)]


def measured_contents(
    cache: Cache, name: str, listing: Listing, contents: Contents, roots: Roots, runner: TaskRunner
) -> tuple[Contents, Sampled]:
    media, firsts = listing.recipe.media, offsets_of([block.rows for block in contents.blocks]).tolist()
    present = [np.flatnonzero(absences_in(cache, block) == 0) for block in contents.blocks]
    parts = [
        _Rows(number, block, place_of(listing, contents, firsts[number])[0], column, present[number])
        for column in media
        for number, block in enumerate(contents.blocks)
        if len(present[number])
    ]
    if roots.is_restricted:
        is_light = sum(map(len, present)) <= 32 * ROWS_PER_TASK
        runner.map(f"checking the paths in {name}", functools.partial(_check_paths, cache, roots), parts, is_light)
    tasks = [task for part in parts if media[part.column].rate for task in _unmeasured(cache, part)]
    sampled = _sampled_files(cache, roots, parts)
    if not tasks:
        return contents, sampled
    found = runner.map(f"reading the headers of {name}", functools.partial(_measure, cache, roots, media), tasks)
    by_block: dict[int, list[tuple[_Rows, _Measured]]] = {}
    faults = []
    for task, own in zip(tasks, found):
        by_block.setdefault(task.number, []).append((task, own))
        if own.first_fault:
            row = firsts[task.number] + int(task.positions[own.samples.index(UNMEASURED)])
            faults.append(f"{task.holder.name}, row {place_of(listing, contents, row)[1]}: {own.first_fault}")
    if faults and not listing.recipe.skip_broken:
        raise DataError(f"{faults[0]}. `on_error: skip` would skip and count such rows")
    blocks = [
        _with_lengths(cache, contents, block, by_block[number]) if number in by_block else block
        for number, block in enumerate(contents.blocks)
    ]
    if all(block.broken == block.rows for block in blocks):
        raise DataError(f"every row is broken. The first is {faults[0]}")
    return replace(contents, blocks=blocks, first_fault=contents.first_fault or next(iter(faults), "")), sampled


def _check_paths(cache: Cache, roots: Roots, rows: _Rows) -> None:
    """One in each folder, so that most refusals come before step 0. Every path is checked when it is read."""
    for path in {own.path.rpartition("/")[0]: own.path for own in rows.references(cache) if own.path}.values():
        try:
            with contextlib.suppress(BrokenFileError):
                roots.check(fetching.location_of(path, rows.holder, roots))
        except AccessError as error:
            raise AccessError(f"{rows.holder.name} names a file that cannot be read: {error}") from None


def _sampled_files(cache: Cache, roots: Roots, parts: list[_Rows]) -> Sampled:
    """With `on_error: skip`, a wrong folder would have the run train on nothing."""
    samples, notes = [], []
    for rows in {own.column: own for own in reversed(parts)}.values():
        sample = rows._replace(positions=rows.positions[:: -(-len(rows.positions) // SAMPLED_ROWS)])
        paths = list(dict.fromkeys(own.path for own in sample.references(cache) if own.path))
        present = [path for path in paths if fetching.version_of(path, rows.holder, roots)]
        if len(present) > 1:  # one file alone may well be removed
            samples.append([fetching.location_of(path, rows.holder, roots) for path in present])
        if paths and not present:
            notes.append(
                f"none of {len(paths)} files that were tried exists, such as {paths[0]}; check the paths in "
                f"{rows.holder.name}, which if they are relative start in its folder, or give the column a `prefix`"
            )
    return Sampled(samples, notes)


def _unmeasured(cache: Cache, rows: _Rows) -> list[_Rows]:
    table = Table(cache, [rows.block])
    wanted = rows.positions[table.scalars(samples_of(rows.column), table.locate(rows.positions)) == np.int8(UNMEASURED)]
    return [rows._replace(positions=wanted[at : at + ROWS_PER_TASK]) for at in range(0, len(wanted), ROWS_PER_TASK)]


def _measure(cache: Cache, roots: Roots, media: dict[str, MediaRecipe], rows: _Rows) -> _Measured:
    references, how = rows.references(cache), media[rows.column]

    def version(reference: Reference) -> tuple[int, str] | None:
        return fetching.version_of(reference.path or "", rows.holder, roots)

    def samples(reference: Reference) -> int | str:
        try:
            with fetching.opened(reference, b"", rows.holder, roots, HEADER_BYTES) as stream:
                return audio.measure(stream, reference, how.rate, how.is_divided)
        except BrokenFileError as error:
            return f"{reference.path} cannot be served: {error}"

    with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
        each = pool.map if fetching.is_remote(references[0], rows.holder) else map
        key = key_of("headers", rows.holder.name, references, how, list(each(version, references)))
        if not (found := cache.load("indexes", key, _Measured)):
            results: list[int | str] = list(each(samples, references))
            lengths = [UNMEASURED if isinstance(own, str) else own for own in results]
            found = _Measured(lengths, next((own for own in results if isinstance(own, str)), ""))
            cache.save("indexes", key, found)
    return found


def _with_lengths(cache: Cache, contents: Contents, block: Block, found: list[tuple[_Rows, _Measured]]) -> Block:
    table, absences = Table(cache, [block]), absences_in(cache, block)
    names = {samples_of(rows.column) for rows, _ in found}
    lengths = {name: table.scalars(name, table.locate(np.arange(block.rows))).astype(np.int64) for name in names}
    for rows, own in found:
        lengths[samples_of(rows.column)][rows.positions] = own.samples
        absences[rows.positions[np.array(own.samples) == UNMEASURED]] = ABSENCES["broken"]
    if not len(kept := np.flatnonzero(absences == 0)):
        return empty_block(cache, contents.types, absences)
    columns = columns_at(table, contents.types, kept)
    writer = BlockWriter(cache)
    writer.add(columns | {name: columns[name]._replace(values=own[kept]) for name, own in lengths.items()}, absences)
    return writer.finish()[0]
