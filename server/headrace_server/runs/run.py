"""A run: the datasets and the plans that are made from its record."""

import copy
from collections.abc import Callable

from headrace._wire.protocol import MAX_FRAME_BYTES
from headrace.errors import JobError, LimitError, UsageError
from headrace.job import Job
from headrace_server.core.errors import about
from headrace_server.core.lru import SizedLruCache
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.dataset import Dataset, open_dataset
from headrace_server.datasets.revising import Reviser
from headrace_server.datasets.rules import Role, role_of
from headrace_server.planning import ORDERS
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.dealing import OBJECT_BYTES
from headrace_server.planning.phases import Rests, Revision, fits_set
from headrace_server.planning.schedule import eval_job
from headrace_server.runs.records import FIRST, Sources
from headrace_server.runs.records import RunRecord as RunRecord
from headrace_server.runs.summaries import CachedSummarizer
from headrace_server.storage.cache import Cache


class _Datasets:
    """Each source's dataset, before any change and after each."""

    def __init__(self, cache: Cache, job: Job, record: RunRecord, sources: Sources, runner: TaskRunner) -> None:
        self._cache, self._record, self._changes, self._settings = cache, record, job.changes, job.phases()[-1].sources
        self._latest = {name: open_dataset(cache, sources[name]) for name in self._settings}
        self._opened = {(name, FIRST): own for name, own in self._latest.items()}
        self._revisers: dict[str, Reviser] = {}
        self.summarizer = CachedSummarizer(cache, record.order, self._latest, runner)
        self.by_phase = [list(self._latest.values())]
        # The groups of files, by phase and source.
        self.groups: list[list[tuple[Dataset, ...]]] = [[(own,) for own in self._latest.values()]]

    def indexed(self, name: str) -> IndexedSource:
        dataset, source = self._latest[name], self._settings[name]
        prepared = dataset.source
        columns = frozenset((column, own, role_of(column, source).mask) for column, own in prepared.types.items())
        kind = columns, frozenset(source.tasks.items())  # tasks have heads of their own
        key = self._record.order, prepared.index_digest
        return IndexedSource(dataset.index, prepared.shards, key, dataset.row_size, prepared.longest, kind)

    def revise(self, number: int, rests: Callable[[str], Rests]) -> dict[str, Revision]:
        change, groups, revisions = self._changes[number], dict(zip(self._latest, self.groups[-1])), {}
        for revised in (own for own in self._record.revised if own.change == number):
            name, exclude = revised.name, own.exclude if (own := change.sources.get(revised.name)) else []
            for place, prepared in zip(revised.groups, self._record.groups_of(revised)):
                self._opened[name, place] = self._opened.get((name, place)) or open_dataset(self._cache, prepared)
            groups[name] = tuple(self._opened[name, place] for place in revised.groups)
            if not (reviser := self._revisers.get(name)):
                how = self._latest[name], self._settings[name].rotate, self.summarizer.keep
                reviser = self._revisers[name] = Reviser(self._cache, *how)
            with about(f"the change at step {change.step:,}: source", name):
                self._latest[name], selections, left = reviser.revise(
                    groups[name], revised.removed, exclude, rests(name)
                )
                if not any(own.entries.count for own in selections):
                    raise JobError("no row would be left; to stop serving a source, mix by weight and give it 0")
            indexed = self.indexed(name)._replace(selections=selections, revision=reviser.revision)
            revisions[name] = Revision(indexed, left)
        self.by_phase.append(list(self._latest.values()))
        self.groups.append(list(groups.values()))
        return revisions


