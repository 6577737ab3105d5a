"""Turns rows into the columns of a block, and refuses what would be served wrongly."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from headrace._wire.protocol import IGNORED_LABEL
from headrace.job.roles import IDS, LABELS, beside, is_ids
from headrace_server.core.columns import Column
from headrace_server.ingest.conversion import arrays, cells, masks, objects, words
from headrace_server.ingest.conversion.filling import filled
from headrace_server.ingest.conversion.media import media_columns
from headrace_server.ingest.conversion.untokenized import read_column
from headrace_server.ingest.raw_batch import ColumnError, Findings, RawBatch, RowError, Values, listed
from headrace_server.ingest.recipe import TEMPLATE_VARIABLES, TOOLS, ChatRecipe, ColumnRecipe, Recipe, TextRecipe
from headrace_server.ingest.tokenizing import ChatRow, Encoded, Encoder, encode_chats, encode_text_fields, encode_words

PANDAS_INDEX = "__index_level_0__"


class Converted(NamedTuple):
    columns: dict[str, Column]
    findings: Findings
    number_margins: dict[str, int]  # by how many a column's numbers outnumber its strings


def convert(rows: RawBatch, recipe: Recipe, encoder: Encoder | None) -> Converted:
    masks.check_masks(rows, recipe.masks)
    columns, left_out, margins, remarks = dict[str, Column](), [], {}, Counter[str]()
    stated = recipe.columns or {name: ColumnRecipe([name]) for name in (*rows.fields, *recipe.settled)}
    for name, column in stated.items():
        if column.is_tokenized or column.words or (name == PANDAS_INDEX and not recipe.columns):
            continue
        # Where nothing says that a field exists, rows that lack it have it as null.
        values = _field(rows, column.fields[0]) if recipe.columns else rows.fields.get(name, [None] * len(rows))
        if column.media:
            with _naming_column(column.fields):
                columns |= media_columns(name, rows, recipe, remarks)
            continue
        with _naming_column(column.fields, chosen=bool(recipe.columns)):
            made, margins[name] = read_column(name, values, _with_stored_ids(column, rows), recipe, rows)
        if made:
            columns[name] = made
        else:
            left_out.append(name)
    is_corrected = any([_obey_masks(name, columns, rows, recipe, remarks) for name in list(columns)])  # noqa: C419
    # Last, as a batch with a broken row is converted again without it.
    truncated = np.zeros(len(rows), np.int64)
    for name, column in stated.items():
        if column.is_tokenized and encoder:
            if column.text and column.text.is_split:
                labelled = {other: own for other, own in stated.items() if own.words == name}
                encoded, labels = _tokenized_words(rows, column, labelled, recipe, encoder)
                columns |= labels
            else:
                with _naming_column(column.fields):
                    encoded = _tokenized(rows, column, encoder)
            with _naming_column(column.fields):
                columns[name] = arrays.as_dtype(encoded.columns.pop(IDS), column.dtype)
            for role, own in encoded.columns.items():
                if is_ids(name) and beside(name, role) not in stated:
                    columns[beside(name, role)] = own
            is_corrected |= encoded.is_corrected
            truncated[list(encoded.truncated)] += np.fromiter(encoded.truncated.values(), np.int64)
            remarks.update({f"column {name!r} {remark}": count for remark, count in encoded.remarks.items() if count})
    for name, remedy in recipe.unused.items():
        if count := objects.count_filled(rows.get(name)):
            remarks[f"the field {name!r} has a value that the job does not use; {remedy}"] = count
    with_values = [name for own in stated.values() for name in own.unchecked if objects.count_filled(rows.get(name))]
    masks.drop_masks(columns)
    findings = Findings(
        left_out=left_out,
        filled=with_values,
        remarks=remarks,
        truncated=int(np.count_nonzero(truncated)),
        truncated_tokens=int(truncated.sum()),
        is_corrected=is_corrected,
    )
    in_order = {name: columns[name].narrowed() for name in stated | columns if name in columns}
    return Converted(in_order, findings, margins)


def _tokenized(rows: RawBatch, column: ColumnRecipe, encoder: Encoder) -> Encoded:
    how = column.text or column.chat
    assert how
    turns, remarks = filled(rows, column.template, how.accept) if column.template else ({}, Counter[str]())
    if isinstance(how, TextRecipe):
        texts = list(turns.values()) or [objects.texts(_field(rows, name)) for name in column.fields]
        encoded = encode_text_fields(encoder, texts, how, lambda name: _names(rows, name))
    else:
        names = ["messages"] if turns else column.fields
        encoded = encode_chats(encoder, _chats(rows, column, how, turns), names, how, rows.are_cells)
    return encoded._replace(remarks=encoded.remarks + remarks)


def _names(rows: RawBatch, name: str) -> list[Any]:
    """A field's values, with the names of a `ClassLabel` in place of its numbers."""
    values, names = rows.get(name), dict(enumerate(rows.class_names.get(name) or ()))
    found: list[Any] = [None] * len(rows) if values is None else objects.python_values(values)
    return [names.get(own, own) for own in found] if names else found


