"""The job's `changes`: settings that take effect at a step, and leave the steps before it as they were."""

import os
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator, model_validator

from headrace.errors import JobError
from headrace.job.batching import REPLACED_BY_BUCKETS, Batching
from headrace.job.sources import Source
from headrace.job.values import MAX_ACCUMULATE, MAX_RANKS, MAX_SOURCES, MAX_STEPS, Name, Section, StepCount, Whole

MAX_CHANGES = 1_000
MAX_EXCLUDED = 1_000_000
# What a change may set of a source that the run already has.
CHANGEABLE = "weight", "path", "exclude", "chunk", "max_length", "too_long", "batch"


def _as_ids(given: Any) -> Any:
    """Ids often come as a tensor, an array or a set."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, range) and len(given) > MAX_EXCLUDED:
        raise ValueError(f"a change excludes at most {MAX_EXCLUDED:,} rows; take their file out of `path` instead")
    many = isinstance(given, list | tuple | set | frozenset | range)
    return [own.tolist() if hasattr(own, "tolist") else own for own in given] if many else [given]


RowIds = Annotated[
    list[Annotated[Whole, Field(ge=0, lt=2**62)]], BeforeValidator(_as_ids), Field(max_length=MAX_EXCLUDED)
]


class SourceChange(Source):
    """Some keys of a source. They are checked together once they have joined its others."""

    exclude: RowIds = Field(
        default_factory=list, description="Ids of rows never to serve again, as batches gave them before this step."
    )

    @model_validator(mode="after")
    def _check(self) -> "SourceChange":
        return self

    @model_validator(mode="after")
    def _check_reading(self) -> "SourceChange":
        return self

    @property
    def settings(self) -> dict[str, Any]:
        return _given(self, leaving="exclude")


class Change(Section):
    step: Annotated[Whole, Field(ge=0, le=MAX_STEPS)] = Field(description="The first step that has the new settings.")
    batch: Batching | None = Field(None, description="Keys of the job's `batch` to set. The others stay.")
    accumulate: Annotated[Whole, Field(ge=1, le=MAX_ACCUMULATE)] | None = Field(None, description="Rounds in a step.")
    ranks: Annotated[Whole, Field(ge=1, le=MAX_RANKS)] | None = Field(
        None, description="The data-parallel size planned for."
    )
    sources: Annotated[dict[Name, SourceChange], Field(max_length=MAX_SOURCES)] = Field(
        default_factory=dict,
        description="By name: a new source, or a source's `weight`, `path`, `exclude`, `chunk`, `max_length`, "
        "`too_long`, `batch`.",
    )
    skip: StepCount | None = Field(None, description="The rows of so many coming steps count as served.")

    @field_validator("sources", mode="before")
    @classmethod
    def _named(cls, given: Any) -> Any:
        if isinstance(given, str | os.PathLike | list | tuple) or (
            isinstance(given, Mapping)
            and any(not isinstance(given.get(key, {}), Mapping | Source) for key in CHANGEABLE)
        ):
            raise ValueError("name the source, as in `sources: {train: {exclude: [17]}}`")
        if isinstance(given, Mapping):
            return {name: _given(own) if type(own) is Source else own for name, own in given.items()}
        return {} if given is None else given

    @model_validator(mode="after")
    def _check(self) -> "Change":
        if not (self.accumulate or self.ranks or self.skip or self.sources or (self.batch and _given(self.batch))):
            raise ValueError("it sets nothing; give it `batch`, `accumulate`, `ranks`, `sources` or `skip`")
        for name, source in self.sources.items():
            if not (source.settings or source.exclude):
                raise ValueError(f"it sets nothing of source {name!r}; give it one of {_listed(CHANGEABLE)}")
        return self

    @property
    def only_skips(self) -> bool:
        return not (self.batch or self.accumulate or self.ranks or self.sources)

    @property
    def cuts_anew(self) -> bool:
        """Whether it changes what a batch may hold, or the data that this is chosen from."""
        return bool(self.batch or self.ranks or any(own.settings.keys() - {"weight"} for own in self.sources.values()))


def _given(section: Section, leaving: str = "") -> dict[str, Any]:
    return {key: value for key, value in section if key in section.model_fields_set and key != leaving}


def _listed(keys: tuple[str, ...]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


def changed_batch(batch: Batching | None, change: Batching) -> Batching:
    """Only stated keys are kept, as a source's `batch` overrides the job's with those."""
    kept = _given(batch) if batch else {}
    if change.buckets:
        kept = {key: value for key, value in kept.items() if key not in REPLACED_BY_BUCKETS}
    elif change.stated(*REPLACED_BY_BUCKETS):
        kept.pop("buckets", None)
    return Batching(**kept | _given(change))


def changed_source(name: str, source: Source | None, change: SourceChange) -> Source:
    """`source` is None if it is new."""
    keys = change.settings
    if source is None:
        if change.holdout:
            raise JobError(f"sources.{name}.holdout would add an evaluation set during the run; remove it")
    else:
        keys = _given(source) | _checked(name, source, change)
        if change.batch:
            keys["batch"] = batch = changed_batch(source.batch, change.batch)
            if change.batch.max_tokens and batch.max_seconds:
                raise JobError(f"sources.{name}.batch.max_tokens has no effect beside `max_seconds`; change that")
        if change.chunk:  # it sets every row's length
            keys = {
                key: own for key, own in keys.items() if key not in {"max_length", "too_long"} - set(change.settings)
            }
    try:
        return Source(**keys)
    except JobError as error:
        raise JobError(f"sources.{name}: {str(error).removeprefix('the job: ')}") from None


def _checked(name: str, source: Source, change: SourceChange) -> dict[str, Any]:
    keys = change.settings
    for key in keys.keys() - CHANGEABLE:
        if keys[key] != getattr(source, key):
            raise JobError(
                f"sources.{name}.{key} cannot change during a run, unlike {_listed(CHANGEABLE)}; "
                "to read rows in another way, add them as a new source"
            )
    if source.chunk and "chunk" in keys and not change.chunk:
        raise JobError(f"sources.{name}.chunk cannot be taken away, as chunks have served parts of rows; give a size")
    if source.chunk and change.max_length:
        raise JobError(f"sources.{name}.max_length has no meaning with `chunk`; change `chunk` instead")
    if change.path and source.data:
        raise JobError(f"source {name!r} is in memory and has no `path`; add the files as a new source")
    if "path" in keys and not change.path:
        raise JobError(f"sources.{name}.path is empty; to stop serving a source, mix by weight and give it 0")
    return keys