class Split:
    """The training run, or one evaluation set: its datasets, and the plan over them.

    `job`, `datasets` and `roles` are as after the last change. Those datasets can read the entries of any step.
    """

    def __init__(
        self, cache: Cache, job: Job, record: RunRecord, sources: Sources, windows: SizedLruCache, runner: TaskRunner
    ) -> None:
        self._datasets = datasets = _Datasets(cache, job, record, sources, runner)
        self.plan = ORDERS[record.order](
            job,
            record.ranks,
            {name: datasets.indexed(name) for name in job.at().sources},
            datasets.summarizer,
            windows.get,
            eval_longest={name: record.eval[name].longest for name in job.eval},
            keep=datasets.summarizer.keep,
            revise=datasets.revise,
        )
        self.schedule, self.largest_step = self.plan.schedule, self.plan.largest_step
        self.schedule.through(1)
        # Trainers get the sources' layouts again for each phase that pads them in a new way.
        keys, firsts, count = list(map(self._layout_key, range(len(job.changes) + 1))), {}, 0
        for key in dict.fromkeys(keys):
            firsts[key], count = count, count + len(key)
        self._first_layouts, self._padded_anew = [firsts[key] for key in keys], dict(zip(keys, range(len(keys))))
        self._enter(len(job.changes))
        for source, own in {each.source: each.plan for each in self.plan.catalog.passes}.items():
            # In a large world a frame has as many steps as one or two windows, so it reads from up to three.
            at_once = 3 if own.window_rows > own.smallest_window else 1
            self.datasets[source].expect_windows_of(at_once * own.shard.rows // own.windows)

    def at(self, step: int) -> "Split":
        """The same, with the settings and the datasets of this step."""
        return self._in_phase(self.schedule.phase_number(step))

    def by_layout(self) -> list["Split"]:
        """One for each way in which the run's sources are padded, in the order of `first_layout`."""
        return list(map(self._in_phase, self._padded_anew.values()))

    def _in_phase(self, number: int) -> "Split":
        if number == self._phase:
            return self
        other = copy.copy(self)
        other._enter(number)
        return other

    def _enter(self, phase: int) -> None:
        self.job = job = self.schedule.phases[phase].catalog.job  # with buckets in place of `shapes`
        self._phase, self.first_layout = phase, self._first_layouts[phase]
        self.datasets = self._datasets.by_phase[phase][: len(job.sources)]
        self.file_groups = self._datasets.groups[phase][: len(job.sources)]  # each source's, with all of their rows
        self.roles: list[dict[str, Role]] = [
            {column: role_of(column, source) for column in own.source.types}
            for own, source in zip(self.datasets, job.sources.values())
        ]

    def _layout_key(self, phase: int) -> tuple[object, ...]:
        job = self.schedule.phases[phase].catalog.job
        batches = zip(map(job.smallest_batch_of, job.sources.values()), self._datasets.groups[phase])
        return tuple((batch.layout, batch.pad_multiple, bool(batch.buckets), groups) for batch, groups in batches)

    def size(self) -> int:
        timeline, passes = self.schedule.through(0), self.plan.catalog.passes
        arrays = timeline.steps, timeline.references, timeline.bounds, *(each.summary.rounds for each in passes)
        objects = len(passes) + sum(len(dataset.source.all_blocks) for dataset in self.datasets)
        selections = {own.plan.selection for own in passes if own.plan.selection}
        size = sum(array.nbytes for array in arrays) + sum(own.entries.nbytes for own in selections)
        return size + objects * OBJECT_BYTES


class Run:
    def __init__(self, cache: Cache, record: RunRecord, windows: SizedLruCache, runner: TaskRunner) -> None:
        self.record, self.order = record, record.order
        self.written = Job.from_json(record.job)
        self.job = self.written.at()  # after the last change, and so with all sources
        self.train = Split(cache, self.written, record, record.sources, windows, runner)
        evals = {name: eval_job(self._settings_of_set(name), name) for name in record.eval}
        self.eval = {name: Split(cache, own, record, record.eval, windows, runner) for name, own in evals.items()}

    def _settings_of_set(self, name: str) -> Job:
        """The latest that suit its rows, which were prepared for the first."""
        first, *later = (own.catalog.job for own in self.train.schedule.phases)

        def padding(job: Job) -> tuple[str, bool]:
            batch = job.eval_batch_of(job.eval[name])
            return batch.layout, batch.has_fixed_shapes

        longest = self.record.eval[name].longest
        return next(
            (own for own in later[::-1] if padding(own) == padding(first) and fits_set(own, name, longest)), first
        )

    def split(self, eval_name: str) -> Split:
        if eval_name and eval_name not in self.eval:
            raise UsageError(f"the job has no evaluation set {eval_name!r}; it has {list(self.eval)}")
        return self.eval[eval_name] if eval_name else self.train

    def size(self) -> int:
        return sum(split.size() for split in (self.train, *self.eval.values()))


def max_step_bytes(world_size: int) -> float:
    """Half of what a message holds, as a step's rows may be larger than the mean, and ranks get unequal parts."""
    return MAX_FRAME_BYTES / 2 * world_size


def check_steps(run: Run, world_size: int) -> None:
    """Refuses before step 0 a run that would come to a step too large to send."""
    limit = max_step_bytes(world_size)
    for name, split in [("", run.train), *run.eval.items()]:
        if (largest := split.largest_step(limit)) > limit:
            sizes, where = split.schedule.through(1).steps["bytes"], f" of evaluation set {name!r}" * bool(name)
            step = int((sizes > limit).argmax())
            if sizes[step] > limit:
                raise too_large(f"step {step:,}{where} holds", sizes[step], world_size)
            raise too_large("a later step of this endless run can hold", largest, world_size)


def too_large(what: str, size: float, world_size: int) -> LimitError:
    return LimitError(
        f"{what} about {size / world_size / 2**20:,.0f} MiB for each rank in a world of {world_size:,}, past the limit "
        f"of {max_step_bytes(1) / 2**20:,.0f} MiB; use more ranks, smaller batches or a lower `accumulate`"
    )
