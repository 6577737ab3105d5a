"""The job's `batch` and `ramp` sections."""

import itertools
import math
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from headrace.job.values import (
    MAX_ACCUMULATE,
    MAX_BATCH_ROWS,
    MAX_BATCH_TOKENS,
    MAX_STAGES,
    AnyCase,
    Position,
    RowCount,
    Section,
    TokenCount,
    Whole,
)

MAX_BUCKETS = 256
REPLACED_BY_BUCKETS = (
    "max_tokens",
    "max_seconds",
    "max_rows",
    "rows_multiple",
    "pad_multiple",
    "pool",
    "layout",
    "shapes",
)


class Bucket(Section):
    length: TokenCount = Field(description="The inclusive bound, and the width of every batch of this bucket.")
    rows: RowCount = Field(description="The rows in every batch of this bucket.")


class Batching(Section):
    max_tokens: TokenCount | None = Field(None, description="Token slots in one rank's batch, counting padding.")
    max_seconds: Annotated[float, Field(gt=0, le=86_400)] | None = Field(
        None, description="Seconds of audio in one rank's batch, counting padding. For audio it replaces `max_tokens`."
    )
    max_rows: RowCount | None = Field(None, description="Rows in one rank's batch.")
    rows_multiple: RowCount = Field(1, description="A batch of at least this many rows holds a multiple of it.")
    pad_multiple: TokenCount = Field(1, description="Widths are rounded up to a multiple of this.")
    pool: Annotated[Whole, Field(ge=0, le=2**20)] | None = Field(
        None,
        description="Sort this many batches together; 0 does not sort. "
        "Default: the whole window, or 0 with `shuffle: false`.",
    )
    buckets: Annotated[list[Bucket], Field(min_length=1, max_length=MAX_BUCKETS)] | None = Field(
        None, description="The only shapes served, by ascending length. They replace the other limits."
    )
    shapes: Annotated[Whole, Field(ge=1, le=MAX_BUCKETS)] | None = Field(
        None, description="Serve at most this many shapes, as with `buckets`, chosen from the data to waste least."
    )
    layout: Annotated[Literal["padded", "packed"], AnyCase] = Field(
        "padded", description="`padded` gives [rows, width]. `packed` joins whole rows into [1, tokens]."
    )
    drop_remainder: bool = Field(
        False, description="Drop randomly chosen rows, once an epoch, so that no round is short."
    )

    @model_validator(mode="after")
    def _check(self) -> "Batching":
        if self.buckets:
            if others := self.stated(*REPLACED_BY_BUCKETS):
                raise ValueError(f"`buckets` fixes every shape and replaces the other limits; remove `{others[0]}`")
            if any(a.length >= b.length for a, b in itertools.pairwise(self.buckets)):
                found = [bucket.length for bucket in self.buckets]
                raise ValueError(f"bucket lengths must ascend, found {found}; sort them and remove repeats")
            if any(bucket.length * bucket.rows > MAX_BATCH_TOKENS for bucket in self.buckets):
                raise ValueError(f"a bucket holds more than the limit of {MAX_BATCH_TOKENS:,} slots; lower its rows")
        return self

    @property
    def has_fixed_shapes(self) -> bool:
        return bool(self.buckets or self.shapes)

    @property
    def widest_row(self) -> int | None:
        """The longest row that fits in a batch, if there is a limit."""
        if self.buckets:
            return self.buckets[-1].length
        return self.max_tokens and self.max_tokens - self.max_tokens % self.pad_multiple

    def at_rate(self, rate: int | None) -> "Batching":
        """The settings of a source that has audio at this rate, or has none. The planner counts samples as tokens."""
        if self.max_seconds is None:
            return self
        tokens = min(max(1, round(self.max_seconds * rate)), MAX_BATCH_TOKENS) if rate else self.max_tokens
        return self.model_copy(update={"max_tokens": tokens, "max_seconds": None})

    def overridden_by(self, other: "Batching | None") -> "Batching":
        """These settings, with the keys that a source states for itself."""
        if other is None:
            return self
        merged: dict[str, Any] = dict(self)
        if other.buckets:
            merged = {"drop_remainder": self.drop_remainder}
        elif other.stated(*REPLACED_BY_BUCKETS):
            merged["buckets"] = None
        if other.max_tokens:
            merged["max_seconds"] = None
        return Batching.model_construct(**merged | {key: getattr(other, key) for key in other.model_fields_set})


