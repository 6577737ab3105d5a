"""`where`: which rows meet the job's conditions, and whether any row between two extremes can.

A condition's terms are text, and mean what the field's type makes of them. The same table gives the same rows in every
format, so the cells of a CSV file are compared as the numbers, booleans or dates that they spell.
"""

import contextlib
import datetime
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace_server.core.arrays import Array
from headrace_server.ingest.conversion import arrays, cells, objects
from headrace_server.ingest.raw_batch import ColumnError, Findings, RawBatch, RowError, brief, listed
from headrace_server.ingest.recipe import Condition

_NUMBER = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?$"
_CODE = r"^(0\d+|-?\d{16,})$"  # its spelling matters, or a float would round it
_DAY = r"\d{4}-\d\d-\d\d"
_TIME = rf"^{_DAY}([T ]\d\d:\d\d(:\d\d(\.\d+)?)?(Z|[-+]\d\d(:?\d\d)?)?)?$"
_TRUTHS = {"true": ("true", "yes", "1"), "false": ("false", "no", "0")}
DAY_MICROSECONDS = 86_400 * 10**6

# The least and the greatest value that a term stands for.
RangeOf = Callable[[str], tuple[Any, Any]]


def matching(rows: RawBatch, where: Mapping[str, Condition], decimal: str) -> tuple[Array, Findings]:
    """Whether each row meets all conditions."""
    kept, filled, remarks = np.ones(len(rows), bool), [], {}
    for name, condition in where.items():
        if (values := rows.get(name)) is None and not rows.is_sparse:
            raise ColumnError(f"`where` names the field {name!r}, and the rows have only {listed(rows.fields)}")
        try:
            array, are_cells = _as_array([None] * len(rows) if values is None else values, rows.are_cells)
            array = _as_compared(array, condition, are_cells, rows.class_names.get(name), getattr(values, "type", None))
            if count := _count_near_misses(array, condition):
                remedy = "list that spelling too if you mean it"
                remarks[f"the field {name!r} differs from a value in `where` only by case or spaces; {remedy}"] = count
            present = np.flatnonzero(~arrays.to_numpy(array.is_null(nan_is_null=True)))
            met = np.full(len(rows), condition.takes_missing)
            if len(present):
                filled.append(name)
                try:
                    met[present] = _meets(array.take(present), condition, decimal if are_cells else None)
                except RowError as error:
                    raise RowError(present[error.rows], error.reason) from None
        except RowError as error:
            raise RowError(error.rows, f"the field {name!r} of `where` {error.reason}") from None
        except ColumnError as error:
            raise ColumnError(f"the field {name!r} of `where` {error}") from None
        kept &= met
    return kept, Findings(filled=filled, remarks=remarks)


def may_match(condition: Condition, extremes: pa.Array, has_nulls: bool) -> bool:
    """`extremes` are the least and the greatest value of some rows. Where in doubt, the rows must be read."""
    if extremes.null_count or any(own != own for own in extremes.to_pylist()):
        return True
    with contextlib.suppress(ColumnError, RowError):
        is_text = arrays.is_text(extremes.type)
        if is_text and (_are_times(condition.terms) or _TRUTHS.keys() & set(map(str.lower, condition.terms))):
            return True
        met = _meets(extremes, condition, None)
        (low, high), range_of = (extremes.to_pylist(), lambda term: (term, term)) if is_text else _numeric(extremes)
        # Statistics leave NaN out.
        if low == high and not met[0] and not (has_nulls or pa.types.is_floating(extremes.type)):
            return False
        ranges = list(map(range_of, condition.among or ()))
        return bool(
            (condition.least is None or high >= range_of(condition.least)[0])
            and (condition.most is None or low <= range_of(condition.most)[1])
            and (condition.among is None or any(first <= high and low <= last for first, last in ranges))
        )
    return True


def _as_array(values: Any, are_cells: bool) -> tuple[pa.Array, bool]:
    if isinstance(values, list):
        values, spelt = objects.to_arrow(values, as_text=False)
        are_cells |= spelt
    if values is None:
        raise ColumnError("holds objects; name one of their fields, as in a.b")
    array = arrays.unwrapped(values)
    if are_cells and arrays.is_text(array.type):
        array = pc.utf8_trim_whitespace(array)
        array = pc.if_else(pc.equal(array, ""), None, array)
    return array.cast(pa.float32()) if array.type == pa.float16() else array, are_cells


