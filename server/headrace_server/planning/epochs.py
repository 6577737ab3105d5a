"""Mixes sources epoch by epoch: each has a quota of rounds in every epoch."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from headrace.job import Job
from headrace_server.core.arrays import Array, Ints
from headrace_server.planning.catalog import REFERENCE, PassCatalog, references_to
from headrace_server.planning.ramps import accumulation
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
    quotas: Callable[[Job, Sequence[int]], list[int]]  # each source's rounds in an epoch, from those in its pass
    order: Callable[[Sequence[int], Key], Ints]  # the source of each of those rounds
    steps_hold_all: bool = False
    has_epochs = True

    def mix(self, catalog: PassCatalog) -> Iterator[StepChunk]:
        job, clock = catalog.job, Clock()
        accumulate, unit = accumulation(job)
        turn = len(job.sources) if self.steps_hold_all else 1
        all_cursors: defaultdict[tuple[int, int], _Cursor] = defaultdict(_Cursor)
        for epoch in itertools.count():
            cursors = [all_cursors[source, epoch % len(shards)] for source, shards in enumerate(catalog.shards)]
            numbers = catalog.numbers([catalog.plan(source, own.passes, epoch) for source, own in enumerate(cursors)])
            rounds = self.quotas(job, [len(catalog.rounds(number)) for number in numbers])
            catalog.check_repeats(numbers, rounds)
            order = self.order(rounds, (job.seed, "mix", epoch))
            references = np.empty(len(order), REFERENCE)
            references[np.argsort(order, kind="stable")] = np.concatenate(
                [cursor.take(catalog, source, epoch, rounds[source]) for source, cursor in enumerate(cursors)]
            )
            tokens = catalog.records(references, "tokens")
            sizes, nominal = group_into_steps(tokens.reshape(-1, turn).sum(axis=1), accumulate, unit, clock)
            mean_targets = int(catalog.records(references, "targets").sum()) * (nominal / nominal.sum())
            yield StepChunk(epoch, references, sizes * turn, nominal, mean_targets)
            clock = Clock(epoch + 1, clock.steps + len(sizes), clock.tokens + int(tokens.sum()))

    def most_rounds(self, catalog: PassCatalog, passes: Sequence[Sequence[Array]], step_rounds: int) -> list[list[int]]:
        return [self.quotas(catalog.job, [max(map(len, own)) for own in passes])]


def own_quotas(job: Job, counts: Sequence[int]) -> list[int]:
    own = [max(counts)] * len(counts) if job.mix.fillup else counts
    return [count if source.rounds is None else source.rounds for count, source in zip(own, job.sources.values())]


def equal_quotas(job: Job, counts: Sequence[int]) -> list[int]:
    stated = [source.rounds for source in job.sources.values() if source.rounds is not None]
    return [stated[0] if stated else max(counts) if job.mix.fillup else min(counts)] * len(counts)


def in_sequence(rounds: Sequence[int], key: Key) -> Ints:
    return np.repeat(np.arange(len(rounds)), rounds)


def at_random(rounds: Sequence[int], key: Key) -> Ints:
    order = in_sequence(rounds, key)
    return order[permutation(key, len(order))] if len(rounds) > 1 else order


def by_turns(rounds: Sequence[int], key: Key) -> Ints:
    return np.tile(np.arange(len(rounds)), rounds[0])
