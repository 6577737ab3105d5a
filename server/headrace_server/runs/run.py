"""A run, planned and ready to be dealt."""

from headrace.errors import UsageError
from headrace.job import Job
from headrace_server.core.lru import SizedLruCache
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.dataset import open_dataset
from headrace_server.datasets.roles import role_of
from headrace_server.planning import ORDERS
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.dealing import OBJECT_BYTES
from headrace_server.planning.schedule import eval_job
from headrace_server.runs.record import RunRecord, Sources
from headrace_server.runs.summaries import CachedSummarizer
from headrace_server.storage.cache import Cache


class Split:
    """The training run, or one evaluation set: its datasets, and the plan over them."""

    def __init__(
        self, cache: Cache, job: Job, record: RunRecord, sources: Sources, windows: SizedLruCache, runner: TaskRunner
    ) -> None:
        datasets = {name: open_dataset(cache, sources[name]) for name in job.sources}
        self.job, self.datasets = job, list(datasets.values())
        self.roles = [
            {column: role_of(column, source) for column in sources[name].types} for name, source in job.sources.items()
        ]
        indexed = {
            name: IndexedSource(own.index, own.source.shards, (record.order, own.source.index_digest), own.row_size)
            for name, own in datasets.items()
        }
        summarizer = CachedSummarizer(cache, record.order, datasets, runner)
        self.plan = ORDERS[record.order](job, record.ranks, indexed, summarizer, windows.get)
        self.schedule, self.largest_step = self.plan.schedule, self.plan.largest_step
        self.schedule.through(1)
        for source, own in {each.source: each.plan for each in self.plan.catalog.passes}.items():
            # In a large world a frame has as many steps as one or two windows, so it reads from up to three.
            at_once = 3 if own.window_rows > own.smallest_window else 1
            self.datasets[source].expect_windows_of(at_once * own.shard.rows // own.windows)

    def size(self) -> int:
        timeline, passes = self.schedule.through(0), self.plan.catalog.passes
        arrays = timeline.steps, timeline.references, timeline.bounds, *(each.summary.rounds for each in passes)
        objects = len(passes) + sum(len(dataset.source.all_blocks) for dataset in self.datasets)
        return sum(array.nbytes for array in arrays) + objects * OBJECT_BYTES


class Run:
    def __init__(self, cache: Cache, record: RunRecord, windows: SizedLruCache, runner: TaskRunner) -> None:
        self.record, self.order = record, record.order
        self.job = job = Job.from_json(record.job)
        self.train = Split(cache, job, record, record.sources, windows, runner)
        self.eval = {
            name: Split(cache, eval_job(job, name), record, record.eval, windows, runner) for name in record.eval
        }

    def split(self, eval_name: str) -> Split:
        if eval_name and eval_name not in self.eval:
            raise UsageError(f"the job has no evaluation set {eval_name!r}; it has {list(self.eval)}")
        return self.eval[eval_name] if eval_name else self.train

    def size(self) -> int:
        return sum(split.size() for split in (self.train, *self.eval.values()))
