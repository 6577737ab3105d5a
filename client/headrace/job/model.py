"""The job, which says what a run serves, and the combinations of its keys that have no meaning."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, Union

from pydantic import (
    Field,
    FieldSerializationInfo,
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
from headrace.job.changes import MAX_CHANGES, Change, changed_batch, changed_source
from headrace.job.evaluation import with_inherited
from headrace.job.memory import is_data
from headrace.job.reading import explain, read_yaml
from headrace.job.schedules import LearningRate, Mix
from headrace.job.sources import Loss, MaskShare, Source
from headrace.job.values import (
    MAX_ACCUMULATE,
    MAX_EPOCHS,
    MAX_RANKS,
    MAX_SOURCES,
    AnyCase,
    Name,
    Position,
    Section,
    StepCount,
    Whole,
)

JobLike = Union["Job", Mapping[str, Any], str, "os.PathLike[str]"]
PATHS = (str, os.PathLike, list, tuple)


class Job(Section):
    """What a run serves: its data, its batches and its schedules."""

    name: Name = Field("job", description="The label in metrics and listings.")
    seed: Annotated[Whole, Field(ge=-(2**63), lt=2**64)] = Field(0, description="Decides every shuffle.")
    epochs: Annotated[Annotated[Whole, Field(ge=1, le=MAX_EPOCHS)] | Literal["endless"], AnyCase] | None = Field(
        None, description="The run's length in epochs (default 1), or `endless`."
    )
    steps: StepCount | None = Field(None, description="The run's length in steps.")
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
    stratify: bool = Field(
        False, description="Make each step a fair sample of all lengths, and of the sources that can share a step."
    )
    curriculum: Position = Field(0, description="This many first epochs run from short rows to long.")
    loss: Loss | None = Field(
        None,
        description="What a target is: the next token (`causal`), a label (`tokens`), a hidden token (`masked`), "
        "or a row. "
        "Default: `rows`, unless there are lists of labels.",
    )
    mask_share: MaskShare = Field(
        0.15, description="With `loss: masked`, the share of a row's tokens that are targets."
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
        default_factory=dict,
        validate_default=True,
        description="Evaluation sets by name. They are never shuffled, ramped or dropped.",
    )
    changes: Annotated[list[Change], Field(max_length=MAX_CHANGES)] = Field(
        default_factory=list, description="Settings that take effect at a step, in the order of their steps."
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
        bare = isinstance(given, PATHS) or is_data(given)
        if bare and info.field_name == "sources":
            return {"train": given}
        # Read as names, the keys of one source would make a source called `path` and another called `columns`.
        if bare or _has_keys_of_a_source(given):
            what, name = ("source", "train") if info.field_name == "sources" else ("set", "valid")
            raise ValueError(f"give the {what} a name, as in `{info.field_name}: {{{name}: {{path: ...}}}}`")
        if info.field_name == "eval" and isinstance(given, Mapping):
            # Where the sources were refused, that is the fault to tell.
            return with_inherited(given, info.data["sources"]) if "sources" in info.data else {}
        return given

    @field_serializer("sources", "eval", mode="wrap")
    def _only_stated_overrides(self, sources: dict[str, Source], dump: SerializerFunctionWrapHandler) -> Any:
        """Written out, a default in a source's `batch` would override the job's setting when it is read back."""
        # Held-out sets are made again from their sources.
        dumped = dump({name: own for name, own in sources.items() if not (own.holdout and sources is self.eval)})
        for name, keys in dumped.items():
            if (own := sources[name].batch) and "batch" in keys:
                keys["batch"] = {key: value for key, value in keys["batch"].items() if key in own.model_fields_set}
        return dumped

    @field_serializer("changes")
    def _only_stated_changes(self, changes: list[Change], info: FieldSerializationInfo) -> Any:
        """Written out, a default would be a change too."""
        return [own.model_dump(mode=info.mode, by_alias=info.by_alias, exclude_unset=True) for own in changes]

    @field_validator("changes", mode="before")
    @classmethod
    def _list_of_changes(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and "step" not in given:
            raise ValueError("expected a list, as in `changes: [{step: 8000, accumulate: 2}]`")
        return [] if given is None else [given] if isinstance(given, Mapping | Change) else given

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
        _check(job)
        job.phases()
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

    def with_changes(self, changes: Iterable[Change | Mapping[str, Any]]) -> "Job":
        """This job with further changes after its own."""
        stated = {key: value for key, value in self if key in self.model_fields_set}
        return type(self).model_validate(stated | {"changes": [*self.changes, *changes]})

    def phases(self) -> list["Job"]:
        """The settings before any change, and then after each. They are jobs without `changes`."""
        phases = [self.model_copy(update={"changes": []}) if self.changes else self]
        for number, change in enumerate(self.changes):
            try:
                if number and change.step < (before := self.changes[number - 1].step):
                    raise JobError(
                        f"it follows the change at step {before:,}; list changes in the order of their steps"
                    )
                phases.append(_changed(phases[-1], change))
            except JobError as error:
                raise JobError(f"the change at step {change.step:,}: {error}") from None
        return phases

    def at(self, step: int | None = None) -> "Job":
        """The settings in force at a step, or after the last change."""
        return self.phases()[sum(step is None or change.step <= step for change in self.changes)]

    @property
    def all_sources(self) -> list[Source]:
        return [*self.sources.values(), *self.eval.values()]

    @property
    def in_memory(self) -> list[str]:
        """The keys that hold Python objects, which only a loader without a server can read."""
        changed = {f"changes.{number}.sources": own.sources for number, own in enumerate(self.changes)}
        sections: Any = ({"sources": self.sources, "eval": self.eval} | changed).items()
        return [f"{top}.{name}.{key}" for top, own in sections for name in own for key in own[name].in_memory]

    def refuse_objects(self) -> None:
        """For a job that goes to a server, or arrives at one."""
        remedies = {
            "data": "save the rows under a data root, as with `to_parquet`, and name them in `path`",
            "tokenizer": "write it under a data root with `save_pretrained`, and name that folder",
            "transform": "install it on the server as a `headrace.transforms` entry point, and give its name",
            "process": "install it on the server as a `headrace.processors` entry point, and give its name",
        }
        for key in self.in_memory:
            remedy = remedies[key.rpartition(".")[2]]
            raise JobError(f"{key} is in this process's memory, which a server cannot read; {remedy}, or use no server")

    def loss_of(self, source: Source) -> str:
        return source.loss or self.loss or source.implied_loss or "rows"

    def mask_share_of(self, source: Source) -> float | None:
        return (source.mask_share or self.mask_share) if self.loss_of(source) == "masked" else None

    def batch_of(self, source: Source, ramp_value: int | None = None) -> Batching:
        """A training source's settings while the ramp stands at a value."""
        ramped: dict[str, Any] = {self.ramp.of: ramp_value} if self.ramp and self.ramp.of != "accumulate" else {}
        return self.batch.model_copy(update=ramped).overridden_by(source.batch).at_rate(source.rate)

    def smallest_batch_of(self, source: Source) -> Batching:
        return self.batch_of(source, min(self.ramp.extremes) if self.ramp else None)

    def eval_batch_of(self, source: Source) -> Batching:
        """An evaluation set's settings: where the ramp ends, and with nothing dropped."""
        batch = self.batch_of(source, self.ramp.extremes[-1] if self.ramp else None)
        return batch.model_copy(update={"drop_remainder": False})


