"""Turns a trainer's running totals into what is new since its last report.

Reports are input. A total that goes down, a time that is no time and a source that the job lacks all add nothing.
"""

from collections.abc import Container
from dataclasses import dataclass, field

from headrace_proto.v1 import headrace_pb2 as pb

BY_SOURCE = "tokens", "rows", "batches", "dummies", "slots"
SECONDS = "wait_seconds", "active_seconds", "pad_seconds"
TOTALS = *BY_SOURCE, *SECONDS, "received_bytes", "reconnects"
LONGEST_SECONDS = 1e9

SourceKey = tuple[str, str]  # the evaluation set, or "" for training, and the source


def no_totals() -> dict[str, float]:
    return dict.fromkeys(TOTALS, 0)


def seconds_or_zero(value: float) -> float:
    return value if 0 <= value <= LONGEST_SECONDS else 0.0


@dataclass
class Gain:
    totals: dict[str, float] = field(default_factory=no_totals)
    training: dict[str, dict[str, int]] = field(default_factory=dict)  # by source


class Marks:
    """The highest totals that one trainer has reported."""

    def __init__(self, from_zero: bool) -> None:
        """A trainer that read from an earlier server is not counted from zero, but from its first report."""
        self._counting = from_zero
        self._highest: dict[object, float] = {}

    def advance(self, report: pb.ReportRequest, known: Container[SourceKey]) -> Gain:
        gain = Gain()
        for name in SECONDS:
            gain.totals[name] = self._raise(name, seconds_or_zero(getattr(report, name)))
        for name in "received_bytes", "reconnects":
            gain.totals[name] = self._raise(name, getattr(report, name))
        for received in report.received:
            if (key := (received.eval, received.source)) in known:
                new = {name: int(self._raise((key, name), getattr(received, name))) for name in BY_SOURCE}
                for name, amount in new.items():
                    gain.totals[name] += amount
                if not received.eval:
                    gain.training.setdefault(received.source, new)
        if not self._counting:
            self._counting = True
            return Gain(no_totals() | {"reconnects": 1})
        return gain

    def _raise(self, key: object, total: float) -> float:
        before = self._highest.get(key, 0)
        if total <= before:
            return 0
        self._highest[key] = total
        return total - before
