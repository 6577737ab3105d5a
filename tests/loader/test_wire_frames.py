import numpy as np
import pyarrow as pa
import pytest

from headrace._wire.frames import WireFrame
from headrace_proto.v1 import headrace_pb2 as pb


def stream_of(rows):
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), rows.schema) as writer:
        writer.write_batch(rows)
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize("sizes", [[], [0], [7, 120, 128], [2**14, 2**21 + 3]])
def test_a_wire_frame_is_a_plain_frame_on_the_wire_in_both_directions(sizes):
    rows = [pa.record_batch({"values": np.full(size, number, np.uint8)}) for number, size in enumerate(sizes)]
    head = pb.Frame(first_step=7, steps=pb.Steps(batches=[1, 2]))
    whole = pb.Frame(first_step=7, steps=head.steps, rows=list(map(stream_of, rows)))
    assert pb.Frame.FromString(WireFrame(head, rows).to_wire()) == whole
    for wire in WireFrame(head, rows).to_wire(), whole.SerializeToString():
        wire_frame = WireFrame.from_wire(wire)
        assert (wire_frame.frame.first_step, wire_frame.frame.steps, wire_frame.rows) == (7, head.steps, rows)


def test_rows_are_read_where_they_lie():
    wire = WireFrame(pb.Frame(), [pa.record_batch({"values": np.arange(size)}) for size in (3, 1000)]).to_wire()
    for rows in WireFrame.from_wire(wire).rows:
        assert np.shares_memory(np.frombuffer(rows[0].buffers()[1], np.uint8), np.frombuffer(wire, np.uint8))
