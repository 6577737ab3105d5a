"""What a format must offer, and what formats share."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import pyarrow as pa

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.raw_batch import RawBatch, listed
from headrace_server.ingest.recipe import Reading, Recipe

BATCH_ROWS = 2**14

T = TypeVar("T")


@dataclass(frozen=True)
class Dialect:
    """How a table is written, which only the whole file can tell."""

    delimiter: str
    quotes: bool
    names: list[str]
    header_lines: int
    spaced: bool = False  # a space follows each delimiter, and is no part of the cell
    trailing: bool = False  # a delimiter ends each row, but not the header
    dot_is_unsure: bool = False  # a dot may separate thousands
    header: list[str] = field(default_factory=list)  # its cells as they were typed, if the file has one


@dataclass(frozen=True)
class Piece:
    """A part of a file that can be read alone, in units of the format's choice. The default is the whole file."""

    start: int = 0
    stop: int | None = None
    before: int = 0  # the rows or lines before it
    spooled: bool = False  # it cannot be reached in the file, as in gzip, so `split` hands over a copy
    dialect: Dialect | None = None
    is_followed: bool = False  # by another piece; only a table needs to know
    copy_digest: str = ""  # tells a spooled piece of a finer cut from others that begin at the same row


Pieces = Iterator[tuple[Piece, bytes | None]]


class Format(Protocol):
    """To add a format, write a module with these three names, and add a line to FORMATS. parquet.py is an example.

    The two functions may run on different machines. For a fault of the whole file they raise DataError, naming it.
    """

    IS_TEXT: bool  # it has lines, and leaves its columns' types to be seen from the values

    def split(self, file: File, recipe: Recipe) -> Pieces:
        """Pieces of about `recipe.reading.piece_bytes` in order, each with a copy of it if it is `spooled`.

        A format that cannot be cut yields `Piece(), None`. A small file is never split, and is read as `Piece()`.
        """

    def read(self, file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
        """The piece's rows, in batches of about `SIZES.batch_bytes`. `numbered` makes them from Arrow's.

        They hold `recipe.fields` (see `check_fields`; None means all), and those of `recipe.optional` that exist.
        A row that cannot be parsed keeps its place, with the reason in `unread`. The file comes as it is stored, so
        open it with `streams.decompressed` if it may be compressed.
        """


def in_groups(
    items: Iterable[T], size_of: Callable[[T], int], most_bytes: int, most: int | None = None, least: int = 1
) -> Iterator[list[T]]:
    """A group ends with the item that brings it to `most` items, or to `most_bytes` and at `least` so many items."""
    held: list[T] = []
    size = 0
    for item in items:
        held.append(item)
        size += size_of(item)
        if (size >= most_bytes and len(held) >= least) or len(held) == most:
            yield held
            held, size = [], 0
    if held:
        yield held


def check_is_data(file_name: str, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        raise DataError(f"{file_name} is a Git LFS pointer, not the data; run `git lfs pull`")


def check_fields(file_name: str, wanted: Sequence[str] | None, found: Sequence[str]) -> None:
    counts = Counter(found)
    for name in wanted or ():
        if not counts[name]:
            raise DataError(f"{file_name} has no column {name!r}; it has {listed(found)}. Correct the job")
    for name in wanted or found:
        if counts[name] > 1:
            raise DataError(f"{file_name} has {counts[name]} columns named {name!r}; rename all but one")


class StoredBatch(NamedTuple):
    """The smallest part of a file that can be read alone."""

    rows: int
    size: int  # in bytes, once it is decoded
    end: int  # the position after it
    batches: Iterator[pa.RecordBatch]  # only read if it is too large for one piece


def wanted_columns(schema: pa.Schema, recipe: Recipe) -> list[int]:
    wanted = [f"{name}." for name in (recipe.fields or schema.names) + recipe.optional]
    return [at for at, name in enumerate(schema.names) if any(own.startswith(f"{name}.") for own in wanted)]


def small_batches(batches: Iterable[pa.RecordBatch], most_bytes: int = 0) -> Iterator[pa.RecordBatch]:
    """Cuts batches until each is small or a single row, however unequal the rows."""
    for batch in batches:
        if batch.num_rows > BATCH_ROWS or (
            batch.num_rows > 1 and _bytes_in(batch) > (most_bytes or 4 * SIZES.batch_bytes)
        ):
            half = batch.num_rows // 2
            yield from small_batches([batch.slice(0, half), batch.slice(half)], most_bytes)
        elif batch.num_rows:
            yield batch


def joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Joins runs of small batches, as converting one costs about as much for twenty rows as for a thousand."""
    for run in runs_of((batch, batch.num_rows, batch.get_total_buffer_size()) for batch in batches if batch.num_rows):
        # Arrow cannot join every type, nor dictionaries that together outgrow their indices.
        with contextlib.suppress(pa.ArrowException):
            if len(run) > 1 and run[0].num_columns:
                run = pa.Table.from_batches(run).combine_chunks().to_batches()
        yield from run


def runs_of(parts: Iterable[tuple[T, int, int]]) -> Iterator[list[T]]:
    """Takes parts with their rows and bytes. A run fits one batch, or is a single part."""
    run: list[T] = []
    rows = size = 0
    for part, own_rows, own_size in parts:
        rows, size = rows + own_rows, size + own_size
        if run and (rows > BATCH_ROWS or size > SIZES.batch_bytes):
            yield run
            run, rows, size = [], own_rows, own_size
        run.append(part)
        if size > SIZES.batch_bytes:  # at once, so that two large parts are never held together
            yield run
            run, rows, size = [], 0, 0
    if run:
        yield run


def _bytes_in(batch: pa.RecordBatch) -> int:
    # All slices share a dictionary, and a view's buffers, so cutting would never make those smaller.
    own = (array.indices if isinstance(array, pa.DictionaryArray) else array for array in batch.columns)
    return sum(array.nbytes for array in own if "view" not in str(array.type))


def numbered(batches: Iterable[pa.RecordBatch], first_row: int) -> Iterator[RawBatch]:
    for batch in small_batches(batches):
        yield RawBatch.of(batch, first_row)
        first_row += batch.num_rows


def copied_pieces(batches: Iterable[pa.RecordBatch], first_row: int, reading: Reading) -> Pieces:
    """Pieces for rows that can only be reached one after another. Each copy is an Arrow stream."""
    batches = small_batches(joined(batches), reading.small_pieces)
    for held in in_groups(batches, lambda batch: _bytes_in(batch) or batch.num_rows, reading.piece_bytes):
        yield Piece(before=first_row, spooled=True), _serialized(held)
        first_row += sum(batch.num_rows for batch in held)


def split_at_batches(units: Iterable[StoredBatch], recipe: Recipe) -> Pieces:
    """Pieces of whole row groups or record batches, whose `start` and `stop` are the format's positions."""
    start = stop = before = rows = size = 0
    for unit in units:
        # Only one task can decode a huge one, but many can tokenize it.
        if recipe.is_costly and not recipe.media and unit.size > 2 * recipe.reading.piece_bytes:
            if start < stop:
                yield Piece(start, stop, before), None
            yield from copied_pieces(unit.batches, rows, recipe.reading)
            start, before, size = unit.end, rows + unit.rows, 0
        elif (size := size + unit.size) >= recipe.reading.piece_bytes:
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
