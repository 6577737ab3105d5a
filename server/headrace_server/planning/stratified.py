"""For `stratify`: each source as a stream of single batches, and the dealing of rounds that are made of those."""

import dataclasses
import functools
import heapq
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.planning.catalog import IndexedSource, PassCatalog
from headrace_server.planning.dealing import OBJECT_BYTES, BatchGroup, Dealer, RankSpec
from headrace_server.planning.limits import Limits
from headrace_server.planning.passes import Pass
from headrace_server.planning.rounds import Rounds
from headrace_server.planning.samples import Histogram, common_cost, first_mixture, full_cost, histogram_of
from headrace_server.planning.sharing import rotated
from headrace_server.planning.summary import summarize_rounds

# The other modes say which source each round belongs to.
SHARING_MODES = "shuffled", "weighted"
WHOLE = RankSpec(0, 1)  # the rounds of a stratified pass have one batch


class StratifiedCatalog(PassCatalog):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        job, firsts, self.parts = self.job, dict[Hashable, int](), self.ranks
        if job.mix.mode in SHARING_MODES:
            kinds = [
                (indexed.columns, job.loss_of(source), job.batch_of(source).layout)
                for source, indexed in zip(job.sources.values(), self.indexed)
            ]
            self.groups = np.array([firsts.setdefault(kind, source) for source, kind in enumerate(kinds)])
        self._is_alone = (np.bincount(self.groups)[self.groups] == 1).tolist()
        self._limits: dict[tuple[int, Limits], Limits] = {}

    def followed_by(
        self, job: Job, ranks: int, sources: Mapping[str, IndexedSource], epoch: int, cuts_anew: bool
    ) -> PassCatalog:
        later = super().followed_by(job, ranks, sources, epoch, cuts_anew)
        if not cuts_anew:  # so batches keep their cost
            vars(later)["_mixture"] = self._mixture
        return later

    def plan(self, source: int, count: int, epoch: int) -> Pass:
        plan = super().plan(source, count, epoch)
        if (source, plan.limits) not in self._limits:
            self._balance(np.flatnonzero(self.groups == self.groups[source]).tolist(), epoch)
        # A source that has its rounds to itself ends a pass with a whole one. With buckets, each would need its own.
        whole = self.shared.has_epochs and (plan.drop_remainder or (self._is_alone[source] and not plan.limits.buckets))
        limits = self._limits[source, plan.limits]
        return dataclasses.replace(plan, ranks=self.ranks if whole else 1, limits=limits, stratified=self.ranks)

    def _balance(self, group: list[int], epoch: int) -> None:
        """Gives these sources a common cost, under the settings of an epoch."""
        plans = {source: PassCatalog.plan(self, source, 0, epoch) for source in group}
        free = {source: plan.limits for source, plan in plans.items() if self._may_shrink(source, plan)}
        first = {source: self._mixture[self.names[source]] for source in free if self.names[source] in self._mixture}
        common = first and common_cost([(free[source], own) for source, own in first.items()], self.ranks)
        for source, plan in plans.items():
            limits = plan.limits
            if source in free:
                lengths = first.get(source) or histogram_of(self.indexed[source])
                cost = common or common_cost([(limits, lengths)], self.ranks)
                # Packed batches of one source cost alike as they are, so they shrink only to match another's.
                if not limits.packed or cost < full_cost(limits, lengths):
                    limits = dataclasses.replace(limits, max_cost=cost)
            self._limits.setdefault((source, plan.limits), limits)

    def _may_shrink(self, source: int, plan: Pass) -> bool:
        """Buckets and a fixed row count are served as given, and so are the batches of a `pool`."""
        is_fixed = plan.limits.buckets or plan.limits.fix_row_count(np.array([self.indexed[source].longest]))
        return self.ranks > 1 and not is_fixed and plan.pool is None

    @functools.cached_property
    def _mixture(self) -> dict[str, Histogram]:
        return first_mixture(self.job, dict(zip(self.names, self.indexed)))


class _Redealt(NamedTuple):
    """A step on another world size. Its batches are numbered: first those kept, and then those of each recut source."""

    kept: Array  # references
    recut: list[tuple[int, Rounds, Array]]  # the source, its batches, and the earlier passes of each row
    grid: Ints  # [rounds, devices]

    @property
    def nbytes(self) -> int:
        recut = sum(rounds.nbytes + passes.nbytes + OBJECT_BYTES for _, rounds, passes in self.recut)
        return self.kept.nbytes + self.grid.nbytes + recut + OBJECT_BYTES


