"""Finds how a table is written: its delimiter, its header, and whether quotes enclose cells or are text."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from headrace.errors import DataError
from headrace_server.sources.formats.base import Dialect
from headrace_server.sources.formats.streams import MAX_LINE_BYTES, NOT_UTF8, Chunk, TextFile
from headrace_server.sources.recipe import Recipe
from headrace_server.sources.rows import brief

DELIMITERS = ",\t;|"
SAMPLE_ROWS = 200
MOST_TITLE_ROWS = 30

_DATA = re.compile(r"\[?[-+]?[\d.,]+\]?|\[.*\]")
_QUOTED_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*"(?=[\t\r\n]|\Z)')


def reader_of(text: str, delimiter: str, quotes: bool, spaced: bool = False) -> Any:
    # Python's reader, as Arrow's drops misplaced quotes without a word. Its limit is one for the whole process.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    lines = io.StringIO(text, "\n")
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def folded(name: str) -> str:
    return name.strip().casefold()


class _Guess(NamedTuple):
    has_fields: bool
    agreement: float  # the share of rows that are as wide as the header, if that has several cells
    dialect: Dialect


def dialect_of(text: TextFile, recipe: Recipe) -> Dialect:
    reading, file = recipe.reading, text.file
    head = next((chunk for chunk in text.chunks() if chunk.data.strip()), Chunk(b"", 0))
    tabbed = reading.format == "tsv" or (not reading.format and re.search(r"\.t(sv|ab)(\.\w+)?$", file.name.lower()))
    delimiters = reading.delimiter or dict.fromkeys("\t" * bool(tabbed) + DELIMITERS)
    guesses = [_guess(head, delimiter, recipe) for delimiter in delimiters]
    best = max(guesses, key=lambda guess: (guess.has_fields, guess.agreement))
    dialect = best.dialect
    if not reading.column_names and not (best.has_fields and recipe.fields):
        where = f"{file.name}, line {dialect.header_lines}"
        if any("\ufffd" in name for name in dialect.names):
            raise DataError(f"{where}: the header {NOT_UTF8}")
        data = [name for name in dialect.names if _DATA.fullmatch(name)]
        if data and (recipe.fields is None or len(data) == len(dialect.names)):
            raise DataError(
                f"{where}: the header holds {brief(data[0])}, which looks like data; if the file has no header, "
                "name its fields in `column_names`, and otherwise name those to serve in `columns`"
            )
    if reading.quotes is None and dialect.delimiter == "\t" and not _tabs_have_quotes(text):
        return _guess(head, "\t", recipe, quotes=False).dialect
    return dialect


def _guess(head: Chunk, delimiter: str, recipe: Recipe, quotes: bool = True, spaced: bool = False) -> _Guess:
    quotes = quotes and recipe.reading.quotes is not False
    reader = reader_of(head.data.decode(errors="replace"), delimiter, quotes, spaced)
    records = list(itertools.islice(_records(reader), SAMPLE_ROWS))
    if not records:
        return _Guess(False, 0, Dialect(delimiter, quotes, recipe.reading.column_names or [], 0))
    if names := recipe.reading.column_names:
        found, line, body = True, 0, records
    else:
        number, found = _header_among([cells for _, cells in records], recipe.fields)
        (line, cells), body = records[number], records[number:]
        line, names = head.before + line, [name.strip() for name in cells]
        if not spaced and len(cells) > 1 and [cell[:1] == " " for cell in cells] == [False] + [True] * (len(cells) - 1):
            return _guess(head, delimiter, recipe, quotes, spaced=True)
    agreement = sum(len(cells) == len(names) for _, cells in body) / len(records) * (len(names) > 1)
    return _Guess(found, agreement, Dialect(delimiter, quotes, names, line, spaced))


def _header_among(records: list[list[str]], wanted: list[str] | None) -> tuple[int, bool]:
    """The first row with the wanted fields, or else the first that is as wide as the table and no padded title."""
    candidates = list(enumerate(records[: MOST_TITLE_ROWS + 1]))
    for number, cells in candidates if wanted else ():
        if set(map(folded, wanted or ())) <= set(map(folded, cells)):
            return number, True
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in records]
    width = max(Counter(map(len, records)).items(), key=lambda item: item[::-1])[0]
    usual = sorted(filled)[len(filled) // 2]
    # One name may be missing: pandas gives none to its index.
    fit = (at for at, cells in candidates if len(cells) >= width - 1 and filled[at] + (not cells[0]) >= usual)
    return next(fit, 0), wanted is None


def _records(reader: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that can be read, each with its last line."""
    while True:
        try:
            yield from ((reader.line_num, cells) for cells in reader if not is_blank(cells))
        except csv.Error:
            continue
        return


def _tabs_have_quotes(text: TextFile) -> bool:
    """Spreadsheets and pandas quote cells between tabs, and most corpora do not. The first telling cell decides."""
    doubtful: tuple[int, bytes] | None = None
    chunks = text.chunks()
    for data, before in chunks:
        at = 0
        while (at := data.find(b'"', at)) >= 0:
            if at and data[at - 1] not in b"\t\n":  # a writer that quotes would have enclosed this cell
                return False
            if not (cell := _QUOTED_CELL.match(data, at)) and data.find(b'"', at + 1) < 0:
                data += next(chunks, (b"",))[0]
                cell = _QUOTED_CELL.match(data, at)
            if not cell:
                return False
            inside, line = cell[0][1:-1], before + data.count(b"\n", 0, at) + 1 if doubtful is None else 0
            if line == 1 or not inside or b'"' in inside or _breaks_the_table(data, cell.start(), cell.end()):
                return True
            doubtful, at = doubtful or (line, cell[0]), cell.end()
    if doubtful:
        raise DataError(
            f"{text.file.name}, line {doubtful[0]}: the quotes of {brief(doubtful[1].decode(errors='replace'))} may "
            "enclose the cell or belong to its text; set `quotes: true` or `quotes: false`"
        )
    return False


def _breaks_the_table(data: bytes, start: int, stop: int) -> bool:
    """Whether the lines of a quoted cell would not be rows if its quotes were text."""
    if data.find(b"\t", start, stop) < 0 and data.find(b"\n", start, stop) < 0:
        return False
    end = data.find(b"\n", stop)
    lines = data[data.rfind(b"\n", 0, start) + 1 : end if end >= 0 else None].split(b"\n")
    return len(lines) == 1 or len({line.count(b"\t") for line in lines}) > 1 or b"\t" not in lines[0]
