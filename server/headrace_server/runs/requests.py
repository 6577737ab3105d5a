"""Reads what a trainer asks for, and refuses what can be refused without its data."""

import re
from dataclasses import dataclass, field

from headrace.errors import LimitError, UsageError, VersionError
from headrace.job import Job
from headrace.job.values import MAX_RANKS, MAX_STEPS
from headrace.version import OLDEST_PROTOCOL, PROTOCOL, VERSION
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.planning import order_of
from headrace_server.planning.dealing import RankSpec
from headrace_server.runs.identity import FIRST_CHECKING_READER, Identity, StoredStages, accepting_faults, read_state
from headrace_server.runs.recalling import SavedData, saved_data

NO_STAGES = StoredStages(stages={})


@dataclass(frozen=True)
class RunSpec:
    """Which run a trainer wants."""

    job: Job
    ranks: int
    fingerprint: str = ""  # set when reconnecting
    alone: bool = False  # no other rank must be joined
    saved_order: int | None = None  # the one that a state names
    commits: dict[str, str] = field(default_factory=dict)  # of the hub's data sets, if a state names them
    saved_data: SavedData = field(default_factory=dict)

    @property
    def order(self) -> int:
        return self.saved_order or order_of(self.job)


def check_protocol(protocol: int, release: str = "") -> None:
    if protocol < OLDEST_PROTOCOL:
        raise VersionError(
            f"the client {release[:20]} speaks protocol {protocol}, and this server, {VERSION}, speaks "
            f"{OLDEST_PROTOCOL} to {PROTOCOL}; upgrade the client"
        )


def run_spec_of(request: pb.OpenRequest) -> RunSpec:
    check_protocol(request.protocol, request.client_version)
    job, rank_spec = Job.from_json(request.job), rank_spec_of(request.seat)
    if rank_spec.infeed > 1:
        for phase in job.phases():
            _check_infeed(phase)
    saved = read_state(request.state) if request.HasField("state") else None
    # A trainer that reconnects after an upgrade names the very run that it was reading.
    if saved and (saved.accepts_faults or (saved.reader < FIRST_CHECKING_READER and not request.fingerprint)):
        job = accepting_faults(job)
    if request.state.step >= MAX_STEPS and job.epochs == "endless":
        raise LimitError(f"the state is at step {request.state.step:,}, past the limit of {MAX_STEPS:,}")
    fingerprint = request.fingerprint and checked_fingerprint(request.fingerprint)
    return RunSpec(
        job,
        job.ranks or (saved.ranks if saved else rank_spec.devices),
        fingerprint,
        request.alone,
        saved.order if saved and not _suits_any_order(saved) else None,
        saved.commits if saved else {},
        saved_data(job, saved, request.state.step) if saved else {},
    )


def _suits_any_order(saved: Identity) -> bool:
    """Orders 1 and 2 agree on a run that recuts no pass, so one that gains a ramp at a resume may take the later."""
    is_ramped = any(key.startswith("batch.") for key in saved.staged)
    return saved.order == 1 and not is_ramped and not any(saved.staged.get("curriculum", NO_STAGES).stages.values())


def _check_infeed(job: Job) -> None:
    batches = [*map(job.smallest_batch_of, job.sources.values()), *map(job.eval_batch_of, job.eval.values())]
    if job.stratify and any(batch.has_fixed_shapes for batch in batches[: len(job.sources)]):
        raise UsageError(
            "`infeed` joins batches of one shape, and `stratify` gives each batch of a round another; "
            "remove `stratify`, or use `layout: packed`"
        )
    if any(batch.max_tokens and batch.layout == "padded" and not batch.shapes for batch in batches):
        raise UsageError(
            "`infeed` pads several batches to the widest of them, which would break `max_tokens`; "
            "use `shapes`, `buckets`, `max_rows` alone, or `layout: packed`"
        )


def rank_spec_of(message: pb.Seat) -> RankSpec:
    rank_spec = RankSpec(message.rank, message.world_size, message.infeed or 1)
    if rank_spec.rank >= rank_spec.world_size:
        raise UsageError(f"rank {rank_spec.rank} is outside a world of {rank_spec.world_size}; ranks count from 0")
    if rank_spec.devices > MAX_RANKS:
        raise LimitError(
            f"a world of {rank_spec.devices:,} is past the limit of {MAX_RANKS:,} ranks; use model parallelism"
        )
    return rank_spec


def checked_fingerprint(text: str) -> str:
    """A fingerprint becomes a file's name, so nothing else may pass for one."""
    if not re.fullmatch("[0-9a-f]{32}", text):
        raise UsageError("the fingerprint is malformed; use the one that Open returned")
    return text
