"""Makes a block's index: an entry for each row that is served, or for each piece or chunk of one."""

from dataclasses import dataclass

import numpy as np

from headrace.protocol import IGNORED_LABEL
from headrace_server.arrays import Array, Ints, expand_ranges, reduce_pieces
from headrace_server.sources.rules import RowRules
from headrace_server.storage.blocks import Block, all_present, write_block
from headrace_server.storage.cache import Cache, key_of
from headrace_server.storage.columns import BROKEN, Column, ColumnType
from headrace_server.storage.tables import Table

INDEX_FIELDS = ("row", "offset", "length", "targets")


@dataclass(frozen=True)
class TooLong:
    row: int
    column: str | None  # None: the row as a whole
    length: int
    limit: int


@dataclass(frozen=True)
class BlockIndex:
    entries: Block | None  # None if there are none
    tokens: int
    longest: int
    counts: dict[str, int]  # rows that were skipped or cut, by reason
    refused: TooLong | None = None


@dataclass(frozen=True)
class IndexTask:
    cache: Cache
    rules: RowRules
    blocks: list[Block]  # the block, then those that its last chunk reaches into
    lead: int = 0  # elements of this block that end an earlier block's chunk

    @property
    def key(self) -> str:
        return key_of([block.name for block in self.blocks], self.rules, self.lead)


def index_blocks(tasks: list[IndexTask]) -> list[BlockIndex]:
    indexes = []
    for task in tasks:
        found = task.cache.load("indexes", task.key, BlockIndex)
        if not found or not all_present(task.cache, filter(None, [found.entries])):
            found = _index_chunks(task, task.rules.chunk) if task.rules.chunk else _index_rows(task)
            task.cache.save("indexes", task.key, found)
        indexes.append(found)
    return indexes


def _index_rows(task: IndexTask) -> BlockIndex:
    rules, block, table = task.rules, task.blocks[0], Table(task.cache, task.blocks)
    located = table.locate(np.arange(block.rows))
    extents = {name: table.extents(name, located) for name in rules.groups}
    lengths = {name: own for name, (_, own) in extents.items()}
    whole = rules.length_of(lengths, block.rows)
    served = ~table.scalars(BROKEN, located).astype(bool) if block.broken else np.ones(block.rows, bool)
    long = np.zeros(block.rows, bool)
    for name, own, limit in [(None, whole, rules.max_length), *((n, lengths[n], m) for n, m in rules.limits.items())]:
        if limit and (over := (own > limit) & served).any():
            if rules.too_long == "error" or (rules.too_long == "split" and name and not rules.lines_up(name)):
                return BlockIndex(None, 0, 0, {}, TooLong(int(over.argmax()), name, int(own[over][0]), limit))
            long |= over
    fate = {"truncate": "truncated", "split": "split"}.get(rules.too_long, "too_long")
    counts = {"broken": block.broken, fate: int(long.sum())}
    rows = np.flatnonzero(served & ~long if rules.too_long == "skip" else served)
    offsets = np.zeros(len(rows), np.int64)
    if rules.too_long == "split" and (size := rules.piece_length):
        pieces = np.maximum(-(-whole[rows] // size), 1)
        rows, offsets = np.repeat(rows, pieces), expand_ranges(np.zeros_like(pieces), pieces) * size
    kept = rules.kept({name: own[rows] for name, own in lengths.items()}, offsets)
    ranges = {name: (extents[name][0][rows] + passed, taken) for name, (passed, taken) in kept.items()}
    length = rules.length_of({name: taken for name, (_, taken) in kept.items()}, len(rows))
    return _finish(task, (rows, offsets, length, _targets(table, rules, ranges, len(rows), counts)), counts)


def _index_chunks(task: IndexTask, chunk: int) -> BlockIndex:
    table = Table(task.cache, task.blocks)
    bounds = table.first_elements(task.rules.measured[0])
    starts = np.arange(task.lead, bounds[1], chunk)
    lengths = np.minimum(chunk, bounds[-1] - starts)
    counts = {"broken": task.blocks[0].broken}
    targets = _targets(table, task.rules, dict.fromkeys(task.rules.groups, (starts, lengths)), len(starts), counts)
    return _finish(task, (np.arange(len(starts)), starts, lengths, targets), counts)


def _targets(
    table: Table, rules: RowRules, ranges: dict[str, tuple[Ints, Ints]], entries: int, counts: dict[str, int]
) -> Ints:
    targets = np.zeros(entries, np.int64) + (not rules.targets_from)
    for name in rules.targets_from if entries else ():
        starts, sizes = ranges[name]
        # Nothing predicts a row's first token, and in a packed batch another row would.
        if rules.causal or (rules.packed and name.endswith("labels")):
            if not rules.causal:
                counts["first_label"] = int(_labelled(table, name, starts, np.minimum(sizes, 1)).sum())
            starts, sizes = starts + (sizes > 0), np.maximum(sizes - 1, 0)
        targets += sizes if name.endswith("input_ids") else _labelled(table, name, starts, sizes)
    return targets


def _labelled(table: Table, name: str, starts: Ints, sizes: Ints) -> Ints:
    values = table.spans(name, starts, sizes)
    features = len(values) // max(1, int(sizes.sum())) or 1
    return reduce_pieces(np.add, values[::features] != np.int16(IGNORED_LABEL), sizes)


def _finish(task: IndexTask, fields: tuple[Array, ...], counts: dict[str, int]) -> BlockIndex:
    if not task.rules.keep_untargeted:
        targeted = fields[-1] > 0
        counts["no_target"] = len(targeted) - int(targeted.sum())
        fields = tuple(field[targeted] for field in fields)
    columns = {
        name: Column(ColumnType("scalar", "int64"), field.astype(np.int32)) for name, field in zip(INDEX_FIELDS, fields)
    }
    lengths = columns["length"].values
    entries = write_block(task.cache, columns) if len(lengths) else None
    counted = {reason: count for reason, count in counts.items() if count}
    return BlockIndex(entries, int(lengths.sum(dtype=np.int64)), int(lengths.max(initial=0)), counted)
