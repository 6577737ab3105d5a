"""Finds how a table is written: its delimiter, its header, and whether quotes enclose cells or are text."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from headrace.errors import DataError
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.formats.base import Dialect
from headrace_server.ingest.formats.cells import CsvError, folded, is_blank, looks_like_data, reader_of, without_lines
from headrace_server.ingest.formats.headers import MOST_TITLE_ROWS, Header, Row, header_among, header_with, is_spaced
from headrace_server.ingest.formats.streams import NOT_UTF8, TextFile
from headrace_server.ingest.raw_batch import brief
from headrace_server.ingest.recipe import Recipe

DELIMITERS = ",\t;|"
SAMPLE_ROWS = 200

_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]+,(\d\d?|\d{4,})\s*")
_QUOTED_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*"(?=[\t\r\n]|\Z)')
_OPEN_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*\Z')
_REST_OF_CELL = re.compile(rb"[^\t\n]*")
_SET_QUOTES = "set `quotes: true` or `quotes: false`"


class _Guess(NamedTuple):
    has_fields: bool
    agreement: float  # the share of rows that are as wide as the header, if that has several cells
    dialect: Dialect
    ambiguity: str = ""  # why the header cannot be relied on


def dialect_of(text: TextFile, recipe: Recipe) -> Dialect:
    reading, file = recipe.reading, text.file
    head = _head(text, reading.header)
    tabbed = re.search(r"\.t(sv|ab)(\.\w+)?$", f".{reading.format}" if reading.format else file.name.lower())
    delimiters = list(reading.delimiter or dict.fromkeys("\t" * bool(tabbed) + DELIMITERS))
    guesses = [_guess(head, delimiter, recipe, delimiter == delimiters[0]) for delimiter in delimiters]
    best = max(guesses, key=lambda guess: (guess.has_fields, guess.agreement))
    dialect = best.dialect
    if not reading.column_names and not (best.has_fields and recipe.fields):
        where = f"{file.name}, line {dialect.header_lines}"
        if any("\ufffd" in name for name in dialect.names):
            raise DataError(f"{where}: the header {NOT_UTF8}")
        data = [name for name in dialect.names if looks_like_data(name)]
        if data and not reading.header and (recipe.fields is None or len(data) == len(dialect.names)):
            raise DataError(
                f"{where}: the header holds {brief(data[0])}, which looks like data; if the file has no header, "
                "name its fields in `column_names`, and otherwise name those to serve in `columns`, "
                "or the header's line in `header`"
            )
    if reading.quotes is None and dialect.delimiter == "\t" and not _tabs_have_quotes(text, dialect.header_lines):
        best = _guess(head, "\t", recipe, delimiters[0] == "\t", quotes=False)
    if best.ambiguity:
        raise DataError(f"{file.name}, {best.ambiguity}")
    return best.dialect


class _Head(NamedTuple):
    text: str
    before: int  # lines


def _head(text: TextFile, header: int | None) -> _Head:
    """The file's first rows, from the header on if the job gives its line."""
    has_rows, chunks = False, text.chunks()
    for data, before in chunks:
        has_rows |= bool(data.strip())
        skipped = max((header or 1) - 1 - before, 0)
        if (rest := without_lines(data.decode(errors="replace"), skipped)).strip():
            if header and (before >= header or not rest.partition("\n")[0].strip(DELIMITERS + " \r")):
                break
            if rest.count("\n") < SAMPLE_ROWS:  # a last line with no end comes alone
                rest += next(chunks, (b"", 0))[0].decode(errors="replace")
            return _Head(rest, before + skipped)
    if has_rows:
        raise DataError(f"{text.file.name} has nothing on line {header}; correct `header`, which counts lines from 1")
    return _Head("", 0)


def _guess(
    head: _Head, delimiter: str, recipe: Recipe, is_named: bool, quotes: bool = True, spaced: bool = False
) -> _Guess:
    reading = recipe.reading
    quotes = quotes and reading.quotes is not False
    rows = list(itertools.islice(_rows(head, delimiter, quotes, spaced), SAMPLE_ROWS))
    if not rows:
        return _Guess(False, 0, Dialect(delimiter, quotes, reading.column_names or [], 0))
    if names := reading.column_names:
        found, (number, ambiguity) = True, _header_with_names(names, rows, reading.header)
    else:
        named = header_with(recipe.fields, rows[:1] if reading.header else rows) if recipe.fields else None
        header = named or (Header(0) if reading.header else header_among(rows, is_named))
        found, number = bool(named) or not recipe.fields, header.number
        names = [name.strip() for name in rows[number].cells]
        ambiguity = _ambiguity(rows, header, delimiter, recipe) if found else ""
        if not spaced and is_spaced(rows[number].cells):
            return _guess(head, delimiter, recipe, is_named, quotes, spaced=True)._replace(ambiguity=ambiguity)
    _, line, typed = Row(0, 0, []) if number is None else rows[number]
    body = [row.cells for row in rows if row.line > line]
    agreement = sum(len(cells) == len(names) for cells in [typed, *body]) / len(rows) * (len(names) > 1)
    trailing = len(names) > 1 and all(len(cells) > len(names) for cells in body)
    unsure = _dot_is_unsure(body, delimiter)
    return _Guess(found, agreement, Dialect(delimiter, quotes, names, line, spaced, trailing, unsure, typed), ambiguity)


