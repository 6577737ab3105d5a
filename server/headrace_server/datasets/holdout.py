"""`holdout`: divides a source's rows by a hash of their served values, so that equal rows fall on one side.

Each evaluation set takes a range of hashes, and training takes the rest. Which rows those are is a stored format.
Shares come first, since the range of a number of rows moves with the data, and `valid` before `test`.
"""

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from headrace.errors import DataError, JobError
from headrace_server.core.arrays import Array, expand_ranges, offsets_of
from headrace_server.core.columns import ABSENCES, Column
from headrace_server.core.digests import key_of
from headrace_server.core.hashing import Seeds, derived
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.comparison import Types, without_rows
from headrace_server.ingest.contents import contents_key, prepare_contents
from headrace_server.ingest.media.references import HIDDEN
from headrace_server.ingest.raw_batch import Findings
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.records import Contents, Listing
from headrace_server.ingest.tokens.table import table_of
from headrace_server.planning.cutting import cut_by_total
from headrace_server.storage.blocks import Block, all_present
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import absences_in, columns_at

# Hashes have 63 bits, so that the end of the last range fits too.
HASHES = 2**63
# Hashing takes some tens of bytes for each value.
PART_VALUES, LONGEST_DOCUMENT = 2**19, 2**24

CUT_ROWS = (
    "`holdout` sees rows as this tokenizer cut them, so another limit would divide them anew; "
    "keep `max_length` set and unchanged between runs that you compare"
)

Holdout = Mapping[str, int | float]  # a number of rows or a share, by evaluation set


class Division(NamedTuple):
    """What decided the values that were hashed when a source began."""

    recipe: Recipe
    only_lists: bool


def divided_as_before(
    cache: Cache, name: str, listing: Listing, holdout: Holdout, first: Division, runner: TaskRunner
) -> Contents:
    """The training rows after a change. It may serve other values, whose hashes would put held-out rows in training."""
    as_first = replace(listing, recipe=first.recipe)
    divided = held_out_contents(cache, name, as_first, holdout, None, first.only_lists, runner, fills_sets=False)
    if listing == as_first or not divided.blocks:
        return divided
    found = cache.load("contents", key := key_of(contents_key(listing), divided.blocks), Contents)
    if found and all_present(cache, found.blocks):
        cache.touch("contents", key)
        return found
    whole = prepare_contents(cache, name, listing, runner)
    is_held = np.concatenate([absences_in(cache, block) == ABSENCES["held_out"] for block in divided.blocks])
    parts = list(zip(whole.blocks, np.split(is_held, offsets_of([block.rows for block in whole.blocks])[1:-1])))
    blocks = runner.map(f"holding out rows of {name}", functools.partial(_without_held, cache, whole.types), parts)
    cache.save("contents", key, made := replace(whole, blocks=list(blocks)))
    return made


def _without_held(cache: Cache, types: Types, part: tuple[Block, Array]) -> Block:
    block, is_held = part
    absences = absences_in(cache, block)
    absences[is_held] = ABSENCES["held_out"]
    return without_rows(cache, types, block, absences)


def held_out_contents(
    cache: Cache,
    name: str,
    listing: Listing,
    holdout: Holdout,
    side: str | None,
    only_lists: bool,
    runner: TaskRunner,
    fills_sets: bool = True,
) -> Contents:
    """The rows of one evaluation set, or with no `side` those that are left for training."""
    holdout = dict(sorted(holdout.items(), key=lambda own: (isinstance(own[1], float), own[0]), reverse=True))
    keys = {own: key_of(contents_key(listing), holdout, only_lists, own) for own in (*holdout, None)}
    found = cache.load("contents", keys[side], Contents)
    if found and found.named_files and found.named_files != prepare_contents(cache, name, listing, runner).named_files:
        found = None
    if found and all_present(cache, found.blocks):
        cache.touch("contents", keys[side])
        return found
    whole = prepare_contents(cache, name, listing, runner)
    if not whole.blocks:
        return whole
    if listing.lacks_eos:
        raise JobError(
            "`holdout` divides rows, and without an `eos` a flat file is one row; "
            "give `flat` its `eos`, or name files to evaluate on under `eval`"
        )
    served = {
        column: own
        for column, own in whole.types.items()
        if (own.kind == "list" or not only_lists) and not column.startswith(HIDDEN)
    }
    bounds = [0]
    for size in holdout.values():
        if isinstance(size, float):
            bounds.append(min(HASHES, bounds[-1] + int(size * HASHES)))
        else:
            least = functools.partial(_least_hashes, cache, served, bounds[-1], size)
            bounds.append(_end_of_least(runner.map(f"hashing {name}", least, whole.blocks), size))
    divide = functools.partial(_divide, cache, whole.types, served, bounds)
    sides = dict(zip(keys, map(list, zip(*runner.map(f"holding out rows of {name}", divide, whole.blocks)))))
    rows = sum(block.rows - block.broken for block in whole.blocks)
    sides = sides if fills_sets else {None: sides[None]}  # files that join a run add nothing to its sets
    for own, blocks in reversed(sides.items()):
        if all(block.broken == block.rows for block in blocks):
            what = f"gives {own!r} none" if own else "leaves training none"
            remedy = "raise its share, or give a number of rows" if own else "lower it"
            raise DataError(f"`holdout` {what} of the {rows:,} rows, of which equal ones stay together; {remedy}")
    # What reading the files showed is told once, for the source.
    quiet: dict[str, Any] = vars(Findings(filled=whole.filled)) | {"shard_blocks": [len(whole.blocks)]}
    if any(own.text and own.text.truncate for own in (listing.recipe.columns or {}).values()) and whole.truncated:
        whole = replace(whole, remarks=whole.remarks | {CUT_ROWS: whole.truncated})
    made = {own: replace(whole, blocks=blocks, **(quiet if own else {})) for own, blocks in sides.items()}
    for own, contents in made.items():
        cache.save("contents", keys[own], contents)
    return made[side]


