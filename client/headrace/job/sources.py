"""The job's sources."""

import os
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator, model_validator

from headrace.job.batching import Batching
from headrace.job.columns import ORIGINS
from headrace.job.columns import Column as Column
from headrace.job.locations import Location, or_object
from headrace.job.memory import MEMORY, data_handle, function_handle, is_data, tokenizer_handle
from headrace.job.roles import LABELS, beside, is_ids, is_labels
from headrace.job.selection import Condition, HoldoutSize
from headrace.job.values import (
    MAX_STAGES,
    MAX_STEPS,
    AnyCase,
    Name,
    Names,
    Position,
    Section,
    TokenCount,
    Weight,
    Whole,
    as_list,
)

Loss = Annotated[Literal["causal", "tokens", "rows", "masked"], AnyCase]
MaskShare = Annotated[float, Field(gt=0, le=1)]
# Keys that say how files are read, and so have no meaning for rows in memory.
FILE_KEYS = "format", "encoding", "delimiter", "quotes", "column_names", "header", "aligned", "rotate", "flat"


class LengthSum(Section):
    sum: Names = Field(description="The columns whose lengths add up to a row's length.")


class Flat(Section):
    dtype: (
        Annotated[Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"], AnyCase] | None
    ) = Field(None, description="The type of the ids. Default: what a NumPy or llm.c header says.")
    eos: Annotated[Whole, Field(ge=0, lt=2**63)] | None = Field(
        None, description="A row ends after each of these ids. Default: a file is one row."
    )


class Source(Section):
    path: Annotated[list[Location], BeforeValidator(as_list), Field(max_length=100_000)] = Field(
        default_factory=list, description="A file, folder, glob or URL, or a list of them."
    )
    data: Annotated[str, or_object(data_handle, takes_text=False)] | None = Field(
        None, description="In place of `path`: a Dataset, an Arrow table, a DataFrame or a list of dicts in memory."
    )
    like: Name | None = Field(None, description="For an evaluation set: take the other settings from this source.")
    where: Annotated[dict[Name, Condition], Field(max_length=256)] | None = Field(
        None, description="Use only the rows whose fields meet all of these conditions."
    )
    holdout: Annotated[dict[Name, HoldoutSize], Field(max_length=16)] | None = Field(
        None, description="Evaluation sets to take out of this source, each as a share or a number of rows."
    )
    columns: Annotated[dict[Name, Column], Field(min_length=1, max_length=256)] | None = Field(
        None, description="A list of the columns to serve, or a mapping that says how each is made. Default: all."
    )
    tokenizer: Annotated[Location, or_object(tokenizer_handle)] | None = Field(
        None, description="A name on the Hugging Face hub, as `name` or `name@revision`, a folder, or a tokenizer."
    )
    chat_template: Location | None = Field(
        None, description="A Jinja file to use in place of the tokenizer's template."
    )
    format: Annotated[Name, AnyCase] | None = Field(
        None, description="Read the files as if they had this ending, such as `jsonl`. Default: their own."
    )
    flat: Flat | None = Field(None, description="The files hold token ids end to end, and are read in place.")
    encoding: Name | None = Field(None, description="The encoding of text files. Default: UTF-8.")
    delimiter: str | None = Field(
        None,
        description="What separates the cells of a table. Default: the comma, semicolon, tab or bar in its header.",
    )
    quotes: bool | None = Field(
        None, description="Whether double quotes enclose cells. Default: true, or for tabs what the file shows."
    )
    decimal: Literal[".", ","] = Field(".", description="The decimal mark of numbers that are stored as text.")
    column_names: Annotated[Names, Field(max_length=10_000)] | None = Field(
        None, description="The fields of a table that has no header."
    )
    header: Annotated[Whole, Field(ge=0, le=1_000_000)] | None = Field(
        None,
        description="The line of a table's header, from 1, or 0 for none. Every row below it is data. "
        "Default: what the file shows.",
    )
    aligned: Annotated[Names, Field(min_length=2, max_length=16)] | None = Field(
        None, description="With `[de, en]`, the lines of train.de and train.en are the fields `de` and `en` of a row."
    )
    transform: Annotated[Name, or_object(function_handle)] | None = Field(
        None, description="An installed `headrace.transforms` entry point, or a function, to run first."
    )
    process: Annotated[Name, or_object(function_handle)] | None = Field(
        None,
        description="`augment`, `speed`, an installed `headrace.processors` entry point, or a function, "
        "to run on each row whenever it is served.",
    )
    headroom: Annotated[float, Field(ge=1, le=100)] | None = Field(
        None,
        description="Plan each row this many times as long, as `process` may stretch it. "
        "Default: 1, or what a built-in processor needs.",
    )
    on_error: Annotated[Literal["error", "skip"], AnyCase] = Field(
        "error", description="What to do with a broken row. Skipped rows are counted, and keep their ids."
    )
    length: Name | LengthSum | None = Field(
        None,
        description="The column that gives a row's length, or `{sum: [a, b]}`. With `process` it may be a number. "
        "Default: the audio, or the longest list.",
    )
    max_length: TokenCount | None = Field(None, description="The longest row. Default: what fits the smallest batch.")
    too_long: Annotated[Literal["error", "skip", "truncate", "split"], AnyCase] = Field(
        "error", description="What to do with a longer row."
    )
    chunk: TokenCount | None = Field(None, description="Join the rows and cut them into this many tokens each.")
    boundaries: Annotated[Literal["documents"], AnyCase] | None = Field(
        None, description="With `chunk`: positions, attention and labels stop where one row ends and the next begins."
    )
    rotate: bool = Field(False, description="Epoch e reads only entry e mod n of `path`.")
    weight: Annotated[dict[Position, Weight], Field(max_length=MAX_STAGES)] | None = Field(
        None, description="The share in weighted mixing (default 1), or stages in the run's unit: `{0: 9, 8000: 5}`."
    )
    rounds: Annotated[Whole, Field(ge=0, le=MAX_STEPS)] | None = Field(
        None, description="This source's rounds in an epoch. Default: as many as its rows make."
    )
    loss_weight: Weight = Field(1, description="A factor in `batch.weight`.")
    loss: Loss | None = Field(None, description="Overrides the job's `loss`.")
    mask_share: MaskShare | None = Field(None, description="Overrides the job's `mask_share`.")
    batch: Batching | None = Field(None, description="Overrides keys of the job's `batch`.")
    tasks: Annotated[dict[Name, Name], Field(max_length=256)] = Field(
        default_factory=dict, description="From each task to its label column, served as `batch.tasks`."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_path(cls, given: Any) -> Any:
        if is_data(given):
            return {"data": given}
        return {"path": given} if isinstance(given, str | os.PathLike | list | tuple) else given

    @field_validator("holdout", mode="before")
    @classmethod
    def _named_holdout(cls, given: Any) -> Any:
        if isinstance(given, str | int | float):
            raise ValueError(f"give the evaluation set a name, as in `holdout: {{valid: {str(given)[:20]}}}`")
        return given

    @field_validator("flat", mode="before")
    @classmethod
    def _flat_as_switch(cls, given: Any) -> Any:
        return ({} if given else None) if isinstance(given, bool) else given

    @property
    def locations(self) -> list[str]:
        return [self.data] if self.data else self.path

    @property
    def in_memory(self) -> list[str]:
        """The keys that hold Python objects."""
        keys = "data", "tokenizer", "transform", "process"
        return [key for key in keys if (getattr(self, key) or "").startswith(MEMORY)]

    @property
    def measured_by(self) -> list[str]:
        """The columns that give a row its length, or none if the longest list does."""
        if self.length:
            return self.length.sum if isinstance(self.length, LengthSum) else [self.length]
        return [name for name, column in (self.columns or {}).items() if column.audio]

    @property
    def implied_loss(self) -> str | None:
        """Beside audio, tokenized labels are a transcript."""
        columns = self.columns or {}
        has_transcript = any(is_labels(name) and column.is_tokenized for name, column in columns.items())
        return "tokens" if has_transcript and any(column.audio for column in columns.values()) else None

    @property
    def rate(self) -> int | None:
        """The samples per second, if rows are measured by audio of one rate."""
        columns = [(self.columns or {}).get(name) for name in self.measured_by]
        rates = {column.rate if column and column.audio else None for column in columns}
        return rates.pop() if len(rates) == 1 else None

    @field_validator("columns", mode="before")
    @classmethod
    def _columns_as_mapping(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {name: {} if column is None else column for name, column in given.items()}
        if given is not None and all(isinstance(name, str) for name in as_list(given)):
            return {name: {} for name in as_list(given)}
        return given

    @field_validator("delimiter", mode="before")
    @classmethod
    def _tab_by_name(cls, given: Any) -> Any:
        given = "\t" if given in ("tab", "\\t") else given
        if isinstance(given, str) and not re.fullmatch(r"[\t -!#-~]", given):
            raise ValueError("expected one ASCII character other than a double quote, or `tab`")
        return given

    @field_validator("weight", mode="before")
    @classmethod
    def _weight_as_stages(cls, given: Any) -> Any:
        return given if given is None or isinstance(given, dict) else {0: given}

    @model_validator(mode="after")
    def _check(self) -> "Source":
        if bool(self.path) == bool(self.data):
            raise ValueError("give `path` or `data`, not both" if self.data else "the key `path` is required; add it")
        for key in self.stated(*FILE_KEYS) if self.data else ():
            raise ValueError(f"`{key}` has a meaning only for files, and `data` has none; remove it")
        if sum(size for size in (self.holdout or {}).values() if isinstance(size, float)) >= 1:
            raise ValueError("the shares of `holdout` add up to all rows; lower them")
        if self.weight is not None and 0 not in self.weight:
            raise ValueError("the stages of `weight` must begin at 0, as in {0: 0.9, 8000: 0.5}")
        limited = any(column.max_length for column in (self.columns or {}).values())
        if self.chunk and (limited or self.stated("too_long") or (self.max_length or self.chunk) < self.chunk):
            raise ValueError("`chunk` sets every row's length; remove `max_length` and `too_long`")
        if isinstance(self.length, LengthSum) and (self.chunk or self.too_long == "split"):
            raise ValueError("rows whose length is a sum have no one place to cut; use `too_long: skip` or `truncate`")
        return self

    def words_of(self, labels: str) -> str | None:
        """The column of words to which a column with `per: word` belongs."""
        columns = self.columns or {}
        found = [name for name, column in columns.items() if column.words]
        if stated := columns[labels].aligned_with:
            return stated if stated in found else None
        return next((name for name in found if len(found) == 1 or beside(name, LABELS) == labels), None)

    @model_validator(mode="after")
    def _check_processing(self) -> "Source":
        if self.like:
            return self
        if self.headroom and not self.process:
            raise ValueError("`headroom` leaves room for what `process` adds; add `process`, or remove it")
        if self.chunk and (self.headroom or 1) > 1:
            raise ValueError("`chunk` sets every row's length; remove `headroom`")
        if self.process and self.boundaries:
            raise ValueError("`process` could move the starts of a chunk's documents; remove it or `boundaries`")
        for name, column in (self.columns or {}).items():
            if column.is_media and self.chunk:
                raise ValueError(f"`chunk` joins rows of tokens, and {name!r} holds files; remove it")
            if column.file and not self.process:
                raise ValueError(f"column {name!r} hands a file's bytes to `process`; add a `process` that decodes it")
        return self

    @model_validator(mode="after")
    def _check_reading(self) -> "Source":
        if self.like:  # it is checked once it has the other source's settings
            return self
        if self.boundaries and not self.chunk:
            raise ValueError("`boundaries` keeps apart the rows that `chunk` joins; add `chunk`, or remove it")
        columns = self.columns or {}
        for name, column in columns.items():
            if column.is_tokenized and not self.tokenizer:
                raise ValueError(f"column {name!r} is tokenized, so the source needs a `tokenizer`; add one")
            if column.makes_labels and not is_ids(name):
                raise ValueError(f"column {name!r} makes `labels` beside it, so its name must end in `input_ids`")
            made = columns.get(labels := beside(name, LABELS)) if column.makes_labels else None
            if made and made.stated(*ORIGINS, "classes", "dtype", "per"):
                raise ValueError(f"{labels!r} is made by column {name!r}; remove it, or give it another name")
            if column.per and not self.words_of(name):
                raise ValueError(
                    f"column {name!r} has `per: word`, so it needs one column with `words`; "
                    "add one, or name it in `aligned_with`"
                )
            if column.generation_prompt and (self.chunk or self.too_long in ("truncate", "split")):
                raise ValueError(
                    f"cutting the prompt {name!r} would take the assistant's heading off its end; "
                    "remove `chunk`, and set `too_long` to `skip` or `error`"
                )
        if self.chat_template and not any(column.chat for column in columns.values()):
            raise ValueError("`chat_template` has a meaning only with a `chat` column; add one")
        tabular = self.stated("delimiter", "quotes", "column_names", "header")
        if tabular and (self.aligned or self.format not in (None, "csv", "tsv", "tab")):
            raise ValueError(f"`{tabular[0]}` has a meaning only for CSV and TSV; remove it")
        if self.header == 0 and not self.column_names:
            raise ValueError("`header` counts lines from 1, and 0 means none; name the fields in `column_names`")
        if self.aligned and self.format not in (None, "text", "txt"):
            raise ValueError("`aligned` reads plain text; remove `format`")
        for key, names in ("aligned", self.aligned), ("column_names", self.column_names):
            if names and len(set(names)) < len(names):
                raise ValueError(f"`{key}` lists a name twice; list each once")
        return self
