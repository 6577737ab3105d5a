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
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]+,(\d\d?|\d{4,})\s*")
_QUOTED_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*"(?=[\t\r\n]|\Z)')
_OPEN_CELL = re.compile(rb'"[^"]*(?:""[^"]*)*\Z')
_REST_OF_CELL = re.compile(rb"[^\t\n]*")
_SAY = "set `quotes: true` or `quotes: false`"
_USUAL_NAMES = {"text", "label", "labels", "input_ids", "id", "sentence", "prompt", "content", "question", "answer"}


def reader_of(text: str, delimiter: str, quotes: bool, spaced: bool = False) -> Any:
    # Python's reader, as Arrow's drops misplaced quotes without a word. Its limit is one for the whole process.
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_LINE_BYTES))
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    lines = io.StringIO(text, "\n")
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def looks_like_data(cell: str) -> bool:
    return bool(_DATA.fullmatch(cell.strip()))


def folded(name: str) -> str:
    return name.strip().casefold()


class _Guess(NamedTuple):
    has_fields: bool
    agreement: float  # the share of rows that are as wide as the header, if that has several cells
    dialect: Dialect
    doubt: str = ""  # why the header cannot be relied on


def dialect_of(text: TextFile, recipe: Recipe) -> Dialect:
    reading, file = recipe.reading, text.file
    head = next((chunk for chunk in text.chunks() if chunk.data.strip()), Chunk(b"", 0))
    tabbed = re.search(r"\.t(sv|ab)(\.\w+)?$", f".{reading.format}" if reading.format else file.name.lower())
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
    if reading.quotes is None and dialect.delimiter == "\t" and not _tabs_have_quotes(text, dialect.header_lines):
        best = _guess(head, "\t", recipe, quotes=False)
    if best.doubt:
        raise DataError(f"{file.name}, line {best.dialect.header_lines}: {best.doubt}")
    return best.dialect


def _guess(head: Chunk, delimiter: str, recipe: Recipe, quotes: bool = True, spaced: bool = False) -> _Guess:
    quotes = quotes and recipe.reading.quotes is not False
    reader = reader_of(head.data.decode(errors="replace"), delimiter, quotes, spaced)
    records = list(itertools.islice(_records(reader), SAMPLE_ROWS))
    if not records:
        return _Guess(False, 0, Dialect(delimiter, quotes, recipe.reading.column_names or [], 0))
    doubt = ""
    if names := recipe.reading.column_names:
        found, line, body = True, 0, records
        number = next((at for at, (_, cells) in enumerate(records[:MOST_TITLE_ROWS]) if len(cells) >= len(names)), 0)
        first, stated = [folded(cell) for cell in records[number][1] if cell.strip()], list(map(folded, names))
        if sorted(first) == sorted(stated):
            line, body = head.before + records[number][0], records[number:]
            doubt = "the header has `column_names` in another order; remove that setting" * (first != stated)
    else:
        number, found = _header_among([cells for _, cells in records], recipe.fields)
        (line, cells), body = records[number], records[number:]
        line, names = head.before + line, [name.strip() for name in cells]
        if not spaced and _is_spaced(cells):
            return _guess(head, delimiter, recipe, quotes, spaced=True)._replace(doubt=_title_doubt(body, recipe))
        doubt = _title_doubt(body, recipe)
    agreement = sum(len(cells) == len(names) for _, cells in body) / len(records) * (len(names) > 1)
    trailing = len(names) > 1 and all(len(cells) > len(names) for _, cells in body[bool(line) :])
    unsure = _dot_is_unsure([cells for _, cells in body[bool(line) :]], delimiter)
    return _Guess(found, agreement, Dialect(delimiter, quotes, names, line, spaced, trailing, unsure), doubt)


def _dot_is_unsure(rows: list[list[str]], delimiter: str) -> bool:
    """Judged once for the file, as a short piece of it may happen to hold only numbers such as 16.875."""
    if delimiter != ";" and not any(_DECIMAL_COMMA.fullmatch(cell) for row in rows for cell in row):
        return False
    numeric = (column for column in zip(*rows) if all(re.fullmatch(r"\s*-?\d+(\.\d+)?\s*", cell) for cell in column))
    return not any(re.search(r"\.(\d\d?|\d{4,})\s*$", cell) for column in numeric for cell in column)


def _is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and [cell[:1] == " " for cell in cells] == [False] + [True] * (len(cells) - 1)


def _title_doubt(records: list[tuple[int, list[str]]], recipe: Recipe) -> str:
    """A title that is as wide as the table passes for its header, unless `columns` tells which row that is."""
    if recipe.columns or len(records) < 3:
        return ""
    (top, first), (middle, second), (bottom, _) = records[:3]
    above, below = ({folded(cell) for cell in cells if cell.strip()} for cells in (first, second))
    if above & _USUAL_NAMES or len(below) < len(second) or any(map(looks_like_data, second)):
        return ""
    signs = (
        _is_spaced(first) and not _is_spaced(second),
        middle - top > 1 and bottom - middle == 1 and not any("\n" in cell for cell in second),
        below <= _USUAL_NAMES,
        len(second) == 1 and len(" ".join(first).split()) > 1 and second[0].isidentifier() and second[0].islower(),
    )
    return (
        f"{brief(','.join(first))} may be the header, or a title above the header {brief(','.join(second))}; "
        "name the fields to serve in `columns`, or remove the title"
    ) * any(signs)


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


def _tabs_have_quotes(text: TextFile, header_line: int) -> bool:
    """Spreadsheets and pandas quote cells between tabs, and most corpora do not. All cells must agree on which."""
    seen: dict[str, str] = {}  # the first cell of each kind
    chunks = text.chunks()
    for data, before in chunks:
        at = 0
        while (at := data.find(b'"', at)) >= 0 and not {"text", "enclosed"} <= seen.keys():
            cell = None
            if not at or data[at - 1] in b"\t\n":
                while not (cell := _QUOTED_CELL.match(data, at)) and _OPEN_CELL.match(data, at):
                    if len(data) - at > MAX_LINE_BYTES or not (more := next(chunks, None)):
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
            raise DataError(
                f"{text.file.name}, {seen['enclosed']} enclose the cell, but {seen['text']} are text; {_SAY}"
            )
    if seen.keys() == {"either"}:
        raise DataError(f"{text.file.name}, {seen['either']} may enclose the cell or belong to its text; {_SAY}")
    return "enclosed" in seen


def _breaks_the_table(data: bytes, start: int, stop: int) -> bool:
    """Whether the lines of a quoted cell would not be rows if its quotes were text."""
    if data.find(b"\t", start, stop) < 0 and data.find(b"\n", start, stop) < 0:
        return False
    end = data.find(b"\n", stop)
    lines = data[data.rfind(b"\n", 0, start) + 1 : end if end >= 0 else None].split(b"\n")
    return len(lines) == 1 or len({line.count(b"\t") for line in lines}) > 1 or b"\t" not in lines[0]
