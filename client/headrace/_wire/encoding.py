"""A frame whose rows stay outside protobuf, which would copy them five more times on their way.

On the wire it is still a plain `Frame`. Its `rows` come first, each behind a tag and a length that are padded to eight
bytes, so the reader can use them where they lie.
"""

from typing import Any, NamedTuple

import pyarrow as pa

from headrace_proto.v1 import headrace_pb2 as pb

READ_METHOD = "/headrace.v1.Feeder/Read"
LENGTH_DELIMITED = 2
LENGTH_SHIFTS = range(0, 35, 7)
ROWS_TAG = bytes([pb.Frame.ROWS_FIELD_NUMBER << 3 | LENGTH_DELIMITED | 0x80, 0x80, 0])
PREFIX_BYTES = len(ROWS_TAG) + len(LENGTH_SHIFTS)
# What the small objects of a batch take, so that frames of tiny batches also count towards the limits in bytes.
BATCH_BYTES = 256


class WireFrame(NamedTuple):
    frame: pb.Frame  # without its rows
    rows: list[pa.RecordBatch]

    @property
    def row_bytes(self) -> int:
        return sum(rows.get_total_buffer_size() for rows in self.rows)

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
        return cls(
            frame, [pa.ipc.open_stream(pa.py_buffer(each)).read_next_batch() for each in (*streams, *frame.rows)]
        )


class _Parts(list[Any]):
    """A file that keeps the buffers written to it, so that they are copied only once, when all are joined."""

    closed = False
    write = list.append
