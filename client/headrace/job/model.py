"""The job: one model that says what a run serves."""

import os
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Union

from pydantic import (
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_serializer,
    field_validator,
    model_validator,
)

from headrace.errors import JobError
from headrace.job.batching import Batching, Ramp
from headrace.job.reading import explain, read_yaml
from headrace.job.rules import check_combinations
from headrace.job.sources import Loss, Source
from headrace.job.values import (
    MAX_ACCUMULATE,
    MAX_EPOCHS,
    MAX_RANKS,
    MAX_SOURCES,
    MAX_STEPS,
    AnyCase,
    Name,
    Position,
    Section,
    Whole,
)

JobLike = Union["Job", Mapping[str, Any], str, "os.PathLike[str]"]
Steps = Annotated[Whole, Field(ge=1, le=MAX_STEPS)]
Schedule = Literal[
    "constant", "constant_with_warmup", "linear", "cosine", "cosine_with_restarts", "polynomial", "inverse_sqrt"
]
PATHS = (str, os.PathLike, list, tuple)
DECAYING = ("linear", "cosine", "cosine_with_restarts", "polynomial")


class Mix(Section):
    mode: Annotated[Literal["shuffled", "sequential", "together", "weighted"], AnyCase] = Field(
        "shuffled", description="How the sources share a run."
    )
    fillup: bool = Field(False, description="Smaller sources restart until they have as many rounds as the largest.")
    unit: Annotated[Literal["tokens", "rows", "batches"], AnyCase] = Field(
        "tokens", description="What the weights of `weighted` share out."
    )
    temperature: Annotated[float, Field(ge=0.01, le=1e6)] | None = Field(
        None, description="Shares follow weight^(1/temperature). If no source has a weight, its size is its weight."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_mode(cls, given: Any) -> Any:
        return {"mode": given} if isinstance(given, str) else given


class LearningRate(Section):
    schedule: Annotated[Schedule, AnyCase] = Field(
        "constant", description="The curve of `step.lr_factor`. With a warm-up, the default is `constant_with_warmup`."
    )
    warmup_steps: Annotated[Whole, Field(ge=0, le=MAX_STEPS)] | None = Field(None, description="Steps of warm-up.")
    warmup_ratio: Annotated[float, Field(ge=0, le=1)] | None = Field(
        None, description="Warm-up as a share of all steps, rounded down."
    )
    steps: Steps | None = Field(None, description="The length of the curve. Default: the run's true step count.")
    cycles: Annotated[float, Field(gt=0, le=1e6)] | None = Field(
        None, description="Waves of `cosine` (default 0.5), or cycles of `cosine_with_restarts` (default 1)."
    )
    power: Annotated[float, Field(gt=0, le=1e3)] = Field(1, description="The exponent of `polynomial`.")
    end_ratio: Annotated[float, Field(ge=0, lt=1)] = Field(0, description="The factor that a decay ends at.")
    timescale: Steps | None = Field(None, description="For `inverse_sqrt`. Default: the warm-up, or 10,000.")
    scale: Annotated[Literal["sqrt", "linear"], AnyCase] | None = Field(
        None, description="Also multiply by the ramp's value over its first value, or by the root of that."
    )

    @model_validator(mode="before")
    @classmethod
    def _bare_schedule(cls, given: Any) -> Any:
        if isinstance(given, int | float) or (isinstance(given, str) and given[:1].isdigit()):
            raise ValueError(f"expected a schedule, found {given}; the rate itself is set on the optimizer")
        if isinstance(given, dict) and (given.get("warmup_steps") or given.get("warmup_ratio")):
            return {"schedule": "constant_with_warmup", **given}
        return {"schedule": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check(self) -> "LearningRate":
        if self.warmup_steps is not None and self.warmup_ratio is not None:
            raise ValueError("set `warmup_steps` or `warmup_ratio`, not both")
        used_by = {
            "cycles": ("cosine", "cosine_with_restarts"),
            "power": ("polynomial",),
            "end_ratio": DECAYING,
            "timescale": ("inverse_sqrt",),
        }
        for key in self.stated(*used_by):
            if self.schedule not in used_by[key]:
                raise ValueError(f"`{key}` has no meaning with `{self.schedule}`; it serves {', '.join(used_by[key])}")
        return self

    @property
    def needs_length(self) -> bool:
        return self.steps is None and (self.schedule in DECAYING or bool(self.warmup_ratio))


class Job(Section):
    """What a run serves: its data, its batches and its schedules."""

    name: Name = Field("job", description="The label in metrics and listings.")
    seed: Annotated[Whole, Field(ge=-(2**63), lt=2**64)] = Field(0, description="Decides every shuffle.")
    epochs: Annotated[Annotated[Whole, Field(ge=1, le=MAX_EPOCHS)] | Literal["endless"], AnyCase] | None = Field(
        None, description="The run's length in epochs (default 1), or `endless`."
    )
    steps: Steps | None = Field(None, description="The run's length in steps.")
    tokens: Annotated[Position, Field(ge=1)] | None = Field(
        None, description="The run ends with the step that reaches this many real tokens."
    )
    ranks: Annotated[Whole, Field(ge=1, le=MAX_RANKS)] | None = Field(
        None, description="The data-parallel size planned for. Default: the world size at the first start."
    )
    accumulate: Annotated[Whole, Field(ge=1, le=MAX_ACCUMULATE)] = Field(
        1, description="Rounds in a step. An epoch's last step may have fewer."
    )
    shuffle: bool = Field(True, description="Whether each epoch has an order of its own.")
    curriculum: Position = Field(0, description="This many first epochs run from short rows to long.")
    loss: Loss | None = Field(
        None,
        description="What a target is: the next token (`causal`), a label (`tokens`), or a row. "
        "Default: `rows`, unless there are lists of labels.",
    )
    normalize: Annotated[Literal["step", "source", "mean"], AnyCase] | None = Field(
        None, description="What `batch.weight` divides by. Default: `step`, or `source` where losses differ."
    )
    sources: Annotated[dict[Name, Source], Field(min_length=1, max_length=MAX_SOURCES)] = Field(
        description="The training data by name, or one bare path, which is the source `train`."
    )
    batch: Batching = Field(default_factory=Batching, description="The limits of one rank's batch.")
    ramp: Ramp | None = Field(None, description="A batch size that changes over the run.")
    mix: Mix = Field(default_factory=Mix, description="How several sources are mixed.")
    lr: LearningRate = Field(default_factory=LearningRate, description="The learning-rate schedule.")
    eval: Annotated[dict[Name, Source], Field(max_length=MAX_SOURCES)] = Field(
        default_factory=dict, description="Evaluation sets by name. They are never shuffled, ramped or dropped."
    )

    @field_validator("epochs", mode="before")
    @classmethod
    def _number_or_endless(cls, given: Any) -> Any:
        if isinstance(given, str) and given.isalpha() and given.lower() != "endless":
            raise ValueError(f"expected a number or `endless`, found {given!r}")
        return given

    @field_validator("sources", "eval", mode="before")
    @classmethod
    def _named(cls, given: Any, info: ValidationInfo) -> Any:
        bare = isinstance(given, PATHS)
        if bare and info.field_name == "sources":
            return {"train": given}
        # Read as names, the keys of one source would make a source called `path` and another called `columns`.
        if bare or (isinstance(given, Mapping) and isinstance(given.get("path"), PATHS)):
            what, name = ("source", "train") if info.field_name == "sources" else ("set", "valid")
            raise ValueError(f"give the {what} a name, as in `{info.field_name}: {{{name}: {{path: ...}}}}`")
        return given

    @field_serializer("sources", "eval", mode="wrap")
    def _only_stated_overrides(self, sources: dict[str, Source], dump: SerializerFunctionWrapHandler) -> Any:
        """Written out, a default in a source's `batch` would override the job's setting when it is read back."""
        dumped = dump(sources)
        for name, keys in dumped.items():
            if (own := sources[name].batch) and "batch" in keys:
                keys["batch"] = {key: value for key, value in keys["batch"].items() if key in own.model_fields_set}
        return dumped

    @field_validator("batch", "mix", "lr", "eval", mode="before")
    @classmethod
    def _empty_section(cls, given: Any) -> Any:
        # YAML reads a section whose lines are all commented out as null.
        return {} if given is None else given

    @model_validator(mode="wrap")
    @classmethod
    def _refuse_with_reasons(cls, given: Any, validate: ValidatorFunctionWrapHandler) -> "Job":
        try:
            job: Job = validate(given)
        except ValidationError as error:
            raise JobError(explain(error, cls)) from None
        check_combinations(job)
        return job

    @classmethod
    def load(cls, job: JobLike) -> "Job":
        """A job from an object, a dict or the path of a YAML file."""
        if isinstance(job, Job):
            return job
        if not isinstance(job, str | os.PathLike):
            return cls.model_validate(dict(job) if isinstance(job, Mapping) else job)
        try:
            return cls.model_validate(read_yaml(job))
        except JobError as error:
            raise JobError(f"{os.fspath(job)}: {error}") from None

    @classmethod
    def from_json(cls, text: str) -> "Job":
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise JobError(explain(error, cls)) from None

    def to_json(self) -> str:
        # Only stated keys: an older server can then read any job that uses nothing new.
        return self.model_dump_json(by_alias=True, exclude_unset=True)

    def loss_of(self, source: Source) -> str:
        return source.loss or self.loss or "rows"

    def batch_of(self, source: Source, ramp_value: int | None = None) -> Batching:
        """A training source's settings while the ramp stands at a value."""
        return self._ramped(ramp_value).overridden_by(source.batch)

    def smallest_batch_of(self, source: Source) -> Batching:
        return self.batch_of(source, min(self.ramp.extremes) if self.ramp else None)

    def eval_batch_of(self, source: Source) -> Batching:
        """An evaluation set's settings: where the ramp ends, and with nothing dropped."""
        batch = self.batch_of(source, self.ramp.extremes[-1] if self.ramp else None)
        return batch.model_copy(update={"drop_remainder": False})

    def _ramped(self, value: int | None) -> Batching:
        if self.ramp is None or self.ramp.of == "accumulate":
            return self.batch
        return self.batch.model_copy(update={self.ramp.of: value})
