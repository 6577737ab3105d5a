"""Mixes sources epoch by epoch, in any of the modes."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headrace_server.core.arrays import Array
from headrace_server.planning.catalog import REFERENCE, PassCatalog, references_to
from headrace_server.planning.modes import MODES
from headrace_server.planning.ramps import accumulation
from headrace_server.planning.steps import Clock, StepChunk, group_into_steps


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
            parts.append(references_to(number, start, stop))
            quota -= stop - start
            # A source cut short goes on in the next epoch, and so reaches its tail.
            # One that was served whole starts anew, so that every epoch has all its rows.
            ended = stop == count or (afresh and len(parts) > 2)
            self.passes, self.round, self.of_rounds = self.passes + ended, 0 if ended else stop, count
        return np.concatenate(parts)


def mix_by_epoch(catalog: PassCatalog) -> Iterator[StepChunk]:
    job, clock = catalog.job, Clock()
    accumulate, unit = accumulation(job)
    asked = [source.rounds for source in job.sources.values()]
    mode = MODES[job.mix.mode]
    turn = len(asked) if mode.steps_hold_all else 1
    all_cursors: defaultdict[tuple[int, int], _Cursor] = defaultdict(_Cursor)
    for epoch in itertools.count():
        cursors = [all_cursors[source, epoch % len(shards)] for source, shards in enumerate(catalog.shards)]
        numbers = catalog.numbers([catalog.plan(source, cursor.passes, epoch) for source, cursor in enumerate(cursors)])
        rounds = mode.quotas([len(catalog.rounds(number)) for number in numbers], asked, job.mix.fillup)
        catalog.check_repeats(numbers, rounds)
        order = mode.order(rounds, (job.seed, "mix", epoch))
        references = np.empty(len(order), REFERENCE)
        references[np.argsort(order, kind="stable")] = np.concatenate(
            [cursor.take(catalog, source, epoch, rounds[source]) for source, cursor in enumerate(cursors)]
        )
        tokens = catalog.records(references, "tokens")
        sizes, nominal = group_into_steps(tokens.reshape(-1, turn).sum(axis=1), accumulate, unit, clock)
        mean_targets = int(catalog.records(references, "targets").sum()) * (nominal / nominal.sum())
        yield StepChunk(epoch, references, sizes * turn, nominal, mean_targets)
        clock = Clock(epoch + 1, clock.steps + len(sizes), clock.tokens + int(tokens.sum()))
