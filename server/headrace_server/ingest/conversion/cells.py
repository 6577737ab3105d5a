"""Reads what strings spell: numbers, lists of them, and classes."""

import contextlib
import re
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pydantic_core import from_json

from headrace_server.core.arrays import offsets_of
from headrace_server.ingest.conversion import arrays, objects
from headrace_server.ingest.conversion.arrays import refuse
from headrace_server.ingest.raw_batch import ColumnError, RowError, brief, listed

_INTEGER = r"^-?\d{1,19}$"
_NUMBER = r"^-?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_BOOLEAN = r"^(?i:true|false)$"
_LIST = r"^\[[-+\d\s.,eE\[\]]*\]$"
# Numbers as people dress them up. Taking these for text would drop a column from the tensors without a word.
_DIGITS = r"(\d+(,\d\d)*([,.'\x{a0}\x{202f} ]\d{3})*([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?"
_ANY_NUMBER = rf"^[-+(\x{{2212}}]?[$€£]?\s?{_DIGITS}\s?[-%)$€£]?$"
# Codes, whose spelling matters.
_CODE = r"^(0\d+|\d{20,})$"
_DOT_OR_THOUSANDS = r"^-?[1-9]\d{0,2}\.\d{3}$"
_FRACTION = r"^\s*[-+\x{2212}]?(\d*[.,]\d*|[\d.,]+[eE][-+]?\d+)\s*$"
_TIGHT_COMMA = r"(\d),(\d)"
# In place of a decimal mark: a dot, as far as the numbers themselves show that.
UNSURE = "?"
_GAP = re.compile(r"(?<=[\d.\]])\s+(?=[-\d\[])")


def guessed(cells: pa.Array, decimal: str) -> tuple[pa.Array | None, int]:
    """What all of the cells spell, or else the cells. Also by how many those that spell numbers outnumber the rest."""
    trimmed = pc.utf8_trim_whitespace(cells).fill_null("")
    filled = _count(pc.not_equal(trimmed, ""))
    spelt = _count(pc.match_substring_regex(trimmed, f"{_ANY_NUMBER}|{_BOOLEAN}|{_LIST}"))
    if spelt and _count(pc.match_substring_regex(trimmed, _CODE)):
        return cells, -filled
    with contextlib.suppress(RowError):
        if 2 * spelt > filled:
            return parsed(cells, decimal), filled
    return cells, 2 * spelt - filled


def has_fractions(cells: pa.Array) -> bool:
    return _count(pc.match_substring_regex(cells, _FRACTION)) > 0


def parsed(cells: pa.Array, decimal: str, allow_codes: bool = True) -> pa.Array | None:
    """Lists, booleans or numbers, whichever most of the cells spell. The other cells are faults."""
    trimmed = pc.utf8_trim_whitespace(cells).fill_null("")
    half = _count(pc.not_equal(trimmed, "")) / 2
    if _count(pc.match_substring_regex(trimmed, _LIST)) > half:
        return _lists(_with_dots(trimmed) if decimal == "," else trimmed)
    if _count(booleans := pc.match_substring_regex(trimmed, _BOOLEAN)) > half:
        refuse(pc.invert(booleans), lambda at: _reason(trimmed[at].as_py(), "true or false"))
        return pc.equal(pc.utf8_lower(trimmed), "true")
    if not allow_codes:
        codes = pc.match_substring_regex(trimmed, _CODE)
        refuse(codes, lambda at: f"holds {brief(trimmed[at].as_py())}, a number or a code; give the column a `dtype`")
    return _numbers(trimmed, decimal)


def _count(flags: pa.Array) -> int:
    return int(flags.true_count)


def _numbers(cells: pa.Array, decimal: str) -> pa.Array:
    plain = pc.replace_substring_regex(pc.replace_substring(cells, "\u2212", "-"), r"^\+", "")
    if decimal == ",":  # a dot then separates thousands, or is a mistake
        plain = pc.replace_substring(pc.replace_substring(plain, ".", " "), ",", ".")
    is_number = pc.match_substring_regex(plain, _NUMBER)
    refuse(pc.invert(is_number), lambda at: _reason(cells[at].as_py(), "a number", decimal))
    if _count(pc.match_substring_regex(plain, r"^-?\d+$")) < len(plain):
        either = pc.match_substring_regex(plain, _DOT_OR_THOUSANDS) if decimal == UNSURE else None
        if either is not None and _count(either) == _count(pc.match_substring(plain, ".")) > 0:
            raise ColumnError(
                f"holds {brief(cells.filter(either)[0].as_py())}, whose dot may be a decimal point or separate "
                'thousands; set `decimal: "."` if it is the first, and otherwise remove it'
            )
        floats = plain.cast(pa.float64())
        inexact = pc.or_(pc.is_inf(floats), pc.match_substring_regex(plain, r"^-?\d{16,}$"))
        refuse(inexact, lambda at: f"holds {brief(cells[at].as_py())}, too large to be exact; give it `dtype: string`")
        return floats
    try:
        return plain.cast(pa.int64())
    except pa.ArrowInvalid:
        found = plain.to_pylist()
        wrong = [
            at for at, cell in enumerate(found) if not re.match(_INTEGER, cell) or not -(2**63) <= int(cell) < 2**63
        ]
        raise RowError(wrong, f"holds {brief(found[wrong[0]])}, which is no int64; give it `dtype: string`") from None


