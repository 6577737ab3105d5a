"""Writes a frame, and reads it into arrays without copying its rows.

The rows stay outside protobuf, which would copy them five more times. On the wire it is still a plain `Frame`, whose
`rows` come first, each behind a tag and a length padded to eight bytes, so the reader can use them where they lie.
"""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace.errors import HeadraceError
from headrace_proto.v1 import headrace_pb2 as pb

READ_METHOD = "/headrace.v1.Feeder/Read"
LENGTH_DELIMITED = 2
LENGTH_SHIFTS = range(0, 35, 7)
ROWS_TAG = bytes([pb.Frame.ROWS_FIELD_NUMBER << 3 | LENGTH_DELIMITED | 0x80, 0x80, 0])
PREFIX_BYTES = len(ROWS_TAG) + len(LENGTH_SHIFTS)
# What the small objects of a batch take, so that frames of tiny batches also count towards the limits in bytes.
BATCH_BYTES = 256
# A float32 column that comes as int16 holds audio, whose samples are so many times this.
PCM_SCALE = 2**-15
# In the metadata of a source's rows: the JSON of [position, reason] for each that was found broken as it was served.
BROKEN_KEY = b"headrace:broken"
# And of the shape of each column's features, where they have several axes, as an image's.
SHAPES_KEY = b"headrace:shapes"
Array = NDArray[Any]


class WireFrame(NamedTuple):
    frame: pb.Frame  # without its rows
    rows: list[pa.RecordBatch]

    @property
    def row_bytes(self) -> int:
        return sum(rows.get_total_buffer_size() for rows in self.rows)

    @property
    def broken_rows(self) -> int:
        return sum(len(_noted(rows, BROKEN_KEY)) for rows in self.rows)

    @property
    def size(self) -> int:
        return self.row_bytes + BATCH_BYTES * len(self.frame.batches.rows)

    def to_wire(self) -> bytes:
        parts = []
        for rows in self.rows:
            with pa.ipc.new_stream(stream := _Parts(), rows.schema) as writer:
                writer.write_batch(rows)
            size = sum(map(len, stream))
            length = bytes(size >> shift & 0x7F | 0x80 * (shift != LENGTH_SHIFTS[-1]) for shift in LENGTH_SHIFTS)
            parts += [ROWS_TAG, length, *stream]
        return b"".join([*parts, self.frame.SerializeToString()])

    @classmethod
    def from_wire(cls, wire: bytes) -> "WireFrame":
        rest, streams = memoryview(wire), []
        while rest[: len(ROWS_TAG)] == ROWS_TAG:
            length = sum((byte & 0x7F) << shift for byte, shift in zip(rest[len(ROWS_TAG) :], LENGTH_SHIFTS))
            streams.append(rest[PREFIX_BYTES : PREFIX_BYTES + length])
            rest = rest[PREFIX_BYTES + length :]
        frame = pb.Frame.FromString(bytes(rest))
        readers = (pa.ipc.open_stream(pa.py_buffer(each)) for each in (*streams, *frame.rows))
        return cls(frame, [reader.read_next_batch() for reader in readers])


class _Parts(list[Any]):
    """A file that keeps the buffers written to it, so that they are copied only once, when all are joined."""

    closed = False
    write = list.append


class Ragged(NamedTuple):
    values: Array  # flat, and maybe narrower than the type served
    lengths: Array | None  # None for scalars


class SourceRows:
    """One source's rows in a frame, in the order of its batches."""

    def __init__(
        self, layout: pb.SourceLayout, batch: pa.RecordBatch, sizes: Array, shape_rows: Array, widths: Array
    ) -> None:
        self.layout = layout
        self.name = layout.name
        self.sizes, self.shape_rows, self.shape_widths = sizes, shape_rows, widths  # by batch; no fixed shape is 0
        self.bounds = np.concatenate([[0], np.cumsum(sizes)])
        ids, offsets, *arrays = batch.columns
        self.ids, self.offsets = _flat(ids), _flat(offsets)
        self.numbers: dict[str, Ragged] = {}
        self.strings: dict[str, pa.Array] = {}
        self.objects: dict[str, pa.Array] = {}  # still encoded
        self.broken: dict[int, str] = _noted(batch, BROKEN_KEY)  # why, by position
        self.feature_shapes: dict[str, list[int]] = _noted(batch, SHAPES_KEY)
        # The lengths of all rows' parts of documents, end to end.
        self.documents = _flat(arrays[-1].values) if layout.documents else None
        for column, array in zip(layout.columns, arrays):
            if column.kind == pb.ColumnLayout.KIND_STRING:
                self.strings[column.name] = array
            elif column.kind == pb.ColumnLayout.KIND_OBJECT:
                self.objects[column.name] = array
            elif column.kind == pb.ColumnLayout.KIND_SCALAR:
                self.numbers[column.name] = Ragged(_flat(array), None)
            else:
                values = _flat(array.values.values if column.features else array.values)
                self.numbers[column.name] = Ragged(values, np.diff(_flat(array.offsets)))

    def of_batch(self, number: int) -> slice:
        return slice(int(self.bounds[number]), int(self.bounds[number + 1]))

    def broken_in(self, number: int) -> dict[int, str]:
        """A batch's rows that were found broken as they were served, by id, each with the reason."""
        own = self.of_batch(number)
        return {int(self.ids[at]): reason for at, reason in self.broken.items() if own.start <= at < own.stop}


def _noted(batch: pa.RecordBatch, key: bytes) -> dict[Any, Any]:
    pairs = (batch.schema.metadata or {}).get(key)
    return dict(json.loads(pairs)) if pairs else {}


def _numpy_type(number: pa.DataType) -> str:
    """Not `to_pandas_dtype`, which in older pyarrow needs pandas."""
    return f"float{number.bit_width}" if pa.types.is_floating(number) else str(number)


def _flat(array: pa.Array) -> Array:
    # Not `to_numpy`, which imports pandas if it is installed.
    return np.frombuffer(array.buffers()[1] or b"", _numpy_type(array.type), len(array))


class Frame:
    """Consecutive steps of this rank."""

    def __init__(self, wire_frame: WireFrame, split: pb.Split, expected_first: int) -> None:
        message = wire_frame.frame
        steps, batches = message.steps, message.batches
        if message.first_step != expected_first or not steps.batches:
            raise HeadraceError(f"step {expected_first} was asked for and {message.first_step} came; report this fault")
        self.first, self.stop = expected_first, expected_first + len(steps.batches)
        self.lr_factors = list(steps.lr_factors)
        self._steps, self._batches = steps, batches
        sources, sizes = list(batches.sources), list(batches.rows)
        self.rows: dict[int, SourceRows] = {}
        self.row_bytes, self.size = wire_frame.row_bytes, wire_frame.size
        by_batch = np.array([sources, sizes, list(batches.shape_rows), list(batches.shape_widths)], np.int64)
        for source, batch in zip(sorted(set(sources)), wire_frame.rows):
            self.rows[source] = SourceRows(split.sources[source], batch, *by_batch[1:, by_batch[0] == source])

    def steps(self) -> Iterator[tuple[int, int, float, int, int, int]]:
        own = self._steps
        return zip(own.batches, own.epochs, self.lr_factors, own.rows, own.tokens, own.targets)

    def batches(self) -> Iterator[tuple[int, int, int, float, bool]]:
        own = self._batches
        return zip(own.sources, own.tokens, own.targets, own.weights, own.dummies)

    def amounts(self) -> Iterator[tuple[int, int, int]]:
        """Each batch's source, rows and slots."""
        return zip(self._batches.sources, self._batches.rows, self._batches.slots)
