"""Reads a request to open, and answers it. The server and the loader in the process both go through here."""

import copy
from concurrent.futures import Future
from typing import IO

from headrace.errors import LimitError, UsageError, VersionError
from headrace.job import Job
from headrace.job.values import MAX_STEPS
from headrace.version import OLDEST_PROTOCOL, PROTOCOL, VERSION
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.feeding.feeder import checked_fingerprint, seat_of
from headrace_server.feeding.frames import check_steps
from headrace_server.runs.advice import OLDER_FILES, warnings_for
from headrace_server.runs.corrections import FIRST_CHECKING_READER, accepting_faults
from headrace_server.runs.identity import check_resume, identity_of, read_state, state_of
from headrace_server.runs.layouts import describe_split
from headrace_server.runs.opening import OpenRun, Wish


def check_protocol(protocol: int, release: str = "") -> None:
    if protocol < OLDEST_PROTOCOL:
        raise VersionError(
            f"the client {release[:20]} speaks protocol {protocol}, and this server, {VERSION}, speaks "
            f"{OLDEST_PROTOCOL} to {PROTOCOL}; upgrade the client"
        )


def wish_of(request: pb.OpenRequest) -> Wish:
    check_protocol(request.protocol, request.client_version)
    job, seat = Job.from_json(request.job), seat_of(request.seat)
    if seat.infeed > 1:
        _check_infeed(job)
    saved = read_state(request.state) if request.HasField("state") else None
    # A trainer that reconnects after an upgrade names the very run that it was reading.
    if saved and (saved.accepts_faults or (saved.reader < FIRST_CHECKING_READER and not request.fingerprint)):
        job = accepting_faults(job)
    if request.state.step >= MAX_STEPS and job.epochs == "endless":
        raise LimitError(f"the state is at step {request.state.step:,}, past the limit of {MAX_STEPS:,}")
    fingerprint = request.fingerprint and checked_fingerprint(request.fingerprint)
    return Wish(job, job.ranks or (saved.ranks if saved else seat.devices), fingerprint, request.alone)


def _check_infeed(job: Job) -> None:
    batches = [*map(job.smallest_batch_of, job.sources.values()), *map(job.eval_batch_of, job.eval.values())]
    if any(batch.max_tokens and batch.layout == "padded" for batch in batches):
        raise UsageError(
            "`infeed` pads several batches to the widest of them, which would break `max_tokens`; "
            "use `buckets`, `max_rows` alone, or `layout: packed`"
        )


class Admission:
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

    def shared(self, pin: IO[bytes], files_changed: bool = False) -> "Admission":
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


def discard(opening: Future[Admission]) -> None:
    """For an opening that nobody waits for any more."""
    if opening.exception() is None:
        opening.result().opened.close()
