"""The options of `plan` and `rows`. They arrive as JSON, and their limits bound the answers."""

from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from headrace.errors import UsageError
from headrace.job import Job
from headrace.job.values import MAX_STEPS
from headrace_server.planning.schedule import Schedule

Own = TypeVar("Own", bound="Options")

DEFAULT_ROWS, MOST_ROWS = 10_000, 100_000
DEFAULT_CHARS, MOST_CHARS = 200, 2**24  # the second is for all the rows of an answer
MOST_BUCKETS = 256
DEFAULT_SAMPLES, MOST_SAMPLES, SAMPLE_CHARS = 3, 100, 400
# This many steps stand for an endless run that has no epochs.
ENDLESS_STEPS = 1000


class Budget(NamedTuple):
    """What one answer may cost the server."""

    characters: int = MOST_CHARS
    search_seconds: float = 20  # a longer search stops, and says where to go on
    read_bytes: int = 2**25  # rows are read whole, so only about this much of them at a time
    part_rounds: int = 2**18  # of the plan, looked through at a time
    sampled_rows: int = 2**21  # whose lengths are read, over all sources


DEFAULT_BUDGET = Budget()


class SavedState(BaseModel):
    version: int = Field(ge=0, lt=2**32)
    step: int = Field(ge=0, lt=2**63)
    identity: str


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    state: SavedState | None = None  # of the run that is meant
    steps: int | None = Field(None, ge=1, le=MAX_STEPS)

    @classmethod
    def read(cls: type[Own], text: str) -> Own:
        try:
            return cls.model_validate_json(text or "{}")
        except ValidationError as error:
            first = error.errors()[0]
            flag = "--" + str(first["loc"][0])[:50].replace("_", "-") if first["loc"] else "the options"
            if first["type"] == "extra_forbidden":
                raise UsageError(f"this server does not know {flag}; upgrade it") from None
            raise UsageError(f"{flag}: {first['msg'].lower()}, and found {repr(first['input'])[:50]}") from None

    def stop_after(self, first: int, schedule: Schedule) -> int:
        """Where an answer that begins at `first` ends. For an endless run that is the end of an epoch."""
        if self.steps:
            return min(first + self.steps, schedule.length or MAX_STEPS)
        return schedule.length or schedule.epoch_at(first)[1] or min(first + ENDLESS_STEPS, MAX_STEPS)


class PlanOptions(Options):
    buckets: int | None = Field(None, ge=1, le=MOST_BUCKETS)
    rows: int = Field(DEFAULT_SAMPLES, ge=0, le=MOST_SAMPLES)  # to show of each source


class RowsOptions(Options):
    step: int | None = Field(None, ge=0, lt=MAX_STEPS)
    rank: int | None = Field(None, ge=0)
    offset: int = Field(0, ge=0, lt=2**62)
    source: str | None = Field(None, max_length=1000)
    row: int | None = Field(None, ge=0, lt=2**62)
    document: bool = False  # `row` is one of the rows that `chunk` joins, and no chunk's number
    from_step: int = Field(0, ge=0, lt=MAX_STEPS)
    eval: str = Field("", max_length=1000)
    limit: int = Field(DEFAULT_ROWS, ge=1, le=MOST_ROWS)
    chars: int = Field(DEFAULT_CHARS, ge=0, le=MOST_CHARS)

    def check(self, job: Job, ranks: int) -> None:
        if (self.step is None) == (self.row is None):
            raise UsageError("give one of --step N and --row SOURCE:ID")
        mode, others = ("row", ("rank", "offset")) if self.step is None else ("step", ("from_step", "steps"))
        for name in self.model_fields_set.intersection(others):
            raise UsageError(f"--{name.replace('_', '-')} has no meaning with --{mode}; leave it out")
        if self.rank is not None and self.rank >= (ranks := job.at(self.step).ranks or ranks):
            raise UsageError(f"rank {self.rank:,} is outside a world of {ranks:,}; ranks count from 0, and see --ranks")
        if self.eval and self.eval not in job.eval:
            raise UsageError(f"the job has no evaluation set {self.eval!r}; it has {list(job.eval)}")
        if self.row is not None:
            self.source_in(job)

    def source_in(self, job: Job) -> int:
        """The position of the row's source among those of its split."""
        names = [self.eval] if self.eval else list(job.at().sources)
        if self.source in names or (self.source is None and len(names) == 1):
            return names.index(self.source or names[0])
        if self.source is None:
            raise UsageError(f"the job has several sources; name one of {names}, as in --row {names[0]}:{self.row}")
        if self.source in job.eval:
            raise UsageError(f"{self.source!r} is an evaluation set; add --eval {self.source}")
        raise UsageError(f"the job has no source {self.source!r}; it has {names}")
