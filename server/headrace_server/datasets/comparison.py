"""Compares the lengths of list columns row by row, and can mark the rows in which they differ as broken."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from headrace_server.core.arrays import Array, offsets_of
from headrace_server.core.columns import ABSENCES, ColumnType
from headrace_server.core.digests import key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.tokens.table import without_tokens_of
from headrace_server.storage.blocks import Block, BlockWriter, all_present, empty_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table, absences_in, columns_at

BLOCKS_PER_TASK = 16

Pair = tuple[str, str]
Types = dict[str, ColumnType]


@dataclass(frozen=True)
class Difference:
    """The rows in which two columns have different lengths."""

    rows: int
    first_row: int
    first_lengths: tuple[int, int]


@dataclass(frozen=True)
class Comparison:
    differences: list[Difference | None]  # for each pair
    longest: dict[str, int]  # of each list column
    blocks: list[Block]  # those compared, or with `mark`, their copies in which the rows that differ are broken


def compare_lengths(
    cache: Cache, name: str, blocks: list[Block], types: Types, pairs: list[Pair], runner: TaskRunner, mark: bool
) -> Comparison:
    groups = [blocks[start : start + BLOCKS_PER_TASK] for start in range(0, len(blocks), BLOCKS_PER_TASK)]
    compare = functools.partial(_compare_blocks, cache, types, pairs, mark)
    done = runner.map(f"comparing the columns of {name}", compare, groups, light=len(groups) == 1)
    parts, firsts = [part for group in done for part in group], offsets_of([block.rows for block in blocks]).tolist()
    differences: list[Difference | None] = []
    for by_block in zip(*(part.differences for part in parts)):
        found = [replace(own, first_row=first + own.first_row) for own, first in zip(by_block, firsts) if own]
        rows = sum(own.rows for own in found)
        differences.append(Difference(rows, found[0].first_row, found[0].first_lengths) if found else None)
    longest = {column: max(part.longest[column] for part in parts) for column in parts[0].longest}
    return Comparison(differences, longest, [block for part in parts for block in part.blocks])


def _compare_blocks(cache: Cache, types: Types, pairs: list[Pair], mark: bool, blocks: list[Block]) -> list[Comparison]:
    parts = []
    for block in blocks:
        key = key_of("comparison", block.name, types, pairs, mark)
        found = cache.load("indexes", key, Comparison)
        if not found or not all_present(cache, found.blocks):
            found = _compare(cache, types, pairs, mark, block)
            cache.save("indexes", key, found)
        parts.append(found)
    return parts


def _compare(cache: Cache, types: Types, pairs: list[Pair], mark: bool, block: Block) -> Comparison:
    table = Table(cache, [block])
    located = table.locate(np.arange(block.rows))
    lengths = {name: table.extents(name, located)[1] for name, own in types.items() if own.kind == "list"}
    differences: list[Difference | None] = []
    odd = np.zeros(block.rows, bool)
    for one, other in pairs:
        differs = lengths[one] != lengths[other]  # never in a broken row, which is empty
        row = int(differs.argmax())
        first_lengths = int(lengths[one][row]), int(lengths[other][row])
        differences.append(Difference(int(differs.sum()), row, first_lengths) if differs[row] else None)
        odd |= differs
    if mark and odd.any():
        block = without_rows(
            cache, types, block, np.where(odd, np.uint8(ABSENCES["broken"]), absences_in(cache, block))
        )
    return Comparison(differences, {name: int(own.max()) for name, own in lengths.items()}, [block])


def without_rows(cache: Cache, types: Types, block: Block, absences: Array) -> Block:
    """A copy, as chunks are cut from a block's elements and could not pass over a row that is only flagged."""
    if block.origin:
        return without_tokens_of(cache, block, absences)
    if absences.all():
        return empty_block(cache, types, absences)
    writer = BlockWriter(cache)
    writer.add(columns_at(Table(cache, [block]), types, np.flatnonzero(absences == 0)), absences)
    return writer.finish()[0]
