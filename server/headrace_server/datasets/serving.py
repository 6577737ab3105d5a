"""Work that a feeder does on rows as it serves them, because the result differs from pass to pass."""

from typing import Protocol

from headrace_server.core.arrays import Ints
from headrace_server.core.columns import Column, ColumnType
from headrace_server.core.hashing import Seeds, derived, seed_of
from headrace_server.datasets.rules import RowRules

Taken = tuple[Ints, Ints, dict[str, Column]]  # as `Dataset.take` gives them


class ServingTransform(Protocol):
    """It must keep to the lengths and the targets that the index holds. Register one in `transforms_of`."""

    @property
    def added(self) -> dict[str, tuple[ColumnType, str]]:
        """The columns that it appends, each with its type and the stored column that it is padded like."""

    @property
    def bytes_per_token(self) -> float:
        """About what it adds to a frame."""

    def apply(self, columns: dict[str, Column], seeds: Seeds) -> dict[str, Column]:
        """A row's result depends only on that row and its seed. The given arrays are left as they are."""


def transforms_of(rules: RowRules) -> list[ServingTransform]:
    return [rules.masking] if rules.masking else []


def row_seeds(purpose: str, seed: int, source: str, passes: Ints, ids: Ints, offsets: Ints) -> Seeds:
    return derived(derived(derived(seed_of(purpose, seed, source), passes), ids), offsets)


def transformed(rules: RowRules, taken: Taken, seed: int, source: str, passes: Ints) -> dict[str, Column]:
    """`passes` has each row's count of earlier passes. A row keeps its id, and so its draws, if others are skipped."""
    ids, offsets, columns = taken
    seeds = row_seeds("serving", seed, source, passes, ids, offsets)
    for number, transform in enumerate(transforms_of(rules)):
        columns = transform.apply(columns, derived(seeds, number))
    return columns
