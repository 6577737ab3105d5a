"""Deals the steps of a schedule to a rank, at any world size."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import Array, Floats, Ints, expand_ranges, reduce_pieces
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.passes import Entries
from headrace_server.planning.redealing import redeal
from headrace_server.planning.rounds import Rounds
from headrace_server.planning.schedule import Schedule

# Gives what is kept under a key, or else makes it. The last argument gives its size in bytes.
Memoize = Callable[[Hashable, Callable[[], Any], Callable[[Any], int]], Any]
# About what the Python objects around a window, a pass or a block's record take.
OBJECT_BYTES = 2048


@dataclass(frozen=True)
class RankSpec:
    rank: int
    world_size: int
    infeed: int = 1  # consecutive devices whose batches this rank takes as one

    @property
    def devices(self) -> int:
        return self.world_size * self.infeed


@dataclass(frozen=True)
class RankBatches:
    """One rank's batches over consecutive steps."""

    counts: Ints  # batches in each step; the rest is by batch
    sources: Ints
    sizes: Ints  # a dummy has one row
    dummies: Array
    tokens: Ints
    targets: Ints
    slots: Ints
    shapes: Ints  # [batches, 2]: the bound and the rows of a fixed shape, or zeros
    weights: Floats
    rows: dict[int, Entries]  # by source, in the order of its batches
    # `passes(source)` gives, for each of `rows[source]`, how many passes over those rows came before its own: 0 in the
    # first, then 1, and so on. It is the same on any world size, and is worked out only when called. The copies with
    # which a tiny weighted source fills one round are one pass.
    passes: Callable[[int], Ints]

    @classmethod
    def joined(cls, parts: Sequence["RankBatches"]) -> "RankBatches":
        if len(parts) == 1:
            return parts[0]
        names = [own.name for own in fields(cls) if own.name not in ("rows", "passes")]
        sources = sorted({source for own in parts for source in own.rows})
        having = {source: [own for own in parts if source in own.rows] for source in sources}
        return cls(
            **{name: np.concatenate([getattr(own, name) for own in parts]) for name in names},
            rows={source: Entries.joined([own.rows[source] for own in having[source]]) for source in sources},
            passes=lambda source: np.concatenate([own.passes(source) for own in having[source]]),
        )


class BatchGroup(NamedTuple):
    """Some of a rank's batches, all from the same rounds."""

    batches: Ints  # their positions among the rank's
    source: int
    rounds: Rounds
    positions: Ints  # in those rounds
    passes: Array  # the earlier passes of each batch, or of each row of the rounds if they are recut
    is_recut: bool = False
    dummies: Array | bool = False  # the batches that only borrow a row from the one that they name


class PlannedBatches(NamedTuple):
    """Batches of one source that have the same place in their ranks' steps."""

    batch: int
    source: int
    ranks: Ints
    rounds: Rounds
    members: Ints  # each rank's batch in those rounds


