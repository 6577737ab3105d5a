"""Where each row goes in the padded batches of a frame, and which tensors a source has. It needs only lengths."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from headrace._wire.frames import PCM_SCALE, Array, SourceRows
from headrace._wire.protocol import IGNORED_LABEL
from headrace.job.roles import ATTENTION_MASK, LABELS, beside, is_ids, is_labels
from headrace_proto.v1 import headrace_pb2 as pb

Inputs = dict[str, Any]


class Output(NamedTuple):
    """A tensor that is made from a column."""

    name: str
    kind: Literal["values", "mask", "positions"]
    dtype: str = "int64"
    pad: float = 0
    ignore_first: bool = False  # a row's first label would be predicted from padding or from another row


class Placement(NamedTuple):
    """One column of all batches, laid end to end. A line is a row or a document, or holds only padding."""

    lengths: Array  # by line
    widths: Array  # by line
    lines: Array  # by batch
    shapes: list[tuple[int, ...]]  # by batch, without the features
    bounds: list[int]  # where each batch starts, and the last one ends
    left: bool = False

    @property
    def starts(self) -> Array:
        """Where each line's first value goes."""
        ends: Array = np.cumsum(self.widths)
        starts: Array = ends - (self.lengths if self.left else self.widths)
        return starts


class PackedSequences(NamedTuple):
    """Where the rows of packed batches begin and end."""

    ends: Array  # all batches' `cu_seq_lens`, end to end
    bounds: list[int]  # where each batch's start in `ends`, and the last one's stop
    longest: list[int]  # by batch


class PaddingPlan(NamedTuple):
    """All that a padder needs to know of one column in a frame."""

    values: Array  # without padding: [elements], or [elements, features]
    placement: Placement
    outputs: list[Output]
    sequences: PackedSequences | None  # only for the column that a source is measured by

    @property
    def scale(self) -> float:
        """What the values are multiplied by. Audio stays in 16 bits until it is padded, on whichever device."""
        return PCM_SCALE if self.values.dtype == np.int16 and self.outputs[0].dtype == "float32" else 1

    def shapes_of(self, output: Output) -> list[tuple[int, ...]]:
        features = self.values.shape[1:] if output.kind == "values" else ()
        return [shape + features for shape in self.placement.shapes] if features else self.placement.shapes


def padding_plans(rows: SourceRows) -> list[PaddingPlan]:
    layout, plans = rows.layout, []
    for column in layout.columns:
        if column.name in rows.numbers:
            values, placement = rows.numbers[column.name].values, placement_of(rows, column)
            values = values.reshape(-1, column.features) if column.features else values
            if rows.documents is not None:
                placement = _by_document(placement, rows.documents)
            is_leader = _has_sequences(layout) and column.name == layout.length_column
            sequences = _sequences(placement) if is_leader else None
            plans.append(PaddingPlan(values, placement, outputs_of(layout, column), sequences))
    return plans


def _has_sequences(layout: pb.SourceLayout) -> bool:
    """Whether attention goes by positions and `cu_seq_lens`. An encoder finds a padded batch's padding by its mask."""
    return layout.packed or (layout.documents and not layout.masked)


