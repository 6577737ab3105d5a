"""A run, planned and ready to be dealt."""

import functools
from collections.abc import Callable, Mapping

from headrace.errors import UsageError
from headrace.job import Job
from headrace_server.core.lru import SizedLruCache
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.datasets.reader import SourceReader, row_size
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.dealing import Dealer
from headrace_server.planning.rounds import Rounds
from headrace_server.planning.schedule import Schedule, eval_job
from headrace_server.planning.sizes import bound_from_settings, largest_possible_step
from headrace_server.planning.windows import cut_window
from headrace_server.runs.record import RunRecord
from headrace_server.runs.summaries import CachedSummarizer
from headrace_server.storage.cache import Cache

Recut = list[tuple[int, Rounds]]
# About what the Python objects around a block's record, a pass or a recut step take.
OBJECT_BYTES = 2048


class Split:
    """The training run, or one evaluation set."""

    def __init__(
        self,
        cache: Cache,
        job: Job,
        ranks: int,
        sources: Mapping[str, PreparedSource],
        windows: SizedLruCache,
        runner: TaskRunner,
    ) -> None:
        readers = {name: SourceReader(cache, sources[name]) for name in job.sources}
        shards = {name: source.shards for name, source in sources.items()}
        self.cache, self.job = cache, job
        self.readers = list(readers.values())
        sizes = [row_size(reader.source) for reader in self.readers]
        self.schedule = Schedule(PassCatalog(job, ranks, shards, CachedSummarizer(cache, readers, runner), sizes=sizes))
        self.schedule.through(1)
        for source, plan in {each.source: each.plan for each in self.schedule.catalog.passes}.items():
            # In a large world a frame has as many steps as one or two windows, so it reads from up to three.
            at_once = 3 if plan.window_rows > plan.smallest_window else 1
            self.readers[source].expect_windows_of(at_once * plan.shard.rows // plan.windows)
        window = functools.partial(_window, self.schedule.catalog, self.readers, windows)
        self.dealer = Dealer(self.schedule, window, functools.partial(_remember, object(), windows))

    def largest_step(self, enough: float) -> float:
        """The bytes of the largest step over all ranks, or some bound on them that is at most `enough`."""
        return self._step_bound if self._step_bound <= enough else self._largest_step

    @functools.cached_property
    def _step_bound(self) -> float:
        return bound_from_settings(self.schedule.catalog)

    @functools.cached_property
    def _largest_step(self) -> float:
        schedule = self.schedule
        planned = float(schedule.through(1).steps["bytes"].max())
        return planned if schedule.length else max(planned, largest_possible_step(schedule.catalog))

    def size(self) -> int:
        timeline, passes = self.schedule.through(0), self.schedule.catalog.passes
        arrays = timeline.steps, timeline.references, timeline.bounds, *(each.summary.rounds for each in passes)
        objects = len(passes) + sum(len(reader.source.all_blocks) for reader in self.readers)
        return sum(array.nbytes for array in arrays) + objects * OBJECT_BYTES


def _window(
    catalog: PassCatalog, readers: list[SourceReader], windows: SizedLruCache, number: int, window: int
) -> Rounds:
    source, plan, summary = catalog.passes[number]
    return windows.get(
        (readers[source].source.index_digest, plan, window),
        lambda: cut_window(plan, readers[source].index, window, summary.bucket_counts),
        lambda rounds: rounds.nbytes + OBJECT_BYTES,
    )


def _remember(owner: object, windows: SizedLruCache, key: tuple[int, ...], make: Callable[[], Recut]) -> Recut:
    return windows.get((owner, key), make, lambda recut: sum(rounds.nbytes + OBJECT_BYTES for _, rounds in recut))


class Run:
    def __init__(self, cache: Cache, record: RunRecord, windows: SizedLruCache, runner: TaskRunner) -> None:
        self.record = record
        self.job = job = Job.from_json(record.job)
        self.train = Split(cache, job, record.ranks, record.sources, windows, runner)
        self.eval = {
            name: Split(cache, eval_job(job, name), record.ranks, {name: source}, windows, runner)
            for name, source in record.eval.items()
        }

    def split(self, eval_name: str) -> Split:
        if eval_name and eval_name not in self.eval:
            raise UsageError(f"the job has no evaluation set {eval_name!r}; it has {list(self.eval)}")
        return self.eval[eval_name] if eval_name else self.train

    def size(self) -> int:
        return sum(split.size() for split in (self.train, *self.eval.values()))
