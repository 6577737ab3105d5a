"""Arrow IPC, as a file or as a stream, in pieces of whole record batches."""

import contextlib
import itertools
from collections.abc import Iterator

import pyarrow as pa

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.formats import base, concatenation
from headrace_server.ingest.formats.base import Piece, Pieces, StoredBatch
from headrace_server.ingest.formats.streams import decompressed, is_compressed
from headrace_server.ingest.raw_batch import RawBatch, paths_in
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.stores import is_url

IS_TEXT = False
FILE_MAGIC = b"ARROW1\0\0"


def split(file: File, recipe: Recipe) -> Pieces:
    with _opened(file, recipe, check_concatenation=True) as reader:
        if reader.can_seek:
            units = (
                StoredBatch(batch.num_rows, batch.get_total_buffer_size(), end, map(_validated, [batch]))
                for batch, end in reader.batches()
            )
            yield from base.split_at_batches(units, recipe)
        else:
            yield from base.copied_pieces((_validated(batch) for batch, _ in reader.batches()), 0)


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    if copy is not None:
        yield from base.numbered(pa.ipc.open_stream(copy), piece.before)
        return
    with _opened(file, recipe, check_concatenation=piece.stop is None) as reader:
        yield from base.numbered((_validated(batch) for batch, _ in reader.batches(piece)), piece.before)


class _Reader:
    """A position is a batch's number in a file, and a byte's in a stream."""

    def __init__(self, file: File, stream: pa.NativeFile, recipe: Recipe, can_seek: bool, indexed: bool) -> None:
        self._name, self._fields, self._stream, self._indexed = file.name, recipe.fields, stream, indexed
        self.has_footer = indexed
        self._reader = pa.ipc.open_file(stream) if indexed else pa.ipc.open_stream(stream)
        schema = self._reader.schema
        self._columns = base.wanted_columns(schema, recipe)
        # A stream's batch may depend on dictionaries that came anywhere before it.
        self.can_seek = can_seek and (indexed or "dictionary<" not in "".join(map(str, schema.types)))

    def batches(self, piece: Piece | None = None) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Each with the position after it."""
        unchecked = True
        for batch, end in self._batches(piece):
            if unchecked and batch.num_rows:  # an empty shard may have any columns, or none
                base.check_fields(self._name, self._fields, list(paths_in(self._reader.schema)))
                unchecked = False
            yield batch.select(self._columns), end

    def _batches(self, piece: Piece | None) -> Iterator[tuple[pa.RecordBatch, int]]:
        start, stop = (piece.start, piece.stop) if piece else (0, None)
        if self._indexed:
            for number in range(self._reader.num_record_batches)[start:stop]:
                yield self._reader.get_batch(number), number + 1
        elif not self.can_seek:
            yield from zip(self._reader, itertools.count(1))
        else:
            if start:
                self._stream.seek(start)
            for message in pa.ipc.MessageReader.open_stream(self._stream):
                batch = pa.ipc.read_record_batch(message, self._reader.schema)
                yield batch, (end := self._stream.tell())
                if end == stop:
                    return
        if self.has_footer and not self._indexed:
            trailer = self._stream.read(SIZES.trailer_bytes)
            concatenation.refuse_joined(self._name, trailer, concatenation.ARROW_BOUNDARY)
        elif not self.has_footer and self._stream.read(64).strip(b"\0"):
            raise DataError(f"{self._name} goes on after its stream ends, as joined files do; keep each apart")


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Arrow trusts a file's offsets, and a damaged one would lead reads astray."""
    batch.validate(full=True)
    return batch


@contextlib.contextmanager
def _opened(file: File, recipe: Recipe, check_concatenation: bool) -> Iterator[_Reader]:
    """Only one task checks for concatenated files: the one that splits this file, or reads all of it."""
    if is_compressed(file):
        with decompressed(file) as stream:
            indexed = stream.read(len(FILE_MAGIC)) == FILE_MAGIC
        with decompressed(file) as stream:
            stream.read(len(FILE_MAGIC) * indexed)  # what follows the mark of a file is a stream
            reader = _Reader(file, stream, recipe, can_seek=False, indexed=False)
            reader.has_footer = indexed
            yield reader
        return
    # A map, as one record batch may be larger than memory.
    with file.open() if is_url(file.location) else pa.memory_map(file.location) as stream:
        indexed = stream.read(len(FILE_MAGIC)) == FILE_MAGIC
        stream.seek(0)
        reader = _Reader(file, stream, recipe, can_seek=True, indexed=indexed)
        if indexed and check_concatenation:
            concatenation.check_arrow(file.name, stream)
        yield reader