def _chats(rows: RawBatch, column: ColumnRecipe, chat: ChatRecipe, turns: dict[str, list[str]]) -> Iterator[ChatRow]:
    """`turns` has the texts of each role, if templates made them."""
    required = set(column.fields) - set(column.optional)
    names = [*([] if turns else column.fields), *([chat.tools] * 2 if chat.tools else TOOLS), TEMPLATE_VARIABLES]
    found = [_field(rows, name) if name in required else rows.get(name) for name in names]
    *fields, tools, functions, variables = (
        [None] * len(rows) if own is None else objects.python_values(own) for own in found
    )
    if turns:
        by_role = [[{"role": role, "content": text} for text in texts] for role, texts in turns.items()]
        fields = [
            [[each for each in own if each["role"] != "system" or each["content"].strip()] for own in zip(*by_role)]
        ]
    return map(ChatRow, zip(*fields), [own or other for own, other in zip(tools, functions)], variables)


def _tokenized_words(
    rows: RawBatch, column: ColumnRecipe, labelled: dict[str, ColumnRecipe], recipe: Recipe, encoder: Encoder
) -> tuple[Encoded, dict[str, Column]]:
    """Also gives the columns that have a label for each of these words."""
    assert column.text
    with _naming_column(column.fields):
        split = words.words_of(_field(rows, column.fields[0]))
        encoded, firsts = encode_words(encoder, split, column.text)
    labels, counts = {}, np.fromiter(map(len, split), np.int64)
    for name, own in labelled.items():
        with _naming_column(own.fields):
            by_word = words.word_labels(_field(rows, own.fields[0]), _with_stored_ids(own, rows))
            made = words.on_first_tokens(by_word, counts, firsts)
            labels[name] = arrays.as_dtype(made, own.dtype or recipe.settled.get(name))
    return encoded, labels


def _with_stored_ids(column: ColumnRecipe, rows: RawBatch) -> ColumnRecipe:
    """A `ClassLabel` stores ids, in an order that may not be that of `classes`."""
    names = rows.class_names.get(column.fields[0])
    if not names or not column.classes or all(own.lstrip("-").isdigit() for own in column.classes):
        return column
    try:
        numbers = cells.class_numbers(pa.array(names), column.classes, are_cells=False).to_pylist()
    except RowError as error:
        raise ColumnError(f"is a `ClassLabel` that {error.reason}") from None
    by_id = {str(own): number for own, number in enumerate(numbers)}
    return replace(column, classes=by_id | {str(IGNORED_LABEL): IGNORED_LABEL})


def _obey_masks(name: str, columns: dict[str, Column], rows: RawBatch, recipe: Recipe, remarks: Counter[str]) -> bool:
    """Makes the labels of a column of stored ids from the masks beside it, and says whether there were any."""
    labels, fields = beside(name, LABELS), recipe.loss_masks(name)
    if fields and labels in columns and (count := masks.count_unlike(columns[labels], columns[name])):
        remedy = "if they are shifted, store them unshifted, as the model shifts"
        remarks[f"{labels!r} differ from their ids; {remedy}"] = count
    found = [field for field in fields if masks.is_stored(rows.get(field))]
    if fields and not found and labels in recipe.settled and labels not in columns:
        remedy = "add it, or give the ids `train_on: all`"
        raise RowError(range(len(rows)), f"it lacks the mask that other rows have; {remedy}")
    for field in found:
        with _naming_column([field]):
            mask, _ = read_column(field, rows.get(field), ColumnRecipe([field], "int64"), recipe, rows)
            columns[labels] = masks.masked_labels(columns.get(labels, columns[name]), mask)
    return bool(found)


def _field(rows: RawBatch, name: str) -> Values:
    if (values := rows.get(name)) is None:  # readers check their files, so a transform dropped it
        raise ColumnError(f"the transform gave no column {name!r}, only {listed(rows.fields)}; correct `columns`")
    return values


@contextlib.contextmanager
def _naming_column(fields: list[str], chosen: bool = True) -> Iterator[None]:
    subject = f"column {' with '.join(map(repr, fields))}"
    other_remedy = "" if chosen else ". If the job does not need this column, list the others in `columns`"
    try:
        yield
    except RowError as error:
        raise RowError(error.rows, f"{subject} {error.reason}{other_remedy}") from None
    except ColumnError as error:
        raise ColumnError(f"{subject} {error}{other_remedy}") from None