def _header_with_names(names: list[str], rows: list[Row], stated: int | None) -> tuple[int | None, str]:
    """A file with `column_names` has a header only if the job says so, or its first whole row repeats them."""
    if stated is not None:
        return 0 if stated else None, ""
    number = next((at for at, row in enumerate(rows[:MOST_TITLE_ROWS]) if len(row.cells) >= len(names)), 0)
    first, wanted = list(map(folded, rows[number].filled)), list(map(folded, names))
    if sorted(first) != sorted(wanted):
        full = next((row for row in rows[:MOST_TITLE_ROWS] if len(row.filled) > 1), None)
        if full and list(map(folded, full.filled)) == wanted:
            remedy = f"set `header: {full.line}`, or `header: 0` if all rows are data"
            return None, f"line {full.line}: this may be the header, below a title; {remedy}"
        return None, ""
    ambiguity = f"line {rows[number].line}: the header has `column_names` in another order; remove that setting"
    return number, ambiguity * (first != wanted)


def _ambiguity(rows: list[Row], header: Header, delimiter: str, recipe: Recipe) -> str:
    if header.alternative is None:
        return ""
    upper, lower = (rows[number] for number in sorted((header.number, header.alternative)))
    return (
        f"line {upper.line}: {brief(delimiter.join(upper.cells))} may be the header, or a title above the header "
        f"{brief(delimiter.join(lower.cells))}; set `header: {upper.line}` or `header: {lower.line}`"
    ) + ", or name the fields to serve in `columns`" * (not recipe.columns)


def _dot_is_unsure(rows: list[list[str]], delimiter: str) -> bool:
    """Judged once for the file, as a short piece of it may happen to hold only numbers such as 16.875."""
    if delimiter != ";" and not any(_DECIMAL_COMMA.fullmatch(cell) for row in rows for cell in row):
        return False
    numeric = (column for column in zip(*rows) if all(re.fullmatch(r"\s*-?\d+(\.\d+)?\s*", cell) for cell in column))
    return not any(re.search(r"\.(\d\d?|\d{4,})\s*$", cell) for column in numeric for cell in column)


def _rows(head: _Head, delimiter: str, quotes: bool, spaced: bool) -> Iterator[Row]:
    reader, lines = reader_of(head.text, delimiter, quotes, spaced), None
    while True:
        first = reader.line_num + 1
        try:
            cells, last = next(reader), reader.line_num
        except StopIteration:
            return
        except CsvError:  # it may be the header all the same, and must not leave that place to a row of data
            lines = lines or head.text.split("\n")
            cells, last = lines[first - 1].split(delimiter), first
        if not is_blank(cells):
            yield Row(head.before + first, head.before + last, cells)


def _tabs_have_quotes(text: TextFile, header_line: int) -> bool:
    """Spreadsheets and pandas quote cells between tabs, and most corpora do not. All cells must agree on which."""
    seen: dict[str, str] = {}  # the first cell of each kind
    name, chunks = text.file.name, text.chunks()
    for data, before in chunks:
        at = 0
        while (at := data.find(b'"', at)) >= 0 and not {"text", "enclosed"} <= seen.keys():
            cell = None
            if not at or data[at - 1] in b"\t\n":
                while not (cell := _QUOTED_CELL.match(data, at)) and _OPEN_CELL.match(data, at):
                    if len(data) - at > SIZES.max_line_bytes or not (more := next(chunks, None)):
                        break
                    data += more.data
            if not cell:  # a writer that quotes would not have written this
                kind, cell = "text", _REST_OF_CELL.match(data, at)
            elif "enclosed" in seen or b'"' in cell[0][1:-1] or _breaks_the_table(data, at, cell.end()):
                kind = "enclosed"
            else:
                is_name = not seen and before + data.count(b"\n", 0, at) + 1 == header_line
                kind = "enclosed" if is_name else "either"
            assert cell
            if kind not in seen:
                line = before + data.count(b"\n", 0, at) + 1
                seen[kind] = f"line {line}: the quotes of {brief(cell[0].decode(errors='replace'))}"
            at = cell.end()
        if {"text", "enclosed"} <= seen.keys():
            raise DataError(f"{name}, {seen['enclosed']} enclose the cell, but {seen['text']} are text; {_SET_QUOTES}")
    if seen.keys() == {"either"}:
        raise DataError(f"{name}, {seen['either']} may enclose the cell or belong to its text; {_SET_QUOTES}")
    return "enclosed" in seen


def _breaks_the_table(data: bytes, start: int, stop: int) -> bool:
    """Whether the lines of a quoted cell would not be rows if its quotes were text."""
    if data.find(b"\t", start, stop) < 0 and data.find(b"\n", start, stop) < 0:
        return False
    end = data.find(b"\n", stop)
    lines = data[data.rfind(b"\n", 0, start) + 1 : end if end >= 0 else None].split(b"\n")
    return len(lines) == 1 or len({line.count(b"\t") for line in lines}) > 1 or b"\t" not in lines[0]
