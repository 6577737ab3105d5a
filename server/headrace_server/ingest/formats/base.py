"""What a format must offer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from headrace.errors import DataError
from headrace_server.ingest.files import File
from headrace_server.ingest.raw_batch import RawBatch, listed
from headrace_server.ingest.recipe import Recipe

# One task reads about this much of a file, a batch at a time.
PIECE_BYTES = 32 * 2**20
BATCH_BYTES = 2 * 2**20
BATCH_ROWS = 2**14

T = TypeVar("T")


@dataclass(frozen=True)
class Dialect:
    """How a table is written, which only the whole file can tell."""

    delimiter: str
    quotes: bool
    names: list[str]
    header_lines: int
    spaced: bool = False  # a space follows each delimiter, and is no part of the cell
    trailing: bool = False  # a delimiter ends each row, but not the header
    dot_is_unsure: bool = False  # a dot may separate thousands
    header: list[str] = field(default_factory=list)  # its cells as they were typed, if the file has one


@dataclass(frozen=True)
class Piece:
    """A part of a file that can be read alone, in units of the format's choice. The default is the whole file."""

    start: int = 0
    stop: int | None = None
    before: int = 0  # the rows or lines before it
    spooled: bool = False  # it cannot be reached in the file, as in gzip, so `split` hands over a copy
    dialect: Dialect | None = None
    is_followed: bool = False  # by another piece; only a table needs to know


Split = Iterator[tuple[Piece, bytes | None]]


class Format(Protocol):
    IS_TEXT: bool  # it has lines, and leaves its columns' types to be seen from the values

    def split(self, file: File, recipe: Recipe) -> Split:
        """The pieces in order, each with its content if it is spooled."""

    def read(self, file: File, piece: Piece, recipe: Recipe, spooled: bytes | None) -> Iterator[RawBatch]:
        """The piece's rows in small batches, with at least the recipe's fields."""


def in_groups(
    items: Iterable[T], size_of: Callable[[T], int], most_bytes: int, most_items: int | None = None
) -> Iterator[list[T]]:
    """A group ends with the item that brings it to either limit."""
    held: list[T] = []
    size = 0
    for item in items:
        held.append(item)
        if (size := size + size_of(item)) >= most_bytes or len(held) == most_items:
            yield held
            held, size = [], 0
    if held:
        yield held


def check_is_data(file_name: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{file_name} is a Git LFS pointer, not the data; run `git lfs pull`")


def check_fields(file_name: str, wanted: Sequence[str] | None, found: Sequence[str]) -> None:
    counts = Counter(found)
    for name in wanted or ():
        if not counts[name]:
            raise DataError(
                f"{file_name} has no column {name!r}; it has {listed(found)}. Name one of those in `columns`"
            )
    for name in wanted or found:
        if counts[name] > 1:
            raise DataError(f"{file_name} has {counts[name]} columns named {name!r}; rename all but one")
