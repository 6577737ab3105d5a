"""Random numbers as functions of a seed and a counter, so that a row's draws do not depend on the rows beside it.

They are plain arithmetic and standard hashes, the same in any library. Never alter them: resumed runs rely on them.
"""

import functools
import hashlib
import json
from typing import Any

import numpy as np
from numpy.random.bit_generator import ISpawnableSeedSequence
from numpy.typing import DTypeLike, NDArray

from headrace_server.core.arrays import Ints

Seeds = NDArray[np.uint64]
Words = NDArray[np.uint32]


def seed_of(*key: int | str) -> Seeds:
    """One seed, as an array."""
    return np.frombuffer(hashlib.sha256(json.dumps(key).encode()).digest(), "<u8", 1).astype(np.uint64)


def derived(seeds: Seeds, counters: Any) -> Seeds:
    """A new seed from each seed and its counter. It is that output of SplitMix64."""
    steps = np.atleast_1d(counters).astype(np.uint64) + np.uint64(1)
    mixed: Seeds = seeds + steps * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        mixed ^= mixed >> np.uint64(shift)
        mixed *= np.uint64(factor)
    return mixed ^ mixed >> np.uint64(31)


def generator_of(seed: int) -> np.random.Generator:
    """In a third of the time of `default_rng`, which counts for each row of audio."""
    return np.random.Generator(np.random.PCG64(_SeedSequence(seed)))  # type: ignore[arg-type]


class _SeedSequence(ISpawnableSeedSequence):
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> NDArray[Any]:
        content = hashlib.shake_128(self._seed.to_bytes(8, "little")).digest(8 * n_words)
        return np.frombuffer(content, dtype, n_words).copy()

    def spawn(self, n_children: int) -> list[Any]:
        return self._parent.spawn(n_children)

    @functools.cached_property
    def _parent(self) -> np.random.SeedSequence:
        return np.random.SeedSequence(self._seed)


def permuted(values: Words, seeds: Seeds, sizes: Ints) -> Words:
    """Maps each run of so many values by its seed's permutation of all 32-bit numbers."""
    for half in seeds, seeds >> np.uint64(32):
        values = values ^ np.repeat(half.astype(np.uint32), sizes)
        # MurmurHash3's finalizer, each step of which can be undone.
        for shift, factor in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
            values ^= values >> np.uint32(shift)
            values *= np.uint32(factor)
        values ^= values >> np.uint32(16)
    return values