def _has_keys_of_a_source(given: Any) -> bool:
    if not isinstance(given, Mapping):
        return False
    settings = given.keys() & {"columns", "tokenizer", "where", "holdout", "like", "max_length"}
    return isinstance(given.get("path"), PATHS) or (is_data(given.get("data")) and bool(settings))


def _check(job: Job) -> None:
    for check in (_length_errors, _ramp_errors, _mix_errors, _stratify_errors, _source_errors):
        for reason in check(job):
            raise JobError(reason)


def _changed(job: Job, change: Change) -> Job:
    for reason in _change_errors(job, change):
        raise JobError(reason)
    sources = job.sources | {
        name: changed_source(name, job.sources.get(name), own) for name, own in change.sources.items()
    }
    if len(sources) > MAX_SOURCES:
        raise JobError(f"a run has at most {MAX_SOURCES:,} sources; add the files to the `path` of one")
    if not job.tokens:
        sources = {name: _without_past_weights(own, change.step) for name, own in sources.items()}
    keys: dict[str, Any] = {key: getattr(change, key) for key in change.stated("accumulate", "ranks")}
    keys |= {"batch": changed_batch(job.batch, change.batch)} if change.batch else {}
    changed = job.model_copy(update=keys | {"sources": sources})
    _check(changed.model_copy(update={"eval": {}}))  # a set that the new batches do not suit keeps the old ones
    if change.batch and change.batch.max_tokens and changed.batch.max_seconds and all(s.rate for s in sources.values()):
        raise JobError("batch.max_tokens has no effect, as `max_seconds` limits audio; change that instead")
    if change.batch and change.batch.max_seconds and all(s.batch and s.batch.max_tokens for s in sources.values()):
        raise JobError("batch.max_seconds has no effect, as every source sets `max_tokens`; change theirs instead")
    for key in change.batch.stated(*Batching.model_fields) if change.batch else ():
        if all(own.batch and key in own.batch.model_fields_set for own in sources.values()):
            raise JobError(f"batch.{key} has no effect, as every source sets its own; change theirs under `sources`")
    return changed


