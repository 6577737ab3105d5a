"""Decides how many steps go in a frame, and builds it."""

import numpy as np

from headrace.errors import LimitError
from headrace.parcels import Parcel
from headrace.protocol import MAX_FRAME_BYTES, USUAL_READ_BYTES
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.planning.dealing import Seat
from headrace_server.runs.run import Run, Split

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
    # Only a read that skipped `check_steps` comes to this, as that allows half as much.
    if steps["bytes"][0] > 2 * max_step_bytes(seat.world_size):
        raise _too_large(f"step {first:,} holds", steps["bytes"][0], seat.world_size)
    padded = steps["bytes"] * np.maximum(steps["slots"] / np.maximum(steps["tokens"], 1), 1)
    shares = np.maximum(padded / max(max_bytes, SMALL_FRAME), steps["slots"] / FRAME_SLOTS)
    return first + max(1, int(np.cumsum(shares).searchsorted(seat.world_size, "right")))


def max_step_bytes(world_size: int) -> float:
    """Half of what a message holds, as a step's rows may be larger than the mean, and ranks get unequal parts."""
    return MAX_FRAME_BYTES / 2 * world_size


def check_steps(run: Run, world_size: int) -> None:
    """Refuses before step 0 a run that would come to a step too large to send."""
    limit = max_step_bytes(world_size)
    for name, split in [("", run.train), *run.eval.items()]:
        if (largest := split.largest_step(limit)) > limit:
            sizes, where = split.schedule.through(1).steps["bytes"], f" of evaluation set {name!r}" * bool(name)
            step = int((sizes > limit).argmax())
            if sizes[step] > limit:
                raise _too_large(f"step {step:,}{where} holds", sizes[step], world_size)
            raise _too_large("a later step of this endless run can hold", largest, world_size)


def _too_large(what: str, size: float, world_size: int) -> LimitError:
    return LimitError(
        f"{what} about {size / world_size / 2**20:,.0f} MiB for each rank in a world of {world_size:,}, past the limit "
        f"of {max_step_bytes(1) / 2**20:,.0f} MiB; use more ranks, smaller batches or a lower `accumulate`"
    )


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
