"""Tells ranks that did not call `loader.change` alike. It is used from the event loop alone.

No rank waits for another. The first to make a change sets what the others must do: one that makes another is refused,
and when one goes past it, all are told in the replies to their reports. Trainers say all that is needed whenever they
open, so nothing has to survive a restart.
"""

import contextlib
import logging
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from headrace.errors import UsageError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.runs.run import RunRecord

log = logging.getLogger("headrace")

SHOWN_CHARS = 300


@dataclass(eq=False)
class Member:
    world: "World"
    rank: int
    calls: int
    step: int = 0
    handed_out: int = 0


@dataclass(eq=False)
class World:
    """The loaders that began together with one run."""

    calls: list[tuple[int, pb.ChangeCall]] = field(default_factory=list)  # each with the rank that first made it
    members: set[Member] = field(default_factory=set)
    loaders: dict[int, str] = field(default_factory=dict)  # by rank
    # Two loaders had one rank, as when a job is run twice at once, so it is not known which belong together.
    is_ambiguous: bool = False
    disagreement: str = ""

    def add(self, rank: int, calls: list[pb.ChangeCall]) -> None:
        for (first, made), own in zip(self.calls, calls):
            if (own.step, own.digest) != (made.step, made.digest):
                raise _refusal(f"rank {first} {_called(made)}, and rank {rank} {_called(own)}")
        if len(calls) <= (known := len(self.calls)):
            return
        for member in self.members:
            if member.rank != rank and member.calls == known and _is_past(member, calls[known]):
                raise _refusal(f"rank {rank} {_called(calls[known])}, and rank {member.rank} went on without that")
        self.calls += [(rank, own) for own in calls[known:]]

    def check(self, member: Member) -> None:
        if self.disagreement or member.calls >= len(self.calls):
            return
        first, made = self.calls[member.calls]
        if first != member.rank and _is_past(member, made):
            self.disagreement = (
                f"rank {first} {_called(made)}, and rank {member.rank} went on without that, so their steps no longer "
                f"belong together; call it alike on every rank, and resume from a checkpoint up to step {made.step:,}"
            )
            log.warning("ranks disagree: %r", self.disagreement)


def _is_past(member: Member, call: pb.ChangeCall) -> bool:
    """The position alone would blame a rank that has yet to go back to the step of the change."""
    return member.step > call.step and member.handed_out > call.handed_out


def _called(call: pb.ChangeCall) -> str:
    return f"called `loader.change({call.text[:SHOWN_CHARS]})` at step {call.step:,}"


def _refusal(difference: str) -> UsageError:
    log.warning("ranks disagree: %r", difference)
    return UsageError(f"{difference}; every rank must make the same changes, at the same steps")


class Agreement:
    def __init__(self) -> None:
        self._worlds: dict[Hashable, World] = {}
        self._members: dict[str, Member] = {}  # by the trainer's name

    @contextlib.contextmanager
    def joined(self, request: pb.OpenRequest, record: RunRecord) -> Iterator[None]:
        """Refuses a trainer whose changes differ from those of its other ranks."""
        own = request.change_log
        if request.alone or not own.loader:
            yield
            return
        key = record.user, own.origin or record.fingerprint, own.world, request.seat.world_size
        world = self._worlds.get(key) or World()
        world.is_ambiguous |= world.loaders.setdefault(own.process, own.loader) != own.loader
        if not world.is_ambiguous:
            world.add(own.process, list(own.calls))
        self._worlds[key] = world
        member = self._members[request.trainer] = Member(world, own.process, len(own.calls))
        world.members.add(member)
        try:
            yield
        finally:
            world.members.remove(member)
            if not world.members:
                del self._worlds[key]
            if self._members.get(request.trainer) is member:  # or it has opened again since
                del self._members[request.trainer]

    def report(self, report: pb.ReportRequest) -> str:
        """What the trainer must stop with, if anything."""
        if not (member := self._members.get(report.trainer)) or member.world.is_ambiguous:
            return ""
        member.step, member.handed_out = report.step, report.handed_out
        member.world.check(member)
        return member.world.disagreement
