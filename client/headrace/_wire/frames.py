"""Reads a frame into arrays, without copying its rows."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from headrace._wire.encoding import WireFrame
from headrace.errors import HeadraceError
from headrace_proto.v1 import headrace_pb2 as pb

Array = NDArray[Any]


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
        for column, array in zip(layout.columns, arrays):
            if column.kind == pb.ColumnLayout.KIND_STRING:
                self.strings[column.name] = array
            elif column.kind == pb.ColumnLayout.KIND_SCALAR:
                self.numbers[column.name] = Ragged(_flat(array), None)
            else:
                values = array.values.values if column.features else array.values
                self.numbers[column.name] = Ragged(_flat(values), np.diff(_flat(array.offsets)))

    def of_batch(self, number: int) -> slice:
        return slice(int(self.bounds[number]), int(self.bounds[number + 1]))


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
