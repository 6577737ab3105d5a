"""The ways in which sources share a run. A new one is a module, a line in MIXERS and its name in the job's schema."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from headrace_server.core.arrays import Array
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.cursors import Position
from headrace_server.planning.epochs import EpochMixer, at_random, by_turns, equal_quotas, in_sequence, own_quotas
from headrace_server.planning.sharing import StratifiedEpochs, StratifiedWeights
from headrace_server.planning.timeline import Clock, StepChunk
from headrace_server.planning.weighted import WeightedMixer


class Mixer(Protocol):
    has_epochs: bool  # or else each source repeats at its own pace
    steps_hold_all: bool  # every step has every source, and `accumulate` counts the rounds of each

    def mix(self, catalog: PassCatalog, position: Position, clock: Clock) -> Iterator[StepChunk]:
        """The steps from here on, without end: a chunk for each epoch. `group_into_steps` applies `accumulate`."""

    def most_rounds(self, catalog: PassCatalog, passes: Sequence[Sequence[Array]], step_rounds: int) -> list[list[int]]:
        """For each stage of the weights, the most rounds that each source can have in a step of `step_rounds`."""


MIXERS: dict[str, Mixer] = {
    "shuffled": EpochMixer(own_quotas, at_random),
    "sequential": EpochMixer(own_quotas, in_sequence),
    "together": EpochMixer(equal_quotas, by_turns, steps_hold_all=True),
    "weighted": WeightedMixer(),
}
STRATIFIED_MIXERS: dict[str, Mixer] = {
    "shuffled": StratifiedEpochs(own_quotas, at_random),
    "sequential": StratifiedEpochs(own_quotas, in_sequence),
    "together": StratifiedEpochs(equal_quotas, by_turns, steps_hold_all=True),
    "weighted": StratifiedWeights(),
}
