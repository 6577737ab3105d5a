"""Prints answers. Names, paths and rows are text: they steer neither the terminal nor rich."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from headrace._runtime.progress import printable


def plain(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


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