def sequence_inputs(sequences: PackedSequences, ends: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """What attention kernels need for packed batches. With a cache, models would attend across rows."""
    return {
        "cu_seq_lens_q": ends,
        "cu_seq_lens_k": ends,
        "max_length_q": sequences.longest,
        "max_length_k": sequences.longest,
        "use_cache": [False] * len(ends),
    }


def by_batch(by_name: Mapping[str, Iterable[Any]], count: int) -> Iterator[Inputs]:
    return (dict(zip(by_name, values)) for _, *values in zip(range(count), *by_name.values()))


def outputs_of(layout: pb.SourceLayout, column: pb.ColumnLayout) -> list[Output]:
    name, names = column.name, {each.name for each in layout.columns}
    pad = column.pad_float if column.HasField("pad_float") else column.pad_integer
    if column.kind != pb.ColumnLayout.KIND_LIST:
        return [Output(name, "values", column.dtype, pad)]
    first_unpredictable = (_has_sequences(layout) and not layout.masked) or (layout.causal and column.pad_left)
    ignore_first = first_unpredictable and is_labels(name)
    unsigned = np.dtype(column.dtype).kind in "bu"  # and so unable to hold an ignored label
    outputs = [Output(name, "values", "int64" if ignore_first and unsigned else column.dtype, pad, ignore_first)]
    # A model that is given this mask attends across documents.
    if column.mask and not layout.packed and not (_has_sequences(layout) and column.mask == ATTENTION_MASK):
        outputs.append(Output(column.mask, "mask"))
    if (layout.packed or layout.documents) and name == layout.length_column:
        outputs.append(Output("position_ids", "positions"))
    elif is_ids(name) and column.pad_left and (positions := beside(name, "position_ids")) not in names:
        outputs.append(Output(positions, "positions"))
    if is_ids(name) and layout.causal and not column.prompt and (labels := beside(name, LABELS)) not in names:
        outputs.append(Output(labels, "values", "int64", IGNORED_LABEL, first_unpredictable))
    return outputs


def placement_of(rows: SourceRows, column: pb.ColumnLayout) -> Placement:
    lengths, multiple = rows.numbers[column.name].lengths, 1 if column.unrounded else rows.layout.pad_multiple or 1
    if lengths is not None and rows.layout.packed:
        return _packed_placement(rows, lengths, multiple)
    lines = np.maximum(rows.sizes, rows.shape_rows)
    if lengths is None:
        own = _with_fillers(np.ones(len(rows.ids), np.int64), rows, lines)
        return Placement(own, np.ones_like(own), lines, [(count,) for count in lines.tolist()], _bounds(lines))
    widths = rows.shape_widths
    if not widths.any():
        widths = _round_up(np.maximum.reduceat(lengths, rows.bounds[:-1]), multiple)
    elif column.fixed_width:
        widths = np.minimum(widths, column.fixed_width) if column.capped else np.full_like(widths, column.fixed_width)
    shapes: list[tuple[int, ...]] = list(zip(lines.tolist(), widths.tolist()))
    own = _with_fillers(lengths, rows, lines)
    return Placement(own, np.repeat(widths, lines), lines, shapes, _bounds(lines * widths), column.pad_left)


def _packed_placement(rows: SourceRows, lengths: Array, multiple: int) -> Placement:
    """Padding up to `pad_multiple` is a sequence of its own, so no real row attends to it."""
    tokens = np.add.reduceat(lengths, rows.bounds[:-1])
    totals = _round_up(tokens, multiple)
    short = totals > tokens
    ends = rows.bounds[1:][short]
    own, widths = np.insert(lengths, ends, 0), np.insert(lengths, ends, (totals - tokens)[short])
    return Placement(own, widths, rows.sizes + short, [(1, total) for total in totals.tolist()], _bounds(totals))


def _by_document(placement: Placement, lengths: Array) -> Placement:
    """The same slots, with a line for each part of a document and one for each run of padding."""
    gaps, ends = placement.widths - placement.lengths, np.cumsum(placement.lengths)
    at = np.cumsum(lengths).searchsorted((ends - placement.lengths if placement.left else ends)[gaps > 0], "right")
    widths = np.insert(lengths.astype(np.int64), at, gaps[gaps > 0])
    lines = np.diff(np.cumsum(widths).searchsorted(placement.bounds, "right"))
    return Placement(np.insert(lengths.astype(np.int64), at, 0), widths, lines, placement.shapes, placement.bounds)


def _sequences(placement: Placement) -> PackedSequences:
    firsts = np.array(_bounds(placement.lines)[:-1])
    ends = np.cumsum(placement.widths) - np.repeat(placement.bounds[:-1], placement.lines)
    longest = np.maximum.reduceat(placement.widths, firsts)
    return PackedSequences(np.insert(ends, firsts, 0).astype(np.int32), _bounds(placement.lines + 1), longest.tolist())


def _with_fillers(lengths: Array, rows: SourceRows, lines: Array) -> Array:
    missing = lines - rows.sizes
    return np.insert(lengths, np.repeat(rows.bounds[1:], missing), 0) if missing.any() else lengths


def _round_up(widths: Array, multiple: int) -> Array:
    rounded: Array = -(-np.maximum(widths, 1) // multiple) * multiple
    return rounded


def _bounds(sizes: Array) -> list[int]:
    return [0, *np.cumsum(sizes).tolist()]
