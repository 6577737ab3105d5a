"""What a format must offer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from headrace.errors import DataError
from headrace_server.sources.files import File
from headrace_server.sources.recipe import Recipe

# One task reads about this much of a file.
PIECE_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Piece:
    """A part of a file that can be read alone, in units of the format's choice. The default is the whole file."""

    start: int = 0
    stop: int | None = None
    first_row: int = 0


class Format(Protocol):
    def split(self, file: File, recipe: Recipe) -> list[Piece]: ...

    def read(self, file: File, piece: Piece, recipe: Recipe) -> Iterator[pa.RecordBatch]:
        """The piece's rows in small batches, with at least the recipe's fields."""


def check_fields(file: File, wanted: Sequence[str] | None, found: Sequence[str]) -> None:
    for field in wanted or ():
        if field not in found:
            raise DataError(f"{file.name} has no column {field!r}; it has {', '.join(map(repr, found))}")