class Ramp(Section):
    of: Annotated[Literal["max_rows", "max_tokens", "accumulate"], AnyCase] = Field(
        "max_rows", description="The setting that changes."
    )
    kind: Annotated[Literal["linear", "exponential", "stages"], AnyCase] = Field("linear", description="Its course.")
    start: TokenCount = Field(32, description="The first value. The default is for `max_rows` only.")
    end: TokenCount = Field(256, description="The last value. The default is for `max_rows` only.")
    period: Annotated[Position, Field(ge=1)] = Field(
        10, description="A linear ramp reaches `end` here. An unfinished exponential one jumps to `end` just after."
    )
    every: Annotated[Position, Field(ge=1)] = Field(
        1, description="Until `period`, the value changes only at multiples of this."
    )
    gamma: Annotated[float, Field(gt=1, le=1e9)] = Field(5, description="The factor of an exponential ramp.")
    stages: Annotated[dict[Position, TokenCount], Field(max_length=MAX_STAGES)] | None = Field(
        None, description="For `kind: stages`: the value from each position on, as in `{0: 32, 4: 64}`."
    )
    unit: Annotated[Literal["epochs", "steps", "tokens"], AnyCase] = Field(
        "epochs", description="What positions count. Only `accumulate` can ramp by steps or tokens."
    )

    @model_validator(mode="before")
    @classmethod
    def _stages_imply_their_kind(cls, given: Any) -> Any:
        return {"kind": "stages", **given} if isinstance(given, dict) and given.get("stages") else given

    @model_validator(mode="after")
    def _check(self) -> "Ramp":
        if self.unit != "epochs" and self.of != "accumulate":
            raise ValueError(
                f"`{self.of}` can change only between epochs, as an epoch's batches are cut together; "
                f"to grow the step by {self.unit}, ramp `accumulate`"
            )
        if self.kind == "stages":
            if not self.stages or 0 not in self.stages:
                raise ValueError("`kind: stages` needs `stages` that begin at 0, as in {0: 32, 4: 64}")
            if unused := self.stated("start", "end", "period", "every", "gamma"):
                raise ValueError(f"`{unused[0]}` has no meaning with `kind: stages`; remove it")
        elif self.stages is not None:
            raise ValueError(f"`stages` has no meaning with `kind: {self.kind}`; remove one of them")
        elif self.of != "max_rows" and not {"start", "end"} <= self.model_fields_set:
            raise ValueError(f"the default `start` and `end` are row counts; give both for `{self.of}`")
        if self.kind == "linear" and self.stated("gamma"):
            raise ValueError("`gamma` has no meaning with `kind: linear`; remove it, or set `kind: exponential`")
        if self.kind == "exponential":
            if self.start > self.end:
                raise ValueError(f"an exponential ramp grows, but start {self.start} is above end {self.end}")
            if min(math.log(self.end / self.start, self.gamma), self.period // self.every) > 1000:
                raise ValueError(f"gamma {self.gamma} takes over 1,000 changes to reach `end`; raise it and `every`")
        limit = {"max_rows": MAX_BATCH_ROWS, "max_tokens": MAX_BATCH_TOKENS, "accumulate": MAX_ACCUMULATE}[self.of]
        if max(self.extremes) > limit:
            raise ValueError(f"`{self.of}` would reach {max(self.extremes):,}, past its limit of {limit:,}")
        return self

    @property
    def extremes(self) -> list[int]:
        """Values among which are the smallest and the largest, in the order they occur."""
        return [value for _, value in sorted(self.stages.items())] if self.stages else [self.start, self.end]
