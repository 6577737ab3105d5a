"""Works out what became of a source's files since a state was saved. The state has only a digest of their rows."""

import fnmatch
import os
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import offsets_of
from headrace_server.datasets.holdout import hashes_in
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.ingest.stores import is_url
from headrace_server.runs.records import records_with
from headrace_server.storage.blocks import Block, all_present, bytes_of
from headrace_server.storage.cache import Cache

# This is only for a message, so it must be quick.
MOST_COMPARED_BYTES, MOST_REMOVED_ROWS = 2**28, 200


class Difference(NamedTuple):
    """Files by name."""

    kept: list[str]
    added: list[str]
    removed: list[str]
    rewritten: list[str]
    are_edited: bool  # or else those are as they were, and are read in another way
    removed_rows: list[int]  # their ids, if that is all that became of the rewritten files


def difference_of(cache: Cache, user: str, digest: str, now: PreparedSource) -> Difference | None:
    """None if the cache has no run with the earlier data."""
    if not (before := _source_with(cache, user, digest)):
        return None
    old, new = _blocks_by_file(before), _blocks_by_file(now)
    kept = [name for name in old if name in new]
    rewritten = [name for name in kept if [own for _, own in old[name]] != [own for _, own in new[name]]]
    rows = []
    if rewritten and before.types == now.types and not now.rules.chunk and not now.listing.recipe.tokens:
        rows = _removed_rows(cache, now, *([own for name in rewritten for own in each[name]] for each in (old, new)))
    added, removed = [own for own in new if own not in old], [own for own in old if own not in new]
    edited = {own.name for own in set(before.listing.files) - set(now.listing.files)}
    return Difference(kept, added, removed, rewritten, not edited.isdisjoint(rewritten), rows)


def covers(path: str, file: str) -> bool:
    """Whether an entry of `path` seems to name a file. Only the server's roots know where a relative one starts."""
    pattern = path.rstrip("/") if is_url(path) or path.startswith("/") else f"*/{os.path.normpath(path).lstrip('~./')}"
    return any(fnmatch.fnmatchcase(file, pattern + ending) for ending in ("", "/*", ".bin", ".idx"))


def _source_with(cache: Cache, user: str, digest: str) -> PreparedSource | None:
    for record in records_with(cache, user, [digest]):
        for source in record.sources.values():
            if source.data_digest == digest:
                return source
    return None


def _blocks_by_file(source: PreparedSource) -> dict[str, list[tuple[int, Block]]]:
    """Each block with the id of its first row."""
    files, blocks = source.listing.files, source.contents.blocks
    firsts = offsets_of([block.rows for block in blocks])[:-1]
    owners = offsets_of(source.contents.file_rows)[:-1].searchsorted(firsts, "right") - 1
    found: dict[str, list[tuple[int, Block]]] = {file.name: [] for file in files}
    for owner, first, block in zip(owners.tolist(), firsts.tolist(), blocks):
        found[files[owner].name].append((first, block))
    return found


def _removed_rows(
    cache: Cache, source: PreparedSource, old: list[tuple[int, Block]], new: list[tuple[int, Block]]
) -> list[int]:
    blocks = [block for _, block in old + new]
    if not (old and new) or bytes_of(blocks) > MOST_COMPARED_BYTES or not all_present(cache, blocks):
        return []
    found = [(first, *hashes_in(cache, source.types, block)) for first, block in old]
    ids, before = np.concatenate([first + rows for first, rows, _ in found]), np.concatenate([own[2] for own in found])
    after = np.concatenate([hashes_in(cache, source.types, block)[1] for _, block in new])
    if not 0 < (count := len(before) - len(after)) <= MOST_REMOVED_ROWS:
        return []
    removed, at = [], 0
    for gap in range(count):
        differing = np.flatnonzero(before[at + gap : len(after) + gap] != after[at:])
        at += int(differing[0]) if len(differing) else len(after) - at
        removed.append(int(ids[at + gap]))
    return removed if np.array_equal(before[at + count :], after[at:]) else []
