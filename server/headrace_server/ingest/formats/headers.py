"""Tells which of a table's first rows is its header, or which two rows both could be."""

import re
from collections import Counter
from typing import NamedTuple

from headrace_server.ingest.formats.cells import folded, looks_like_data

MOST_TITLE_ROWS = 30
# Further down, a row that reads like a header is more likely data.
NEAR_ROWS = 5

_USUAL_NAMES = {"text", "label", "labels", "input_ids", "id", "sentence", "prompt", "content", "question", "answer"}
_WORD = re.compile(r"[^\W\d][\w.-]*(?<!\.)")
_NAME = re.compile(r"([\w#%(][^\s!?,]*( [^\s!?,]+){0,3} ?)?")


class Row(NamedTuple):
    line: int
    last_line: int
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def is_comment(self) -> bool:
        return self.filled[0].startswith(("# ", "sep="))

    @property
    def has_usual_names(self) -> bool:
        return any(folded(cell) in _USUAL_NAMES for cell in self.cells)


class Header(NamedTuple):
    number: int  # among the rows
    alternative: int | None = None  # another row that may as well be the header


def header_with(wanted: list[str], rows: list[Row]) -> Header | None:
    """The first row that holds the job's fields."""
    names = set(map(folded, wanted))
    for number, row in enumerate(rows[: MOST_TITLE_ROWS + 1]):
        if names <= set(map(folded, row.cells)):
            if len(row.cells) > 1:
                return Header(number)
            # In one column, titles and data have the header's shape.
            if row.filled != wanted and number + 1 < len(rows) and rows[number + 1].filled == wanted:
                return Header(number, number + 1)
            is_among_data = number > 2 and not _has_gap_below(rows, number - 1) and not rows[0].is_comment
            return Header(number, 0 if is_among_data else None)
    return None


def header_among(rows: list[Row], is_named_delimiter: bool) -> Header:
    """For a job that names no fields. `is_named_delimiter`: the job or the file's ending names the delimiter."""
    width = max(Counter(len(row.cells) for row in rows).items(), key=lambda item: item[::-1])[0]
    usual = sorted(len(row.filled) for row in rows)[len(rows) // 2]

    def names_all(cells: list[str]) -> bool:
        index = next(at for at, cell in enumerate(cells) if cell.strip())  # pandas leaves these columns unnamed
        return len(cells) >= width - 1 and index + sum(bool(cell.strip()) for cell in cells) >= usual

    number = next((at for at, row in enumerate(rows[: MOST_TITLE_ROWS + 1]) if names_all(row.cells)), 0)
    below = rows[number + 1 :]
    if len(rows[number].cells) == 1 and below and len(below[0].cells) == width > 1 and _looks_like_header(below):
        number += 1  # most rows have empty cells, so the title seemed to name enough
    if number and not _looks_like_header(rows[number:]):
        for above in range(number):
            if _is_no_title(rows, above, number, is_named_delimiter):
                is_sure = rows[above].has_usual_names and not rows[number].has_usual_names
                return Header(above) if is_sure and len(rows[above].cells) in (1, width) else Header(number, above)
    elif number and rows[number - 1].has_usual_names and not _has_gap_below(rows, number - 1):
        return Header(number, number - 1)
    alternative = _header_below(rows[number:])
    return Header(number, number + alternative if alternative else None)


def is_spaced(cells: list[str]) -> bool:
    return len(cells) > 1 and [cell[:1] == " " for cell in cells] == [False] + [True] * (len(cells) - 1)


def _has_gap_below(rows: list[Row], number: int) -> bool:
    """Whether an empty row follows this one, as it does a title, and not every row."""
    gaps = [below.line > above.last_line + 1 for above, below in zip(rows[number : number + 2], rows[number + 1 :])]
    return gaps in ([True], [True, False])


def _looks_like_header(rows: list[Row]) -> bool:
    """Whether the first row has mostly usual names, a word above numbers, or no name above an index."""
    first, *others = rows
    if any(map(looks_like_data, first.cells)):
        return False
    if others and not first.cells[0] and all(row.cells[0] for row in others):
        return True
    columns = zip(first.cells, *(row.cells for row in others if len(row.cells) >= len(first.cells)))
    return 2 * sum(folded(cell) in _USUAL_NAMES for cell in first.filled) >= len(first.filled) or any(
        _WORD.match(name.strip()) and cells and 2 * sum(map(looks_like_data, cells)) > len(cells)
        for name, *cells in columns
    )


def _is_no_title(rows: list[Row], above: int, number: int, is_named_delimiter: bool) -> bool:
    """Whether a row with too few names may be the header still: of one column, or beside unnamed ones."""
    row, cells = rows[above], rows[number].cells
    if row.has_usual_names:
        return True
    if _has_gap_below(rows, number - 1) or row.is_comment:
        return False
    if not all(_NAME.fullmatch(cell) for cell in cells):
        return True
    is_title_case = (is_named_delimiter or len(row.cells) > 1) and len(row.filled) == 1 and not row.filled[0].islower()
    return not is_title_case and all(_WORD.fullmatch(cell) for cell in row.filled)


def _header_below(rows: list[Row]) -> int | None:
    """A title that is as wide as the table passes for its header. This is the row that would then be the true one."""
    first = rows[0]
    # A title such as `Text` is a whole row of one column.
    if first.has_usual_names and (len(first.cells) > 1 or first.filled[0].islower()):
        return None
    after_comments = next((at for at, row in enumerate(rows) if not row.is_comment), 0)
    for number, row in enumerate(rows[:-1][: after_comments + NEAR_ROWS]):
        if row.cells == first.cells or len(row.filled) < len(row.cells) or any(map(looks_like_data, row.cells)):
            continue
        if number == after_comments or all(folded(cell) in _USUAL_NAMES for cell in row.cells):
            return number
        if number == 1 and not first.is_comment and not first.has_usual_names and _may_be_title(rows):
            return number
    return None


def _may_be_title(rows: list[Row]) -> bool:
    first, second = rows[:2]
    return (
        (is_spaced(first.cells) and not is_spaced(second.cells))
        or (_has_gap_below(rows, 0) and second.line == second.last_line)
        or (len(first.filled) < len(first.cells) and _looks_like_header(rows[1:]))
        or (len(first.filled) == 1 and not first.cells[-1].strip() and all(map(_NAME.fullmatch, second.cells)))
        or (len(second.cells) == 1 and _stands_out(rows))
    )


def _stands_out(rows: list[Row]) -> bool:
    """Whether the second row of one column reads like a name, unlike the first row or unlike the rest."""
    first, second, *rest = (" ".join(row.filled) for row in rows)
    if style := _style(second):
        return style != _style(first) or 2 * sum(_style(text) == style for text in rest) <= len(rest)
    is_unlike_rest = _looks_like_header(rows[1:]) or (second.istitle() and not any(map(str.istitle, rest)))
    return is_unlike_rest and not first.islower() and bool(_NAME.fullmatch(second))


def _style(text: str) -> tuple[bool, bool] | None:
    return (text.islower(), text.isupper()) if _WORD.fullmatch(text) else None
