"""Arrow IPC, as a file or as a stream."""

from collections.abc import Iterator

import pyarrow as pa

from headrace_server.sources.files import File
from headrace_server.sources.formats.base import Piece, check_fields
from headrace_server.sources.recipe import Recipe

FILE_MAGIC = b"ARROW1"


def split(file: File, recipe: Recipe) -> list[Piece]:
    return [Piece()]


def read(file: File, piece: Piece, recipe: Recipe) -> Iterator[pa.RecordBatch]:
    with file.open() as stream:
        indexed = stream.read(len(FILE_MAGIC)) == FILE_MAGIC
        stream.seek(0)
        reader = pa.ipc.open_file(stream) if indexed else pa.ipc.open_stream(stream)
        check_fields(file, recipe.fields, reader.schema.names)
        yield from map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
