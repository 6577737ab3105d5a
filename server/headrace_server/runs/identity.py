"""A saved state's identity: whatever decided the steps already served. It is a stored format.

Settings at their default are left out, so a key that a later release adds does not disturb older states.
"""

import itertools
import json
from typing import Any, get_args

from pydantic import BaseModel, Field, ValidationError

from headrace.errors import StateError, VersionError
from headrace.job import Job, Source
from headrace.job.changes import CHANGEABLE
from headrace.job.columns import Column, Fault
from headrace.job.values import MAX_EPOCHS, MAX_RANKS, Section
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.core.digests import key_of
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.ingest.formats import delimited, format_of
from headrace_server.planning import ORDER_VERSION, ORDERS
from headrace_server.planning.dealing import normalization
from headrace_server.planning.mixers import MIXERS
from headrace_server.planning.ramps import NEVER, Stages, ramp_stages
from headrace_server.planning.schedule import has_stages
from headrace_server.planning.timeline import Clock
from headrace_server.planning.weighted import is_by_size, stage_unit
from headrace_server.runs.rate_jump import StoredRate, rate_of
from headrace_server.runs.run import Run

STATE_VERSION = 1
SOURCE_KEYS = {"length", "max_length", "too_long", "chunk", "rotate", "rounds", "loss_weight", "boundaries"}
CHOSEN_SHAPES, SHARES_WITH = "chosen shapes", "shares rounds with"
REMEDIES = {
    CHOSEN_SHAPES: "the widest must fit every source and evaluation set, so limit a new one with `max_length`",
    SHARES_WITH: "restore the sources' `tasks` and the names of their masks",
}
# The first reader checked no chat, so its runs have been training on rows that are now broken.
FIRST_CHECKING_READER = 2
FAULTS = list(get_args(Fault))


class StoredStages(BaseModel):
    """`Stages` as a state holds them. Only the stages that have begun must agree."""

    unit: str = Field("steps", pattern="^(epochs|steps|tokens)$")
    stages: dict[int, float]

    def past(self, clock: Clock | None) -> str:
        changes = list(Stages.of(self.stages).through(clock.at(self.unit)).items()) if clock else []
        if len(changes) < 2:
            return "".join(f"{value:.17g}" for _, value in changes)
        return ", ".join(f"{value:.17g} from {self.unit.removesuffix('s')} {at}" for at, value in changes)


class SourceIdentity(BaseModel):
    data: str
    index: str
    settings: dict[str, Any] = Field(default_factory=dict)
    weight: StoredStages | None = None

    def was_served(self, clock: Clock | None) -> bool:
        return self.weight is None or self.weight.past(clock) != "0"


class ChangeIdentity(BaseModel):
    """Only digests, as a change may name many rows and files."""

    step: int
    settings: str
    data: dict[str, str] = Field(default_factory=dict)  # of the sources that it gives files or a weight


class Identity(BaseModel):
    order: int
    ranks: int = Field(ge=1, le=MAX_RANKS)
    settings: dict[str, Any] = Field(default_factory=dict)
    staged: dict[str, StoredStages] = Field(default_factory=dict)
    sources: dict[str, SourceIdentity]
    reader: int = 1  # the version of the code that made rows of the files
    accepts_faults: bool = False  # the run began before chats were checked, and goes on as it began
    commits: dict[str, str] = Field(default_factory=dict)  # of the hub's data sets, by `org/name@revision`
    changes: list[ChangeIdentity] = Field(default_factory=list)  # all else is as before the first
    rate: StoredRate | None = None  # only to warn of a jump; the first release's states lack it


def identity_of(run: Run) -> Identity:
    job = run.written
    settings = job.model_dump(mode="json", include={"seed", "shuffle", "stratify"}, exclude_defaults=True)
    settings |= _flat("mix", job.mix) | {"normalize": normalization(job)}
    staged = {"accumulate": StoredStages(stages={0: job.accumulate})}
    staged["curriculum"] = StoredStages(unit="epochs", stages={0: 1, job.curriculum: 0})
    if job.ramp:
        ramp = ramp_stages(job.ramp, MAX_EPOCHS if job.ramp.unit == "epochs" else NEVER)
        name = job.ramp.of if job.ramp.of == "accumulate" else f"batch.{job.ramp.of}"
        staged[name] = StoredStages(unit=job.ramp.unit, stages=dict(zip(ramp.starts, ramp.values)))
    chosen = _chosen_settings(run)
    sources = {
        name: SourceIdentity(
            data=run.record.sources[name].data_digest,
            index=run.record.sources[name].index_digest,
            settings=_source_settings(job, source) | chosen[name],
            weight=_weight(job, source),
        )
        for name, source in job.sources.items()
    }
    return Identity(
        order=run.order,
        ranks=run.record.ranks,
        settings=settings,
        staged=staged,
        sources=sources,
        reader=min(source.listing.recipe.version for source in run.record.all_sources),
        accepts_faults=accepts_faults(job),
        commits={name: own for source in run.record.all_sources for name, own in source.listing.commits.items()},
        changes=[_change_identity(run, number) for number in range(len(job.changes))],
        rate=rate_of(run.train.schedule),
    )


