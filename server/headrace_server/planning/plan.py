"""The planner's entry point: from a job and the lengths of its rows to steps, and to each rank's batches in them."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from headrace.job import Job
from headrace_server.core.arrays import Array
from headrace_server.planning.catalog import IndexedSource, Keep, PassCatalog, Passes
from headrace_server.planning.dealing import Dealer, Memoize, PlannedBatches, RankBatches, RankSpec
from headrace_server.planning.limits import UNLIMITED, Limits
from headrace_server.planning.mixers import MIXERS, STRATIFIED_MIXERS, Mixer
from headrace_server.planning.passes import WINDOW_ROWS, Pass
from headrace_server.planning.phases import Changes, Revise
from headrace_server.planning.ramps import accumulation
from headrace_server.planning.schedule import Schedule
from headrace_server.planning.search import find_servings, find_skipped
from headrace_server.planning.stratified import StratifiedCatalog, StratifiedDealer
from headrace_server.planning.summary import PassSummary, Summarizer, summarize_pass

# A round holds rows of one length and source, or is a sample of all.
GROUPED = PassCatalog, MIXERS, Dealer
STRATIFIED = StratifiedCatalog, STRATIFIED_MIXERS, StratifiedDealer


class Plan:
    """The current version of the order. `summarizer`, `memoize` and `keep` only save time, and change no step."""

    keeps_share = False

    def __init__(
        self,
        job: Job,
        ranks: int,
        sources: Mapping[str, IndexedSource],
        summarizer: Summarizer | None = None,
        memoize: Memoize = lambda key, make, size_of: make(),
        smallest_window: int = WINDOW_ROWS,
        eval_longest: Mapping[str, int] | None = None,
        keep: Keep = lambda key, make: make(),
        revise: Revise = lambda number, rests: {},
    ) -> None:
        """`sources` has those that changes add too, each as it begins."""

        def summarize_here(plans: Sequence[Pass]) -> list[PassSummary]:
            return [summarize_pass(plan, sources[plan.source].index) for plan in plans]

        catalog_type, mixers, dealer_type = STRATIFIED if job.stratify else GROUPED
        mixer, changes = mixers[job.mix.mode], Changes(job, sources, eval_longest or {}, revise)
        shared = Passes(summarizer or summarize_here, keep, mixer.has_epochs, smallest_window)
        first = catalog_type(changes.first_job(ranks), ranks, sources, shared)
        first.keeps_share = self.keeps_share
        self.schedule = schedule = Schedule(first, mixer, changes)
        self.catalog, self.job = schedule.catalog, schedule.job  # after the last change, and so with all sources
        self.length = schedule.length  # None if the run is endless
        self._dealers = {own.catalog: dealer_type(schedule, own.catalog, memoize) for own in schedule.phases}
        self.find = functools.partial(find_servings, schedule)
        self.find_skipped = functools.partial(find_skipped, schedule)

    def deal(self, first: int, stop: int, rank_spec: RankSpec) -> RankBatches:
        parts = self.schedule.in_phases(first, stop)
        return RankBatches.joined([self._dealers[own.catalog].deal(start, end, rank_spec) for own, start, end in parts])

    def batches_of(self, step: int, rank: int | None = None) -> Iterator[PlannedBatches]:
        """A step as it is planned, for one rank or for all."""
        return self._dealers[self.schedule.phase_at(step).catalog].batches_of(step, rank)

    def steps(self, first: int, stop: int) -> Array:
        """The STEP record of each."""
        return self.schedule.through(stop).steps[first:stop]

    def largest_step(self, enough: float) -> float:
        """The bytes of the largest step over all ranks, or some bound on them that is at most `enough`."""
        return self._step_bound if self._step_bound <= enough else self._largest_step

    @functools.cached_property
    def _step_bound(self) -> float:
        return max(bound_from_settings(catalog, self.schedule.mixer) for catalog in self._dealers)

    @functools.cached_property
    def _largest_step(self) -> float:
        planned = float(self.schedule.through(1).steps["bytes"].max())
        return planned if self.length else max(planned, largest_possible_step(self.catalog, self.schedule.mixer))


class FirstPlan(Plan):
    """The first version. It differs only where a ramp or a curriculum recuts a pass that spans two epochs."""

    keeps_share = True


def bound_from_settings(catalog: PassCatalog, mixer: Mixer) -> float:
    """No step is larger. It needs no pass to be planned, but it may be far too high."""
    batches = []
    for source, size in enumerate(catalog.sizes):
        limits = _largest_limits(catalog, source)
        rows = max((rows for _, rows in limits.buckets), default=limits.max_rows or limits.max_tokens or UNLIMITED)
        tokens = max((bound * rows for bound, rows in limits.buckets), default=limits.max_tokens or math.inf)
        batches.append(size.per_row * rows + size.per_token * min(max(tokens, size.longest), rows * size.longest))
    return _most_accumulated(catalog) * catalog.ranks * (sum(batches) if mixer.steps_hold_all else max(batches))


def largest_possible_step(catalog: PassCatalog, mixer: Mixer) -> float:
    """A step of the largest rounds of the first passes, with as many of each source as the mixture can put in one."""
    count = _most_accumulated(catalog) * catalog.parts
    passes = [[_rounds_of(catalog, plan) for plan in _first_passes(catalog, at)] for at in range(len(catalog.names))]
    largest = [max(size.of(rounds).max(initial=0) for rounds in own) for size, own in zip(catalog.sizes, passes)]
    mixtures = mixer.most_rounds(catalog, passes, count)
    if mixer.steps_hold_all:
        return float(sum(size * min(count, quota) for size, quota in zip(largest, mixtures[0])))
    return max(_fill(largest, quotas, count) for quotas in mixtures)


def _fill(sizes: Sequence[float], quotas: Sequence[int], room: int) -> float:
    total = 0.0
    for size, quota in sorted(zip(sizes, quotas), reverse=True):
        total += size * min(quota, room)
        room -= min(quota, room)
    return total


def _first_passes(catalog: PassCatalog, source: int) -> list[Pass]:
    limits = _largest_limits(catalog, source)
    return [replace(catalog.plan(source, 0, shard), limits=limits) for shard in range(len(catalog.shards[source]))]


def _rounds_of(catalog: PassCatalog, plan: Pass) -> Array:
    """A pass that the run has not come to is not added to it."""
    return (catalog.summary_of(plan) or catalog.summarizer([plan])[0]).rounds


def _largest_limits(catalog: PassCatalog, source: int) -> Limits:
    job = catalog.job
    return Limits.of(job.batch_of(job.sources[catalog.names[source]], max(job.ramp.extremes) if job.ramp else None))


def _most_accumulated(catalog: PassCatalog) -> int:
    return max(accumulation(catalog.job)[0].values)
