import pytest

from headrace.parcels import Parcel
from headrace_proto.v1 import headrace_pb2 as pb


@pytest.mark.parametrize("sizes", [[], [0], [8, 120, 128], [2**14, 2**21 + 8]])
def test_a_parcel_is_a_plain_frame_on_the_wire_in_both_directions(sizes):
    rows = [bytes([number]) * size for number, size in enumerate(sizes)]
    head = pb.Frame(first_step=7, steps=pb.Steps(batches=[1, 2]))
    whole = pb.Frame(first_step=7, steps=head.steps, rows=rows)
    assert pb.Frame.FromString(Parcel(head, rows).to_wire()) == whole
    for wire in Parcel(head, rows).to_wire(), whole.SerializeToString():
        parcel = Parcel.from_wire(wire)
        assert (parcel.frame.first_step, parcel.frame.steps, list(map(bytes, parcel.rows))) == (7, head.steps, rows)
