"""The job's sources, and how their columns are made."""

import os
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from headrace.job.batching import Batching
from headrace.job.values import (
    MAX_STAGES,
    MAX_STEPS,
    AnyCase,
    Name,
    Names,
    Position,
    Section,
    Tokens,
    Weight,
    Whole,
    as_list,
)

Loss = Annotated[Literal["causal", "tokens", "rows"], AnyCase]
Dtype = Literal["bool", "int8", "int16", "int32", "int64", "uint8", "float16", "float32", "float64", "string"]
Location = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class Column(Section):
    from_: Name | None = Field(
        None, alias="from", description="The field to read, if it has another name. `a.b` reaches into a struct."
    )
    dtype: Annotated[Dtype, AnyCase] | None = Field(None, description="The type to read the values as.")
    pad: int | float | None = Field(
        None, description="The pad value. Default: -100 for `labels`, the tokenizer's pad id for `input_ids`, else 0."
    )
    side: Annotated[Literal["right", "left"], AnyCase] | None = Field(
        None, description="Where padding goes. Default: right, or the side of the `input_ids` it lines up with."
    )
    max_length: Tokens | None = Field(None, description="This column's own limit, handled as `too_long` says.")
    mask: Name | None = Field(
        None, description="Serve this column's mask under this name. `input_ids` gets `attention_mask` by default."
    )


class LengthSum(Section):
    sum: Names = Field(description="The columns whose lengths add up to a row's length.")


class Source(Section):
    path: Annotated[list[Location], BeforeValidator(as_list), Field(min_length=1, max_length=100_000)] = Field(
        description="A file, folder, glob or URL, or a list of them."
    )
    columns: Annotated[dict[Name, Column], Field(min_length=1, max_length=256)] | None = Field(
        None, description="A list of the columns to serve, or a mapping that says how each is made. Default: all."
    )
    length: Name | LengthSum | None = Field(
        None, description="The column that gives a row's length, or `{sum: [a, b]}`. Default: the longest list."
    )
    max_length: Tokens | None = Field(None, description="The longest row. Default: what fits the smallest batch.")
    too_long: Annotated[Literal["error", "skip", "truncate", "split"], AnyCase] = Field(
        "error", description="What to do with a longer row."
    )
    chunk: Tokens | None = Field(None, description="Join the rows and cut them into this many tokens each.")
    rotate: bool = Field(False, description="Epoch e reads only entry e mod n of `path`.")
    weight: Annotated[dict[Position, Weight], Field(max_length=MAX_STAGES)] | None = Field(
        None, description="The share in weighted mixing (default 1), or stages in the run's unit: `{0: 9, 8000: 5}`."
    )
    rounds: Annotated[Whole, Field(ge=0, le=MAX_STEPS)] | None = Field(
        None, description="This source's rounds in an epoch. Default: as many as its rows make."
    )
    loss_weight: Weight = Field(1, description="A factor in `batch.weight`.")
    loss: Loss | None = Field(None, description="Overrides the job's `loss`.")
    batch: Batching | None = Field(None, description="Overrides keys of the job's `batch`.")
    tasks: Annotated[dict[Name, Name], Field(max_length=256)] = Field(
        default_factory=dict, description="Which label column serves which task, served as `batch.tasks`."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, given: Any) -> Any:
        return {"path": given} if isinstance(given, str | os.PathLike | list | tuple) else given

    @field_validator("columns", mode="before")
    @classmethod
    def _columns_as_mapping(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: {} if column is None else column for name, column in given.items()}
        if given is not None and all(isinstance(name, str) for name in as_list(given)):
            return {name: {} for name in as_list(given)}
        return given

    @field_validator("weight", mode="before")
    @classmethod
    def _weight_as_stages(cls, given: Any) -> Any:
        return given if given is None or isinstance(given, dict) else {0: given}

    @model_validator(mode="after")
    def _check(self) -> "Source":
        if self.weight is not None and 0 not in self.weight:
            raise ValueError("the stages of `weight` must begin at 0, as in {0: 0.9, 8000: 0.5}")
        limited = any(column.max_length for column in (self.columns or {}).values())
        if self.chunk and (limited or self.stated("too_long") or (self.max_length or self.chunk) < self.chunk):
            raise ValueError("`chunk` sets every row's length; remove `max_length` and `too_long`")
        if isinstance(self.length, LengthSum) and (self.chunk or self.too_long == "split"):
            raise ValueError("rows whose length is a sum have no one place to cut; use `too_long: skip` or `truncate`")
        return self
