"""Finds the command, and prints its errors as messages."""

import importlib
import sys

import click

from headrace._runtime.progress import printable
from headrace.errors import HeadraceError
from headrace.version import VERSION

# Each is a module here, with a command of its name. Only the one that is called gets imported.
COMMANDS = ["serve", "plan", "rows", "jobs", "cache", "token"]


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return COMMANDS

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"headrace_server.cli.{name}"), name) if name in COMMANDS else None


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(VERSION, prog_name="headrace")
def headrace() -> None:
    """A data-loading service for training on sequences of unequal length."""


def main() -> None:
    try:
        headrace(prog_name="headrace")
    except HeadraceError as error:
        # A message may quote a file's name or content, and that must not steer the terminal.
        text = "\n".join(map(printable, str(error).split("\n")))
        click.echo(f"headrace: {text}", err=True)
        sys.exit(1)
