"""Mixes sources by weight.

Nothing is random. Each round falls due when its source's share calls for it, and rounds are served as they fall due,
so every source is within one round of its share at every step.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from decimal import Context, Decimal

import numpy as np

from headrace.job import Job, Mix
from headrace_server.core.arrays import Array, Floats, Ints, offsets_of
from headrace_server.planning.catalog import REFERENCE, PassCatalog
from headrace_server.planning.cursors import Cursor, Position
from headrace_server.planning.ramps import Accumulation, Stages, accumulation
from headrace_server.planning.timeline import Clock, StepChunk, group_into_steps

# How many rounds are mixed at a time, which never changes the order.
FIRST_LOOKAHEAD, LONGEST_LOOKAHEAD = 64, 2**18


def stage_unit(job: Job) -> str:
    return "tokens" if job.tokens else "steps"


def weight_stages(job: Job) -> Stages[tuple[float, ...]]:
    own = [Stages.of(source.weight or {0: 1.0}) for source in job.sources.values()]
    return Stages.of({start: tuple(each.at(start) for each in own) for stages in own for start in stages.starts})


def shares(catalog: PassCatalog, weights: tuple[float, ...]) -> list[float]:
    """The part of the mixture that each source is due."""
    if is_by_size(catalog.job):
        weights = tuple(
            float(_Stream(catalog, source, Cursor(), 0).first_pass_amount) for source in range(len(weights))
        )
    return tempered(catalog.job.mix, weights)


def is_by_size(job: Job) -> bool:
    return job.mix.temperature is not None and all(source.weight is None for source in job.sources.values())


def tempered(mix: Mix, weights: tuple[float, ...]) -> list[float]:
    if mix.temperature is not None:
        # Decimal powers are the same everywhere, which those of the C library are not.
        context = Context(prec=20)
        exponent = context.divide(1, Decimal(mix.temperature))
        weights = tuple(float(context.power(Decimal(weight / max(weights)), exponent)) for weight in weights)
    total = math.fsum(weights)
    return [weight / total for weight in weights]


class _Stream:
    """The rounds of one source that are not yet served."""

    def __init__(self, catalog: PassCatalog, source: int, cursor: Cursor, lead: float) -> None:
        self._catalog, self.source = catalog, source
        self._next = cursor  # after the references
        self.references = np.empty(0, REFERENCE)
        self.amounts = np.empty(0, np.int64)
        self.served = 0  # in this stage
        self.lead = lead  # how far ahead of its share it was when this stage began

    def cursor_after(self, count: int) -> Cursor:
        """After so many of the coming rounds."""
        if count == len(self.references):
            return self._next
        number, position, passes, _ = self.references[count].tolist()
        is_whole = self._catalog.passes[number].plan.repeat is not None
        return Cursor(passes) if is_whole and not position else Cursor(passes, number, position)

    def pass_rounds(self, count: int) -> tuple[int, Array]:
        (number,) = self._catalog.numbers([self._catalog.plan(self.source, count, 0)])
        return number, self._catalog.rounds(number)

    @property
    def first_pass_amount(self) -> int:
        return int(self._amounts(self.pass_rounds(0)[1]).sum())

    def due_times(self, share: float, horizon: float) -> Floats:
        """When each round that falls due by the horizon does so: when the mixture's total reaches its middle."""
        self._extend_until(lambda _, ahead: (self.served + ahead + self.lead) / share > horizon)
        times: Floats = (self.served + np.cumsum(self.amounts) - self.amounts / 2 + self.lead) / share
        return times[: times.searchsorted(horizon, "right")]

    def coming(self, count: int) -> tuple[Array, Ints]:
        """The references and the amounts of so many rounds."""
        self._extend_until(lambda found, _: found >= count)
        return self.references[:count], self.amounts[:count]

    def _extend_until(self, is_enough: Callable[[int, int], bool]) -> None:
        """Adds passes until the number and the amount of the coming rounds are enough."""
        references, amounts = [self.references], [self.amounts]
        count, ahead = len(self.amounts), int(self.amounts.sum())
        while not is_enough(count, ahead):
            catalog, passes = self._catalog, self._next.passes
            references.append(own := self._next.coming(catalog, catalog.plan(self.source, passes, 0)))
            self._next = Cursor(passes + 1)
            amounts.append(self._amounts(catalog.rounds(own["pass"][0])[-len(own) :]) if len(own) else amounts[0][:0])
            count, ahead = count + len(own), ahead + int(amounts[-1].sum())
        if len(amounts) > 1:
            self.references, self.amounts = np.concatenate(references), np.concatenate(amounts)

    def advance(self, count: int) -> None:
        self.served += int(self.amounts[:count].sum())
        self.references, self.amounts = self.references[count:], self.amounts[count:]

    def _amounts(self, rounds: Array) -> Ints:
        unit = self._catalog.job.mix.unit
        return np.ones(len(rounds), np.int64) if unit == "batches" else np.maximum(rounds[unit], 1)


