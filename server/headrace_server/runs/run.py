"""A run, planned and ready to be dealt."""

import functools
from collections.abc import Callable, Mapping

from headrace.errors import UsageError
from headrace.job import Job
from headrace_server.feeding.memory import Memory
from headrace_server.feeding.rows import SourceReader, row_size
from headrace_server.planning.dealing import Dealer
from headrace_server.planning.rounds import Rounds
from headrace_server.planning.schedule import Schedule, eval_job
from headrace_server.planning.sizes import bound_from_settings, largest_possible_step
from headrace_server.planning.streams import Streams
from headrace_server.planning.windows import cut_window
from headrace_server.runs.record import RunRecord
from headrace_server.runs.surveys import CachedSurveyor
from headrace_server.sources.prepared import PreparedSource
from headrace_server.storage.cache import Cache
from headrace_server.work import Work

Recut = list[tuple[int, Rounds]]
# About what the Python objects around a block's record, a pass or a recut step take.
OBJECT_BYTES = 2048


class Split:
    """The training run, or one evaluation set."""

    def __init__(
        self, cache: Cache, job: Job, ranks: int, sources: Mapping[str, PreparedSource], windows: Memory, work: Work
    ) -> None:
        readers = {name: SourceReader(cache, sources[name]) for name in job.sources}
        shards = {name: source.shards for name, source in sources.items()}
        self.cache, self.job = cache, job
        self.readers = list(readers.values())
        sizes = [row_size(reader.source) for reader in self.readers]
        self.schedule = Schedule(Streams(job, ranks, shards, CachedSurveyor(cache, readers, work), sizes=sizes))
        self.schedule.through(1)
        for source, plan in {each.source: each.plan for each in self.schedule.streams.passes}.items():
            # In a large world a frame has as many steps as one or two windows, so it reads from up to three.
            at_once = 3 if plan.window_rows > plan.smallest_window else 1
            self.readers[source].expect_windows_of(at_once * plan.shard.rows // plan.windows)
        window = functools.partial(_window, self.schedule.streams, self.readers, windows)
        self.dealer = Dealer(self.schedule, window, functools.partial(_remember, object(), windows))

    def largest_step(self, enough: float) -> float:
        """The bytes of the largest step over all ranks, or some bound on them that is at most `enough`."""
        return self._step_bound if self._step_bound <= enough else self._largest_step

    @functools.cached_property
    def _step_bound(self) -> float:
        return bound_from_settings(self.schedule.streams)

    @functools.cached_property
    def _largest_step(self) -> float:
        schedule = self.schedule
        planned = float(schedule.through(1).steps["bytes"].max())
        return planned if schedule.length else max(planned, largest_possible_step(schedule.streams))

    def size(self) -> int:
        timeline, passes = self.schedule.through(0), self.schedule.streams.passes
        arrays = timeline.steps, timeline.references, timeline.bounds, *(each.survey.rounds for each in passes)
        objects = len(passes) + sum(len(reader.source.all_blocks) for reader in self.readers)
        return sum(array.nbytes for array in arrays) + objects * OBJECT_BYTES


def _window(streams: Streams, readers: list[SourceReader], windows: Memory, number: int, window: int) -> Rounds:
    source, plan, survey = streams.passes[number]
    return windows.get(
        (readers[source].source.index_digest, plan, window),
        lambda: cut_window(plan, readers[source].index, window, survey.census),
        lambda rounds: rounds.nbytes + OBJECT_BYTES,
    )


def _remember(owner: object, windows: Memory, key: tuple[int, ...], make: Callable[[], Recut]) -> Recut:
    return windows.get((owner, key), make, lambda recut: sum(rounds.nbytes + OBJECT_BYTES for _, rounds in recut))


class Run:
    def __init__(self, cache: Cache, record: RunRecord, windows: Memory, work: Work) -> None:
        self.record = record
        self.job = job = Job.from_json(record.job)
        self.train = Split(cache, job, record.ranks, record.sources, windows, work)
        self.eval = {
            name: Split(cache, eval_job(job, name), record.ranks, {name: source}, windows, work)
            for name, source in record.eval.items()
        }

    def split(self, eval_name: str) -> Split:
        if eval_name and eval_name not in self.eval:
            raise UsageError(f"the job has no evaluation set {eval_name!r}; it has {list(self.eval)}")
        return self.eval[eval_name] if eval_name else self.train

    def size(self) -> int:
        return sum(split.size() for split in (self.train, *self.eval.values()))
