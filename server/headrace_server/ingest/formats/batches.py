"""What the formats that hold Arrow data share."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from headrace_server.ingest.formats import base
from headrace_server.ingest.formats.base import BATCH_BYTES, BATCH_ROWS, Piece, Split, in_groups
from headrace_server.ingest.raw_batch import RawBatch


def small_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Cuts batches until each is small or a single row, however unequal the rows."""
    for batch in batches:
        if batch.num_rows > BATCH_ROWS or (batch.num_rows > 1 and _bytes_in(batch) > 4 * BATCH_BYTES):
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


def spool(batches: Iterable[pa.RecordBatch], first_row: int) -> Split:
    """Pieces for rows that can only be reached one after another."""
    for held in in_groups(small_batches(batches), lambda batch: _bytes_in(batch) or batch.num_rows, base.PIECE_BYTES):
        yield Piece(before=first_row, spooled=True), _serialized(held)
        first_row += sum(batch.num_rows for batch in held)


def unspool(content: bytes) -> Iterator[pa.RecordBatch]:
    yield from pa.ipc.open_stream(content)


def _serialized(batches: list[pa.RecordBatch]) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batches[0].schema) as writer:
        for batch in batches:
            writer.write_batch(batch)
    return bytes(sink.getvalue())