class StratifiedDealer(Dealer):
    def _batches(self, first: int, stop: int, rank_spec: RankSpec) -> tuple[Ints, list[BatchGroup], RankSpec]:
        if rank_spec.infeed > 1:  # the batches that are joined must be of one source
            return *self._recut(first, stop, rank_spec), rank_spec
        if rank_spec.world_size != self.catalog.ranks:
            return *self._redeal(first, stop, rank_spec), WHOLE
        timeline = self.schedule.through(stop)
        own = timeline.rounds_of(first, stop)[rank_spec.rank :: rank_spec.world_size]
        return timeline.steps["rounds"][first:stop], list(self._planned(own)), WHOLE

    def _redeal(self, first: int, stop: int, rank_spec: RankSpec) -> tuple[Ints, list[BatchGroup]]:
        steps = [self._redealt(step, rank_spec.world_size) for step in range(first, stop)]
        counts, groups, kept, places = np.array([len(step.grid) for step in steps]), [], [], []
        for dealt, step in zip(offsets_of(counts).tolist(), steps):
            own, start = step.grid[:, rank_spec.rank], len(step.kept)
            kept.append(step.kept[own[own < start]])
            places.append(dealt + np.flatnonzero(own < start))
            for source, rounds, passes in step.recut:
                if len(at := np.flatnonzero((own >= start) & (own < start + len(rounds.grid)))):
                    groups.append(BatchGroup(dealt + at, source, rounds, own[at] - start, passes, is_recut=True))
                start += len(rounds.grid)
        where = np.concatenate(places)
        return counts, groups + [
            own._replace(batches=where[own.batches]) for own in self._planned(np.concatenate(kept))
        ]

    def _redealt(self, step: int, devices: int) -> _Redealt:
        key = self._key, step, devices
        found: _Redealt = self._memoize(key, lambda: self._redeal_step(step, devices), lambda own: own.nbytes)
        return found

    def _redeal_step(self, step: int, devices: int) -> _Redealt:
        """Cuts some sources' rows into more batches, until each group of sources has whole rounds."""
        catalog, references = self.catalog, self._references_of(step)
        references = references[~references["dummy"]]
        sources, kept, recut = catalog.sources(references), [], []
        for group in dict.fromkeys(catalog.groups[sources].tolist()):
            members = np.unique(sources[catalog.groups[sources] == group]).tolist()
            planned = [references[sources == source] for source in members]
            counts = self._batch_counts(planned, devices)
            for source, own, count in zip(members, planned, counts):
                if count == len(own):
                    kept.append(own)
                else:
                    rounds, passes = self._recut_source(own, count, 1)
                    recut.append((source, dataclasses.replace(rounds, grid=rounds.grid.reshape(-1, 1)), passes))
            kept.append(planned[0][:1].repeat(-sum(counts) % devices))
            kept[-1]["dummy"] = True
        whole = np.concatenate(kept)
        records = np.concatenate([catalog.records(whole), *(summarize_rounds(rounds, 0) for _, rounds, _ in recut)])
        owners = np.concatenate([catalog.sources(whole), *(np.full(len(cut.grid), own) for own, cut, _ in recut)])
        grid = np.lexsort((-records["paid"], catalog.groups[owners])).reshape(-1, devices)
        lengths = records["tokens"] / records["rows"].clip(1)
        return _Redealt(whole, recut, rotated(grid, lengths, step + np.arange(len(grid))))

    def _batch_counts(self, planned: list[Array], devices: int) -> list[int]:
        """Each further batch goes to the source whose batches cost most. Fixed shapes and single rows cannot be cut."""
        catalog, counts = self.catalog, list(map(len, planned))
        records = list(map(catalog.records, planned))
        costs = [sum(own["paid"].tolist()) for own in records]
        most = [
            len(own) if catalog.passes[own["pass"][0]].plan.limits.buckets else int(found["rows"].sum())
            for own, found in zip(planned, records)
        ]
        heap = sorted((-costs[at] / count, at) for at, count in enumerate(counts) if count < most[at])
        for _ in range(-sum(counts) % devices):
            if heap:
                _, at = heapq.heappop(heap)
                counts[at] += 1
                if counts[at] < most[at]:
                    heapq.heappush(heap, (-costs[at] / counts[at], at))
        return counts
