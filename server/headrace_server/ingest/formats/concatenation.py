"""Finds Parquet and Arrow files that were joined end to end, as by `cat` or `hdfs dfs -getmerge`.

Readers apply the last footer to the first file's bytes. For shards of one shape that works, and loses the others.
"""

import struct

import pyarrow as pa
import pyarrow.parquet as pq

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES

PARQUET_BOUNDARY, ARROW_BOUNDARY = b"PAR1PAR1", b"ARROW1ARROW1\0\0"
# In Arrow's File.fbs: the Footer's field for its record batches, and a Block's offset and two lengths.
BATCHES_FIELD, BLOCK = 3, struct.Struct("<qi4xq")


def check_parquet(name: str, stream: pa.NativeFile, footer: pq.FileMetaData) -> None:
    end = 0
    if footer.num_row_groups and footer.num_columns:
        last = footer.row_group(footer.num_row_groups - 1).column(footer.num_columns - 1)
        end = (last.dictionary_page_offset or last.data_page_offset) + last.total_compressed_size
    _check_gap(name, stream, stream.size() - footer.serialized_size - end, PARQUET_BOUNDARY)


def check_arrow(name: str, stream: pa.NativeFile) -> None:
    """For a file that Arrow has opened, and so has verified the footer of."""
    footer_end = stream.size() - 10
    (size,) = struct.unpack("<i", stream.read_at(4, footer_end))
    end = _end_of_batches(stream.read_at(size, footer_end - size))
    _check_gap(name, stream, stream.size() - size - end, ARROW_BOUNDARY)


def refuse_joined(name: str, content: bytes, boundary: bytes) -> None:
    if boundary in content:
        raise DataError(f"{name} is several files joined into one; keep each in its own file")


def _check_gap(name: str, stream: pa.NativeFile, gap: int, boundary: bytes) -> None:
    """The `gap` bytes that the footer leaves unexplained are the earlier files and its own indexes."""
    start = max(0, gap - SIZES.trailer_bytes)
    refuse_joined(name, stream.read_at(max(0, gap - start), start), boundary)


def _end_of_batches(footer: bytes) -> int:
    """pyarrow does not tell where a file's batches lie, so this follows the flatbuffer to the last one."""

    def read(code: str, at: int) -> int:
        return int(struct.unpack_from(f"<{code}", footer, at)[0])

    table = read("I", 0)
    fields, slot = table - read("i", table), 4 + 2 * BATCHES_FIELD
    if slot >= read("H", fields) or not (field := read("H", fields + slot)):
        return 0
    blocks = table + field + read("I", table + field)
    count = read("I", blocks)
    return sum(BLOCK.unpack_from(footer, blocks + 4 + BLOCK.size * (count - 1))) if count else 0
