"""Decides how trainers spread their reads over the feeders. It changes who reads what, and never what is served."""

import math

from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.runs.run import Split
from headrace_server.storage.blocks import SEGMENT

# A stripe of costly rows is one small read for each rank, so that many feeders work on the next few steps.
COSTLY_ROWS, COSTLY_BYTES = 32, 4 * 2**20
# Short rows share pages, so whoever serves part of a window reads all of it. Two feeders read the window in which
# a stripe ends, which with this many in a stripe makes a sixth more than the data.
WINDOWS = 6
# Longer rows are read about once whichever feeder serves them, and need the bandwidth of all feeders at once.
SHORT_ROW_BYTES = SEGMENT // 2 + 1024
SMALLEST_BYTES = 64 * 2**20  # or a tiny source would change feeders every few steps
# An endless run is planned as it is read, so a read that begins far ahead would hold up all the others.
MOST_STEPS = 1024


def striping_of(split: Split) -> pb.Striping | None:
    """None if each rank should stay with a feeder of its own."""
    steps, catalog = split.schedule.through(1).steps, split.schedule.catalog
    rows, size = max(1.0, steps["rows"].mean()), max(1.0, steps["bytes"].mean())
    if any(dataset.source.rules.is_costly for dataset in split.datasets):
        count = max(1, int(catalog.ranks * min(COSTLY_ROWS / rows, COSTLY_BYTES / size)))
        return pb.Striping(steps=count, bytes=int(count * size), costly=True)
    if size / rows > SHORT_ROW_BYTES or all(dataset.is_remote for dataset in split.datasets):
        return None
    windows = {each.source: each.plan.shard.rows // each.plan.windows for each in catalog.passes}
    fewest = min(SMALLEST_BYTES / size, MOST_STEPS if split.schedule.length is None else math.inf)
    count = 1 + int(max(WINDOWS * sum(windows.values()) / rows, fewest))
    return pb.Striping(steps=count, bytes=int(count * size))
