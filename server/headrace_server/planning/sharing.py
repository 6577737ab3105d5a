"""The mixers for `stratify`. They share out each step's batches among the sources, and make rounds of them.

A source gets its share of the step, rounded up or down. Those that are furthest behind are rounded up.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from headrace_server.core.arrays import Array, Floats, Ints, expand_ranges, offsets_of
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.epochs import EpochMixer, at_random
from headrace_server.planning.limits import total
from headrace_server.planning.ramps import Accumulation
from headrace_server.planning.timeline import Clock
from headrace_server.planning.weighted import Stage, WeightedMixer

# A share that is this close to a whole number of batches is that number.
ROUNDING = 1e-9
# Steps are made one at a time, so few are made ahead of need. This never changes the order.
MOST_STEPS_AHEAD = 2048


class StratifiedEpochs(EpochMixer):
    def make_steps(
        self, catalog: PassCatalog, streams: list[Array], accumulate: Accumulation, clock: Clock
    ) -> tuple[Array, Ints, Ints]:
        streams = _in_whole_rounds(streams, catalog.groups, catalog.ranks)
        if self.order is at_random and len(streams) > 1:
            references, sizes, nominal = self._share(catalog, streams, accumulate, clock)
        else:
            references, sizes, nominal = super().make_steps(catalog, streams, accumulate, clock)
        return _in_rounds(catalog, references, sizes, clock.steps), sizes, nominal

    def _share(
        self, catalog: PassCatalog, streams: list[Array], accumulate: Accumulation, clock: Clock
    ) -> tuple[Array, Ints, Ints]:
        steps = _Steps(catalog, streams, catalog.groups, accumulate, clock)
        quotas = steps.left
        whole = remaining = int(quotas.sum())
        while remaining:
            left, rounds = steps.left, min(steps.accumulate, remaining // catalog.ranks)
            # Going by what is left makes every source end with the epoch.
            steps.add(rounds, left.astype(np.float64), left - quotas * (remaining / whole))
            remaining -= rounds * catalog.ranks
        references, _, sizes = steps.made()
        return references, sizes, np.array(steps.settings)


class StratifiedWeights(WeightedMixer):
    def make_steps(
        self, catalog: PassCatalog, stage: Stage, accumulate: Accumulation, clock: Clock, lookahead: int
    ) -> tuple[Array, Ints, Ints]:
        if len(stage.sources) > 1:
            references, owners, sizes = self._share(catalog, stage, accumulate, clock, lookahead)
        else:
            references, owners, sizes = super().make_steps(catalog, stage, accumulate, clock, lookahead)
        return _in_rounds(catalog, references, sizes, clock.steps), owners, sizes

    def _share(
        self, catalog: PassCatalog, stage: Stage, accumulate: Accumulation, clock: Clock, lookahead: int
    ) -> tuple[Array, Ints, Ints]:
        streams, shares = [own for own, _ in stage.sources], np.array([share for _, share in stage.sources])
        means = np.array([own.first_pass_amount / len(own.pass_rounds(0)[1]) for own in streams])
        paces, batches = shares / means, accumulate[0].at(clock.at(accumulate[1])) * catalog.ranks
        batch_amount = 1 / total(paces)
        wanted = (paces * batch_amount * min(lookahead, MOST_STEPS_AHEAD * batches)).astype(np.int64) + batches + 1
        references, own_amounts = zip(*(stream.coming(count) for stream, count in zip(streams, wanted.tolist())))
        groups = catalog.groups[[own.source for own in streams]]
        steps = _Steps(catalog, references, groups, accumulate, clock)
        amounts = np.concatenate(own_amounts)
        totals, leads = offsets_of(amounts), np.array([own.lead for own in streams])
        origins = totals[steps.places] - [own.served for own in streams]
        while steps.left.min() > (batches := steps.accumulate * catalog.ranks):
            # How many of each source's coming batches its share of the step is worth.
            reached, due = totals[steps.places], shares * (batches * batch_amount)
            last = np.minimum(totals.searchsorted(reached + due.astype(np.int64), "right") - 1, steps.places + batches)
            worth = last - steps.places + np.minimum((due - (totals[last] - reached)) / amounts[last], 1)
            served = reached - origins
            steps.add(steps.accumulate, worth, (shares * int(served.sum()) - served - leads) / means)
        return steps.made()


class _Steps:
    """Makes steps of the coming batches of several sources."""

    def __init__(
        self, catalog: PassCatalog, streams: Sequence[Array], groups: Ints, accumulate: Accumulation, clock: Clock
    ) -> None:
        self._ranks, self._references = catalog.ranks, np.concatenate(streams)
        self._members = [np.flatnonzero(groups == group) for group in dict.fromkeys(groups.tolist())]
        self._stages, self._unit = accumulate
        self._position = clock.at(self._unit)
        self._tokens = offsets_of(catalog.records(self._references, "tokens")) if self._unit == "tokens" else None
        bounds = offsets_of(list(map(len, streams)))
        self.places, self._ends = bounds[:-1], bounds[1:]
        self.settings: list[int] = []  # `accumulate` at each step
        self._taken: list[tuple[Ints, Ints, Ints]] = []  # of each step: sources, their places and their batches

    @property
    def left(self) -> Ints:
        return self._ends - self.places

    @property
    def accumulate(self) -> int:
        return self._stages.at(self._position)

    def add(self, rounds: int, shares: Floats, behind: Floats) -> None:
        """`behind` is in batches."""
        if len(self._members) == 1:
            counts = _apportion(rounds * self._ranks, shares, behind)
        else:
            counts = np.zeros(len(shares), np.int64)
            for members, own, owed in self._by_group(rounds, shares, behind):
                counts[members] = _apportion(own * self._ranks, shares[members], owed)
        self.settings.append(self.accumulate)
        (sources,) = counts.nonzero()
        self._taken.append((sources, self.places[sources], counts[sources]))
        before, self.places = self.places, self.places + counts
        if self._tokens is not None:
            self._position += int((self._tokens[self.places] - self._tokens[before]).sum())
        self._position += self._unit == "steps"

    def _by_group(self, rounds: int, shares: Floats, behind: Floats) -> Iterator[tuple[Ints, int, Floats]]:
        """The groups that get rounds, with their number, and how far each source is behind the others in its group."""
        summed, owed = (np.array([total(values[own]) for own in self._members]) for values in (shares, behind))
        for group, count in enumerate(_apportion(rounds, summed, owed / self._ranks).tolist()):
            if count:
                members = self._members[group]
                yield members, count, behind[members] - shares[members] * (owed[group] / summed[group])

    def made(self) -> tuple[Array, Ints, Ints]:
        """The steps' references, the source of each, and each step's rounds."""
        sources, places, counts = map(np.concatenate, zip(*self._taken))
        sizes = np.add.reduceat(counts, offsets_of([len(own[0]) for own in self._taken])[:-1]) // self._ranks
        return self._references[expand_ranges(places, counts)], np.repeat(sources, counts), sizes


def _apportion(count: int, shares: Floats, behind: Floats) -> Ints:
    exact = shares * (count / total(shares))
    counts = (exact + ROUNDING).astype(np.int64)
    rest = exact - counts
    ahead = -(behind + rest)
    ahead[rest < ROUNDING] = np.inf
    counts[ahead.argsort(kind="stable")[: count - sum(counts.tolist())]] += 1
    return counts


def _in_whole_rounds(streams: Sequence[Array], groups: Ints, ranks: int) -> list[Array]:
    """Adds the dummies that each group lacks to its longest stream.

    They alternate with its last batches, so that no step is a sliver with the weight of a whole one.
    """
    padded, counts = list(streams), np.array(list(map(len, streams)))
    for group in np.unique(groups).tolist():
        own = counts * (groups == group)
        if missing := -int(own.sum()) % ranks:
            stream = padded[own.argmax()]
            after = len(stream) - 1 - np.arange(missing) % len(stream)
            dummies = stream[after]
            dummies["dummy"] = True
            padded[own.argmax()] = np.insert(stream, after + 1, dummies)
    return padded


def _in_rounds(catalog: PassCatalog, references: Array, sizes: Ints, first_step: int) -> Array:
    """Moves batches within their steps, so that a round's are of one group and of like cost."""
    if catalog.ranks == 1:
        return references
    records, step_of_round = catalog.records(references), np.repeat(np.arange(len(sizes)), sizes)
    groups = catalog.groups[catalog.sources(references)]
    # Any order of the groups would do, but it must not depend on sources that are not served.
    _, firsts, cells = np.unique(
        np.repeat(step_of_round, catalog.ranks) * len(catalog.groups) + groups, return_index=True, return_inverse=True
    )
    order = np.lexsort((-records["paid"], firsts[cells]))
    turns = first_step + step_of_round + np.arange(len(step_of_round)) - offsets_of(sizes)[step_of_round]
    lengths = records["tokens"] / records["rows"].clip(1)
    return references[rotated(order.reshape(-1, catalog.ranks), lengths, turns).ravel()]


def rotated(rounds: Ints, lengths: Array, turns: Ints) -> Ints:
    """Orders each round's batches by length and turns it, so that every rank gets every range of lengths in turn."""
    by_length = np.take_along_axis(rounds, lengths[rounds].argsort(axis=1, kind="stable"), axis=1)
    return np.take_along_axis(by_length, (np.arange(rounds.shape[1]) + turns[:, None]) % rounds.shape[1], axis=1)
