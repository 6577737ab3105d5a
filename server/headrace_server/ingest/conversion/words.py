"""Reads text that is split into words, and puts each word's label on its first token."""

import ast
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace._wire.protocol import IGNORED_LABEL
from headrace_server.core.arrays import Array, offsets_of
from headrace_server.core.columns import Column, ColumnType
from headrace_server.ingest.conversion import arrays, cells, objects
from headrace_server.ingest.raw_batch import ColumnError, RowError, Values, brief, listed
from headrace_server.ingest.recipe import ColumnRecipe
from headrace_server.ingest.tokenizing.messages import parse_json

_QUOTED = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*\"""")
_QUOTED_LIST = re.compile(rf"\[\s*(?:(?:{_QUOTED.pattern})[\s,]*)*\]")
_NUMBER_LIST = re.compile(r"\[\s*(?:-?\d[\d.eE+-]*(?:[\s,]+|(?=\])))+\]")
# A list that was cut short, as NumPy does past 1,000 values. Words such as `[ ' a` do not start so.
_OPENS_A_LIST = re.compile(rf"\[(?:{_QUOTED.pattern})[\s,]")
# Not other white space: a word may hold a no-break space.
_WORD = re.compile(r"[^ \t\r\n]+")


def words_of(values: Values) -> list[list[str]]:
    rows = _lists(values)
    for at, row in enumerate(rows):
        if not set(map(type, row)) <= {str} and set(map(type, row)) <= {str, int}:
            rows[at] = list(map(str, row))
    if wrong := [at for at, row in enumerate(rows) if not set(map(type, row)) <= {str}]:
        word = next(word for word in rows[wrong[0]] if type(word) not in (str, int))
        raise RowError(wrong, arrays.NULL_IN_LIST if word is None else f"holds {brief(word)} as a word; give text")
    return rows


def word_labels(values: Values, recipe: ColumnRecipe) -> Column:
    """A number for each word."""
    array = None if isinstance(values, list) else arrays.unwrapped(values)
    if array is None or not arrays.is_list(array.type):
        array, _ = objects.to_arrow(_lists(values), as_text=True)
    if array is None or pa.types.is_nested(array.type.value_type):
        raise ColumnError("holds no plain label for each word; name another field")
    column = arrays.to_column(cells.in_lists(array, lambda flat: _numbers(flat, recipe.classes)), None)
    return arrays.as_dtype(column, "int64") if column.type.dtype == "bool" else column


def on_first_tokens(labels: Column, word_counts: Array, firsts: Column) -> Column:
    """`firsts` has the word's number at each word's first token, and -1 at every other token."""
    assert labels.lengths is not None and firsts.lengths is not None
    if len(wrong := np.flatnonzero(labels.lengths != word_counts)):
        counts = f"{labels.lengths[wrong[0]]} labels for {word_counts[wrong[0]]} words"
        raise RowError(wrong, f"has {counts}; give each word one, or remove the row")
    values, is_first = np.full(len(firsts.values), IGNORED_LABEL, labels.type.dtype), firsts.values >= 0
    words = firsts.values + np.repeat(offsets_of(word_counts)[:-1], firsts.lengths)
    values[is_first] = labels.values[words[is_first]]
    return Column(ColumnType("list", labels.type.dtype), values, firsts.lengths)


def _numbers(labels: pa.Array, classes: Mapping[str, int] | None) -> pa.Array:
    """Numbers beside `classes` are taken to be theirs already, as `datasets` stores a ClassLabel."""
    if not len(labels):
        return pa.array([], pa.int64())
    arrays.refuse(labels.is_null(), arrays.NULL_IN_LIST)
    is_text = arrays.is_text(labels.type)
    spells_numbers = is_text and pc.match_substring_regex(labels, r"^-?\d[\d.]*$").true_count * 2 > len(labels)
    if classes and (
        (is_text and not spells_numbers) or any(re.fullmatch(r"-?\d+|true|false", name) for name in classes)
    ):
        return cells.class_numbers(labels, classes, are_cells=False)
    if is_text and not spells_numbers:
        raise ColumnError(f"holds names, such as {brief(labels[0].as_py())}; list them in `classes`")
    numbers = cells.parsed(labels, ".") if is_text else labels
    if numbers is None or not arrays.can_serve(numbers.type):
        raise ColumnError(f"holds {labels.type}, and labels are names or numbers; name another field")
    if not classes:
        return numbers
    found = arrays.to_numpy(numbers)
    if len(wrong := np.flatnonzero(~np.isin(found, [*classes.values(), IGNORED_LABEL]))):
        raise RowError(wrong, f"holds {found[wrong[0]]}, which is the number of none of {listed(classes)}; add it")
    return pa.array(found.astype(np.int64))


def _lists(values: Values) -> list[list[Any]]:
    rows: list[Any] = [_split(row) if isinstance(row, str) else row for row in objects.python_values(values)]
    if wrong := [at for at, row in enumerate(rows) if not isinstance(row, list)]:
        first = rows[wrong[0]]
        raise RowError(
            wrong, arrays.NULL if first is None else f"holds {brief(first)}, which is no whole list; correct it"
        )
    return rows


def _split(text: str) -> list[Any] | str:
    """A list as JSON, Python or NumPy writes it, or else words with spaces between them. A damaged list stays text."""
    text = text.strip(" \t\r\n")
    if text.startswith("[") and isinstance(parsed := parse_json(text), list):
        return parsed
    if _NUMBER_LIST.fullmatch(text):
        return list(map(parse_json, _WORD.findall(text[1:-1].replace(",", " "))))
    if not _QUOTED_LIST.fullmatch(text):
        return text if _OPENS_A_LIST.match(text) else _WORD.findall(text)
    try:
        return [_unquoted(word) for word in _QUOTED.findall(text)]
    except (ValueError, SyntaxError):
        return text


def _unquoted(word: str) -> str:
    return str(ast.literal_eval(word)) if "\\" in word else word[1:-1]