def _as_compared(
    array: pa.Array, condition: Condition, are_cells: bool, names: list[str] | None, stored: pa.DataType | None
) -> pa.Array:
    are_numbers = _are_numbers(tuple(condition.terms))
    has_bounds = condition.least is not None or condition.most is not None
    by_name = bool(names) and not are_numbers and pa.types.is_integer(array.type)
    if has_bounds and (by_name or (getattr(stored, "ordered", False) and arrays.is_text(array.type))):
        raise ColumnError("holds classes, and `min` and `max` would compare their names by alphabet; list the values")
    if names and by_name:
        if unknown := [term for term in condition.terms if term not in names]:
            raise ColumnError(f"has the classes {listed(names)}, and not {brief(unknown[0])}")
        return pa.array(names).take(pc.index_in(array.cast(pa.int64()), pa.array(range(len(names)))))
    if are_cells and are_numbers and arrays.is_text(array.type):
        return pc.if_else(pc.equal(pc.utf8_lower(array), "nan"), None, array)
    return array


def _count_near_misses(array: pa.Array, condition: Condition) -> int:
    terms = [*(condition.among or ()), *condition.excluded]
    if not arrays.is_text(array.type) or not (terms := [own for own in terms if own.lower() not in _TRUTHS]):
        return 0
    exact = pa.array(terms, array.type)
    return int(pc.sum(pc.and_not(pc.is_in(cells.folded(array), cells.folded(exact)), pc.is_in(array, exact))).as_py())


@functools.lru_cache(64)
def _are_numbers(terms: tuple[str, ...]) -> bool:
    return all(re.match(_NUMBER, term) for term in terms)


def _meets(array: pa.Array, condition: Condition, decimal: str | None) -> Array:
    """For values that are all present. `decimal` is given if strings are cells, and so may spell numbers."""
    bounds = [term for term in (condition.least, condition.most) if term is not None]
    if arrays.is_text(array.type):
        if _are_times(bounds or condition.terms):
            array = _parsed_times(array)
        elif numbers := [term for term in bounds if re.match(_NUMBER, term)]:
            if decimal is None:
                raise ColumnError(f"holds text, such as {brief(array[0].as_py())}, and {numbers[0]} is a number")
            try:
                array = cells.parsed(array, decimal)
            except RowError as error:  # its remedy is for a column that is served
                raise RowError(error.rows, f"{error.reason.rpartition(';')[0]}; correct it") from None
        else:
            return _text_meets(array, condition, decimal)
    if bounds and array.type == pa.bool_():
        raise ColumnError("holds true and false, which have no `min` or `max`; name the value")
    values, range_of = _numeric(array)

    def among(terms: Sequence[str]) -> Array:
        lows, highs = _ranges(tuple(terms), array.type)
        begun = lows.searchsorted(values, "right")
        return (begun > 0) & (values <= highs[begun - 1]) if len(lows) else np.zeros(len(values), bool)

    met: Array = ~among(condition.excluded)
    met &= condition.among is None or among(condition.among)
    met &= condition.least is None or values >= range_of(condition.least)[0]
    met &= condition.most is None or values <= range_of(condition.most)[1]
    return met


def _text_meets(texts: pa.Array, condition: Condition, decimal: str | None) -> Array:
    def among(terms: Sequence[str]) -> Array:
        found = arrays.to_numpy(pc.is_in(texts, pa.array(terms, texts.type)))
        if spellings := [own for term in terms for own in _TRUTHS.get(term.lower(), ())]:
            found = found | arrays.to_numpy(pc.is_in(pc.utf8_lower(texts), pa.array(spellings, texts.type)))
        numbers = [float(term) for term in terms if re.match(_NUMBER, term) and not re.match(_CODE, term)]
        if numbers and decimal:
            plain = pc.replace_substring(texts, decimal, ".")
            is_number = pc.and_not(pc.match_substring_regex(plain, _NUMBER), pc.match_substring_regex(plain, _CODE))
            spelt = pc.utf8_ltrim(pc.if_else(is_number, plain, "nan"), "+").cast(pa.float64())
            found = found | np.isin(arrays.to_numpy(spelt), numbers)
        return found

    met: Array = ~among(condition.excluded)
    met &= condition.among is None or among(condition.among)
    met &= condition.least is None or arrays.to_numpy(pc.greater_equal(texts, condition.least))
    met &= condition.most is None or arrays.to_numpy(pc.less_equal(texts, condition.most))
    return met


