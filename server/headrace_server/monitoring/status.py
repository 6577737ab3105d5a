"""The shape of `/status.json`, which the metrics, the status page and `headrace jobs` all read.

The keys are public, and docs/monitoring.md explains them. Times are seconds since 1970, and a share is from 0 to 1.
"""

from typing_extensions import NotRequired, TypedDict

from headrace_server.core.findings import Finding
from headrace_server.inspection.changes import ChangeInfo

HistoryPoint = tuple[float, float, float, float]  # the time, tokens a second, and the mean and worst wait share


class RankStatus(TypedDict):
    rank: int
    state: str  # ok, silent, missing, left, crashed or lost
    error: str  # the class of the exception, if it crashed
    host: str
    step: int
    lag_steps: int
    lag_seconds: float
    behind_share: float
    wait_share: float
    blocked_seconds: float
    tokens_per_second: float
    reconnects: int
    heard_seconds_ago: float
    steps_per_second: float
    steps_taken: int  # since it connected
    in_loop: bool
    idle_seconds: float  # since it last took a batch or began a collective, or since it went
    starved_seconds: float  # for which its `wait_share` has been too high
    collectives: int  # that it has begun, or 0 if that is not known
    late_share: float  # of the time, in which other ranks waited for it in a collective


class SourceStatus(TypedDict):
    name: str
    asked: float
    served: float | None
    skipped: dict[str, int]


class PlacedFinding(Finding):
    user: str
    job: str  # empty if it is about the server
    ended: float | None  # when the job ended or was refused
    count: int  # how often that happened in the same way


def placed(found: Finding, user: str = "", job: str = "", ended: float | None = None, count: int = 1) -> PlacedFinding:
    return {**found, "user": user, "job": job, "ended": ended, "count": count}


class RunInfo(TypedDict):
    fingerprint: str
    steps: int | None
    planned_ranks: int
    mix: str
    mix_unit: str
    cache_bytes: int
    changes: list[ChangeInfo]


class StepInfo(TypedDict):
    epoch: int
    lr_factor: float
    trained_tokens: int
    step_rows: float
    step_tokens: float
    useful_compute: float
    balance: float


class JobStatus(RunInfo, StepInfo):
    name: str
    user: str  # empty without --users
    state: str  # running, finished, stopped, failed or lost
    began: float
    ended: float | None
    step: int
    steps_per_second: float
    tokens_per_second: float
    seconds_left: float | None
    wait_share: float
    worst_wait_share: float
    blocked_seconds: float
    padding_share: float
    recent_broken_share: float  # of the rows of the last five minutes
    received: dict[str, float]
    world_size: int
    trainers: int
    connected_ranks: int
    lost_ranks: int
    starved_ranks: int
    missing_ranks: int
    longest_pause_seconds: float  # that a rank has come back from
    mixed_steps: int  # that the sources' `served` shares cover
    ranks: list[RankStatus]
    sources: list[SourceStatus]
    findings: list[Finding]
    history: NotRequired[list[HistoryPoint]]


class OpeningStatus(TypedDict):
    name: str
    user: str
    seconds: float
    stage: str
    done: int
    total: int


class FailedOpening(TypedDict):
    name: str
    user: str
    time: float
    error: str
    count: int


class FeederStatus(TypedDict):
    name: str
    node: str
    address: str
    pid: int
    began: float
    reads: int
    plan_bytes: int
    sent_bytes: int
    bytes_per_second: float


class CacheStatus(TypedDict, total=False):
    folder: str
    disk_bytes: int  # each size is absent until it is first measured
    free_bytes: int
    bytes: int


class LocalCacheStatus(TypedDict, total=False):
    bytes: int  # on the machine where it is largest
    limit_bytes: int
    hit_bytes: int  # these two are of the last 15 minutes
    miss_bytes: int


class ServerStatus(TypedDict):
    """All that follows `failures` is empty for a user who is no admin, as it tells what others do."""

    version: str
    time: float
    began: float
    state: str  # starting, ready, or stopping: the jobs are then as they were when it began to stop
    findings: list[PlacedFinding]  # all that the viewer may see, the gravest first
    jobs: list[JobStatus]
    opening: list[OpeningStatus]
    failures: list[FailedOpening]
    feeders: list[FeederStatus]
    wanted_feeders: int
    most_feeders: int | None  # the upper bound, if they scale
    local_cache: LocalCacheStatus  # empty unless the cache is in S3
    feeder_endings: dict[str, int]
    stages: dict[str, dict[str, float]]
    refusals: dict[str, int]
    cache: CacheStatus
    users_problem: str  # why the users file, as it is now, is not in force
