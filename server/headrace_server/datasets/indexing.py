"""Makes a block's index: an entry for each row that is served, or for each piece or chunk of one."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from headrace._wire.protocol import IGNORED_LABEL
from headrace.job.roles import is_ids
from headrace_server.core.arrays import Array, Ints, expand_ranges, int32_if_fits, offsets_of, reduce_pieces
from headrace_server.core.columns import ABSENCES, BROKEN, Column, ColumnType
from headrace_server.core.digests import key_of
from headrace_server.datasets.prepared import Amount
from headrace_server.datasets.rules import RowRules
from headrace_server.ingest.media.references import STATED_LENGTH
from headrace_server.ingest.tokens.table import table_of
from headrace_server.planning.cutting import cut_by_total
from headrace_server.storage.blocks import Block, all_present, write_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Located, Table, absences_in

INDEX_FIELDS = ("row", "offset", "length", "targets")
# Raise this when the same block and rules would give another record than before.
INDEX_VERSION = 2
# A block of token files stands for far more tokens than fit in memory.
PART_TOKENS = 2**24

Counts = dict[str, int]  # of rows, by reason
Ranges = dict[str, tuple[Ints, Ints]]  # for each list column, the first element of each entry and their count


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
    served: Amount | None = None
    lost: dict[str, Amount] = field(default_factory=dict)  # by the same reasons


@dataclass(frozen=True)
class IndexTask:
    cache: Cache
    rules: RowRules
    blocks: list[Block]  # the block, then those that its last chunk reaches into
    lead: int = 0  # elements of this block that end an earlier block's chunk
    is_stored: bool = True  # else the entries are only counted and digested

    @property
    def key(self) -> str:
        names, unstored = [block.name for block in self.blocks], [] if self.is_stored else ["unstored"]
        return key_of(INDEX_VERSION, names, self.rules, self.lead, *unstored)


def index_blocks(tasks: list[IndexTask]) -> list[BlockIndex]:
    indexes = []
    for task in tasks:
        found = task.cache.load("indexes", task.key, BlockIndex)
        if not found or (task.is_stored and not all_present(task.cache, filter(None, [found.entries]))):
            found = _index_chunks(task, task.rules.chunk) if task.rules.chunk else _index_rows(task)
            task.cache.save("indexes", task.key, found)
        indexes.append(found)
    return indexes


class _Screened(NamedTuple):
    """What the rules say of some rows by their lengths alone."""

    extents: Ranges
    whole: Ints  # each row's length before any cut
    long: Array
    skipped: dict[str, Array]  # by reason
    refused: TooLong | None


def extents_of(table: Table, rules: RowRules, name: str, located: Located) -> tuple[Ints, Ints]:
    if name not in rules.lengths_from:
        return table.extents(name, located)
    numbers = np.nan_to_num(np.ceil(table.scalars(rules.lengths_from[name], located).astype(np.float64)))
    return np.zeros(len(numbers), np.int64), numbers.clip(0, 2**40).astype(np.int64)


def _screen(table: Table, rules: RowRules, rows: Ints) -> _Screened:
    located, long, refused = table.locate(rows), np.zeros(len(rows), bool), None
    extents = {name: extents_of(table, rules, name, located) for name in rules.groups}
    lengths = {name: own for name, (_, own) in extents.items()}
    whole = rules.length_of(lengths, len(rows))
    absences = table.scalars(BROKEN, located) if table.blocks[0].broken else np.zeros(len(rows), np.uint8)
    for name, own, limit in [(None, whole, rules.max_length), *((n, lengths[n], m) for n, m in rules.limits.items())]:
        if limit and (over := (own > limit) & (absences == 0)).any():
            is_whole = (
                rules.too_long == "split" and not rules.lines_up(name)
                if name
                else rules.too_long == "truncate" and STATED_LENGTH in rules.measured
            )
            if rules.too_long == "error" or is_whole:
                refused = refused or TooLong(int(over.argmax()), name, int(own[over][0]), limit)
            long |= over
    skipped = {reason: absences == number for reason, number in ABSENCES.items()}
    return _Screened(extents, whole, long, skipped | {"too_long": long & (rules.too_long == "skip")}, refused)


def skip_reason(block: Table, rules: RowRules, row: Ints) -> tuple[str, int]:
    """Why one row of a block has no entry, and its length."""
    screened = _screen(block, rules, row)
    return next((reason for reason, own in screened.skipped.items() if own[0]), "no_target"), int(screened.whole[0])


def _index_rows(task: IndexTask) -> BlockIndex:
    rules, block, table = task.rules, task.blocks[0], table_of(task.cache, task.blocks)
    extents, whole, long, skipped, refused = _screen(table, rules, np.arange(block.rows))
    if refused:
        return BlockIndex(None, 0, 0, {}, refused)
    reason = {"truncate": "truncated", "split": "split"}.get(rules.too_long, "too_long")
    counts = _absent(task) | {reason: int(long.sum())}
    rows = np.flatnonzero(~np.any(list(skipped.values()), axis=0))
    offsets = np.zeros(len(rows), np.int64)
    if rules.too_long == "split" and (size := rules.piece_length):
        pieces = np.maximum(-(-whole[rows] // size), 1)
        rows, offsets = np.repeat(rows, pieces), expand_ranges(np.zeros_like(pieces), pieces) * size
    kept = rules.kept({name: own[rows] for name, (_, own) in extents.items()}, offsets)
    ranges = {name: (extents[name][0][rows] + passed, taken) for name, (passed, taken) in kept.items()}
    length = rules.planned(rules.length_of({name: taken for name, (_, taken) in kept.items()}, len(rows)))
    tokens, targets = _tokens(rules, ranges, len(rows)), _targets(table, rules, ranges, len(rows), counts)
    before = _amount(table, rules, {name: (at[long], own[long]) for name, (at, own) in extents.items()}, counts[reason])
    lost = Amount(
        before.tokens - int(tokens[long[rows]].sum()), max(0, before.targets - int(targets[long[rows]].sum()))
    )
    one_sided = _lacks_a_side(table, rules, ranges, extents, rows)
    useful = ((targets > 0) | rules.keep_untargeted) & ~one_sided
    counts["one_sided"] = int(one_sided.sum())
    if rules.too_long == "truncate":
        cut = [_ends_in_answer(table, rules, name, *ranges[name], extents[name][1][rows]) for name in rules.answers]
        counts["no_stop"] = int((np.any(cut, axis=0) & useful).sum())
    return _finish(task, (rows, offsets, length, targets), tokens, useful, counts, {reason: lost})


def _index_chunks(task: IndexTask, chunk: int) -> BlockIndex:
    table = table_of(task.cache, task.blocks)
    bounds = table.first_elements(task.rules.measured[0])
    starts = np.arange(task.lead, bounds[1], chunk)
    lengths = np.minimum(chunk, bounds[-1] - starts)
    counts = _absent(task)
    rules = task.rules
    if rules.boundaries and rules.targets_from and not rules.masking:
        parts = table.parts(rules.measured[0], starts, lengths)
        ranges = dict.fromkeys(rules.groups, (task.lead + offsets_of(parts.lengths)[:-1], parts.lengths))
        targets = reduce_pieces(np.add, _targets(table, rules, ranges, len(parts.lengths), counts), parts.counts)
    else:
        targets = _targets(table, rules, dict.fromkeys(rules.groups, (starts, lengths)), len(starts), counts)
    useful = (targets > 0) | rules.keep_untargeted
    return _finish(task, (np.arange(len(starts)), starts, lengths, targets), lengths, useful, counts, {})


def _absent(task: IndexTask) -> Counts:
    """What an evaluation set leaves to its source is no loss, and is not counted."""
    absences = absences_in(task.cache, task.blocks[0])
    return {reason: int((absences == own).sum()) for reason, own in ABSENCES.items() if reason != "not_held_out"}


def _amount(table: Table, rules: RowRules, ranges: Ranges, entries: int) -> Amount:
    return Amount(int(_tokens(rules, ranges, entries).sum()), int(_targets(table, rules, ranges, entries, {}).sum()))


def _tokens(rules: RowRules, ranges: Ranges, entries: int) -> Ints:
    """Columns that line up are one sequence, and count once. One that is never cut and not measured does not count."""
    names = [name for name in rules.groups if rules.too_long != "split" or rules.lines_up(name)]
    sequences = {rules.groups[name]: name for name in reversed(names) if name in rules.measured or name in rules.limits}
    return sum((ranges[name][1] for name in sequences.values()), np.zeros(entries, np.int64))


def _targets(table: Table, rules: RowRules, ranges: Ranges, entries: int, counts: Counts) -> Ints:
    targets = np.zeros(entries, np.int64) + (not rules.targets_from)
    for name in rules.targets_from if entries else ():
        starts, sizes = ranges[name]
        if rules.masking:
            bounds = offsets_of(cut_by_total(offsets_of(sizes), PART_TOKENS, entries)).tolist()
            for part in itertools.starmap(slice, itertools.pairwise(bounds)):
                ids = table.spans(name, starts[part], sizes[part])
                targets[part] += rules.masking.targets(ids, sizes[part])
                if len(ids) and not 0 <= int(ids.min()) <= int(ids.max()) < rules.masking.vocabulary_size:
                    counts["unknown_ids"] = 1
            continue
        if rules.skips_first(name) and not rules.causal:
            counts["first_label"] = int(_labelled(table, name, starts, np.minimum(sizes, 1)).sum())
        targets += _targets_in(table, rules, name, starts, sizes)
    return targets


def _targets_in(table: Table, rules: RowRules, name: str, starts: Ints, sizes: Ints) -> Ints:
    if rules.skips_first(name):
        starts, sizes = starts + (sizes > 0), np.maximum(sizes - 1, 0)
    return sizes if is_ids(name) or not len(sizes) else _labelled(table, name, starts, sizes)


def _labelled(table: Table, name: str, starts: Ints, sizes: Ints) -> Ints:
    values = table.spans(name, starts, sizes)
    features = len(values) // max(1, int(sizes.sum())) or 1
    return reduce_pieces(np.add, values[::features] != np.int16(IGNORED_LABEL), sizes)


def _lacks_a_side(table: Table, rules: RowRules, ranges: Ranges, extents: Ranges, rows: Ints) -> Array:
    found = np.zeros(len(rows), bool)
    for name in rules.sides:
        lacks = _targets_in(table, rules, name, *ranges[name]) == 0
        # An evaluation set or an auxiliary task need have no labels, so there only those that were cut off count.
        if rules.keep_untargeted or not name.startswith(("chosen", "rejected")):
            lacks[lacks] = _targets_in(table, rules, name, *(own[rows[lacks]] for own in extents[name])) > 0
        found |= lacks
    return found


def _ends_in_answer(table: Table, rules: RowRules, name: str, starts: Ints, kept: Ints, lengths: Ints) -> Array:
    """Whether each row is cut between two targets, of which the first is not the stop token."""
    cut: Array = (kept > 0) & (kept < lengths)
    if count := int(cut.sum()):
        values = table.spans(name, (starts + kept - 1)[cut], np.full(count, 2))
        last, following = values.reshape(count, 2, -1)[:, :, 0].astype(np.float64).T
        cut[cut] = (last != IGNORED_LABEL) & (following != IGNORED_LABEL) & (last != rules.stop_id)
    return cut


def _finish(
    task: IndexTask, fields: tuple[Array, ...], tokens: Ints, useful: Array, counts: Counts, lost: dict[str, Amount]
) -> BlockIndex:
    """Entries that are not useful are skipped, for want of a target."""
    served, untargeted = (Amount(int(tokens[own].sum()), int(fields[-1][own].sum())) for own in (useful, ~useful))
    counts = counts | {"no_target": len(useful) - int(useful.sum())}
    columns = {
        name: Column(ColumnType("scalar", "int64"), int32_if_fits(own[useful]))
        for name, own in zip(INDEX_FIELDS, fields)
    }
    lengths = columns["length"].values
    return BlockIndex(
        write_block(task.cache, columns, only_describe=not task.is_stored) if len(lengths) else None,
        int(lengths.sum(dtype=np.int64)),
        int(lengths.max(initial=0)),
        {reason: count for reason, count in counts.items() if count},
        served=served,
        lost={reason: own for reason, own in (lost | {"no_target": untargeted}).items() if counts[reason]},
    )
