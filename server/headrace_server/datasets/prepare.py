"""Prepares a source for one job: its contents, and the index that the job's rules give them."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from headrace.errors import DataError, JobError
from headrace.job import Source
from headrace_server.core.arrays import offsets_of
from headrace_server.core.columns import ColumnType
from headrace_server.core.digests import Digest, key_of
from headrace_server.core.row_workers import RowLimits
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.alignment import ColumnAligner
from headrace_server.datasets.comparison import BLOCKS_PER_TASK
from headrace_server.datasets.holdout import Division, divided_as_before, held_out_contents
from headrace_server.datasets.indexing import BlockIndex, IndexTask, TooLong, index_blocks
from headrace_server.datasets.masking import masking_of
from headrace_server.datasets.measuring import Sampled, measured_contents
from headrace_server.datasets.mistakes import check_cuts, check_unmeasured, check_work
from headrace_server.datasets.prepared import SKIP_REASONS, Amount, PreparedSource
from headrace_server.datasets.rules import RowRules, SourceUsage, check_alignment, row_rules, usage_of_prompts
from headrace_server.datasets.work import headroom_of, with_work
from headrace_server.ingest.contents import prepare_contents
from headrace_server.ingest.files import Roots
from headrace_server.ingest.media.references import HIDDEN
from headrace_server.ingest.records import Contents, Listing, place_of
from headrace_server.ingest.tokenizing import within_whisper_limits
from headrace_server.ingest.tokens.scanning import FEW_ROWS
from headrace_server.planning.passes import Shard
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache

LONGEST_ENTRY = 2**31 - 1  # the planner holds lengths in 32 bits


def prepare_source(
    cache: Cache,
    name: str,
    source: Source,
    usage: SourceUsage,
    listing: Listing,
    runner: TaskRunner,
    roots: Roots | None = None,
    limits: RowLimits | None = None,
    division: Division | None = None,
) -> PreparedSource:
    """`roots` are those under which the files that rows name must lie, and `limits` are for trying `process`.

    `division` is given after a change of the source.
    """
    as_stated, source = source, within_whisper_limits(source, listing.recipe)
    usage, headroom, roots = (
        replace(usage, loss=usage.loss or source.implied_loss),
        headroom_of(source),
        roots or Roots(),
    )
    if source.holdout and division:
        contents = divided_as_before(cache, name, listing, source.holdout, division, runner)
    elif source.holdout:
        side = None if usage.training else name
        contents = held_out_contents(cache, name, listing, source.holdout, side, bool(source.chunk), runner)
    else:
        contents = prepare_contents(cache, name, listing, runner)
    bounds = offsets_of(contents.shard_blocks).tolist()
    for files, blocks in zip(listing.shards, contents.shard_blocks):
        if not blocks:
            others = f" or in the {len(files) - 1} other files" if len(files) > 1 else ""
            raise DataError(f"it is empty: there are no rows in {files[0].name}{others}; check the path")
    types = _served_types(source, contents)
    check_work(source, usage, types)
    sampled = Sampled([], [])
    if listing.recipe.media:
        contents, sampled = measured_contents(cache, name, listing, contents, roots, runner)
    usage = usage_of_prompts(source, usage, types)
    aligned, contents, notes = ColumnAligner(cache, name, source, usage, listing, runner).align(contents)
    vocabulary = listing.recipe.vocabulary
    rules = row_rules(source, usage, types, aligned, vocabulary.eos_id if vocabulary else None)
    check_alignment(rules, usage.batch)
    check_unmeasured(cache, usage, rules, contents)
    if usage.mask_share:
        ids = {column: types[column] for column in rules.targets_from}
        rules = replace(rules, masking=masking_of(cache, vocabulary, ids, usage.mask_share))
    digests = {column: _digests(contents.blocks, column) for column in types if not column.startswith(HIDDEN)}
    stated_rules, rules = rules, rules.with_headroom(headroom)

    shard_blocks = [contents.blocks[start:stop] for start, stop in itertools.pairwise(bounds)]
    tasks = [task for blocks in shard_blocks for task in _index_tasks(cache, rules, blocks)]
    # The chunks of token files need no index, unless their targets depend on the tokens, or some are skipped.
    is_stored = not (listing.recipe.tokens and rules.chunk) or bool(rules.masking) or rules.is_costly
    indexes = _index(name, [replace(task, is_stored=is_stored) for task in tasks], runner)
    if not is_stored and _has_gaps(tasks, indexes, bounds):
        is_stored, indexes = True, _index(name, tasks, runner)
    first_ids = offsets_of([_ids_in(task) for task in tasks]).tolist()
    for index, first in zip(indexes, first_ids):
        if index.refused:
            raise _too_long(index.refused, first, listing, contents, as_stated, headroom)
    if not source.rate and _counts(indexes).keys() & {"truncated", "split"}:
        check_cuts(cache, name, source, rules, contents, runner)
    if (longest := max(index.longest for index in indexes)) > LONGEST_ENTRY:
        raise DataError(
            f"a row has {longest:,} tokens, and {LONGEST_ENTRY:,} is the limit; set `chunk`, or check `eos`"
        )
    entries = {number: index.entries for number, index in enumerate(indexes) if index.entries}
    stored = entries if is_stored else {}
    shards = _shards([indexes[start:stop] for start, stop in itertools.pairwise(bounds)], rules)
    index_digests = [_digests(list(entries.values()), field) for field in ("length", "targets")]
    if rules.masking and _counts(indexes).get("unknown_ids"):
        size = rules.masking.vocabulary_size
        notes.append(f"it has ids outside the tokenizer's {size:,}; check that they were made with that `tokenizer`")
    if (source.boundaries or source.holdout) and any(own.origin and own.origin.is_grouped for own in contents.blocks):
        notes.append(
            "its index has documents of several sequences, and `boundaries` and `holdout` take each sequence for a "
            "document; to keep documents whole, write the files without `--split-sentences`"
        )
    if source.boundaries and listing.lacks_eos:
        notes.append(
            "without an `eos` a flat file is one document, so `boundaries` finds none within it; give `flat` one"
        )
    prepared = PreparedSource(
        listing,
        contents,
        types,
        rules,
        entries=list(stored.values()),
        entry_blocks=list(stored),
        first_ids=[first_ids[number] for number in stored],
        shards=shards,
        longest=longest,
        counts=dict(
            Counter(_counts(indexes)) + Counter(truncated=contents.truncated, repeated_header=contents.repeated_headers)
        ),
        data_digest=key_of(sorted((column, own) for column, own in digests.items())),
        index_digest=key_of(index_digests, shards, *filter(None, [rules.masking])),
        served=sum((index.served for index in indexes if index.served), Amount()),
        lost=_lost(indexes, contents),
        notes=notes + sampled.notes,
        sampled_files=sampled.present,
    )
    if not rules.is_costly:
        return prepared
    trying = functools.partial(runner.announce, f"trying the processor of {name}")
    return with_work(cache, prepared, source, usage, stated_rules, roots, limits or RowLimits(), trying)


def _index(name: str, tasks: list[IndexTask], runner: TaskRunner) -> list[BlockIndex]:
    size = 1 if tasks[0].rules.masking and tasks[0].blocks[0].origin else BLOCKS_PER_TASK
    groups = [tasks[start : start + size] for start in range(0, len(tasks), size)]
    light = len(groups) == 1 or (not tasks[0].is_stored and sum(task.blocks[0].rows for task in tasks) <= FEW_ROWS)
    return list(itertools.chain(*runner.map(f"indexing {name}", index_blocks, groups, light=light)))


def _has_gaps(tasks: list[IndexTask], indexes: list[BlockIndex], bounds: list[int]) -> bool:
    """Whether any chunk is skipped, other than the single token that may end a shard."""
    for start, stop in itertools.pairwise(bounds):
        rules = tasks[start].rules
        tokens = sum(task.blocks[0].columns[rules.measured[0]].elements for task in tasks[start:stop])
        if tokens - sum(index.tokens for index in indexes[start:stop]) > 1:
            return True
    return False


def _served_types(source: Source, contents: Contents) -> dict[str, ColumnType]:
    if not source.chunk:
        return contents.types
    for name, own in contents.types.items():
        if own.kind != "list" and name in (source.columns or ()):
            raise JobError(f"a chunk joins several rows, so it has no one {name!r}; remove that from `columns`")
    return {name: own for name, own in contents.types.items() if own.kind == "list"}


def _digests(blocks: list[Block], column: str) -> tuple[Digest, Digest]:
    stored = [block.columns[column] for block in blocks]
    return Digest.joined(each.lengths_digest for each in stored), Digest.joined(each.values_digest for each in stored)


def _index_tasks(cache: Cache, rules: RowRules, blocks: list[Block]) -> Iterator[IndexTask]:
    if not rules.chunk:
        yield from (IndexTask(cache, rules, [block]) for block in blocks)
        return
    bounds = offsets_of([block.columns[rules.measured[0]].elements for block in blocks])
    for number in range(len(blocks)):
        lead = int(-bounds[number] % rules.chunk)
        has_chunks = bounds[number] + lead < bounds[number + 1]
        reach = int(bounds.searchsorted(bounds[number + 1] + -bounds[number + 1] % rules.chunk)) if has_chunks else 0
        yield IndexTask(cache, rules, blocks[number : max(reach, number + 1)], lead)


def _ids_in(task: IndexTask) -> int:
    block, rules = task.blocks[0], task.rules
    return len(range(task.lead, block.columns[rules.measured[0]].elements, rules.chunk)) if rules.chunk else block.rows


def _counts(indexes: list[BlockIndex]) -> dict[str, int]:
    return dict(sum((Counter(index.counts) for index in indexes), Counter()))


def _lost(indexes: list[BlockIndex], contents: Contents) -> dict[str, Amount]:
    lost = {"truncated": Amount(contents.truncated_tokens)} if contents.truncated else {}
    for reason, amount in itertools.chain.from_iterable(index.lost.items() for index in indexes):
        lost[reason] = lost.get(reason, Amount()) + amount
    return lost


def _shards(by_shard: list[list[BlockIndex]], rules: RowRules) -> list[Shard]:
    shards, first = [], 0
    for number, indexes in enumerate(by_shard):
        if not (rows := sum(index.entries.rows for index in indexes if index.entries)):
            reasons = {"too_long": f"are longer than {rules.max_length}", "no_target": "have no target"}
            counts = {key: count for key, count in _counts(indexes).items() if key in (*SKIP_REASONS, "truncated")}
            why = [f"{count:,} {reasons.get(reason, f'are {reason}')}" for reason, count in counts.items()]
            raise DataError(
                f"{f'entry {number} of `path`' if len(by_shard) > 1 else 'it'} is empty once rows are skipped: "
                f"{', '.join(why) or 'no row has a token'}; check `max_length`, `loss`, `where` and the labels"
            )
        shards.append(Shard(first, rows, sum(index.tokens for index in indexes)))
        first += rows
    return shards


def _too_long(
    found: TooLong, first: int, listing: Listing, contents: Contents, source: Source, headroom: float
) -> DataError:
    file, row = place_of(listing, contents, first + found.row)
    what = f"column {found.column!r}" if found.column else "it"
    limit = "its `max_length`" if found.column or source.max_length else "what fits the smallest batch"
    column = (source.columns or {}).get(found.column or "")
    limit = "Whisper's limit" if column and not column.max_length else limit
    rate = source.rate if column is None else column.audio and column.rate
    limit += f" with `headroom: {headroom:g}`" * (headroom > 1 and (column is None or bool(rate)))
    length, most = (f"{own} ({own / rate:.2f} s)" if rate else own for own in (found.length, found.limit))
    choices = ["skip"] if listing.recipe.media else ["skip", "truncate", "split"]
    *others, last = [choice for choice in choices if choice != source.too_long]
    return DataError(
        f"{file.name}, row {row}: {what} has length {length}, above {limit}, {most}; "
        f"raise the limit, or set `too_long` to {' or '.join(filter(None, [', '.join(others), last]))}"
    )
