"""What fits in a batch, and what a batch costs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from headrace.job import Batching
from headrace_server.core.arrays import Array, Ints, reduce_pieces, round_up

# At this length a row's attention costs as much as the rest of a typical transformer.
ATTENTION_PARITY = 4608
UNLIMITED = 2**31 - 1


def cost_of(lengths: Any) -> Any:
    """The cost of a row, L(1 + L/4608), scaled to a whole number so that comparisons are exact."""
    return lengths * (lengths + ATTENTION_PARITY)


def summed_costs(lengths: Array, sizes: Ints, dtype: type = np.int64) -> Array:
    """The cost of the rows in each of consecutive batches."""
    costs: Array = np.add(lengths, ATTENTION_PARITY, dtype=dtype)
    costs *= lengths
    return reduce_pieces(np.add, costs, sizes)


def total(values: Array) -> float:
    """Added in order, as `sum` may round otherwise on another machine."""
    return float(values.cumsum()[-1]) if len(values) else 0.0


@dataclass(frozen=True)
class Limits:
    max_tokens: int | None = None
    max_rows: int | None = None
    rows_multiple: int = 1
    pad_multiple: int = 1
    packed: bool = False
    buckets: tuple[tuple[int, int], ...] = ()  # (bound, rows)
    max_cost: int = 0  # if set, a batch of several rows costs no more

    @classmethod
    def of(cls, batch: Batching) -> "Limits":
        buckets = tuple((bucket.length, bucket.rows) for bucket in batch.buckets or ())
        packed = batch.layout == "packed"
        return cls(batch.max_tokens, batch.max_rows, batch.rows_multiple, batch.pad_multiple, packed, buckets)

    @property
    def capacity(self) -> int:
        """The tokens that a packed batch holds."""
        return (self.max_tokens or UNLIMITED) // self.pad_multiple * self.pad_multiple

    @property
    def full_rows(self) -> int:
        """The rows of a batch that only `max_rows` limits."""
        return self.round_rows(self.max_rows or UNLIMITED)

    def round_rows(self, rows: int) -> int:
        return rows if rows < self.rows_multiple else rows - rows % self.rows_multiple

    def widths(self, lengths: Array) -> Array:
        """The slots that each row needs. Even an empty row takes one."""
        occupied: Array = np.maximum(lengths, 1)
        return occupied if self.packed else round_up(occupied, self.pad_multiple)

    def rows_that_fit(self, widths: Array) -> Array:
        """How many rows a padded batch of each width may hold."""
        most = self.max_rows or UNLIMITED
        if self.max_tokens is None:
            return np.full(len(widths), most)
        fitting: Array = self.max_tokens // widths
        if self.max_cost:
            fitting = np.minimum(fitting, self.max_cost // cost_of(widths.astype(np.int64)))
        return fitting.clip(1, most, out=fitting)

    def fix_row_count(self, lengths: Array) -> bool:
        """Whether `max_rows` alone decides the batches of these rows."""
        if self.packed or self.max_rows is None:
            return False
        widest = round_up(int(lengths.max(initial=1)), self.pad_multiple)
        if self.max_cost and cost_of(widest) * self.full_rows > self.max_cost:
            return False
        return self.max_tokens is None or widest * self.full_rows <= self.max_tokens

    def slots(self, lengths: Array, sizes: Ints) -> Ints:
        """The tokens, with padding, of consecutive batches that have no fixed shape."""
        if self.packed:
            packed: Ints = round_up(reduce_pieces(np.add, lengths, sizes), self.pad_multiple)
            return packed
        return sizes * self.widths(reduce_pieces(np.maximum, lengths, sizes))

    def costs(self, lengths: Array, sizes: Ints) -> Ints:
        """The cost paid for each of those batches."""
        if self.packed:
            return summed_costs(lengths, sizes)
        padded: Ints = sizes * cost_of(self.widths(reduce_pieces(np.maximum, lengths, sizes)))
        return padded
