"""Prepares one piece of one file. This is the task that workers run."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from headrace.errors import DataError
from headrace_server.sources.conversion import RowError, convert
from headrace_server.sources.files import File
from headrace_server.sources.formats import format_of
from headrace_server.sources.formats.base import PIECE_BYTES, Piece
from headrace_server.sources.recipe import Recipe
from headrace_server.storage.blocks import Block, all_present, write_block
from headrace_server.storage.cache import Cache, key_of
from headrace_server.storage.columns import Column

BLOCK_ROWS = 2**17
BLOCK_BYTES = 32 * 2**20


@dataclass(frozen=True)
class PreparedPiece:
    blocks: list[Block]  # none of them empty
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class PieceTask:
    cache: Cache
    file: File
    recipe: Recipe
    piece: Piece = field(default_factory=Piece)

    @property
    def key(self) -> str:
        return key_of(self.file, self.recipe, self.piece)

    def cached(self) -> PreparedPiece | None:
        found = self.cache.load("pieces", self.key, PreparedPiece)
        return found if found and all_present(self.cache, found.blocks) else None


def is_worth_splitting(file: File) -> bool:
    return file.size > PIECE_BYTES // 2


def split_file(task: PieceTask) -> list[Piece]:
    try:
        return format_of(task.file).split(task.file, task.recipe)
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(task.file, error) from None


def prepare_piece(task: PieceTask) -> PreparedPiece:
    # Whoever else wants this piece waits here, and then finds it done.
    with task.cache.lock(task.key):
        if found := task.cached():
            return found
        left_out: set[str] = set()
        blocks = [write_block(task.cache, columns) for columns in _in_blocks(_converted(task, left_out))]
        task.file.check_unchanged()
        prepared = PreparedPiece(blocks, sorted(left_out))
        task.cache.save("pieces", task.key, prepared)
        return prepared


def _converted(task: PieceTask, left_out: set[str]) -> Iterator[dict[str, Column]]:
    file, row = task.file, task.piece.first_row
    try:
        for batch in format_of(file).read(file, task.piece, task.recipe) if file.size else ():
            if batch.num_rows:
                columns, unserved = convert(batch, task.recipe)
                if not columns:
                    raise DataError(f"{file.name} has no column of numbers, lists of numbers or strings")
                left_out.update(unserved)
                yield {name: column.narrowed() for name, column in columns.items()}
                row += batch.num_rows
    except RowError as error:
        raise DataError(f"{file.name}, row {row + error.row}: column {error.column!r} {error.reason}") from None
    except (pa.ArrowException, OSError) as error:
        raise _unreadable(file, error) from None


def _unreadable(file: File, error: Exception) -> DataError:
    return DataError(f"cannot read {file.name} ({str(error).strip()}); check that it is whole and of that format")


def _in_blocks(batches: Iterator[dict[str, Column]]) -> Iterator[dict[str, Column]]:
    held: list[dict[str, Column]] = []
    rows = size = 0
    for columns in batches:
        held.append(columns)
        rows += next(iter(columns.values())).rows
        size += sum(column.values.nbytes for column in columns.values())
        if rows >= BLOCK_ROWS or size >= BLOCK_BYTES:
            yield _joined(held)
            held, rows, size = [], 0, 0
    if held:
        yield _joined(held)


def _joined(batches: list[dict[str, Column]]) -> dict[str, Column]:
    joined = {}
    for name, first in batches[0].items():
        parts = [batch[name] for batch in batches]
        lengths = [part.lengths for part in parts if part.lengths is not None]
        values = np.concatenate([part.values for part in parts])
        joined[name] = Column(first.type, values, np.concatenate(lengths) if lengths else None)
    return joined
