"""Decides how many steps go in a frame, and builds it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from headrace._wire.frames import BROKEN_KEY, SHAPES_KEY, WireFrame
from headrace._wire.protocol import USUAL_READ_BYTES
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.arrays import int32_if_fits, offsets_of, reduce_pieces
from headrace_server.core.columns import NULL_STRING, Column, ColumnType
from headrace_server.core.errors import about
from headrace_server.core.row_workers import RowWorkers
from headrace_server.datasets.processing import Processed, processed
from headrace_server.datasets.serving import Taken, row_seeds, transformed, transforms_of
from headrace_server.ingest.files import Roots
from headrace_server.planning.dealing import RankBatches, RankSpec
from headrace_server.planning.limits import Limits
from headrace_server.runs.run import Split, max_step_bytes, too_large

# A frame costs about 2 ms whatever its size, so larger is faster. gRPC's default limit on a message is 4 MiB.
SMALL_FRAME, LARGE_FRAME = 2**17, 15 * 2**18
# These bound what a frame becomes once it is padded, and how long it takes to deal.
FRAME_SLOTS = 2**21
FRAME_STEPS = 1024
INTEGER, INTEGERS = ColumnType("scalar", "int64"), ColumnType("list", "int32")


def frame_size(read_bytes: int) -> int:
    return min(read_bytes, LARGE_FRAME * max(1, read_bytes // USUAL_READ_BYTES))


def frame_stop(split: Split, first: int, stop: int, rank_spec: RankSpec, max_bytes: int) -> int:
    """The step at which the frame that starts at `first` ends."""
    _, _, stop = next(split.schedule.in_phases(first, stop))  # a change may pad rows in a new way
    # An endless run is not planned further just to fill a frame.
    steps = split.schedule.through(first + 2).steps[first : min(stop, first + FRAME_STEPS)]
    # Only a read that skipped `check_steps` comes to this, as that allows half as much.
    if steps["bytes"][0] > 2 * max_step_bytes(rank_spec.world_size):
        raise too_large(f"step {first:,} holds", steps["bytes"][0], rank_spec.world_size)
    padded = steps["bytes"] * np.maximum(steps["slots"] / np.maximum(steps["tokens"], 1), 1)
    shares = np.maximum(padded / max(max_bytes, SMALL_FRAME), steps["slots"] / FRAME_SLOTS)
    return first + max(1, int(np.cumsum(shares).searchsorted(rank_spec.world_size, "right")))


def build_frame(
    split: Split,
    first: int,
    stop: int,
    rank_spec: RankSpec,
    fetched: Mapping[int, Taken] | None = None,
    workers: RowWorkers | None = None,
    roots: Roots | None = None,
) -> WireFrame:
    """`fetched` has these steps' rows of some sources. `workers` and `roots` are for costly rows."""
    split = split.at(first)
    dealt_batches, rows = split.plan.deal(first, stop, rank_spec), []
    for source, entries in dealt_batches.rows.items():
        dataset, broken = split.datasets[source], {}
        ids, offsets, columns = taken = (fetched or {}).get(source) or dataset.take(entries)
        if dataset.source.work:
            name, own = split.plan.catalog.names[source], dealt_batches.sources == source
            seeds = row_seeds("process", split.job.seed, name, dealt_batches.passes(source), ids, offsets)
            batches = dealt_batches.sizes[own], dealt_batches.dummies[own]
            with about("source", name):
                made = processed(dataset, entries, taken, seeds, *batches, workers or RowWorkers(), roots or Roots())
            columns, broken, dealt_batches = made.columns, made.broken, _as_served(split, dealt_batches, source, made)
        rows.append(_rows_of(split, source, dealt_batches, (ids, offsets, columns), broken))
    steps = split.plan.steps(first, stop)
    frame = pb.Frame(
        first_step=first,
        steps=pb.Steps(
            batches=dealt_batches.counts.tolist(),
            epochs=steps["epoch"].tolist(),
            rows=steps["rows"].tolist(),
            tokens=steps["tokens"].tolist(),
            targets=steps["targets"].tolist(),
            lr_factors=split.schedule.lr_factors(first, stop + 1).tolist(),
        ),
        batches=pb.Batches(
            sources=(split.first_layout + dealt_batches.sources).tolist(),
            rows=dealt_batches.sizes.tolist(),
            tokens=dealt_batches.tokens.tolist(),
            targets=dealt_batches.targets.tolist(),
            weights=dealt_batches.weights.tolist(),
            dummies=dealt_batches.dummies.tolist(),
            shape_rows=dealt_batches.shapes[:, 1].tolist(),
            shape_widths=dealt_batches.shapes[:, 0].tolist(),
            slots=dealt_batches.slots.tolist(),
        ),
    )
    return WireFrame(frame, rows)


def _as_served(split: Split, batches: RankBatches, source: int, made: Processed) -> RankBatches:
    """A step's totals stay as planned, as the other ranks know nothing else. So each target keeps its weight."""
    own = batches.sources == source
    tokens, targets, slots = batches.tokens.copy(), batches.targets.copy(), batches.slots.copy()
    limits = Limits.of(split.job.smallest_batch_of(split.job.sources[split.plan.catalog.names[source]]))
    if not limits.buckets:
        slots[own] = limits.slots(made.lengths, batches.sizes[own])
    tokens[own], targets[own] = reduce_pieces(np.add, made.lengths * made.is_whole, batches.sizes[own]), made.targets
    dummies = batches.dummies | ((targets == 0) & (batches.targets > 0))
    tokens[dummies] = targets[dummies] = 0
    weights = batches.weights * np.where(targets == batches.targets, 1, targets / np.maximum(batches.targets, 1))
    return replace(batches, tokens=tokens, targets=targets, slots=slots, dummies=dummies, weights=weights)


def _rows_of(
    split: Split, source: int, dealt_batches: RankBatches, taken: Taken, broken: dict[int, str]
) -> pa.RecordBatch:
    dataset, name = split.datasets[source], split.plan.catalog.names[source]
    ids, offsets, columns = taken
    if transforms_of(rules := dataset.source.rules):
        columns = transformed(rules, taken, split.job.seed, name, dealt_batches.passes(source))
    if rules.boundaries:
        parts = dataset.documents(dealt_batches.rows[source])
        columns = columns | {"headrace:documents": Column(INTEGERS, parts.lengths.astype(np.int32), parts.counts)}
    head = {"headrace:id": Column(INTEGER, ids), "headrace:offset": Column(INTEGER, int32_if_fits(offsets))}
    notes: dict[bytes, Mapping[Any, Any]] = {
        BROKEN_KEY: broken,
        SHAPES_KEY: work.shapes if (work := dataset.source.work) else {},
    }
    marks = {key: json.dumps(list(own.items())) for key, own in notes.items() if own} or None
    return pa.RecordBatch.from_arrays(
        list(map(_for_wire, (head | columns).values())), [*head, *columns], metadata=marks
    )


def _for_wire(column: Column) -> pa.Array:
    array = column.to_arrow()
    if column.type.kind != "string" or column.lengths is None:
        return array
    present = column.lengths != 1
    present[~present] = column.values[offsets_of(column.lengths)[:-1][~present]] != NULL_STRING[0]
    validity = None if present.all() else pa.py_buffer(np.packbits(present, bitorder="little"))
    return pa.Array.from_buffers(pa.large_string(), len(array), [validity, *array.buffers()[1:]])
