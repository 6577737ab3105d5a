"""Finds the rank that the others wait for in their collectives, from the intervals in which each began none.

A rank is late for the part of such an interval in which another had already begun a later collective. That is a lower
bound, and ranks that do not synchronise are never late, however far apart they are.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace_proto.v1 import headrace_pb2 as pb

MAX_INTERVALS = 64
# A checkpoint or an evaluation is no habit, so the longest few intervals do not count, and a few others prove nothing.
IGNORED_LONGEST, FEWEST_INTERVALS = 3, 8
CLOCK_DRIFT = 1e-4


class Collectives(NamedTuple):
    begun: int = 0  # 0 if the trainer does not say
    offset: float = math.inf  # from the trainer's clock to the server's
    counts: Sequence[int] = ()
    starts: Sequence[float] = ()
    stops: Sequence[float] = ()

    def updated(self, told: pb.Collectives, now: float, elapsed: float) -> "Collectives":
        if not (told.begun and math.isfinite(told.clock)):
            return NO_COLLECTIVES
        # The quickest report so far gives the offset, so one that was held up makes no rank seem late.
        offset = min(self.offset + CLOCK_DRIFT * elapsed, now - told.clock)
        kept = min(MAX_INTERVALS, len(told.counts), len(told.starts), len(told.stops))
        return Collectives(told.begun, offset, told.counts[:kept], told.starts[:kept], told.stops[:kept])


NO_COLLECTIVES = Collectives()


def late_shares(trainers: Sequence[Collectives]) -> list[float]:
    """For each trainer, the share of its recent time in which another was waiting for it."""
    sizes = np.array([len(own.counts) for own in trainers], int)
    if np.count_nonzero(sizes) < 2:
        return [0.0] * len(trainers)
    # One row for each trainer. The shorter ones are filled with intervals that take no time and come after all others.
    counts, starts, stops = np.full((3, len(trainers), sizes.max()), np.inf)
    for row, own in enumerate(trainers):
        counts[row, : sizes[row]] = own.counts
        starts[row, : sizes[row]], stops[row, : sizes[row]] = np.add([own.starts, own.stops], own.offset)
    with np.errstate(all="ignore"):  # a report may hold any numbers
        order = counts.argsort(axis=None)
        first_reached = np.append(np.fmin.accumulate(starts.ravel()[order][::-1])[::-1], np.inf)
        passed = first_reached[counts.ravel()[order].searchsorted(counts, "right")]
        lengths, late = (np.nan_to_num(stops - since).clip(0) for since in (starts, np.maximum(starts, passed)))
        longest = lengths.argsort(axis=1)[:, -IGNORED_LONGEST:]
        ignored_length, ignored_late = (np.take_along_axis(own, longest, 1).sum(axis=1) for own in (lengths, late))
        span = stops[np.arange(len(sizes)), sizes - 1] - starts[:, 0] - ignored_length
        shares = np.nan_to_num((late.sum(axis=1) - ignored_late) / span).clip(0, 1)
    return [float(share) for share in shares * (sizes >= FEWEST_INTERVALS)]
