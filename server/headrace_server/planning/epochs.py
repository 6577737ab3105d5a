"""Mixes sources epoch by epoch: each has a quota of rounds in every epoch."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from headrace_server.core.arrays import Array, Ints
from headrace_server.planning.catalog import REFERENCE, PassCatalog, references_to
from headrace_server.planning.ramps import Accumulation, accumulation
from headrace_server.planning.randomness import Key, permutation
from headrace_server.planning.timeline import Clock, StepChunk, group_into_steps


@dataclass
class _Cursor:
    """A place in the stream of one shard."""

    passes: int = 0
    round: int = 0
    of_rounds: int = 1

    def take(self, catalog: PassCatalog, source: int, epoch: int, quota: int) -> Array:
        parts = [np.empty(0, REFERENCE)]
        afresh = self.round == 0
        while quota:
            (number,) = catalog.numbers([catalog.plan(source, self.passes, epoch)])
            count = len(catalog.rounds(number))
            # A ramp recuts a pass that is under way, so the place is kept as a share of it.
            start = self.round * count // self.of_rounds
            stop = min(count, start + quota)
            parts.append(references_to(number, self.passes, start, stop))
            quota -= stop - start
            # A source cut short goes on in the next epoch, and so reaches its tail.
            # One that was served whole starts anew, so that every epoch has all its rows.
            ended = stop == count or (afresh and len(parts) > 2)
            self.passes, self.round, self.of_rounds = self.passes + ended, 0 if ended else stop, count
        return np.concatenate(parts)


@dataclass
class EpochMixer:
    quotas: Callable[[PassCatalog, Sequence[int]], list[int]]  # each source's rounds in an epoch, from its pass's
    order: Callable[[Sequence[int], Key], Ints]  # the source of each of those rounds
    steps_hold_all: bool = False
    has_epochs = True

    def mix(self, catalog: PassCatalog) -> Iterator[StepChunk]:
        job, clock = catalog.job, Clock()
        accumulate = accumulation(job)
        all_cursors: defaultdict[tuple[int, int], _Cursor] = defaultdict(_Cursor)
        for epoch in itertools.count():
            cursors = [all_cursors[source, epoch % len(shards)] for source, shards in enumerate(catalog.shards)]
            numbers = catalog.numbers([catalog.plan(source, own.passes, epoch) for source, own in enumerate(cursors)])
            rounds = self.quotas(catalog, [len(catalog.rounds(number)) for number in numbers])
            catalog.check_repeats(numbers, rounds)
            streams = [cursor.take(catalog, source, epoch, rounds[source]) for source, cursor in enumerate(cursors)]
            references, sizes, nominal = self.make_steps(catalog, streams, accumulate, clock)
            mean_targets = int(catalog.records(references, "targets").sum()) * (nominal / nominal.sum())
            yield StepChunk(epoch, references, sizes, nominal, mean_targets)
            tokens = int(catalog.records(references, "tokens").sum())
            clock = Clock(epoch + 1, clock.steps + len(sizes), clock.tokens + tokens)

    def make_steps(
        self, catalog: PassCatalog, streams: list[Array], accumulate: Accumulation, clock: Clock
    ) -> tuple[Array, Ints, Ints]:
        """Orders an epoch's whole rounds of each source. Also gives each step's rounds, and the setting at it."""
        parts, turn = catalog.parts, len(streams) if self.steps_hold_all else 1
        order = self.order([len(own) // parts for own in streams], (catalog.job.seed, "mix", clock.epochs))
        references = np.empty((len(order), parts), REFERENCE)
        references[np.argsort(order, kind="stable")] = np.concatenate(streams).reshape(-1, parts)
        tokens = catalog.records(references.ravel(), "tokens").reshape(-1, turn * parts).sum(axis=1)
        sizes, nominal = group_into_steps(tokens, *accumulate, clock)
        return references.ravel(), sizes * turn, nominal

    def most_rounds(self, catalog: PassCatalog, passes: Sequence[Sequence[Array]], step_rounds: int) -> list[list[int]]:
        return [self.quotas(catalog, [max(map(len, own)) for own in passes])]


def own_quotas(catalog: PassCatalog, counts: Sequence[int]) -> list[int]:
    own = [max(counts)] * len(counts) if catalog.job.mix.fillup else counts
    return [count if stated is None else stated for count, stated in zip(own, _stated_quotas(catalog))]


def equal_quotas(catalog: PassCatalog, counts: Sequence[int]) -> list[int]:
    stated = [own for own in _stated_quotas(catalog) if own is not None]
    return [stated[0] if stated else max(counts) if catalog.job.mix.fillup else min(counts)] * len(counts)


def _stated_quotas(catalog: PassCatalog) -> list[int | None]:
    return [source.rounds and source.rounds * catalog.parts for source in catalog.job.sources.values()]


def in_sequence(rounds: Sequence[int], key: Key) -> Ints:
    return np.repeat(np.arange(len(rounds)), rounds)


def at_random(rounds: Sequence[int], key: Key) -> Ints:
    order = in_sequence(rounds, key)
    return order[permutation(key, len(order))] if len(rounds) > 1 else order


def by_turns(rounds: Sequence[int], key: Key) -> Ints:
    return np.tile(np.arange(len(rounds)), rounds[0])
