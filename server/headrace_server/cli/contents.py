"""A row's contents as lines for a terminal, with its trained tokens between marks that need no colour."""

import itertools
from collections.abc import Iterable
from typing import Any

OPEN, CLOSE = "⟦", "⟧"
LEGEND = f"The tokens between {OPEN} and {CLOSE} are trained on."
# The marks never stand for a row's own text.
ESCAPES = {ord(mark): f"<U+{ord(mark):04X}>" for mark in (OPEN, CLOSE)}

Row = dict[str, Any]


def has_marks(rows: Iterable[Row]) -> bool:
    return any(span["trained"] for row in rows for span in row.get("spans", ()))


def lines_of(row: Row) -> list[str]:
    """The single values, then the text or each column of tokens. Other lists are shown only if there is neither."""
    spans = row.get("spans", [])
    marked = {name: _marked(list(own)) for name, own in itertools.groupby(spans, lambda span: span["column"])}
    text = None if any(span["decoded"] for span in spans) else row.get("text")
    values = [
        f"{name}={value!r}"
        for name, value in row.get("columns", {}).items()
        if name not in marked and not (isinstance(value, list) and (marked or text is not None))
    ]
    lines = [line.translate(ESCAPES) for line in ("  ".join(values), text) if line]
    return lines + [f"{name}: " * (len(marked) > 1) + own for name, own in marked.items()]


def _marked(spans: list[Row]) -> str:
    texts = (span["text"].translate(ESCAPES) for span in spans)
    parts = [OPEN + text + CLOSE if span["trained"] else text for span, text in zip(spans, texts)]
    return ("" if spans[0]["decoded"] else " ").join(parts)