def _reason(cell: str, expected: str, decimal: str = ".") -> str:
    if not cell:
        return "is empty; fill it in, or remove the row"
    if decimal != "," and re.fullmatch(r"[-+]?\d+,\d+", cell):
        return (
            f'holds {brief(cell)}; if the comma is its decimal mark, set `decimal: ","`, '
            "and if it separates thousands, remove it"
        )
    if re.fullmatch(r"[-+]?\d{1,3}([,.'\s]\d{3})+([.,]\d+)?", cell):
        return f"holds {brief(cell)}, which is not a number as written; remove what separates its thousands"
    return f"holds {brief(cell)}, which is not {expected} as written; correct it, or give the column `dtype: string`"


def _with_dots(lists: pa.Array) -> pa.Array:
    """Where a comma is the decimal mark, one between digits is that too, unless only commas separate the numbers."""
    if not _count(tight := pc.match_substring_regex(lists, _TIGHT_COMMA)):
        return lists
    if _count(pc.match_substring_regex(lists, r"\d,?\s+[-+]?\d")):
        return pc.replace_substring_regex(lists, r"\b,\b", ".")
    if not _count(pc.match_substring_regex(lists, r"\d,\d+,-?\d")):
        raise ColumnError(
            f"holds {brief(lists.filter(tight)[0].as_py())}, whose comma may be a decimal mark or separate two "
            "numbers; write lists with spaces between numbers and with decimal points"
        )
    return lists


def _lists(cells: pa.Array) -> pa.Array | None:
    """As JSON writes them, or as NumPy prints them, which is how pandas saves arrays."""
    found: list[Any] = []
    wrong = []
    for cell in (spelt := cells.to_pylist()):
        if (value := _json(cell)) is None and not re.search(_TIGHT_COMMA, cell):  # [0,5 1,5] is not four numbers
            value = _json(re.sub(r"\.(?!\d)", ".0", _GAP.sub(",", cell)))
        if not isinstance(value, list):
            wrong.append(len(found))
        found.append(value)
    if wrong:
        raise RowError(wrong, _reason(spelt[wrong[0]], "a whole list of numbers"))
    return objects.to_arrow(found, as_text=False)[0]


def _json(text: str) -> Any:
    try:
        return from_json(text)
    except ValueError:
        return None


def class_numbers(array: pa.Array, classes: Mapping[str, int], are_cells: bool) -> pa.Array:
    """Of one class in each row, or of a list of them. Letter case and spaces count only between classes."""
    may_be_json = are_cells and arrays.is_text(array.type)
    if may_be_json and _count(pc.starts_with(array, '["').fill_null(False)) * 2 > len(array):
        lists = [_json(cell or "") for cell in array.to_pylist()]
        array = objects.to_arrow(lists, as_text=True)[0] or array
    if arrays.is_list(array.type):
        return in_lists(array, lambda names: class_numbers(names, classes, are_cells=False))
    if pa.types.is_nested(array.type):
        raise ColumnError(f"holds {array.type}, and `classes` needs names or lists of names; name another field")
    refuse(array.is_null(), arrays.NULL)
    names, known = arrays.as_text(array).cast(pa.large_string()), pa.array(list(classes), pa.large_string())
    positions = pc.index_in(names, known)
    if positions.null_count and len(pc.unique(folded(known))) == len(known):
        positions = pc.index_in(folded(names), folded(known))
    remedy = "numbers need no `classes`" if pa.types.is_integer(array.type) else "add it to `classes`"
    refuse(
        positions.is_null(),
        lambda at: f"holds {brief(names[at].as_py())}, which is not among {listed(classes)}; {remedy}",
    )
    return pa.array(list(classes.values()), pa.int64()).take(positions)


def in_lists(lists: pa.Array, read: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Reads the values of all lists at once."""
    arrays.refuse_nulls(lists)
    lengths = arrays.to_numpy(pc.list_value_length(lists))
    try:
        return pa.LargeListArray.from_arrays(offsets_of(lengths), read(lists.flatten()))
    except RowError as error:
        raise RowError(arrays.rows_of(error.rows, lengths), error.reason) from None


def folded(names: pa.Array) -> pa.Array:
    return pc.utf8_lower(pc.utf8_normalize(pc.utf8_trim_whitespace(names), "NFC"))
