"""Decides how many steps go in a frame, and builds it."""

import numpy as np

from headrace.errors import LimitError
from headrace.parcels import Parcel
from headrace.protocol import MAX_FRAME_BYTES, USUAL_READ_BYTES
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.planning.dealing import Seat
from headrace_server.runs.run import Split

# A frame costs about 2 ms whatever its size, so larger is faster. gRPC's default limit on a message is 4 MiB.
SMALL_FRAME, LARGE_FRAME = 2**17, 15 * 2**18
# These bound what a frame becomes once it is padded, and how long it takes to deal.
FRAME_SLOTS = 2**21
FRAME_STEPS = 1024


def frame_size(read_bytes: int) -> int:
    return min(read_bytes, LARGE_FRAME * max(1, read_bytes // USUAL_READ_BYTES))


def frame_stop(split: Split, first: int, stop: int, seat: Seat, max_bytes: int) -> int:
    """The step at which the frame that starts at `first` ends."""
    # An endless run is not planned further just to fill a frame.
    steps = split.schedule.through(first + 2).steps[first : min(stop, first + FRAME_STEPS)]
    room = min(FRAME_SLOTS, max(max_bytes, SMALL_FRAME) / split.bytes_per_token) * seat.world_size
    if (size := steps["tokens"][0] * split.bytes_per_token / seat.world_size) > MAX_FRAME_BYTES / 2:
        raise LimitError(
            f"step {first} holds about {size / 2**20:,.0f} MiB for each rank, past the limit of "
            f"{MAX_FRAME_BYTES // 2**21:,} MiB; use more ranks, smaller batches or a lower `accumulate`"
        )
    return first + max(1, int(np.cumsum(steps["slots"]).searchsorted(room, "right")))


def build_frame(split: Split, first: int, stop: int, seat: Seat) -> Parcel:
    hand = split.dealer.deal(first, stop, seat)
    steps = split.schedule.through(stop).steps[first:stop]
    frame = pb.Frame(
        first_step=first,
        steps=pb.Steps(
            batches=hand.counts.tolist(),
            epochs=steps["epoch"].tolist(),
            rows=steps["rows"].tolist(),
            tokens=steps["tokens"].tolist(),
            targets=steps["targets"].tolist(),
            lr_factors=split.schedule.lr_factors(first, stop + 1).tolist(),
        ),
        batches=pb.Batches(
            sources=hand.sources.tolist(),
            rows=hand.sizes.tolist(),
            tokens=hand.tokens.tolist(),
            targets=hand.targets.tolist(),
            weights=hand.weights.tolist(),
            dummies=hand.dummies.tolist(),
            shape_rows=hand.shapes[:, 1].tolist(),
            shape_widths=hand.shapes[:, 0].tolist(),
            slots=hand.slots.tolist(),
        ),
    )
    return Parcel(frame, [split.readers[source].encode(rows) for source, rows in hand.rows.items()])
