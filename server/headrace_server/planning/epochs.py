"""Mixes sources epoch by epoch: each has a quota of rounds in every epoch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from headrace_server.core.arrays import Array, Ints
from headrace_server.planning.catalog import REFERENCE, PassCatalog
from headrace_server.planning.cursors import Cursor, Position, Progress
from headrace_server.planning.ramps import Accumulation, accumulation
from headrace_server.planning.randomness import Key, permutation
from headrace_server.planning.timeline import Clock, StepChunk, group_into_steps


def _take(catalog: PassCatalog, source: int, epoch: int, cursor: Cursor, quota: int) -> Array:
    parts = [np.empty(0, REFERENCE)]
    while quota:
        parts.append(cursor.coming(catalog, catalog.plan(source, cursor.passes, epoch))[:quota])
        quota, cursor = quota - len(parts[-1]), Cursor(cursor.passes + 1)
    return np.concatenate(parts)


def _resumed(catalog: PassCatalog, source: int, epoch: int, cursor: Cursor, before: Progress) -> Progress:
    """A source's progress under the catalog's settings."""
    shard, whole = catalog.shard_at(source, epoch), catalog.plan(source, cursor.passes, epoch)
    if shard != before.shard:  # the epoch begins, or the source or its shard is new
        before = Progress(shard, before.served, None if cursor.has_begun else cursor.passes, 1, 1)
    if before.began == cursor.passes:
        return replace(before, coming=len(cursor.coming(catalog, whole)))
    if before.began is not None or not before.coming:
        return replace(before, coming=0)
    count = len(catalog.rounds(*catalog.numbers([whole])))
    return replace(before, coming=-(-before.coming * count // before.whole), whole=count)


def _position_in(catalog: PassCatalog, start: Position, served: Array) -> Position:
    """After these references of an epoch, which has more."""
    cursors, progress, sources = dict(start.cursors), list(start.progress), catalog.sources(served)
    for source in np.unique(sources).tolist():
        own, before = served[sources == source], progress[source]
        if len(real := own[~own["dummy"]]):
            cursors[source, before.shard] = Cursor.after(real)
        progress[source] = replace(before, served=before.served + len(own), coming=max(0, before.coming - len(own)))
    return replace(start, cursors=cursors, progress=progress)


def _position_after(catalog: PassCatalog, start: Position, streams: Sequence[Array]) -> Position:
    """At the start of the next epoch."""
    cursors = start.all_cursors()
    for source, (own, stream) in enumerate(zip(start.progress, streams)):
        cursor = Cursor.after(stream[-1:]) if len(stream) else cursors[source, own.shard]
        # A source cut short goes on in the next epoch, and so reaches its tail.
        # One that was served whole starts anew, so that every epoch has all its rows.
        ended = own.began is not None and (cursor.passes > own.began or len(stream) >= own.coming)
        ended |= cursor.number is not None and cursor.round == len(catalog.rounds(cursor.number))
        cursors[source, own.shard] = Cursor(cursor.passes + 1) if ended else cursor
    return Position(start.epoch + 1, cursors)


@dataclass
class EpochMixer:
    quotas: Callable[[PassCatalog, Sequence[int]], list[int]]  # each source's rounds in an epoch, from its pass's
    order: Callable[[Sequence[int], Key], Ints]  # the source of each of those rounds
    steps_hold_all: bool = False
    has_epochs = True

    def mix(self, catalog: PassCatalog, position: Position, clock: Clock) -> Iterator[StepChunk]:
        accumulate = accumulation(catalog.job)
        while True:
            chunk = self._rest_of_epoch(catalog, position, accumulate, clock)
            yield chunk
            position = chunk.position_after(len(chunk.sizes))
            tokens = int(catalog.records(chunk.references, "tokens").sum())
            clock = Clock(position.epoch, clock.steps + len(chunk.sizes), clock.tokens + tokens)

    def _rest_of_epoch(
        self, catalog: PassCatalog, start: Position, accumulate: Accumulation, clock: Clock
    ) -> StepChunk:
        epoch, all_cursors = start.epoch, start.all_cursors()
        cursors = [all_cursors[source, catalog.shard_at(source, epoch)] for source in range(len(catalog.names))]
        before = [replace(own, served=own.served * catalog.parts // start.parts) for own in start.progress]
        before += [Progress(-1, before[0].served if before and self.steps_hold_all else 0, None)] * len(cursors)
        progress = [_resumed(catalog, source, epoch, own, before[source]) for source, own in enumerate(cursors)]
        quotas = self.quotas(catalog, [own.served + own.coming for own in progress])
        if not start.progress:
            catalog.check_repeats([own.coming for own in progress], quotas)
        streams = [
            _take(catalog, source, epoch, cursor, max(0, quota - own.served))
            for source, (cursor, quota, own) in enumerate(zip(cursors, quotas, progress))
        ]
        start = replace(start, progress=progress, parts=catalog.parts)
        end = _position_after(catalog, start, streams)
        references, sizes, nominal = np.empty(0, REFERENCE), np.zeros(0, np.int64), np.zeros(0, np.int64)
        if any(map(len, streams)):  # a change may leave an epoch nothing
            references, sizes, nominal = self.make_steps(catalog, streams, accumulate, clock)
        mean_targets = int(catalog.records(references, "targets").sum()) * (nominal / nominal.sum())

        def position_after(steps: int) -> Position:
            if steps == len(sizes):
                return end
            return _position_in(catalog, start, references[: int(sizes[:steps].sum()) * catalog.parts])

        return StepChunk(epoch, references, sizes, nominal, mean_targets, position_after)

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