def _change_identity(run: Run, number: int) -> ChangeIdentity:
    record, change, (before, after) = run.record, run.written.changes[number], run.train.schedule.phases[number:][:2]
    job = after.catalog.job
    decided: list[Any] = [change.accumulate, change.ranks, change.skip, _stated(change.batch)]
    for name, own in sorted(change.sources.items()):
        keys = own.model_dump(mode="json", include={*CHANGEABLE} - {"path", "exclude", "batch"}, exclude_unset=True)
        decided.append([name, keys, _stated(own.batch), sorted(set(own.exclude))])
    # A source that had no weight is not compared with the others.
    new = [name for name, own in change.sources.items() if own.weight or name not in before.catalog.names]
    decided += [
        [name, _source_settings(job, job.sources[name]), record.sources[name].index_digest] for name in sorted(new)
    ]
    decided += [
        [own.index_digest for own in record.groups_of(each)] for each in record.revised if each.change == number
    ]
    if change.cuts_anew:  # the shapes that were chosen
        decided.append(sorted({key_of(_stated(own.batch)) for own in job.sources.values() if _has_buckets(own)}))
    decided += [normalization(job), change.only_skips and has_stages(before.catalog.job)]
    if change.skip:  # its steps may reach stages that have not begun, and so can still be edited
        decided.append([len(after.skipped), int(after.catalog.records(after.skipped, "tokens").sum())])
    named = [name for name, own in change.sources.items() if own.locations or own.weight]
    data = {name: record.data_at(name, number) for name in named}
    return ChangeIdentity(step=change.step, settings=key_of(decided)[:16], data=data)


def _has_buckets(source: Source) -> bool:
    return bool(source.batch and source.batch.buckets)


def _stated(section: Section | None) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_unset=True) if section else {}


def _flat(prefix: str, section: Section) -> dict[str, Any]:
    return {f"{prefix}.{key}": value for key, value in section.model_dump(mode="json", exclude_defaults=True).items()}


def _source_settings(job: Job, source: Source) -> dict[str, Any]:
    settings = source.model_dump(mode="json", include=SOURCE_KEYS, exclude_defaults=True)
    for name, column in (source.columns or {}).items():
        if column.max_length:
            settings[f"columns.{name}.max_length"] = column.max_length
    if share := job.mask_share_of(source):
        settings["mask_share"] = share
    return settings | {"loss": job.loss_of(source)} | _flat("batch", job.batch_of(source))


def _chosen_settings(run: Run) -> dict[str, dict[str, Any]]:
    """What the planner chose for each source, by things that a state does not otherwise hold."""
    catalog = run.train.schedule.phases[0].catalog
    job, planned = run.written, catalog.job
    chosen: dict[str, dict[str, Any]] = {name: {} for name in job.sources}
    firsts: dict[int, str] = {}
    for (name, source), group in zip(job.sources.items(), catalog.groups.tolist()):
        if job.batch_of(source).shapes:
            buckets = planned.batch_of(planned.sources[name]).buckets or []
            chosen[name][CHOSEN_SHAPES] = ", ".join(f"{own.rows} x {own.length}" for own in buckets)
        # A source that starts later may be put anywhere among the others at a resume.
        if (source.weight or {0: 1})[0]:
            firsts.setdefault(group, name)
    for name, group in zip(job.sources, catalog.groups.tolist()):
        if firsts.get(group, name) != name:
            chosen[name][SHARES_WITH] = firsts[group]
    return chosen


def _weight(job: Job, source: Source) -> StoredStages | None:
    if MIXERS[job.mix.mode].has_epochs or is_by_size(job):
        return None
    return StoredStages(unit=stage_unit(job), stages=source.weight or {0: 1})


def state_of(identity: Identity) -> pb.State:
    return pb.State(version=STATE_VERSION, identity=identity.model_dump_json(exclude_defaults=True))


def read_state(state: pb.State) -> Identity:
    if state.version > STATE_VERSION:
        raise VersionError(f"the state has version {state.version}, and this server reads {STATE_VERSION}; upgrade it")
    try:
        if state.version == 0:
            raise ValueError
        identity = Identity.model_validate_json(state.identity)
    except (ValidationError, ValueError):
        raise StateError("the state is damaged; pass what `loader.state_dict()` returned, unchanged") from None
    if identity.order not in ORDERS:
        raise VersionError(f"the state has order {identity.order}, and this server makes {ORDER_VERSION}; upgrade it")
    return identity


