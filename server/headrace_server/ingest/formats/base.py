"""What a format must offer."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from headrace.errors import DataError
from headrace_server.ingest.files import File
from headrace_server.ingest.raw_batch import RawBatch, listed
from headrace_server.ingest.recipe import Recipe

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
    """To add a format, write a module with these three names, and add a line to FORMATS. parquet.py is an example.

    The two functions may run on different machines. They raise DataError for a fault of the whole file.
    """

    IS_TEXT: bool  # it has lines, and leaves its columns' types to be seen from the values

    def split(self, file: File, recipe: Recipe) -> Split:
        """Pieces of about `SIZES.piece_bytes` in order, each with a copy of its content if it is `spooled`.

        A format that cannot be cut yields `Piece(), None`. A small file is never split, and is read as `Piece()`.
        """

    def read(self, file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
        """The piece's rows, in batches of about `SIZES.batch_bytes`. `batches.numbered` makes them from Arrow's.

        They hold `recipe.fields` (see `check_fields`; None means all), and those of `recipe.optional` that exist.
        A row that cannot be parsed keeps its place, with the reason in `unread`.
        """


def in_groups(
    items: Iterable[T], size_of: Callable[[T], int], most_bytes: int, most: int | None = None, least: int = 1
) -> Iterator[list[T]]:
    """A group ends with the item that brings it to `most` items, or to `most_bytes` and at `least` so many items."""
    held: list[T] = []
    size = 0
    for item in items:
        held.append(item)
        size += size_of(item)
        if (size >= most_bytes and len(held) >= least) or len(held) == most:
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
