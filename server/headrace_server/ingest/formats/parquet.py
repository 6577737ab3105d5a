"""Parquet, in pieces of whole row groups."""

import contextlib
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.parquet as pq

from headrace_server.ingest.files import File
from headrace_server.ingest.formats import base, concatenation
from headrace_server.ingest.formats.base import BATCH_BYTES, BATCH_ROWS, Piece, Split, check_fields, check_is_data
from headrace_server.ingest.formats.batches import numbered, spool, unspool
from headrace_server.ingest.raw_batch import RawBatch, paths_in
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.stores import READ_AHEAD_BYTES, is_url

IS_TEXT = False


def split(file: File, recipe: Recipe) -> Split:
    with _opened(file, recipe, whole=True) as reader:
        start = before = rows = size = 0
        for number in range(groups := reader.parquet.num_row_groups):
            own_rows, own_size = reader.measure(number)
            # Only one task can decode a row group, but many can tokenize it.
            if recipe.is_costly and own_size > 2 * base.PIECE_BYTES:
                if start < number:
                    yield Piece(start, number, before), None
                yield from spool(reader.batches(number), rows)
                start, before, rows, size = number + 1, rows + own_rows, rows + own_rows, 0
                continue
            rows, size = rows + own_rows, size + own_size
            if size >= base.PIECE_BYTES or number == groups - 1:
                yield Piece(start, number + 1, before), None
                start, before, size = number + 1, rows, 0


def read(file: File, piece: Piece, recipe: Recipe, spooled: bytes | None) -> Iterator[RawBatch]:
    if spooled is not None:
        yield from numbered(unspool(spooled), piece.before)
        return
    with _opened(file, recipe, whole=piece.stop is None) as reader:
        numbers = range(reader.parquet.num_row_groups)[piece.start : piece.stop]
        yield from numbered((batch for number in numbers for batch in reader.batches(number)), piece.before)


class _Reader:
    def __init__(self, file: File, parquet: pq.ParquetFile, recipe: Recipe) -> None:
        self.parquet = parquet
        found = list(paths_in(parquet.schema_arrow))
        if parquet.metadata.num_rows:  # an empty shard may have any columns, or none
            check_fields(file.name, recipe.fields, found)
        self._fields = recipe.fields and recipe.fields + [name for name in recipe.optional if name in found]
        wanted = tuple(f"{name}." for name in self._fields or ()) or ""
        self._leaves = [at for at, leaf in enumerate(parquet.schema) if f"{leaf.path}.".startswith(wanted)]

    def measure(self, number: int) -> tuple[int, int]:
        """A row group's rows, and about how many bytes its wanted columns decode to."""
        group = self.parquet.metadata.row_group(number)
        chunks = map(group.column, self._leaves)
        return group.num_rows, sum(max(chunk.total_uncompressed_size, 4 * chunk.num_values) for chunk in chunks)

    def batches(self, number: int) -> Iterator[pa.RecordBatch]:
        rows, size = self.measure(number)
        if not rows:
            return
        batch_rows = max(1, min(BATCH_ROWS, BATCH_BYTES * rows // max(1, size)))
        yield from self.parquet.iter_batches(batch_rows, [number], self._fields, use_threads=False)


@contextlib.contextmanager
def _opened(file: File, recipe: Recipe, whole: bool) -> Iterator[_Reader]:
    """Seams are looked for once, by whoever splits the file or reads it `whole`."""
    with file.open() as stream:
        check_is_data(file.name, stream.read_at(min(32, file.size), 0))
        buffer = READ_AHEAD_BYTES if is_url(file.location) else 2**20
        parquet = pq.ParquetFile(stream, buffer_size=buffer, pre_buffer=False, page_checksum_verification=True)
        if whole:
            concatenation.check_parquet(file.name, stream, parquet.metadata)
        yield _Reader(file, parquet, recipe)
