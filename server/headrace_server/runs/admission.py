"""Reads a request to open, and answers it. The server and the loader in the process both go through here."""

import copy
from concurrent.futures import Future
from typing import IO

from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.runs.identity import check_resume, identity_of, read_state, state_of
from headrace_server.runs.layouts import describe_split
from headrace_server.runs.limits import check_steps
from headrace_server.runs.opening import OpenRun
from headrace_server.runs.warnings import OLDER_FILES, warnings_for


class OpenedRun:
    """What is the same for every rank of a run is worked out once."""

    def __init__(self, opened: OpenRun) -> None:
        self.opened, self.run = opened, opened.run
        try:
            self._identity = identity_of(self.run)
            self._answer = pb.Opened(
                fingerprint=self.run.record.fingerprint,
                state=state_of(self._identity),
                train=describe_split(self.run.train),
                eval={name: describe_split(split) for name, split in self.run.eval.items()},
                warnings=warnings_for(opened.run),
            )
        except BaseException:
            opened.close()
            raise

    def shared(self, pin: IO[bytes], files_changed: bool = False) -> "OpenedRun":
        """The same run, under a pin of its own."""
        other = copy.copy(self)
        other.opened = OpenRun(self.run, pin, files_changed)
        return other

    def admit(self, request: pb.OpenRequest) -> pb.Opened:
        check_steps(self.run, request.seat.world_size)
        answer = pb.Opened(protocol=min(PROTOCOL, request.protocol))
        if request.HasField("state"):
            answer.warnings.extend(
                check_resume(self.run, self._identity, read_state(request.state), request.state.step)
            )
        answer.MergeFrom(self._answer)
        if self.opened.joined_older_files:
            answer.warnings.append(OLDER_FILES)
        return answer


def discard(opening: Future[OpenedRun]) -> None:
    """For an opening that nobody waits for any more."""
    if opening.exception() is None:
        opening.result().opened.close()
