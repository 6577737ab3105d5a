"""CSV and TSV. Every cell is read as text, just as it was typed; a column decides what it spells."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from headrace.errors import DataError
from headrace_server.ingest.files import File
from headrace_server.ingest.formats.base import BATCH_ROWS, Dialect, Piece, Pieces, check_fields
from headrace_server.ingest.formats.cells import CsvError, folded, is_blank, looks_like_data, reader_of, without_lines
from headrace_server.ingest.formats.dialects import dialect_of
from headrace_server.ingest.formats.streams import NOT_UTF8, Chunk, Cutter, TextFile, after_last_line
from headrace_server.ingest.raw_batch import Findings, RawBatch, brief
from headrace_server.ingest.recipe import Recipe

IS_TEXT = True
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")
_QUOTING = "enclose the cell in double quotes and double those within it, or set `quotes: false`"

# A row's first line, and its cells or why it has none.
Record = tuple[int, list[str] | str]


def split(file: File, recipe: Recipe) -> Pieces:
    text = TextFile(file, recipe.reading)
    dialect = dialect_of(text, recipe)
    pieces = itertools.chain(text.split(_cutter(dialect), dialect), [None])
    for found, following in itertools.pairwise(pieces):
        assert found
        yield replace(found[0], is_followed=following is not None), found[1]


def read(file: File, piece: Piece, recipe: Recipe, copy: bytes | None) -> Iterator[RawBatch]:
    text = TextFile(file, recipe.reading)
    dialect = piece.dialect or dialect_of(text, recipe)
    if not dialect.names:
        return
    wanted = _wanted(file, dialect, recipe)
    is_stated = recipe.reading.header is not None  # then every row below the header is data
    header = dialect.header if len(dialect.names) > 1 and not is_stated else []
    records: list[Record] = []
    repeats: list[int] = []
    for chunk in text.chunks(piece, copy, _cutter(dialect)):
        if more := list(_records(file, chunk, dialect, header, repeats)):
            yield from _in_batches(records, wanted, dialect)
            records = more
    if records and not piece.is_followed and not is_stated and _may_be_total(records[-1], text, dialect, recipe):
        line, cells = records[-1]
        remedy = f"remove it, or set `header: {_header_line(dialect)}` if every row is data"
        records[-1] = line, f"the last row, {brief(cells)}, may sum the others; {remedy}"
    yield from _in_batches(records, wanted, dialect)
    if repeats:
        remedy = f"if they are data, set `header: {_header_line(dialect)}`"
        first = f"{file.name}, line {repeats[0]}; {remedy}"
        yield RawBatch({}, np.array([], int), findings=Findings(repeated_headers=len(repeats), first_repeat=first))


def _header_line(dialect: Dialect) -> int:
    return dialect.header_lines - sum(cell.count("\n") for cell in dialect.header)


def _in_batches(records: list[Record], wanted: dict[str, int], dialect: Dialect) -> Iterator[RawBatch]:
    for start in range(0, len(records), BATCH_ROWS):
        yield _rows(records[start : start + BATCH_ROWS], wanted, dialect)


def _may_be_total(last: Record, text: TextFile, dialect: Dialect, recipe: Recipe) -> bool:
    """A spreadsheet's last row may sum the others. If the job names its columns, the word alone is too weak a sign."""
    line, cells = last
    if isinstance(cells, str):
        return False
    first, *others = [cell.strip() for cell in cells if cell.strip()]
    if not (_TOTAL.fullmatch(first) and others and all(map(looks_like_data, others))):
        return False
    if not recipe.columns:
        return True
    decimal = recipe.reading.decimal
    totals = {at: total for at, cell in enumerate(cells) if (total := _number(cell, decimal))}
    sums, terms = dict.fromkeys(totals, 0.0), dict.fromkeys(totals, 0)
    for chunk in text.chunks(cut=_cutter(dialect)):
        for above, row in _records(text.file, chunk, dialect, [], []):
            for at in totals if above < line and not isinstance(row, str) else ():
                if at < len(row) and (value := _number(row[at], decimal)):
                    sums[at] += value
                    terms[at] += 1
    # A sum of one term is only a value that occurs twice.
    return any(terms[at] > 1 and math.isclose(sums[at], total, abs_tol=0.01) for at, total in totals.items())


def _number(cell: str, decimal: str) -> float:
    with contextlib.suppress(ValueError):
        return float(cell.replace("." if decimal == "," else ",", "").replace(",", "."))
    return 0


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


def _records(file: File, chunk: Chunk, dialect: Dialect, header: list[str], repeats: list[int]) -> Iterator[Record]:
    """The lines of rows that equal `header` go to `repeats`."""
    before = max(chunk.before, dialect.header_lines)
    text = without_lines(chunk.data.decode(errors="surrogateescape"), before - chunk.before)
    starts: set[int] = set()  # of files that were joined, where a header is certainly no row
    if "\ufeff" in text:
        starts = {line for line, own in enumerate(text.split("\n"), before + 1) if own.startswith("\ufeff")}
        text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")
    reader, width = reader_of(text, dialect.delimiter, dialect.quotes, dialect.spaced), len(dialect.names)
    while True:
        line = before + reader.line_num + 1
        cells: list[str] | str
        try:
            cells = next(reader)
        except StopIteration:
            return
        except CsvError as error:
            cells = f"its quotes or line ends are misplaced ({str(error).partition(' - ')[0]}); {_QUOTING}"
            if before + reader.line_num > line:  # skipping it would lose other rows
                raise DataError(f"{file.name}, line {line}: {cells}") from None
        if isinstance(cells, str):
            yield line, cells
        elif is_blank(cells) or (line in starts and cells == dialect.header):
            continue
        elif cells == header:
            repeats.append(line)
        elif len(cells) == width or _lacks_nothing(cells, dialect):
            yield line, cells
        else:
            separator = "tab" if dialect.delimiter == "\t" else repr(dialect.delimiter)
            many = len(cells) > width
            remedy = f"quote cells that hold a {separator}" if many else f"complete or remove {brief(cells)}"
            remedy += ", or set `delimiter` to a character that no line holds" * (width == 1)
            yield line, f"it has {len(cells)} cell{'s' * (len(cells) > 1)} and the table has {width}; {remedy}"


def _lacks_nothing(cells: list[str], dialect: Dialect) -> bool:
    """Whether a row of another width is whole. A stray delimiter after text may belong to it, as in `Dear Sir,`."""
    width = len(dialect.names)
    if len(cells) < width:
        return is_blank(dialect.names[len(cells) :])
    last = cells[width - 1]
    is_no_text = dialect.trailing or dialect.delimiter == "\t" or not last.strip() or looks_like_data(last)
    return is_no_text and is_blank(cells[width:])


def _rows(records: list[Record], wanted: dict[str, int], dialect: Dialect) -> RawBatch:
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
    return RawBatch(dict(fields), lines, "line", are_cells=True, unread=unread, dot_is_unsure=dialect.dot_is_unsure)