class Dealer:
    """Deals the steps of one catalog. `memoize` may keep windows and recut steps, which the other ranks need too."""

    def __init__(self, schedule: Schedule, catalog: PassCatalog, memoize: Memoize) -> None:
        self.schedule, self.catalog, self._memoize = schedule, catalog, memoize
        self._key = object()  # as a key, the dealer itself would keep its run alive

    def deal(self, first: int, stop: int, rank_spec: RankSpec) -> RankBatches:
        counts, groups, seat = self._batches(first, stop, rank_spec)
        total = int(counts.sum())
        sources, sizes, tokens, targets, slots = np.zeros((5, total), np.int64)
        dummies, shapes = np.zeros(total, bool), np.zeros((total, 2), np.int64)
        pieces: dict[int, list[tuple[BatchGroup, Array]]] = {}
        taken: dict[int, list[Entries]] = {}
        for group in groups:
            at = group.batches
            places, sizes[at], dummies[at], shapes[at] = _take(group, seat)
            rows = group.rounds.rows.at(places)
            sources[at] = group.source
            tokens[at] = reduce_pieces(np.add, rows.lengths, sizes[at])
            targets[at] = reduce_pieces(np.add, rows.targets, sizes[at])
            fixed = group.rounds.buckets is not None
            slots[at] = shapes[at].prod(axis=1) if fixed else group.rounds.limits.slots(rows.lengths, sizes[at])
            pieces.setdefault(group.source, []).append((group, places))
            taken.setdefault(group.source, []).append(rows)
        tokens[dummies] = targets[dummies] = 0
        weights = batch_weights(self.schedule, self.catalog.job, first, counts, sources, targets) * rank_spec.world_size
        orders = {source: _batch_order([own.batches for own, _ in pieces[source]], sizes) for source in sorted(pieces)}
        by_source = {source: Entries.joined(taken[source]).at(order) for source, order in orders.items()}

        def passes(source: int) -> Ints:
            parts = [
                own.passes[places] if own.is_recut else np.repeat(own.passes, sizes[own.batches])
                for own, places in pieces[source]
            ]
            return np.concatenate(parts, dtype=np.int64)[orders[source]]

        return RankBatches(counts, sources, sizes, dummies, tokens, targets, slots, shapes, weights, by_source, passes)

    def batches_of(self, step: int, rank: int | None = None) -> Iterator[PlannedBatches]:
        """A step as it is planned, for one rank or for all."""
        catalog, references = self.catalog, self._references_of(step)
        batches, parts = np.divmod(np.arange(len(references)), catalog.parts)
        width = catalog.width
        wanted = ~references["dummy"] & (rank is None or parts == rank // width)
        columns = np.arange(width) if rank is None else np.array([rank % width])
        for batch, part, (source, rounds, at) in zip(batches[wanted], parts[wanted], self._located(references[wanted])):
            yield PlannedBatches(int(batch), source, part + columns, rounds, rounds.grid[at, columns])

    def _batches(self, first: int, stop: int, rank_spec: RankSpec) -> tuple[Ints, list[BatchGroup], RankSpec]:
        """A rank's batches in each step, where they are, and which part of those rounds is this rank's."""
        if rank_spec.devices != self.catalog.ranks:
            return *self._recut(first, stop, rank_spec), rank_spec
        timeline = self.schedule.through(stop)
        return timeline.steps["rounds"][first:stop], list(self._planned(timeline.rounds_of(first, stop))), rank_spec

    def _references_of(self, step: int) -> Array:
        return self.schedule.through(step + 1).rounds_of(step, step + 1)

    def _located(self, references: Array) -> list[tuple[int, Rounds, int]]:
        """Each as its source, its window and its position there."""
        found = {
            batch: (group.source, group.rounds, position)
            for group in self._planned(references)
            for batch, position in zip(group.batches.tolist(), group.positions.tolist())
        }
        return [found[batch] for batch in range(len(found))]

    def _planned(self, references: Array) -> Iterator[BatchGroup]:
        catalog = self.catalog
        records = catalog.records(references)
        windows = references["pass"].astype(np.int64) << 32 | records["window"]
        for window in dict.fromkeys(windows.tolist()):
            number, batches = window >> 32, np.flatnonzero(windows == window)
            rounds = self._window(number, window & 0xFFFFFFFF)
            source, own = catalog.passes[number].source, references[batches]
            yield BatchGroup(batches, source, rounds, records["position"][batches], own["earlier"], False, own["dummy"])

    def _window(self, number: int, window: int) -> Rounds:
        catalog = self.catalog
        source, plan, _ = catalog.passes[number]
        key = catalog.indexed[source].key, plan, window
        rounds: Rounds = self._memoize(key, lambda: catalog.cut(number, window), _size_of)
        return rounds

    def _recut(self, first: int, stop: int, rank_spec: RankSpec) -> tuple[Ints, list[BatchGroup]]:
        counts, groups, dealt = [], [], 0
        for step in range(first, stop):
            before = dealt
            for source, (rounds, passes) in self._recut_step(step, rank_spec).items():
                positions = np.arange(len(rounds.grid))
                groups.append(BatchGroup(dealt + positions, source, rounds, positions, passes, is_recut=True))
                dealt += len(positions)
            counts.append(dealt - before)
        return np.array(counts), groups

    def _recut_step(self, step: int, rank_spec: RankSpec) -> dict[int, tuple[Rounds, Array]]:
        devices, infeed, catalog = rank_spec.devices, rank_spec.infeed, self.catalog

        def recut() -> dict[int, tuple[Rounds, Array]]:
            references = self._references_of(step)
            references = references[~references["dummy"]]
            sources = catalog.sources(references)
            return {
                source: self._recut_source(references[sources == source], devices, infeed)
                for source in dict.fromkeys(sources.tolist())
            }

        def size_of(made: dict[int, tuple[Rounds, Array]]) -> int:
            return sum(_size_of(rounds) + passes.nbytes for rounds, passes in made.values())

        key = self._key, step, devices, infeed
        found: dict[int, tuple[Rounds, Array]] = self._memoize(key, recut, size_of)
        return found

    def _recut_source(self, references: Array, devices: int, infeed: int) -> tuple[Rounds, Array]:
        """Also gives the earlier passes of each row."""
        located = self._located(references)
        sort = self.catalog.passes[references["pass"][0]].plan.pool != 0
        rounds, origins = redeal([(own, position) for _, own, position in located], devices, infeed, sort)
        return rounds, references["earlier"][origins]


def _size_of(rounds: Rounds) -> int:
    return rounds.nbytes + OBJECT_BYTES


def _take(group: BatchGroup, rank_spec: RankSpec) -> tuple[Array, Ints, Array, Ints]:
    """Where a rank's rows are in these rounds, with each batch's size, whether it is a dummy, and its fixed shape."""
    rounds, positions = group.rounds, group.positions
    batches = rounds.grid[positions, rank_spec.rank * rank_spec.infeed : (rank_spec.rank + 1) * rank_spec.infeed]
    starts, sizes = rounds.starts[batches], rounds.sizes[batches]
    dummies = (sizes.sum(axis=1) == 0) | group.dummies
    for batch in np.flatnonzero(dummies).tolist():
        starts[batch, 0], sizes[batch, 0] = _dummy_row(rounds, int(positions[batch]), int(batches[batch, 0])), 1
    shapes = np.zeros((len(positions), 2), np.int64)
    if rounds.buckets is not None:
        shapes = np.array(rounds.limits.buckets)[rounds.buckets[batches[:, 0]]] * (1, rank_spec.infeed)
    return expand_ranges(starts.ravel(), sizes.ravel()), sizes.sum(axis=1), dummies, shapes


def _dummy_row(rounds: Rounds, position: int, batch: int) -> int:
    """The round's shortest row that has targets. Only evaluation keeps rows that have none."""
    members = rounds.grid[position]
    candidates = expand_ranges(rounds.starts[members], rounds.sizes[members])
    if not rounds.rows.targets[candidates].any():
        bound = np.inf if rounds.buckets is None else rounds.limits.buckets[rounds.buckets[batch]][0]
        candidates = np.flatnonzero(rounds.rows.lengths <= bound)
    rows = rounds.rows.at(candidates)
    return int(candidates[np.lexsort((rows.lengths, rows.targets == 0))[0]])


def _batch_order(groups: list[Ints], sizes: Ints) -> Array | slice:
    """The order that puts the rows of these groups of batches in the order of the batches."""
    batches = np.concatenate(groups)
    if (batches[1:] > batches[:-1]).all():
        return slice(None)
    return np.argsort(np.repeat(batches, sizes[batches]), kind="stable")


def normalization(job: Job) -> str:
    # Targets of different losses are different things, and cannot be added up.
    losses = {job.loss_of(source) for source in job.sources.values()}
    return job.normalize or ("source" if len(losses) > 1 else "step")


def batch_weights(schedule: Schedule, job: Job, first: int, counts: Ints, sources: Ints, targets: Ints) -> Floats:
    """Each batch's share of its step's loss, for steps from `first` on with `counts` batches each."""
    stop = first + len(counts)
    timeline = schedule.through(stop)
    steps, step_of_batch = timeline.steps[first:stop], np.repeat(np.arange(len(counts)), counts)
    kind = normalization(job)
    if kind == "source":
        references = timeline.rounds_of(first, stop)
        cells = timeline.step_of_each(first, stop) - first, schedule.catalog.sources(references)
        by_source = np.zeros((len(steps), len(job.sources)), np.int64)
        np.add.at(by_source, cells, schedule.catalog.records(references, "targets"))
        divisors = by_source[step_of_batch, sources]
    else:
        divisors = steps["targets" if kind == "step" else "mean_targets"][step_of_batch]
    loss_weights = np.array([source.loss_weight for source in job.sources.values()], np.float64)
    weights: Floats = loss_weights[sources] * targets / np.where(divisors > 0, divisors, 1)
    return weights
