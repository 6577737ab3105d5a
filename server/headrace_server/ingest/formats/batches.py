"""What the formats that hold Arrow data share."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from headrace_server.ingest.formats.base import BATCH_ROWS, Piece, Split, in_groups
from headrace_server.ingest.raw_batch import RawBatch
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.sizes import SIZES


class StoredBatch(NamedTuple):
    """The smallest part of a file that can be read alone."""

    rows: int
    size: int  # in bytes, once it is decoded
    end: int  # the position after it
    batches: Iterator[pa.RecordBatch]  # only read if it is too large for one piece


def small_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cuts batches until each is small or a single row, however unequal the rows."""
    for batch in batches:
        if batch.num_rows > BATCH_ROWS or (batch.num_rows > 1 and _bytes_in(batch) > 4 * SIZES.batch_bytes):
            half = batch.num_rows // 2
            yield from small_batches([batch.slice(0, half), batch.slice(half)])
        elif batch.num_rows:
            yield batch


def _bytes_in(batch: pa.RecordBatch) -> int:
    # All slices share a dictionary, and a view's buffers, so cutting would never make those smaller.
    own = (array.indices if isinstance(array, pa.DictionaryArray) else array for array in batch.columns)
    return sum(array.nbytes for array in own if "view" not in str(array.type))


def numbered(batches: Iterable[pa.RecordBatch], first_row: int) -> Iterator[RawBatch]:
    for batch in small_batches(batches):
        yield RawBatch.of(batch, first_row)
        first_row += batch.num_rows


def copied_pieces(batches: Iterable[pa.RecordBatch], first_row: int) -> Split:
    """Pieces for rows that can only be reached one after another. Each copy is an Arrow stream."""
    for held in in_groups(small_batches(batches), lambda batch: _bytes_in(batch) or batch.num_rows, SIZES.piece_bytes):
        yield Piece(before=first_row, spooled=True), _serialized(held)
        first_row += sum(batch.num_rows for batch in held)


def split_at_batches(units: Iterable[StoredBatch], recipe: Recipe) -> Split:
    """Pieces of whole row groups or record batches, whose `start` and `stop` are the format's positions."""
    start = stop = before = rows = size = 0
    for unit in units:
        # Only one task can decode a huge one, but many can tokenize it.
        if recipe.is_costly and unit.size > 2 * SIZES.piece_bytes:
            if start < stop:
                yield Piece(start, stop, before), None
            yield from copied_pieces(unit.batches, rows)
            start, before, size = unit.end, rows + unit.rows, 0
        elif (size := size + unit.size) >= SIZES.piece_bytes:
            yield Piece(start, unit.end, before), None
            start, before, size = unit.end, rows + unit.rows, 0
        stop, rows = unit.end, rows + unit.rows
    if start < stop:
        yield Piece(start, stop, before), None


def _serialized(batches: list[pa.RecordBatch]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())