def row_hashes(columns: Mapping[str, Column]) -> Seeds:
    """They depend neither on the columns' names and order, nor on the width that numbers are stored in."""
    return derived(sum(map(_column_hashes, columns.values()), np.zeros(1, np.uint64)), 0) >> np.uint64(1)


def _column_hashes(column: Column) -> Seeds:
    values = column.values
    words = (_float_words(values) if values.dtype.kind == "f" else values.astype(np.int64)).view(np.uint64)
    if column.lengths is None:
        return derived(words, 0)
    sizes = column.lengths.astype(np.int64) * (column.type.features or 1)
    totals = np.append(np.uint64(0), np.cumsum(derived(words, expand_ranges(np.zeros_like(sizes), sizes))))
    return derived(np.diff(totals[offsets_of(sizes)]), sizes)


def _float_words(values: Array) -> Array:
    """A whole number counts as an integer, as one fraction in a new file makes floats of a column of integers."""
    with np.errstate(invalid="ignore", over="ignore"):
        is_whole = (values == np.floor(values)) & (np.abs(values, dtype=np.float64) < 2**63)
        return np.where(is_whole, values.astype(np.int64), values.astype(np.float32).astype(np.float64).view(np.int64))


def hashes_in(cache: Cache, types: Types, block: Block) -> tuple[Array, Seeds]:
    """The rows that a block holds, and their hashes."""
    table, rows = table_of(cache, [block]), np.flatnonzero(absences_in(cache, block) == 0)
    sizes = np.ones(len(rows), np.int64)
    for name, own in types.items():
        sizes += 0 if own.kind == "scalar" else table.extents(name, table.locate(rows))[1] * (own.features or 1)
    if block.origin and sizes.max(initial=0) > LONGEST_DOCUMENT:
        raise DataError(
            f"`holdout` keeps rows whole, and one in {block.origin.name} has {sizes.max():,} tokens; check `eos`"
        )
    bounds = offsets_of(cut_by_total(offsets_of(sizes), PART_VALUES, len(rows))).tolist()
    parts = (columns_at(table, types, rows[start:stop]) for start, stop in itertools.pairwise(bounds))
    return rows, np.concatenate([np.zeros(0, np.uint64), *map(row_hashes, parts)])


def _least_hashes(cache: Cache, types: Types, first: int, count: int, block: Block) -> Seeds:
    hashes = hashes_in(cache, types, block)[1]
    return np.sort(hashes[hashes >= np.uint64(first)])[:count].copy()


def _end_of_least(by_block: list[Seeds], count: int) -> int:
    hashes = np.concatenate(by_block)
    return int(np.partition(hashes, count - 1)[count - 1]) + 1 if count <= len(hashes) else HASHES


def _divide(cache: Cache, types: Types, served: Types, bounds: list[int], block: Block) -> list[Block]:
    """A copy of the block for each evaluation set and then for training, in which the other rows hold nothing."""
    rows, hashes = hashes_in(cache, served, block)
    sides = np.array(bounds[1:], np.uint64).searchsorted(hashes, "right")
    copies = []
    for side in range(len(bounds)):
        absences = absences_in(cache, block)
        if side < len(bounds) - 1:
            absences[:] = ABSENCES["not_held_out"]
        absences[rows] = np.where(sides == side, 0, ABSENCES["not_held_out" if side < len(bounds) - 1 else "held_out"])
        copies.append(without_rows(cache, types, block, absences))
    return copies