def _without_past_weights(source: Source, step: int) -> Source:
    if not source.weight or len(source.weight) == 1:
        return source
    now = source.weight[max(start for start in source.weight if start <= step)]
    later = {start: weight for start, weight in source.weight.items() if start > step}
    return source.model_copy(update={"weight": {0: now} | later})


def _change_errors(job: Job, change: Change) -> Iterator[str]:
    if job.steps and change.step >= job.steps:
        yield f"it lies past the end of the run, which has {job.steps:,} steps; remove it, or lengthen the run"
    if change.accumulate and job.ramp and job.ramp.of == "accumulate":
        yield "`accumulate` is set by the ramp; give the ramp a stage there instead"
    for name, source in change.sources.items():
        if name not in job.sources and not source.locations:
            yield f"the sources are {list(job.sources)}; name one of them, or give the new source {name!r} a `path`"
        if source.weight and job.mix.mode != "weighted":
            yield f"sources.{name}.weight has no meaning with `mode: {job.mix.mode}`; only `weighted` has weights"
    weighed = {name for name, source in change.sources.items() if source.weight}
    by_size = job.mix.temperature and not any(source.weight for source in job.sources.values())
    if by_size and weighed and (others := [name for name in job.sources | change.sources if name not in weighed]):
        yield f"the sources have been weighed by their sizes, so one `weight` needs all; give one to {others} too"


def _length_errors(job: Job) -> Iterator[str]:
    if len(given := job.stated("epochs", "steps", "tokens")) > 1:
        yield f"`{given[0]}` and `{given[1]}` both set the run's length; keep one"
    if job.epochs == "endless" and job.lr.needs_length:
        yield "lr: this schedule is sized from the run's length, and an endless run has none; set `lr.steps`"


def _ramp_errors(job: Job) -> Iterator[str]:
    if job.ramp is None:
        if job.lr.scale:
            yield "lr.scale follows the ramp, and this job has no `ramp`; add one, or remove `scale`"
        return
    key = job.ramp.of
    if key == "accumulate":
        if job.stated("accumulate"):
            yield "`accumulate` is set by the ramp and by its own key; remove the key"
        return
    batches = {"batch": job.batch} | {f"sources.{name}.batch": source.batch for name, source in job.sources.items()}
    for where, batch in batches.items():
        for fixed in batch.stated("buckets", "shapes") if batch else ():
            yield f"{where}.{fixed} fixes every shape, so `{key}` cannot ramp; ramp `accumulate` instead"
        if batch and batch.max_seconds and key == "max_tokens":
            yield f"{where}.max_seconds replaces `max_tokens`, which the ramp sets; remove it, and ramp in samples"
        if batch and batch.stated(key):
            yield f"`{key}` is set by the ramp and by {where}.{key}; remove {where}.{key}"


def _mix_errors(job: Job) -> Iterator[str]:
    if job.mix.mode == "weighted":
        yield from _weighted_errors(job)
        return
    for key in job.mix.stated("unit", "temperature"):
        yield f"mix.{key} has no meaning with `mode: {job.mix.mode}`; remove it, or set `mode: weighted`"
    for name, source in job.sources.items():
        if source.weight not in (None, {0: 1}):
            yield f"sources.{name}.weight has no meaning with `mode: {job.mix.mode}`; set `mix: {{mode: weighted}}`"
    quotas = [source.rounds for source in job.sources.values()]
    if set(quotas) == {0}:
        yield "every source has `rounds: 0`, so an epoch would be empty; give one of them rounds"
    if job.mix.mode == "together" and (0 in quotas or len(set(quotas) - {None}) > 1):
        yield "`together` gives every source the same rounds, at least one; make `rounds` equal, or set it only once"


