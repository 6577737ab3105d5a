"""Groups rounds into steps."""

from dataclasses import dataclass

import numpy as np

from headrace_server.core.arrays import Array, Floats, Ints, offsets_of
from headrace_server.planning.ramps import Stages


@dataclass(frozen=True)
class StepChunk:
    """Consecutive steps, as a mixer makes them."""

    epoch: int
    references: Array  # the rounds, of REFERENCE
    sizes: Ints  # the rounds in each step
    accumulate: Ints  # the setting in force at each step, which an epoch's last step may fall short of
    mean_targets: Floats  # what `normalize: mean` divides by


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