class Stage:
    """The mixture while the weights stay the same."""

    def __init__(self, catalog: PassCatalog, all_sources: list[_Stream], weights: tuple[float, ...]) -> None:
        due = shares(catalog, weights)
        catalog.numbers([catalog.plan(source, 0, 0) for source, share in enumerate(due) if share])
        self.sources = [(stream, share) for stream, share in zip(all_sources, due) if share]
        paces = [share / stream.first_pass_amount for stream, share in self.sources]
        first_passes = [stream.pass_rounds(0)[1] for stream, _ in self.sources]
        self._rounds_per_amount = math.fsum(pace * len(rounds) for pace, rounds in zip(paces, first_passes))
        targets = math.fsum(pace * int(rounds["targets"].sum()) for pace, rounds in zip(paces, first_passes))
        self.targets_per_round = targets / self._rounds_per_amount

    def peek(self, count: int) -> tuple[Array, Ints]:
        """At least `count` coming rounds, and the position in `sources` of each."""
        now, reach = sum(stream.served for stream, _ in self.sources), count / self._rounds_per_amount
        while True:
            times = [stream.due_times(share, now + reach) for stream, share in self.sources]
            if sum(map(len, times)) >= count:
                break
            reach *= 1.25
        order = np.argsort(np.concatenate(times), kind="stable")
        references = np.concatenate([stream.references[: len(due)] for (stream, _), due in zip(self.sources, times)])
        return references[order], np.repeat(np.arange(len(times)), list(map(len, times)))[order]

    def advance(self, served: Ints) -> None:
        for (stream, _), count in zip(self.sources, np.bincount(served, minlength=len(self.sources)).tolist()):
            stream.advance(count)

    def finish(self) -> None:
        """Carries what each source is owed into the next stage, or short stages would starve a rare source."""
        total = sum(stream.served for stream, _ in self.sources)
        for stream, share in self.sources:
            stream.lead += stream.served - share * total
            stream.served = 0


def _position_after(
    streams: Sequence[_Stream], shares: dict[int, float], owners: Ints, bounds: Ints, steps: int
) -> Position:
    """`streams` are as they stood before a chunk, and `owners` has the place in `shares` of each of its references."""
    counts = dict(zip(shares, np.bincount(owners[: bounds[steps]], minlength=len(shares)).tolist()))
    served = [own.served + int(own.amounts[: counts.get(own.source, 0)].sum()) for own in streams]
    total = sum(served)
    return Position(
        cursors={(own.source, 0): own.cursor_after(counts.get(own.source, 0)) for own in streams},
        leads=[own.lead + (amount - shares.get(own.source, 0) * total) for own, amount in zip(streams, served)],
    )


class WeightedMixer:
    has_epochs = steps_hold_all = False

    def mix(self, catalog: PassCatalog, position: Position, clock: Clock) -> Iterator[StepChunk]:
        job, cursors, leads = catalog.job, position.all_cursors(), dict(enumerate(position.leads))
        weights, unit = weight_stages(job), stage_unit(job)
        accumulate = accumulation(job)
        sources = [_Stream(catalog, own, cursors[own, 0], leads.get(own, 0.0)) for own in range(len(catalog.names))]
        while True:
            lookahead = FIRST_LOOKAHEAD
            stage = Stage(catalog, sources, weights.at(clock.at(unit)))
            change = weights.next_change(clock.at(unit))
            while clock.at(unit) < change:
                references, owners, sizes = self.make_steps(catalog, stage, accumulate, clock, lookahead)
                bounds, totals = offsets_of(sizes) * catalog.parts, offsets_of(catalog.records(references, "tokens"))
                starts = clock.at(unit) + (totals[bounds[:-1]] if unit == "tokens" else np.arange(len(sizes)))
                count = int(np.count_nonzero(starts < change))
                taken = int(bounds[count])
                due = {stream.source: share for stream, share in stage.sources}
                after = functools.partial(_position_after, list(map(copy.copy, sources)), due, owners, bounds)
                stage.advance(owners[:taken])
                mean_targets = sizes[:count].astype(np.float64) * catalog.parts * stage.targets_per_round
                yield StepChunk(0, references[:taken], sizes[:count], sizes[:count], mean_targets, after)
                clock = Clock(0, clock.steps + count, clock.tokens + int(totals[taken]))
                lookahead = min(2 * lookahead, LONGEST_LOOKAHEAD)
            stage.finish()

    def make_steps(
        self, catalog: PassCatalog, stage: Stage, accumulate: Accumulation, clock: Clock, lookahead: int
    ) -> tuple[Array, Ints, Ints]:
        """Some whole steps, if the stage lasts: their references, the source of each, and each step's rounds."""
        stages, unit = accumulate
        references, owners = stage.peek(max(lookahead, stages.at(clock.at(unit)) * catalog.parts))
        whole = references[: len(references) // catalog.parts * catalog.parts]
        tokens = catalog.records(whole, "tokens").reshape(-1, catalog.parts).sum(axis=1)
        sizes, nominal = group_into_steps(tokens, stages, unit, clock)
        sizes = sizes[sizes == nominal]
        taken = int(sizes.sum()) * catalog.parts
        return references[:taken], owners[:taken], sizes

    def most_rounds(self, catalog: PassCatalog, passes: Sequence[Sequence[Array]], step_rounds: int) -> list[list[int]]:
        """A source's share of the step's rounds, and one more, as it may have been a round behind."""
        unit, mixtures = catalog.job.mix.unit, []
        amounts = [1.0 if unit == "batches" or not len(own[0]) else max(1.0, own[0][unit].mean()) for own in passes]
        for weights in weight_stages(catalog.job).values:
            paces = [share / amount for share, amount in zip(shares(catalog, weights), amounts)]
            total = math.fsum(paces)
            mixtures.append([math.ceil(step_rounds * pace / total) + catalog.parts if pace else 0 for pace in paces])
        return mixtures
