"""Fills a job's templates with the values of rows."""

import datetime
import decimal
from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.job.templates import fields_in, parse_template
from headrace_server.ingest.conversion import arrays, objects
from headrace_server.ingest.raw_batch import ColumnError, RawBatch, RowError, Values, brief, listed
from headrace_server.ingest.recipe import TemplateRecipe, stored_field
from headrace_server.ingest.tokenizing.encoder import accepted_remark, with_accept_hint
from headrace_server.ingest.tokenizing.messages import parse_json

# The turns whose fields must not all be blank. The literal text around them would hide that from the later checks.
_SUBJECTS = {"user": "user's turn", "assistant": "answer", "completion": "completion"}
ESCAPED_LINES = "has a backslash and an n in its template; for a new line, YAML needs the template in double quotes"


def filled(rows: RawBatch, recipe: TemplateRecipe, accept: list[str]) -> tuple[dict[str, list[str]], Counter[str]]:
    """Each turn's text in each row, and the warnings."""
    values = {name: _texts(rows, name, name in recipe.optional) for name in recipe.fields}
    blank = {name: np.array([not text.strip() for text in texts]) for name, texts in values.items()}
    made, accepted = {}, set[int]()
    for turn, parts in recipe.turns.items():
        pieces = []
        for literals, names in map(parse_template, parts):
            columns = [[literals[0]] * len(rows)]
            for name, literal in zip(names, literals[1:]):
                columns += [values[name], [literal] * len(rows)]
            pieces.append(own := list(map("".join, zip(*columns))))
            if names and set(names) <= set(recipe.omitted):
                for at in np.flatnonzero(np.all([blank[name] for name in names], axis=0)).tolist():
                    own[at] = ""
        made[turn] = texts = list(map("".join, zip(*pieces)))
        if turn in _SUBJECTS and not set(names := fields_in(parts)) <= set(recipe.omitted):
            empty = np.flatnonzero(np.all([blank[name] for name in names], axis=0)).tolist()
            if (empty := [at for at in empty if texts[at].strip()]) and "empty_turns" not in accept:
                reason = f"has nothing in {listed(names)} for its {_SUBJECTS[turn]}; fill it in, or remove the row"
                raise RowError(empty, with_accept_hint("empty_turns", reason))
            accepted.update(empty)
    whole = "".join(part for parts in recipe.turns.values() for part in parts)
    is_escaped = "\\n" in whole and "\n" not in whole
    return made, Counter({accepted_remark("empty_turns"): len(accepted), ESCAPED_LINES: len(rows) * is_escaped})


def _texts(rows: RawBatch, name: str, is_optional: bool) -> list[str]:
    stored = name if name in rows.fields else stored_field(name)
    if (found := rows.get(stored)) is None and not is_optional:  # readers check their files, so a transform dropped it
        raise ColumnError(f"needs {stored!r}, and the transform gave only {listed(rows.fields)}; correct the template")
    values: list[Any] = [None] * len(rows) if found is None else _python_values(found)
    if path := name.removeprefix(stored).split(".")[1:]:
        values = [_reach(parse_json(value) if rows.are_cells else value, path) for value in values]
    if set(map(type, values)) == {str}:
        return values
    texts = ["" if is_optional and _is_null(value) else _spelt(value) for value in values]
    if wrong := [at for at, text in enumerate(texts) if text is None]:
        raise RowError(wrong, _why_no_text(name, values[wrong[0]]))
    return [text or "" for text in texts]


def _python_values(values: Values) -> list[Any]:
    if isinstance(values, list):
        return values
    if pa.types.is_floating(values.type):  # as a float64, the float32 0.1 would be spelt 0.10000000149011612
        narrow = np.dtype(f"f{values.type.byte_width}").type
        return [None if value is None else float(str(narrow(value))) for value in values.to_pylist()]
    if pa.types.is_binary(values.type) or pa.types.is_large_binary(values.type):
        arrays.check_utf8(values)
        values = arrays.as_text(values)
    return objects.python_values(values)


def _reach(value: Any, path: list[str]) -> Any:
    """None where there is no such value."""
    for key in path:
        if isinstance(value, list):
            value = value[int(key)] if key.isdecimal() and len(key) < 10 and int(key) < len(value) else None
        else:
            value = value.get(key) if isinstance(value, dict) else None
    return value


def _is_null(value: Any) -> bool:
    """pandas writes NaN for an empty cell."""
    return value is None or (isinstance(value, float) and value != value)


def _spelt(value: Any) -> str | None:
    """None for a value that has no one spelling."""
    has_one = type(value) in (str, int, float, decimal.Decimal, datetime.date)
    return str(value) if has_one and not _is_null(value) else None


def _why_no_text(name: str, value: Any) -> str:
    if _is_null(value):
        return f"has no value for {{{name}}}; fill it in, or give the column `optional: [{name}]`"
    remedy = "store it as text"
    if isinstance(value, list | dict):
        inner = "0" if isinstance(value, list) else next(iter(value), "field")
        remedy = f"name a value within it, as in {{{name}.{inner}}}"
    return f"holds {brief(value)} for {{{name}}}, which has no one spelling as text; {remedy}"
