"""`headrace cache`: lists and prunes the cache."""

import dataclasses
import datetime
import json
import re
from collections.abc import Callable
from typing import Any

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

from headrace_server.storage.cache import Cache
from headrace_server.storage.pruning import DataSet, holdings
from headrace_server.storage.pruning import prune as prune_cache

SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
BYTES = {"b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def _amount(units: dict[str, int], example: str) -> Callable[[click.Context, click.Parameter, str | None], int | None]:
    def parse(context: click.Context, parameter: click.Parameter, given: str | None) -> int | None:
        if given is None:
            return None
        found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([a-z]+)", given.strip().lower())
        if not found or found[2] not in units:
            raise click.BadParameter(f"expected a number and a unit, as in {example}, and found {given!r}")
        return int(float(found[1]) * units[found[2]])

    return parse


_folder = click.option(
    "--cache", "folder", metavar="DIR", help="The cache. Default: HEADRACE_CACHE, or ~/.cache/headrace."
)
_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


@click.group(invoke_without_command=True)
@_folder
@_json
@click.pass_context
def cache(context: click.Context, folder: str | None, as_json: bool) -> None:
    """List the prepared data sets in the cache, or prune them."""
    context.obj = folder, as_json
    if context.invoked_subcommand:
        return
    held = holdings(own := Cache(folder))
    if as_json:
        _print_json(own, held)
        return
    _print_table(held.data_sets)
    click.echo(f"{own.root} holds {_counted(held.data_sets)} in {_size(held.bytes)}.")


@cache.command()
@_folder
@_json
@click.option(
    "--older-than", metavar="AGE", callback=_amount(SECONDS, "12h or 30d"), help="Spare what was opened since."
)
@click.option(
    "--max-size", metavar="SIZE", callback=_amount(BYTES, "500GB or 2TiB"), help="Spare the most recent data that fit."
)
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
@click.pass_obj
def prune(
    outer: tuple[str | None, bool],
    folder: str | None,
    as_json: bool,
    older_than: int | None,
    max_size: int | None,
    dry_run: bool,
) -> None:
    """Remove all that no live run uses. A job prepares its data again when it next opens."""
    own = Cache(folder or outer[0])
    pruned = prune_cache(
        own, older_than, max_size, dry_run, lambda: click.echo("Waiting for jobs that are being opened...", err=True)
    )
    if as_json or outer[1]:
        _print_json(own, pruned)
        return
    _print_table(pruned.removed)
    verb, stay = ("Would remove", "would stay") if dry_run else ("Removed", "stay")
    click.echo(f"{verb} {_counted(pruned.removed)} and {_size(pruned.freed_bytes)}; {_size(pruned.kept_bytes)} {stay}.")
    if max_size is not None and any(each.in_use for each in holdings(own).data_sets) and pruned.kept_bytes > max_size:
        click.echo("That is above --max-size, as live runs keep their data.", err=True)


def _print_json(own: Cache, record: Any) -> None:
    click.echo(json.dumps({"cache": str(own.root), **dataclasses.asdict(record)}, indent=2))


def _print_table(data_sets: list[DataSet]) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("first file", overflow="fold")
    for heading in "files", "rows", "size", "last opened":
        table.add_column(heading, justify="right", no_wrap=True)
    for each in data_sets:
        # A file's name must steer neither the table nor the terminal.
        name = Text("".join(mark if mark.isprintable() else ascii(mark)[1:-1] for mark in each.first_file))
        when = "in use" if each.in_use else f"{datetime.datetime.fromtimestamp(each.last_used):%Y-%m-%d %H:%M}"
        table.add_row(name, f"{each.files:,}", f"{each.rows:,}", _size(each.bytes), when)
    if data_sets:
        console = Console()
        (console if console.is_terminal else Console(width=10_000)).print(table)


def _counted(data_sets: list[DataSet]) -> str:
    return f"{len(data_sets):,} data set{'s' * (len(data_sets) != 1)}"


def _size(count: int) -> str:
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"
