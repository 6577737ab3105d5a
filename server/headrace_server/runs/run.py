"""A run: its record, which is all that a feeder needs, and the plan that is made from that."""

from dataclasses import dataclass

from headrace._wire.protocol import MAX_FRAME_BYTES
from headrace.errors import LimitError, UsageError
from headrace.job import Job, Source
from headrace_server.core.digests import key_of
from headrace_server.core.lru import SizedLruCache
from headrace_server.core.tasks import TaskRunner
from headrace_server.datasets.dataset import Dataset, open_dataset
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.datasets.rules import Role, role_of
from headrace_server.planning import ORDERS
from headrace_server.planning.catalog import IndexedSource
from headrace_server.planning.dealing import OBJECT_BYTES
from headrace_server.planning.schedule import eval_job
from headrace_server.runs.summaries import CachedSummarizer
from headrace_server.storage.blocks import Block
from headrace_server.storage.cache import Cache

Sources = dict[str, PreparedSource]


@dataclass(frozen=True)
class RunRecord:
    fingerprint: str
    job: str  # as JSON
    ranks: int
    sources: Sources
    eval: Sources
    order: int = 1  # a key of ORDERS; the first release's records lack it

    @classmethod
    def of(cls, job: str, ranks: int, sources: Sources, evals: Sources, order: int) -> "RunRecord":
        content = [
            (source.data_digest, source.index_digest, source.types, source.listing.recipe.pad_id)
            for source in (*sources.values(), *evals.values())
        ]
        return cls(key_of(order, job, ranks, content), job, ranks, sources, evals, order)

    @property
    def all_sources(self) -> list[PreparedSource]:
        return [*self.sources.values(), *self.eval.values()]

    @property
    def all_blocks(self) -> list[Block]:
        return [block for source in self.all_sources for block in source.all_blocks]


class Split:
    """The training run, or one evaluation set: its datasets, and the plan over them."""

    def __init__(
        self, cache: Cache, job: Job, record: RunRecord, sources: Sources, windows: SizedLruCache, runner: TaskRunner
    ) -> None:
        datasets = {name: open_dataset(cache, sources[name]) for name in job.sources}
        self.datasets = list(datasets.values())
        self.roles = [
            {column: role_of(column, source) for column in sources[name].types} for name, source in job.sources.items()
        ]
        indexed = {
            name: _indexed(own, job.sources[name], roles, record.order)
            for (name, own), roles in zip(datasets.items(), self.roles)
        }
        summarizer = CachedSummarizer(cache, record.order, datasets, runner)
        longest = {name: record.eval[name].longest for name in job.eval}
        self.plan = ORDERS[record.order](job, record.ranks, indexed, summarizer, windows.get, eval_longest=longest)
        self.job = self.plan.job  # with buckets in place of `shapes`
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


def _indexed(dataset: Dataset, source: Source, roles: dict[str, Role], order: int) -> IndexedSource:
    prepared = dataset.source
    columns = frozenset((name, own, roles[name].mask) for name, own in prepared.types.items())
    kind = columns, frozenset(source.tasks.items())  # tasks have heads of their own
    key = order, prepared.index_digest
    return IndexedSource(dataset.index, prepared.shards, key, dataset.row_size, prepared.longest, kind)


class Run:
    def __init__(self, cache: Cache, record: RunRecord, windows: SizedLruCache, runner: TaskRunner) -> None:
        self.record, self.order = record, record.order
        self.job = job = Job.from_json(record.job)
        self.train = Split(cache, job, record, record.sources, windows, runner)
        evals = {name: eval_job(self.train.job, name) for name in record.eval}
        self.eval = {name: Split(cache, own, record, record.eval, windows, runner) for name, own in evals.items()}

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
