"""What the layers above may ask of a source, wherever its rows lie.

An entry is what the planner puts in a batch: a row that is served, a piece of one, or a chunk. An id is what the user
sees: a row's number in the source's files, where skipped rows count too, or a chunk's number.
"""

from collections.abc import Callable
from typing import Protocol

from headrace_server.core.arrays import Array, Ints
from headrace_server.core.columns import Column
from headrace_server.datasets.cached import CachedDataset
from headrace_server.datasets.prepared import PreparedSource
from headrace_server.datasets.token_chunks import TokenChunks
from headrace_server.planning.catalog import RowSize
from headrace_server.planning.passes import Entries, Index
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import RowParts


class Dataset(Protocol):
    source: PreparedSource
    index: Index
    open_index: Callable[[], Index]  # can be sent to a worker
    row_size: RowSize
    id_count: int
    is_remote: bool  # so `take` is best called early, and for many rows

    def take(self, rows: Entries) -> tuple[Ints, Ints, dict[str, Column]]:
        """What `identify` gives, and the values."""

    def column_lengths(self, rows: Entries) -> dict[str, Array]:
        """Of each list column, as it is served."""

    def identify(self, entries: Ints) -> tuple[Ints, Ints]:
        """Each entry's id, and the offset of its piece in that row."""

    def origin(self, entries: Ints) -> Ints:
        """The row of the source's files in which each entry begins."""

    def documents(self, rows: Entries) -> RowParts:
        """With `chunk`: the parts of the files' rows that each entry holds."""

    def chunks_of(self, document: int) -> tuple[range, int, int]:
        """With `chunk`: the ids of those that hold a row of the files, its offset in the first, and its length."""

    def entries_of(self, row_id: int, count: int = 1) -> Ints:
        """Of so many ids in a shard: one for most rows, several for one that is split, and none if it is skipped."""

    def why_skipped(self, row_id: int) -> tuple[str, int | None]:
        """One of SKIP_REASONS for an id that has no entry, and its length unless it is a chunk."""

    def why_empty(self, document: int) -> str:
        """One of SKIP_REASONS or "empty", for a row of the files that has no token."""

    def expect_windows_of(self, rows: int) -> None:
        """A hint that reads will keep coming back to this many rows."""

    def refresh(self) -> None:
        """Has the next read notice whether the files have changed."""


def open_dataset(cache: Cache, source: PreparedSource) -> Dataset:
    return CachedDataset(cache, source) if source.entries else TokenChunks(cache, source)
