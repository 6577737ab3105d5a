"""Hands a frame's rows to the row workers one by one, and joins what comes back into columns."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from headrace._wire.objects import encode_object
from headrace._wire.protocol import IGNORED_LABEL
from headrace.errors import DataError
from headrace.job.memory import MEMORY
from headrace.job.roles import is_ids
from headrace_server.core.arrays import Array, Ints, offsets_of, reduce_pieces
from headrace_server.core.columns import NULL_STRING, Column, ColumnType
from headrace_server.core.hashing import Seeds
from headrace_server.core.row_workers import RowWorkers
from headrace_server.datasets.dataset import Dataset
from headrace_server.datasets.measuring import PARALLEL_REQUESTS, split_bytes
from headrace_server.datasets.row_work import Fault, Item, Media, RowWork, Values
from headrace_server.datasets.serving import Taken
from headrace_server.ingest.files import Roots
from headrace_server.ingest.media import fetching
from headrace_server.ingest.media.audio import as_floats
from headrace_server.ingest.media.references import Reference, places_of, samples_of
from headrace_server.planning.passes import Entries

EXCLUDE = ". To resume a saved run without the row, leave its table as it is, and `exclude` it in `changes`"


class Processed(NamedTuple):
    columns: dict[str, Column]
    broken: dict[int, str]  # why, by position
    lengths: Ints  # as served
    is_whole: Array
    targets: Ints  # by batch


def items_of(dataset: Dataset, rows: Entries, taken: Taken, seeds: Seeds) -> tuple[list[Item], Callable[[int], str]]:
    """Also gives what names the row at a position."""
    source, (ids, offsets, columns) = dataset.source, taken
    work = source.work
    assert work
    firsts, origins = offsets_of(source.contents.file_rows), dataset.origin(rows.entries)
    numbers, files = firsts.searchsorted(origins, "right") - 1, source.listing.files
    whole = {name: columns[samples_of(name)].values.astype(np.int64) for name, rate in work.media.items() if rate}
    kept = work.rules.kept(whole, offsets) if whole else {}
    media = {}
    for name in work.media:
        sizes = [np.broadcast_to(own, len(ids)).tolist() for own in (*kept[name], whole[name])] if name in kept else []
        media[name] = list(map(Media, split_bytes(columns[name]), split_bytes(columns[places_of(name)]), *sizes))
    values = {name: _by_row(columns[name]) for name in work.given if name not in work.media}
    planned = zip(numbers.tolist(), rows.lengths.tolist(), rows.targets.tolist(), seeds.tolist())
    items = [
        Item(
            {name: own[at] for name, own in values.items()},
            {name: own[at] for name, own in media.items()},
            files[number],
            *rest,
        )
        for at, (number, *rest) in enumerate(planned)
    ]

    def describe(at: int) -> str:
        row = int(origins[at] - firsts[numbers[at]])
        return f"{items[at].holder.name}, row {row}" + f" (id {ids[at]})" * bool(row != ids[at])

    return items, describe


def run_on(workers: RowWorkers, work: RowWork, items: list[Item], describe: Callable[[int], str]) -> list[Any]:
    is_here = bool(work.work.process and work.work.process.target.startswith(MEMORY))
    return workers.map(work, items, describe, here=is_here or any(own.holder.name.startswith(MEMORY) for own in items))


def processed(
    dataset: Dataset,
    rows: Entries,
    taken: Taken,
    seeds: Seeds,
    sizes: Ints,
    dummies: Any,
    workers: RowWorkers,
    roots: Roots,
) -> Processed:
    """`sizes` and `dummies` are those of the batches that the rows make up."""
    source = dataset.source
    assert source.work
    work, (items, describe) = (
        RowWork(source.work, source.types, source.rules, roots),
        items_of(dataset, rows, taken, seeds),
    )
    _fetch_remote(items, roots)
    results, broken = run_on(workers, work, items, describe), {}
    if any(isinstance(result, Fault) for result in results):
        for files in source.sampled_files:
            fetching.check_any_exists(files, items[0].holder, roots)
    for at, result in enumerate(results):
        if isinstance(result, Fault):
            broken[at] = f"{describe(at)}: {result.reason}"
            if not (result.is_broken and source.work.skips_broken):
                remedy = ". `on_error: skip` would serve it with no targets" * result.is_broken
                raise DataError(broken[at] + remedy + EXCLUDE * source.work.training)
    is_whole = np.isin(np.arange(len(items)), list(broken), invert=True)
    targets = reduce_pieces(np.add, rows.targets * is_whole, sizes)
    # A mean over no targets is not a number, so such a batch keeps them, and is served with weight 0.
    keeps_targets, is_borrowed = np.repeat(targets == 0, sizes), np.repeat(dummies, sizes)
    for at in broken:
        results[at] = _stand_in(work, items[at])
        results[at] |= {} if keeps_targets[at] else _without_targets(work, results[at])
    in_audio = work.audio_columns
    columns = {
        name: _joined([row[name] for row in results], own, name in in_audio) for name, own in source.types.items()
    }
    lengths = {name: own.lengths for name, own in columns.items() if own.lengths is not None}
    served = source.rules.length_of(lengths, len(items)) if source.rules.measured else rows.lengths
    return Processed(columns, {at: why for at, why in broken.items() if not is_borrowed[at]}, served, is_whole, targets)


def _fetch_remote(items: list[Item], roots: Roots) -> None:
    """Many at once, as a worker would wait far longer for a small object than it takes to decode it."""
    found = [(item, name, Reference.decode(own.reference)) for item in items for name, own in item.media.items()]

    def fetch(item: Item, name: str, reference: Reference) -> None:
        media = item.media[name]
        item.media[name] = media._replace(place=fetching.copied_place(reference, media.place, item.holder, roots))

    if remote := [own for own in found if fetching.is_remote(own[2], own[0].holder) and not own[2].offset]:
        with ThreadPoolExecutor(PARALLEL_REQUESTS, "headrace-fetch") as pool:
            list(pool.map(fetch, *zip(*remote)))


def _by_row(column: Column) -> list[Any]:
    if column.lengths is None:
        return list(column.values)
    if column.type.kind != "list":
        return split_bytes(column)
    values = column.values.reshape(-1, column.type.features) if column.type.features else column.values
    return np.split(values, offsets_of(column.lengths)[1:-1])


def _joined(values: list[Any], own: ColumnType, is_audio: bool) -> Column:
    if own.kind == "scalar":
        return Column(own, np.array(values, own.dtype))
    if own.kind != "list":
        return Column.of_bytes(own, values)
    lengths = np.fromiter(map(len, values), np.int64)
    if is_audio and any(each.dtype != np.int16 for each in values):
        values = list(map(as_floats, values))
    column = Column(own, np.concatenate(values).ravel(), lengths)
    return column if is_audio else column.narrowed()


def _stand_in(work: RowWork, item: Item) -> Values:
    """A broken row's stored columns, with silence or zeros for the others."""
    row: Values = {}
    for name, own in work.types.items():
        if name in item.values and own == work.work.given[name]:
            row[name] = item.values[name]
        elif name in work.audio_columns:
            row[name] = np.zeros(item.media[name].samples, np.int16)
        elif own.kind == "list":
            length = min(max(work.work.usual_lengths[name], 1), item.length if work.rules.lines_up(name) else 2**31)
            length = item.length if work.rules.packed else length
            row[name] = np.zeros((length, own.features) if own.features else length, own.dtype)
        else:
            row[name] = {"scalar": 0, "string": NULL_STRING, "object": encode_object(None)}[own.kind]
    return row


def _without_targets(work: RowWork, row: Values) -> Values:
    rules = work.rules
    changed: Values = {
        name: np.full(np.shape(row[name]), IGNORED_LABEL, work.types[name].dtype) for name in work.work.labels
    }
    for ids in filter(is_ids, rules.targets_from):
        if rules.masking:  # a special token is never a target
            changed[ids] = np.full(len(row[ids]), rules.masking.mask_id)
        else:  # nor is a row's first
            changed |= {
                name: (row | changed)[name][:1] for name in rules.groups if rules.groups[name] == rules.groups[ids]
            }
    return changed
