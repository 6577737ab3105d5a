"""Groups rounds into steps, and holds the steps of a run as arrays."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from headrace_server.core.arrays import Array, Floats, Ints, expand_ranges, offsets_of
from headrace_server.planning.catalog import REFERENCE
from headrace_server.planning.cursors import Position
from headrace_server.planning.ramps import Stages

STEP = np.dtype(
    [
        ("epoch", "<i4"),
        ("ramp", "<i4"),  # the ramp's value, or `accumulate` if there is no ramp
        ("rounds", "<i8"),
        ("rows", "<i8"),
        ("tokens", "<i8"),
        ("targets", "<i8"),
        ("slots", "<i8"),
        ("bytes", "<f8"),  # as sent, to all ranks together
        ("mean_targets", "<f8"),
    ]
)


@dataclass(frozen=True)
class StepChunk:
    """Consecutive steps, as a mixer makes them."""

    epoch: int
    references: Array  # of REFERENCE: the rounds, or with `stratify` their batches rank by rank
    sizes: Ints  # the rounds in each step
    accumulate: Ints  # the setting in force at each step, which an epoch's last step may fall short of
    mean_targets: Floats  # what `normalize: mean` divides by
    position_after: Callable[[int], Position]  # so many of these steps

    def split(self, count: int) -> tuple["StepChunk", "StepChunk"]:
        """The first steps, and the others."""
        cut = int(self.sizes[:count].sum()) * len(self.references) // int(self.sizes.sum())
        by_step, after = (self.sizes, self.accumulate, self.mean_targets), self.position_after
        first, others = zip(*(np.split(own, [count]) for own in by_step))
        return (
            StepChunk(self.epoch, self.references[:cut], *first, after),  # type: ignore[call-arg]
            StepChunk(self.epoch, self.references[cut:], *others, lambda more: after(count + more)),  # type: ignore[call-arg]
        )


@dataclass
class Clock:
    """How far a run has come, in each unit that stages are given in."""

    epochs: int = 0
    steps: int = 0
    tokens: int = 0

    def at(self, unit: str) -> int:
        position: int = getattr(self, unit)
        return position


def group_into_steps(tokens: Ints, accumulate: Stages[int], unit: str, clock: Clock) -> tuple[Ints, Ints]:
    """The size of each step, and the setting at its start, for turns of these tokens. The last may be short."""
    totals = clock.tokens + offsets_of(tokens)
    settings, repeats = [], []
    taken, step = 0, clock.steps
    while taken < len(tokens):
        position = Clock(clock.epochs, step, int(totals[taken])).at(unit)
        size, change = accumulate.at(position), accumulate.next_change(position)
        count = -(-(len(tokens) - taken) // size)
        if unit == "steps":
            count = min(count, change - step)
        elif unit == "tokens":
            count = min(count, -(-(int(totals.searchsorted(change)) - taken) // size))
        settings.append(size)
        repeats.append(count)
        taken, step = taken + size * count, step + count
    nominal = np.repeat(np.array(settings, np.int64), repeats)
    sizes = nominal.copy()
    sizes[-1] -= taken - len(tokens)
    return sizes, nominal


@dataclass(frozen=True)
class Timeline:
    """The steps planned so far. It never changes, so readers need no lock."""

    steps: Array  # of STEP
    references: Array  # of REFERENCE
    bounds: Ints  # where each step's references start
    epoch_bounds: Ints  # where each epoch's steps start
    changes: tuple[int, ...] = ()  # the steps at which settings change

    def rounds_of(self, first: int, stop: int) -> Array:
        return self.references[self.bounds[first] : self.bounds[stop]]

    def step_of(self, place: int) -> int:
        """The step that has the reference at this place."""
        return int(self.bounds.searchsorted(place, "right")) - 1

    def step_of_each(self, first: int, stop: int) -> Ints:
        """The step of each of those references."""
        return np.repeat(np.arange(first, stop), np.diff(self.bounds[first : stop + 1]))

    def rounds_at(self, steps: Ints) -> tuple[Array, Ints]:
        """The references of any steps, and how many each has."""
        sizes = self.bounds[steps + 1] - self.bounds[steps]
        return self.references[expand_ranges(self.bounds[steps], sizes)], sizes

    def in_parts(self, first: int, stop: int, rounds: int) -> Iterator[tuple[Array, Ints]]:
        """The references of these steps and the step of each, in parts of whole steps and about this many rounds.

        No part crosses a change.
        """
        while first < stop:
            end = min(stop, max(first + 1, int(self.bounds.searchsorted(self.bounds[first] + rounds))))
            end = min((end, *self.changes[bisect.bisect(self.changes, first) :][:1]))
            yield self.rounds_of(first, end), self.step_of_each(first, end)
            first = end

    def clock_at(self, step: int) -> Clock:
        return Clock(int(self.steps["epoch"][step]), step, int(self.steps["tokens"][:step].sum()))


class TimelineBuilder:
    """Grows in place, so an endless run neither copies its past as it grows nor fragments the heap."""

    def __init__(self, changes: tuple[int, ...] = ()) -> None:
        self._changes = changes
        self._steps, self._references = _Growing(STEP), _Growing(REFERENCE)
        self._bounds, self._epoch_starts = _Growing(np.int64), _Growing(np.int64)
        self._bounds.extend(np.zeros(1, np.int64))

    @property
    def rounds(self) -> int:
        return len(self._references.values)

    def add(self, epoch: int, steps: Array, references: Array) -> None:
        self._epoch_starts.extend(np.full(epoch + 1 - len(self._epoch_starts.values), len(self._steps.values)))
        self._bounds.extend(self.rounds + np.cumsum(steps["rounds"]) * (len(references) // steps["rounds"].sum()))
        self._steps.extend(steps)
        self._references.extend(references)

    def timeline(self, stop: int | None = None) -> Timeline:
        """The steps before `stop`, or all so far. What is added later leaves it as it is."""
        steps, starts = self._steps.values[:stop], self._epoch_starts.values
        bounds = self._bounds.values[: len(steps) + 1]
        epoch_bounds = np.append(starts[starts < len(steps)], len(steps))
        return Timeline(steps, self._references.values[: bounds[-1]], bounds, epoch_bounds, self._changes)


class _Growing:
    def __init__(self, dtype: DTypeLike) -> None:
        self.values = self._room = np.empty(0, dtype)

    def extend(self, more: Array) -> None:
        start, stop = len(self.values), len(self.values) + len(more)
        if stop > len(self._room):
            self._room = np.empty(max(stop, 2 * start), self._room.dtype)  # its pages cost nothing until written
            self._room[:start] = self.values
        self._room[start:stop] = more
        self.values = self._room[:stop]
