"""The shape of `/status.json`, which the metrics, the status page and `headrace jobs` all read.

The keys are public, and docs/monitoring.md explains them. Times are seconds since 1970, and a share is from 0 to 1.
"""

from typing_extensions import NotRequired, TypedDict

HistoryPoint = tuple[float, float, float, float]  # the time, tokens a second, and the mean and worst wait share


class RankStatus(TypedDict):
    rank: int
    state: str  # ok, silent, left or lost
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


class SourceStatus(TypedDict):
    name: str
    asked: float
    served: float | None
    skipped: dict[str, int]


class Finding(TypedDict):
    kind: str
    rank: int | None  # None if it is about the job as a whole
    text: str


class RunInfo(TypedDict):
    fingerprint: str
    steps: int | None
    planned_ranks: int
    mix: str
    mix_unit: str
    cache_bytes: int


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
    state: str  # running, finished, stopped or lost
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
    received: dict[str, float]
    world_size: int
    trainers: int
    connected_ranks: int
    lost_ranks: int
    starved_ranks: int
    ranks: list[RankStatus]
    sources: list[SourceStatus]
    findings: list[Finding]
    history: NotRequired[list[HistoryPoint]]


class OpeningStatus(TypedDict):
    name: str
    seconds: float
    stage: str
    done: int
    total: int


class FailedOpening(TypedDict):
    name: str
    time: float
    error: str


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


class ServerStatus(TypedDict):
    version: str
    time: float
    began: float
    jobs: list[JobStatus]
    opening: list[OpeningStatus]
    failures: list[FailedOpening]
    feeders: list[FeederStatus]
    feeder_endings: dict[str, int]
    stages: dict[str, dict[str, float]]
    refusals: dict[str, int]
    cache: CacheStatus
