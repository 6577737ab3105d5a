"""The ways in which sources share an epoch. A new one is a line in MODES."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from headrace_server.core.arrays import Ints
from headrace_server.planning.randomness import Key, permutation


class Mode(NamedTuple):
    # Each source's rounds, from those that its rows make, those that the job asks for, and `fillup`.
    quotas: Callable[[Sequence[int], Sequence[int | None], bool], list[int]]
    order: Callable[[Sequence[int], Key], Ints]  # the source of each of those rounds
    steps_hold_all: bool = False  # `accumulate` then counts the rounds of each source


def _own_quotas(counts: Sequence[int], asked: Sequence[int | None], fillup: bool) -> list[int]:
    own = [max(counts)] * len(counts) if fillup else counts
    return [count if rounds is None else rounds for count, rounds in zip(own, asked)]


def _equal_quotas(counts: Sequence[int], asked: Sequence[int | None], fillup: bool) -> list[int]:
    stated = [rounds for rounds in asked if rounds is not None]
    return [stated[0] if stated else max(counts) if fillup else min(counts)] * len(counts)


def _in_sequence(rounds: Sequence[int], key: Key) -> Ints:
    return np.repeat(np.arange(len(rounds)), rounds)


def _at_random(rounds: Sequence[int], key: Key) -> Ints:
    order = _in_sequence(rounds, key)
    return order[permutation(key, len(order))] if len(rounds) > 1 else order


def _by_turns(rounds: Sequence[int], key: Key) -> Ints:
    return np.tile(np.arange(len(rounds)), rounds[0])


MODES = {
    "shuffled": Mode(_own_quotas, _at_random),
    "sequential": Mode(_own_quotas, _in_sequence),
    "together": Mode(_equal_quotas, _by_turns, steps_hold_all=True),
}