@functools.lru_cache(64)
def _ranges(terms: tuple[str, ...], kind: pa.DataType) -> tuple[Array, Array]:
    """In order and in the field's own type, each start with the farthest end so far. A list may have many thousands."""
    values, range_of = _numeric(pa.array([], kind))
    ranges = sorted((low, high) for low, high in map(range_of, terms) if low <= high)
    if values.dtype.kind in "iu":
        limits = np.iinfo(values.dtype)
        ranges = [(low, high) for low, high in ranges if limits.min <= low and high <= limits.max]
    lows, highs = np.array(ranges, values.dtype).reshape(-1, 2).T
    return lows.copy(), np.maximum.accumulate(highs)


def _numeric(array: pa.Array) -> tuple[Array, RangeOf]:
    kind = array.type
    if pa.types.is_timestamp(kind) or pa.types.is_date(kind):
        return arrays.to_numpy(array.cast(pa.timestamp("us"), safe=False).view(pa.int64())), _time_range
    if kind == pa.bool_():
        return arrays.to_numpy(array).view(np.uint8), lambda term: (_truth(term),) * 2
    if pa.types.is_integer(kind):
        return arrays.to_numpy(array), lambda term: (math.ceil(_number(term)), math.floor(_number(term)))
    if not (pa.types.is_floating(kind) or pa.types.is_decimal(kind)):
        raise ColumnError(f"holds {kind}, and only numbers, booleans, dates and text can be compared")
    values = arrays.to_numpy(array.cast(pa.string()).cast(pa.float64()) if pa.types.is_decimal(kind) else array)
    # In the field's own precision, as 0.7 stored in 32 bits is less than 0.7.
    return values, lambda term: (np.array(float(_number(term)), values.dtype)[()],) * 2


def _number(term: str) -> Decimal:
    if term.lower() in _TRUTHS:
        return Decimal(_truth(term))
    if not re.match(_NUMBER, term):
        raise ColumnError(f"holds numbers, and {brief(term)} is none; write it as in 3 or 0.5")
    return Decimal(term)


def _truth(term: str) -> int:
    if term.lower() not in _TRUTHS["true"] + _TRUTHS["false"]:
        raise ColumnError(f"holds true and false, and {brief(term)} is neither")
    return int(term.lower() in _TRUTHS["true"])


def _are_times(terms: Sequence[str]) -> bool:
    return bool(terms) and all(re.match(_TIME, term) for term in terms)


def _time_range(term: str) -> tuple[int, int]:
    try:
        first = int(_parsed_times(pa.array([term]))[0].value)
    except RowError:
        raise ColumnError(f"holds dates, and {brief(term)} is none; write it as in 2024-05-31") from None
    return first, first + (DAY_MICROSECONDS - 1) * bool(re.fullmatch(_DAY, term))


def _parsed_times(texts: pa.Array) -> pa.Array:
    """In UTC, unless a time names its zone."""
    full = pc.replace_substring_regex(texts, rf"^({_DAY})$", r"\1T00:00")
    full = pc.replace_substring_regex(full, r"(\.\d{6})\d+", r"\1")
    full = pc.replace_substring_regex(full, r"([T ][\d:.]+)$", r"\1Z")
    try:
        return full.cast(pa.timestamp("us", "UTC"))
    except pa.ArrowInvalid:
        wrong = [at for at, own in enumerate(full.to_pylist()) if not _is_time(own)] or list(range(len(texts)))
        reason = f"holds {brief(texts[wrong[0]].as_py())}, and a date must be written as in 2024-05-31"
        raise RowError(wrong, reason) from None


def _is_time(text: str) -> bool:
    with contextlib.suppress(ValueError):
        return bool(re.match(_TIME, text) and datetime.datetime.fromisoformat(text[:16]))
    return False
