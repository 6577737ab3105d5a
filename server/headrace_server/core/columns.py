"""Columns as flat NumPy arrays, which is how the server holds rows between reading and sending them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

from headrace_server.core.arrays import Array, offsets_of

# A missing string is stored as this one byte, which UTF-8 never uses.
NULL_STRING = b"\xff"
# A column that says why a row holds nothing, by the numbers of ABSENCES. Such rows keep their ids, and are counted.
BROKEN = "\x00broken"
ABSENCES = {"broken": 1, "filtered": 2, "held_out": 3, "not_held_out": 4}


@dataclass(frozen=True)
class ColumnType:
    kind: Literal["scalar", "list", "string", "object"]
    dtype: str  # the type served; the values may be held in a narrower one
    features: int = 0  # the values in each element of a list, or 0 if its elements are scalars

    def __str__(self) -> str:
        element = f"[{self.features}] {self.dtype}" if self.features else self.dtype
        return {
            "scalar": element,
            "list": f"lists of {element}",
        }.get(self.kind, f"{self.kind}s")


class Column(NamedTuple):
    type: ColumnType
    values: Array  # flat; a string's are its UTF-8 bytes, and an object's its encoding
    lengths: Array | None = None  # the elements of each row; None for scalars

    @classmethod
    def of_bytes(cls, own: ColumnType, rows: Sequence[bytes]) -> "Column":
        """Of strings or objects, as they are stored."""
        return cls(own, np.frombuffer(b"".join(rows), np.uint8), np.fromiter(map(len, rows), np.int64))

    @property
    def rows(self) -> int:
        return len(self.values if self.lengths is None else self.lengths)

    def narrowed(self) -> "Column":
        """Integers in the smallest type that holds them. Token ids mostly fit 16 bits, which halves every copy."""
        if self.values.dtype.kind not in "iu" or self.values.itemsize == 1:
            return self
        low, high = int(self.values.min(initial=0)), int(self.values.max(initial=0))
        for dtype in (np.uint8, np.int16, np.uint16, np.int32, np.int64):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return self._replace(values=self.values.astype(dtype, copy=False))
        raise OverflowError(high)

    def to_arrow(self) -> pa.Array:
        """Without a copy. Booleans stay a byte each, and strings and objects are plain bytes."""
        values = self.values.view(np.uint8) if self.values.dtype == bool else np.ascontiguousarray(self.values)
        buffer = pa.py_buffer(values)
        array = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])
        if self.lengths is None:
            return array
        offsets = pa.py_buffer(offsets_of(self.lengths))
        if self.type.kind != "list":
            return pa.Array.from_buffers(pa.large_binary(), self.rows, [None, offsets, buffer])
        if self.type.features:
            array = pa.FixedSizeListArray.from_arrays(array, self.type.features)
        return pa.Array.from_buffers(pa.large_list(array.type), self.rows, [None, offsets], children=[array])


def to_ipc(arrays: dict[str, pa.Array]) -> pa.Buffer:
    """An Arrow IPC stream of one record batch."""
    batch = pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))
    sink = pa.allocate_buffer(batch.schema.serialize().size + pa.ipc.get_record_batch_size(batch) + 64)
    stream = pa.FixedSizeBufferWriter(sink)
    with pa.ipc.new_stream(stream, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.slice(0, stream.tell())