def check_resume(run: Run, now: Identity, saved: Identity, step: int) -> list[str]:
    """Refuses a state unless this run would have served the same steps before it. Gives warnings on corrections."""
    schedule = run.train.schedule
    served = step if schedule.length is None else min(step, schedule.length)
    clock = schedule.through(served).clock_at(served - 1) if served else None
    before, after = (
        {name: own for name, own in each.sources.items() if own.was_served(clock)} for each in (saved, now)
    )
    if list(before) != list(after):
        raise StateError(
            f"the state was saved with the sources {list(before)}, and the job has {list(after)}; restore them. "
            "A new source joins a run through `changes`"
        )
    corrected = [
        name
        for name, own in before.items()
        if saved.reader < FIRST_CHECKING_READER <= now.reader
        and (own.data, own.index) != (after[name].data, after[name].index)
        and (own.data == after[name].data or may_read_otherwise(run.record.sources[name]))
    ]
    for name, own in before.items():
        if own.data != after[name].data and name not in corrected:
            raise StateError(
                f"source {name!r} holds other data or columns than when the state was saved; "
                "restore them, and any `where` or `holdout`, or start a new run"
            )
    old, new = _past(saved, before, clock), _past(now, after, clock)
    for key in {**old, **new}:
        if old.get(key) != new.get(key):
            remedy = next((own for name, own in REMEDIES.items() if key.startswith(f"`{name}`")), "restore it")
            raise StateError(
                f"{key} was {_show(old.get(key))} when the state was saved and is {_show(new.get(key))} now, which "
                f"changes the {step:,} steps already served; {remedy}, or start a new run"
            )
    for name, own in before.items():
        if own.index != after[name].index and name not in corrected:
            raise StateError(
                f"source {name!r} serves other rows or lengths than when the state was saved; "
                "restore its columns' `max_length` and the job's limits, or start a new run"
            )
    _check_changes(saved, now, step)
    if step > served and not corrected:
        raise StateError(f"the state is at step {step:,}, and the run now has only {served:,} steps; lengthen it")
    return [
        f"source {name!r} has other rows than when the state was saved: this release corrects how the earlier one read "
        f"such files, unless the files themselves changed. The run goes on from step {step:,} with the corrected rows, "
        "so in this pass some may come again and some not at all; look at them with `headrace plan`"
        for name in corrected
    ]


def _check_changes(saved: Identity, now: Identity, step: int) -> None:
    remedy = f"restore that, and make any further change at step {step:,} or later"
    for old, new in itertools.zip_longest(*([own for own in each.changes if own.step < step] for each in (saved, now))):
        if old is None or (new and new.step < old.step):
            raise StateError(
                f"the change at step {new.step:,} lies in the past, as the state is at step {step:,} and was saved "
                f"without it; give it `step: {step}` or later, or load a state from before it"
            )
        if new is None or new.step > old.step:
            raise StateError(f"the state was saved after a change at step {old.step:,}, which the job lacks; {remedy}")
        for name in old.data.keys() & new.data.keys():
            if old.data[name] != new.data[name]:
                raise StateError(
                    f"after the change at step {old.step:,}, source {name!r} holds other data or columns than when the "
                    f"state was saved; {remedy}"
                )
        if old != new:
            raise StateError(f"the change at step {old.step:,} was another when the state was saved; {remedy}")


def _past(identity: Identity, sources: dict[str, SourceIdentity], clock: Clock | None) -> dict[str, Any]:
    past: dict[str, Any] = {"`ranks`": identity.ranks} | {f"`{key}`": value for key, value in identity.settings.items()}
    start = clock or Clock()
    staged = {key: own.past(start) for key, own in identity.staged.items()}
    # A ramp that has not moved yet is the same as its first value, set plainly.
    ramped = {key: staged.pop(key) for key in list(staged) if key.startswith("batch.")}
    past |= {f"`{key}`": value for key, value in staged.items()}
    for name, source in sources.items():
        past |= {f"`{key}` of source {name!r}": _show(value) for key, value in (source.settings | ramped).items()}
        past[f"`weight` of source {name!r}"] = source.weight and source.weight.past(start)
    return past


def _show(value: Any) -> str:
    return "unset" if value is None else value if isinstance(value, str) else json.dumps(value)


def accepting_faults(job: Job) -> Job:
    """The job with every fault of its chats accepted, which keeps the rows that such a run had."""
    if not any(map(_checked_columns, job.all_sources)) or accepts_faults(job):
        return job

    def accepting(source: Source) -> Source:
        own = {name: column.model_copy(update={"accept": FAULTS}) for name, column in _checked_columns(source).items()}
        return source.model_copy(update={"columns": (source.columns or {}) | own}) if own else source

    sections = {"sources": job.sources, "eval": job.eval}
    changed = {key: {name: accepting(each) for name, each in own.items()} for key, own in sections.items() if own}
    return job.model_copy(update=changed)


def accepts_faults(job: Job) -> bool:
    columns = [own for source in job.all_sources for own in _checked_columns(source).values()]
    return bool(columns) and all(column.accept == FAULTS for column in columns)


def may_read_otherwise(source: PreparedSource) -> bool:
    """Whether the first reader may have made other rows of the same files. Its digests cannot tell."""
    if (recipe := source.listing.recipe).tokens:
        return False
    formats = {format_of(file, recipe.reading) for file in source.listing.files}
    skips_otherwise = recipe.skip_broken and ("broken" in source.counts or any(each.IS_TEXT for each in formats))
    return source.contents.is_corrected or delimited in formats or skips_otherwise


def _checked_columns(source: Source) -> dict[str, Column]:
    return {name: column for name, column in (source.columns or {}).items() if column.makes_labels}
