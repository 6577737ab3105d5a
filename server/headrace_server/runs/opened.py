"""A run that is open: planned, pinned in the cache, and ready to be described to its trainers."""

import copy
from typing import IO

from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.runs.identity import check_resume, identity_of, read_state, state_of
from headrace_server.runs.layouts import describe_split
from headrace_server.runs.limits import check_steps
from headrace_server.runs.run import Run
from headrace_server.runs.warnings import OLDER_FILES, warnings_for


class OpenedRun:
    """What is the same for every rank is worked out once. No prune takes the run's blocks until it is closed."""

    def __init__(self, run: Run, pin: IO[bytes], files_changed: bool) -> None:
        self.run, self._pin, self._files_changed = run, pin, files_changed
        self._identity = identity_of(run)
        self._reply = pb.Opened(
            fingerprint=run.record.fingerprint,
            state=state_of(self._identity),
            train=describe_split(run.train),
            eval={name: describe_split(split) for name, split in run.eval.items()},
            warnings=warnings_for(run),
        )

    def with_pin(self, pin: IO[bytes], files_changed: bool) -> "OpenedRun":
        """The same run, to be closed on its own."""
        other = copy.copy(self)
        other._pin, other._files_changed = pin, files_changed
        return other

    def reply_to(self, request: pb.OpenRequest) -> pb.Opened:
        """Refuses a world or a saved state that does not fit this run."""
        check_steps(self.run, request.seat.world_size)
        reply = pb.Opened(protocol=min(PROTOCOL, request.protocol))
        if request.HasField("state"):
            reply.warnings.extend(check_resume(self.run, self._identity, read_state(request.state), request.state.step))
        reply.MergeFrom(self._reply)
        if self._files_changed:
            reply.warnings.append(OLDER_FILES)
        return reply

    def close(self) -> None:
        self._pin.close()
