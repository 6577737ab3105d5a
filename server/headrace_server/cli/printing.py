"""Prints answers. Names, paths and rows are text: they steer neither the terminal nor rich."""

import itertools
import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from headrace._runtime.progress import printable
from headrace_server.core.findings import Finding

OPEN, CLOSE = "⟦", "⟧"
LEGEND = f"The tokens between {OPEN} and {CLOSE} are trained on."
# The marks never stand for a row's own text.
ESCAPES = {ord(mark): f"<U+{ord(mark):04X}>" for mark in (OPEN, CLOSE)}

STYLES = {"critical": "red", "warning": "yellow", "info": ""}

Row = dict[str, Any]


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def finding_text(own: Finding, about: str = "") -> Text:
    lines = [
        plain(f"{own['severity']} [{own['kind']}] {about}{': ' * bool(about)}{own['text']}", STYLES[own["severity"]])
    ]
    lines += [plain(f"  {own['remedy']}")] * bool(own["remedy"])
    lines += [plain(f"    {own['setting']}", "bold")] * bool(own["setting"])
    return Text("\n").join(lines)


def print_json(answer: Any) -> None:
    click.echo(json.dumps(answer, indent=2))


def console() -> Console:
    """In a pipe nothing is wrapped, so that each row is one line."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(markup=False, highlight=False, emoji=False, width=None if sys.stdout.isatty() else 10_000)


def table(headings: Sequence[str], rows: Iterable[Sequence[str | Text]]) -> Table:
    """A heading that begins with `>` is that of a column of numbers. With no headings shown, it is a list of facts."""
    made = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headings))
    for heading in headings:
        numbers = heading.startswith(">")
        made.add_column(heading.lstrip(">"), justify="right" if numbers else "left", no_wrap=numbers, overflow="fold")
    for row in rows:
        made.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return made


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
