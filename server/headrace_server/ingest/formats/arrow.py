"""Arrow IPC, as a file or as a stream, in pieces of whole record batches."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.formats import base, concatenation
from headrace_server.ingest.formats.base import Piece, Pieces, StoredBatch
from headrace_server.ingest.formats.streams import decompressed, is_compressed
from headrace_server.ingest.media.references import Place, digest_of
from headrace_server.ingest.raw_batch import RawBatch, paths_in
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.stores import is_url

IS_TEXT = False
FILE_MAGIC = b"ARROW1\0\0"
WHY_COPIED = "only an uncompressed Arrow file on a disk is read in place; write Parquet instead"


def split(file: File, recipe: Recipe) -> Pieces:
    with _opened(file, recipe, check_concatenation=True) as reader:
        if reader.can_seek:
            units = (
                StoredBatch(batch.num_rows, batch.get_total_buffer_size(), end, map(_validated, [batch]))
                for batch, end in reader.batches()
            )
            yield from base.split_at_batches(units, recipe)
        else:
            yield from base.copied_pieces((_validated(batch) for batch, _ in reader.batches()), 0, recipe.reading)


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    if copy is not None:
        for rows in base.numbered(pa.ipc.open_stream(copy), piece.before):
            yield replace(rows, why_copied=WHY_COPIED)
        return
    with _opened(file, recipe, check_concatenation=piece.stop is None) as reader:
        batches = (_validated(batch) for batch, _ in reader.batches(piece))
        # Joining copies, and the files that rows hold are found by where they lie.
        for rows in base.numbered(batches if recipe.media else base.joined(batches), piece.before):
            places = dict(reader.places_in(rows.fields.values())) if recipe.media else {}
            yield replace(rows, place_of=places.get, why_copied=WHY_COPIED)


class _Reader:
    """A position is a batch's number in a file, and a byte's in a stream."""

    def __init__(self, file: File, stream: pa.NativeFile, recipe: Recipe, can_seek: bool, indexed: bool) -> None:
        self._name, self._fields, self._stream, self._indexed = file.name, recipe.fields, stream, indexed
        self.has_footer = indexed
        self._mapped: Any = stream.read_buffer() if isinstance(stream, pa.MemoryMappedFile) else None
        if self._mapped is not None:
            stream.seek(0)
        self._reader = pa.ipc.open_file(stream) if indexed else pa.ipc.open_stream(stream)
        schema = self._reader.schema
        self._columns = base.wanted_columns(schema, recipe)
        self._wants_all = len(self._columns) == len(schema)
        # A stream's batch may depend on dictionaries that came anywhere before it.
        self.can_seek = can_seek and (indexed or "dictionary<" not in "".join(map(str, schema.types)))

    def batches(self, piece: Piece | None = None) -> Iterator[tuple[pa.RecordBatch, int]]:
        """Each with the position after it."""
        unchecked = True
        for batch, end in self._batches(piece):
            if unchecked and batch.num_rows:  # an empty shard may have any columns, or none
                base.check_fields(self._name, self._fields, list(paths_in(self._reader.schema)))
                unchecked = False
            yield batch if self._wants_all else self._selected(batch), end

    def _selected(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Unless the file is mapped, a column is a slice of its whole message, and would keep all of that in memory."""
        batch = batch.select(self._columns)
        if self._mapped is not None or not self._columns:
            return batch
        columns = _validated(batch).columns
        return pa.RecordBatch.from_arrays([pa.concat_arrays([own]) for own in columns], schema=batch.schema)

    def places_in(self, arrays: Iterable[pa.Array]) -> Iterator[tuple[str, Place]]:
        """Of the values that are bytes. Those of a mapped file lie where they are stored."""
        for array in arrays if self._mapped is not None else ():
            if pa.types.is_struct(array.type):
                yield from self.places_in(array.flatten())
            elif array.type in (pa.binary(), pa.large_binary()):
                _, offsets, values = array.buffers()
                if values and 0 <= (first := values.address - self._mapped.address) < self._mapped.size:
                    bounds = np.frombuffer(
                        offsets, "i4" if array.type == pa.binary() else "i8", array.offset + len(array) + 1
                    )
                    for start, stop in itertools.pairwise(bounds[array.offset :].tolist()):
                        yield digest_of(values[start:stop]), Place(first + start, stop - start)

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
            schema = self._reader.schema
            for message in pa.ipc.MessageReader.open_stream(self._stream):
                batch = pa.ipc.read_record_batch(message, schema)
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
