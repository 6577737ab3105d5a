"""Parquet, in pieces of whole row groups."""

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from headrace_server.sources.files import File
from headrace_server.sources.formats.base import PIECE_BYTES, Piece, check_fields
from headrace_server.sources.recipe import Recipe

BATCH_BYTES = 2 * 2**20


def split(file: File, recipe: Recipe) -> list[Piece]:
    with file.open() as stream:
        metadata = pq.read_metadata(stream)
    pieces, start, first_row, rows, size = [], 0, 0, 0, 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        rows, size = rows + group.num_rows, size + group.total_byte_size
        if size >= PIECE_BYTES or number == metadata.num_row_groups - 1:
            pieces.append(Piece(start, number + 1, first_row))
            start, first_row, size = number + 1, rows, 0
    return pieces


def read(file: File, piece: Piece, recipe: Recipe) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        parquet = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
        check_fields(file, recipe.fields, parquet.schema_arrow.names)
        for number in range(parquet.num_row_groups)[piece.start : piece.stop]:
            group = parquet.metadata.row_group(number)
            rows = max(1, min(65_536, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            yield from parquet.iter_batches(rows, [number], recipe.fields, use_threads=False)
