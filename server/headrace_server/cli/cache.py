"""`headrace cache`: lists and prunes the cache."""

import dataclasses
import datetime
import functools
from typing import Any

import click

from headrace._runtime.progress import printable
from headrace_server.cli.amounts import BYTES, SECONDS, amount
from headrace_server.cli.printing import console, print_json, table
from headrace_server.cli.queries import json_option
from headrace_server.core.formatting import counted, size
from headrace_server.runs.pruning import DataSet, holdings
from headrace_server.runs.pruning import prune as prune_cache
from headrace_server.storage.cache import Cache

_folder = click.option(
    "--cache",
    "folder",
    metavar="DIR",
    help="A folder, or s3://bucket/prefix. Default: HEADRACE_CACHE, or ~/.cache/headrace.",
)


@click.group(invoke_without_command=True)
@_folder
@json_option
@click.pass_context
def cache(context: click.Context, folder: str | None, as_json: bool) -> None:
    """List the prepared data sets in the cache, or prune them."""
    context.obj = folder, as_json
    if context.invoked_subcommand:
        return
    held = holdings(own := _reached(folder))
    if as_json:
        _print_json(own, held)
        return
    _print_table(held.data_sets)
    click.echo(f"{printable(str(own.root))} holds {counted(len(held.data_sets), 'data set')} in {size(held.bytes)}.")
    if len({each.first_file for each in held.data_sets}) < len(held.data_sets):
        click.echo("Those with the same first file differ in their files, or in settings such as columns or tokenizer.")


@cache.command()
@_folder
@json_option
@click.option(
    "--older-than", metavar="AGE", callback=amount(SECONDS, "12h or 30d"), help="Spare what was opened since."
)
@click.option(
    "--max-size", metavar="SIZE", callback=amount(BYTES, "500GB or 2TiB"), help="Spare the most recent data that fit."
)
@click.option("--dry-run", is_flag=True, help="Say what would go, and remove nothing.")
@click.pass_obj
def prune(
    outer: Any, folder: str | None, as_json: bool, older_than: int | None, max_size: int | None, dry_run: bool
) -> None:
    """Remove all that no live run uses. A job prepares its data again when it next opens."""
    own = _reached(folder or outer[0])
    waiting = functools.partial(click.echo, "Waiting for jobs that are being opened...", err=True)
    pruned = prune_cache(own, older_than, max_size, dry_run, waiting)
    if as_json or outer[1]:
        _print_json(own, pruned)
        return
    _print_table(pruned.removed)
    verb, stay = ("Would remove", "would stay") if dry_run else ("Removed", "stay")
    removed = counted(len(pruned.removed), "data set")
    click.echo(f"{verb} {removed} and {size(pruned.freed_bytes)}; {size(pruned.kept_bytes)} {stay}.")
    if max_size is not None and any(each.in_use for each in holdings(own).data_sets) and pruned.kept_bytes > max_size:
        click.echo("That is above --max-size, as live runs keep their data.", err=True)


def _reached(folder: str | None) -> Cache:
    if not (own := Cache(folder)).is_folder:  # a folder need not exist, and is not made by looking at it
        own.check()
    return own


def _print_json(own: Cache, record: Any) -> None:
    print_json({"cache": str(own.root), **dataclasses.asdict(record)})


def _print_table(data_sets: list[DataSet]) -> None:
    if data_sets:
        console().print(table(["key", "first file", ">files", ">rows", ">size", ">last opened"], map(_row, data_sets)))


def _row(each: DataSet) -> tuple[str, ...]:
    when = "in use" if each.in_use else f"{datetime.datetime.fromtimestamp(each.last_used):%Y-%m-%d %H:%M}"
    return each.key[:8], each.first_file, f"{each.files:,}", f"{each.rows:,}", size(each.bytes), when
