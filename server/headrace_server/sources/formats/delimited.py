"""CSV and TSV. Every cell is read as text, just as it was typed; a column decides what it spells."""

import csv
import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from headrace.errors import DataError
from headrace_server.sources.files import File
from headrace_server.sources.formats.base import BATCH_ROWS, Dialect, Piece, Split, check_fields
from headrace_server.sources.formats.dialects import dialect_of, folded, is_blank, looks_like_data, reader_of
from headrace_server.sources.formats.streams import NOT_UTF8, Chunk, Cutter, TextFile, after_last_line
from headrace_server.sources.recipe import Recipe
from headrace_server.sources.rows import Rows, brief

IS_TEXT = True
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")
_QUOTING = "enclose the cell in double quotes and double those within it, or set `quotes: false`"

# A row's first line, and its cells or why it has none.
Record = tuple[int, list[str] | str]


def split(file: File, recipe: Recipe) -> Split:
    text = TextFile(file, recipe.reading)
    dialect = dialect_of(text, recipe)
    pieces = itertools.chain(text.split(_cutter(dialect), dialect), [None])
    for found, following in itertools.pairwise(pieces):
        assert found
        yield replace(found[0], is_followed=following is not None), found[1]


def read(file: File, piece: Piece, recipe: Recipe, spooled: bytes | None) -> Iterator[Rows]:
    text = TextFile(file, recipe.reading)
    dialect = piece.dialect or dialect_of(text, recipe)
    if not dialect.names:
        return
    wanted = _wanted(file, dialect, recipe)
    records: list[Record] = []
    for chunk in text.chunks(piece, spooled, _cutter(dialect)):
        if more := list(_records(file, chunk, dialect)):
            yield from _in_batches(records, wanted, dialect)
            records = more
    if records and not piece.is_followed:
        records[-1] = _unless_total(*records[-1])
    yield from _in_batches(records, wanted, dialect)


def _in_batches(records: list[Record], wanted: dict[str, int], dialect: Dialect) -> Iterator[Rows]:
    for start in range(0, len(records), BATCH_ROWS):
        yield _rows(records[start : start + BATCH_ROWS], wanted, dialect)


def _unless_total(line: int, cells: list[str] | str) -> Record:
    """A spreadsheet's last row may sum the others."""
    if isinstance(cells, str):
        return line, cells
    first, *others = [cell.strip() for cell in cells if cell.strip()]
    if _TOTAL.fullmatch(first) and others and all(map(looks_like_data, others)):
        return line, f"{first!r} begins the last row, which may sum the others; remove it, or move it up if it is data"
    return line, cells


def _wanted(file: File, dialect: Dialect, recipe: Recipe) -> dict[str, int]:
    """Where each field is. A header may differ from the job in letter case."""
    asked = {folded(name): name for name in (recipe.fields or []) + recipe.optional if name not in dialect.names}
    names = [asked.get(folded(name), name) for name in dialect.names]
    try:
        check_fields(file.name, recipe.fields, [name for name in names if name])
    except DataError as error:
        raise DataError(f"{error}; a file with no header needs `column_names`") from None
    used = set(names if recipe.fields is None else recipe.fields + recipe.optional)
    return {name: at for at, name in enumerate(names) if name and name in used}


def _cutter(dialect: Dialect) -> Cutter:
    if not dialect.quotes:
        return after_last_line
    # A quote opens a cell only at the cell's start: the one in `a 5" disk` is text.
    delimiter = re.escape(dialect.delimiter.encode())
    opening = (rb'(?<![^%b\n]) *"' if dialect.spaced else rb'"(?<![^%b\n]")') % delimiter
    quoted = re.compile(opening + rb'[^"]*(?:""[^"]*)*(?:"|\Z)')

    def after_last_record(data: bytes) -> int:
        stop = len(data)
        for cell in reversed(list(quoted.finditer(data))):
            if (end := data.rfind(b"\n", cell.end(), stop)) >= 0:
                return end + 1
            stop = cell.start()
        return data.rfind(b"\n", 0, stop) + 1

    return after_last_record


def _records(file: File, chunk: Chunk, dialect: Dialect) -> Iterator[Record]:
    text = chunk.data.decode(errors="surrogateescape")
    if "\ufeff" in text:  # files that were joined
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    reader, width = reader_of(text, dialect.delimiter, dialect.quotes, dialect.spaced), len(dialect.names)
    header = dialect.names if dialect.header_lines and width > 1 else None
    while True:
        line = chunk.before + reader.line_num + 1
        cells: list[str] | str
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = f"its quotes or line ends are misplaced ({str(error).partition(' - ')[0]}); {_QUOTING}"
            if chunk.before + reader.line_num > line > dialect.header_lines:  # skipping it would lose other rows
                raise DataError(f"{file.name}, line {line}: {cells}") from None
        if line <= dialect.header_lines:
            continue
        if isinstance(cells, str):
            yield line, cells
        elif is_blank(cells) or cells == header:
            continue
        elif len(cells) == width or _lacks_nothing(cells, dialect):
            yield line, cells
        else:
            separator = "tab" if dialect.delimiter == "\t" else repr(dialect.delimiter)
            many = len(cells) > width
            remedy = f"quote cells that hold a {separator}" if many else f"complete or remove {brief(cells)}"
            yield line, f"it has {len(cells)} cell{'s' * (len(cells) > 1)} and the table has {width}; {remedy}"


def _lacks_nothing(cells: list[str], dialect: Dialect) -> bool:
    """Whether a row of another width is whole. A stray delimiter after text may belong to it, as in `Dear Sir,`."""
    width = len(dialect.names)
    if len(cells) < width:
        return is_blank(dialect.names[len(cells) :])
    last = cells[width - 1]
    is_no_text = dialect.trailing or dialect.delimiter == "\t" or not last.strip() or looks_like_data(last)
    return is_no_text and is_blank(cells[width:])


def _rows(records: list[Record], wanted: dict[str, int], dialect: Dialect) -> Rows:
    unread = {at: cells for at, (_, cells) in enumerate(records) if isinstance(cells, str)}
    fields = {}
    for name, number in wanted.items():
        fields[name] = ["" if isinstance(cells, str) else cells[number] for _, cells in records]
        try:
            "".join(fields[name]).encode()
        except UnicodeEncodeError:
            damaged = (at for at, cell in enumerate(fields[name]) if _UNDECODED.search(cell))
            unread |= dict.fromkeys(damaged, f"column {name!r} {NOT_UTF8}")
    lines = np.array([line for line, _ in records])
    return Rows(dict(fields), lines, "line", are_cells=True, unread=unread, dot_is_unsure=dialect.dot_is_unsure)
