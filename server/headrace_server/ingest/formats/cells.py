"""Cuts a table's lines into cells."""

import csv
import importlib.util
import io
import re
from collections.abc import Sequence
from typing import Any

from headrace_server.ingest.files import SIZES

_DATA = re.compile(r"\[?[-+]?[\d.,]+\]?|\[.*\]")


def _private_parser() -> Any:
    """`csv.field_size_limit` holds for the whole process. A second instance of csv's C module has its own."""
    spec = importlib.util.find_spec("_csv")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2 * SIZES.max_line_bytes)
    return module


_parser = _private_parser()
CsvError: type[Exception] = _parser.Error


def reader_of(text: str, delimiter: str, quotes: bool, spaced: bool = False) -> Any:
    # Python's reader, as Arrow's drops misplaced quotes without a word.
    quoting = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    lines = io.StringIO(text, "\n")
    return _parser.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)


def without_lines(text: str, count: int) -> str:
    return "".join(text.split("\n", count)[count:]) if count > 0 else text


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def looks_like_data(cell: str) -> bool:
    return bool(_DATA.fullmatch(cell.strip()))


def folded(name: str) -> str:
    return name.strip().casefold()