def _weighted_errors(job: Job) -> Iterator[str]:
    reason = "`weighted` mixing has no epochs, as each source repeats at its own pace"
    if job.epochs != "endless" and not job.stated("steps", "tokens"):
        yield f"{reason}; give the run's length as `steps` or `tokens`"
    for key in job.stated("curriculum") + [f"mix.{key}" for key in job.mix.stated("fillup")]:
        yield f"{reason}; remove `{key}`"
    if job.ramp and job.ramp.unit == "epochs":
        yield f"{reason}; ramp `accumulate` with `unit: steps` or `unit: tokens`"
    for name, source in job.sources.items():
        for key in source.stated("rounds", "rotate"):
            yield f"{reason}; remove sources.{name}.{key}"
    stages = [source.weight or {0: 1.0} for source in job.sources.values()]
    current = [0.0] * len(stages)
    changes = sorted((start, number, weight) for number, own in enumerate(stages) for start, weight in own.items())
    for change, (start, number, weight) in enumerate(changes, 1):
        current[number] = weight
        if (change == len(changes) or changes[change][0] != start) and not any(current):
            yield f"every source has weight 0 from {start} on; give one of them a weight there"


def _stratify_errors(job: Job) -> Iterator[str]:
    if job.stratify and not job.shuffle:
        yield "`stratify` draws every step from all over a source, and `shuffle: false` keeps its order; remove one"
    if job.stratify and job.curriculum:
        yield "`stratify` puts all lengths in every step, and `curriculum` puts short rows first; remove one"


def _source_errors(job: Job) -> Iterator[str]:
    sources = job.all_sources
    unmasked = [source for source in sources if job.loss_of(source) != "masked"]
    if any(source.mask_share for source in unmasked) or (job.stated("mask_share") and unmasked == sources):
        yield "`mask_share` has a meaning only with `loss: masked`; set that, or remove it"
    unmeasured = [source for source in sources if not source.rate]
    if any(own.batch and own.batch.max_seconds for own in unmeasured) or (
        job.batch.max_seconds and unmeasured == sources
    ):
        yield (
            "`max_seconds` needs rows whose length is that of audio at one rate; add a column such as "
            "`input_values: {audio: audio_filepath}`, correct `length`, or use `max_tokens`"
        )
    for name, source in job.sources.items():
        if source.like:
            yield f"sources.{name}.like has a meaning only for an evaluation set; repeat the settings instead"
        yield from _batch_errors(job, f"sources.{name}", source, job.smallest_batch_of(source))
    for name, source in job.eval.items():
        for key in source.stated("weight", "rounds", "rotate", "loss_weight"):
            yield f"eval.{name}.{key} has no meaning, as an evaluation set is served whole and alone; remove it"
        if source.batch and source.batch.drop_remainder:
            yield f"eval.{name}.batch.drop_remainder would leave rows unevaluated; remove it"
        yield from _batch_errors(job, f"eval.{name}", source, job.eval_batch_of(source))


def _batch_errors(job: Job, where: str, source: Source, batch: Batching) -> Iterator[str]:
    if not (batch.max_tokens or batch.max_rows or batch.buckets):
        yield f"{where} has no batch limit; set batch.max_tokens, batch.max_rows or batch.buckets"
    if batch.max_tokens and batch.pad_multiple > batch.max_tokens:
        yield f"{where}: pad_multiple {batch.pad_multiple} is above max_tokens {batch.max_tokens}; lower it"
    fits = batch.widest_row
    for key in ("max_length", "chunk"):
        if fits and (value := getattr(source, key)) and value > fits:
            yield f"{where}.{key} is {value}, but the smallest batch fits rows of {fits}; lower it, or enlarge batches"
    if batch.shapes and batch.pool is not None:
        yield f"{where}: with `shapes`, a row joins the first shape that fits it, so `pool` has no meaning; remove it"
    if batch.layout != "packed":
        return
    if any(column.is_media for column in (source.columns or {}).values()):
        yield f"{where}: `layout: packed` joins rows of tokens, and this source has files; remove it"
    if batch.shapes:
        yield (
            f"{where}: `shapes` chooses the widths of padded batches; remove it. For packed batches of few shapes, "
            "set `pad_multiple`, which gives one shape if it equals `max_tokens`"
        )
    if not batch.max_tokens:
        yield f"{where}: `layout: packed` fills batches up to `max_tokens`; set it"
    if job.loss_of(source) == "rows":
        yield f"{where}: `layout: packed` joins rows, so it needs token targets; set `loss: causal` or `loss: tokens`"
    if batch.stated("rows_multiple"):
        yield f"{where}: a packed batch is a single row, so `rows_multiple` has no meaning; remove it"
    if any(column.side == "left" for column in (source.columns or {}).values()):
        yield f"{where}: a packed batch has no padding between rows, so `side: left` has no meaning; remove it"
