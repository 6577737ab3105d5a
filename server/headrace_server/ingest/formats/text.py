"""Plain text, a row for each line: of one file, or of several whose lines are aligned."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.formats.base import BATCH_ROWS, Piece, Pieces, check_fields, copied_pieces, in_groups
from headrace_server.ingest.formats.streams import NOT_UTF8, TextFile, lines_of
from headrace_server.ingest.raw_batch import RawBatch
from headrace_server.ingest.recipe import Recipe

IS_TEXT = True
FIELD = "text"
Lines = Sequence[Sequence[bytes]]  # by file


def split(file: File, recipe: Recipe) -> Pieces:
    if not file.beside:
        return TextFile(file, recipe.reading).split()
    names = recipe.reading.aligned
    batches = ([pa.array(own, pa.large_binary()) for own in lines] for lines in _side_by_side(file, recipe))
    return copied_pieces((pa.record_batch(arrays, names) for arrays in batches), 0, recipe.reading)


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    names = recipe.reading.aligned or [FIELD]
    try:
        check_fields(file.name, recipe.fields, names)
    except DataError as error:
        raise DataError(f"{error}{'' if file.beside else ', or set `format: tsv` or `csv` if it is a table'}") from None
    batches: Iterator[Lines]
    if not file.beside:
        batches = ([lines_of(chunk)] for chunk in TextFile(file, recipe.reading).chunks(piece, copy))
    elif copy is not None:
        batches = ([array.to_pylist() for array in batch.columns] for batch in pa.ipc.open_stream(copy))
    else:
        batches = _side_by_side(file, recipe)
    before = piece.before
    for lines in batches:
        for start in range(0, len(lines[0]), BATCH_ROWS):
            yield _rows(file, names, [own[start : start + BATCH_ROWS] for own in lines], before + start)
        before += len(lines[0])


def _rows(file: File, names: list[str], lines: Lines, before: int) -> RawBatch:
    """A line that is blank in every file is no row."""
    filled = np.flatnonzero(np.any([list(map(bool, map(bytes.strip, own))) for own in lines], axis=0))
    fields: dict[str, list[str]] = {}
    unread, wanted = {}, filled.tolist()
    for name, source, own in zip(names, (file, *file.beside), lines):
        with contextlib.suppress(UnicodeDecodeError):
            fields[name] = list(map(bytes.decode, map(own.__getitem__, wanted)))
            continue
        fields[name] = texts = []
        for position, at in enumerate(wanted):
            try:
                texts.append(own[at].decode())
            except UnicodeDecodeError:
                texts.append("")
                unread[position] = f"{'it' if source is file else f'the line of {source.name}'} {NOT_UTF8}"
    return RawBatch(dict(fields), filled + before + 1, "line", are_cells=bool(file.beside), unread=unread)


def _side_by_side(file: File, recipe: Recipe) -> Iterator[Lines]:
    for rows in in_groups(_aligned_lines(file, recipe), lambda row: sum(map(len, row)), SIZES.batch_bytes, BATCH_ROWS):
        yield list(zip(*rows))


def _aligned_lines(file: File, recipe: Recipe) -> Iterator[tuple[bytes, ...]]:
    files = [file, *file.beside]
    readers = [itertools.chain.from_iterable(map(lines_of, TextFile(own, recipe.reading).chunks())) for own in files]
    for before, row in enumerate(itertools.zip_longest(*readers)):
        if None in row:
            # Blank lines at the end do not count.
            rests = [itertools.chain([first or b""], reader) for first, reader in zip(row, readers)]
            extra = [max((at for at, line in enumerate(rest, 1) if line.strip()), default=0) for rest in rests]
            if any(extra):
                counts = ", ".join(f"{own.name} has {before + more:,}" for own, more in zip(files, extra))
                raise DataError(f"aligned files need equally many lines, but {counts}; find the line that is missing")
            break
        yield row
