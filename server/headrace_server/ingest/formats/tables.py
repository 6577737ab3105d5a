"""An Arrow table in this process's memory, in pieces of consecutive rows."""

from collections.abc import Iterator

from headrace.errors import DataError
from headrace.job.memory import TableRows
from headrace_server.ingest.files import File
from headrace_server.ingest.formats.base import Piece, Pieces, check_fields, numbered, wanted_columns
from headrace_server.ingest.raw_batch import RawBatch, paths_in
from headrace_server.ingest.recipe import Recipe
from headrace_server.ingest.stores import held_at

IS_TEXT = False


def split(file: File, recipe: Recipe) -> Pieces:
    rows = _checked_rows(file)
    size = max(1, recipe.reading.piece_bytes * rows.count // file.size)
    return ((Piece(start, min(start + size, rows.count), start), None) for start in range(0, rows.count, size))


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    rows: TableRows = _checked_rows(file) if piece.stop is None else held_at(file.location).content
    if rows.count:
        check_fields(file.name, recipe.fields, list(paths_in(rows.table.schema)))
    columns = wanted_columns(rows.table.schema, recipe)
    return numbered(rows.batches(piece.start, piece.stop or rows.count, columns), piece.before)


def _checked_rows(file: File) -> TableRows:
    """Arrow may share an array's memory, and changed rows must not be cached under the hash of the old ones."""
    rows: TableRows = held_at(file.location).content
    if rows.digest()[0] not in file.location:
        raise DataError("the arrays behind `data` have changed since the job was made; make the job again")
    return rows
