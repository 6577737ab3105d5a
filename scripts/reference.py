"""Writes docs/job.md from the job's schema, and docs/command.md from the command's flags."""

import json
import types
import typing
from pathlib import Path

import click
from pydantic import BaseModel

from headrace.job import Batching, Bucket, Column, Job, LearningRate, Mix, Ramp, Source
from headrace_server.cli.main import headrace

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by scripts/reference.py. Change the code, and run `make docs`. -->\n"
JOB = """# The job

A job is a YAML or JSON file, a dict or a `headrace.Job`. It needs `sources` and one limit under `batch`. An unknown
key, or a combination with no meaning, is refused with the reason. Whole numbers may be written as `16_384` or `1e9`.

```yaml
name: wiki-lm
sources:
  wiki: {path: data/wiki/*.parquet, columns: [input_ids], max_length: 2048, too_long: split}
loss: causal
batch: {max_tokens: 16384}
epochs: 3
eval:
  valid: {path: data/valid.parquet, too_long: split}
```

[Data](data.md), [batching](batching.md) and [schedules](schedules.md) explain these keys with examples.
"""
SECTIONS = {
    "At the top": Job,
    "Each of `sources` and `eval`": Source,
    "Each of `columns`": Column,
    "`batch`": Batching,
    "Each of `buckets`": Bucket,
    "`ramp`": Ramp,
    "`mix`": Mix,
    "`lr`": LearningRate,
}
COMMAND = """# The command

An error is printed as a message, with exit status 1, or 2 for a wrong flag.
Where a flag has a variable, the flag wins. Several data roots in one variable are separated by commas.
"""


def choices(annotation) -> list[str]:
    if typing.get_origin(annotation) is typing.Literal:
        return [choice for choice in typing.get_args(annotation) if isinstance(choice, str)]
    if typing.get_origin(annotation) in (typing.Union, types.UnionType, typing.Annotated):
        return [choice for inner in typing.get_args(annotation) for choice in choices(inner)]
    return []


def row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"


def section(title: str, model: type[BaseModel]) -> str:
    text = f"\n## {title}\n\n| key | default | meaning |\n|---|---|---|\n"
    for name, field in model.model_fields.items():
        plain = isinstance(field.default, bool | int | float | str) and field.default != ""
        default = (
            "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`" if plain else ""
        )
        unnamed = any(f"`{choice}`" not in field.description for choice in choices(field.annotation))
        listed = f" One of {', '.join(f'`{each}`' for each in choices(field.annotation))}." if unnamed else ""
        text += row(f"`{field.alias or name}`", default, field.description + listed)
    return text


def commands(command: click.Command, path: str) -> str:
    context = click.Context(command)
    arguments = "".join(f" {each.human_readable_name}" for each in command.params if isinstance(each, click.Argument))
    text = f"\n## `{path}{arguments}`\n\n{' '.join(command.help.split())}\n" if command is not headrace else ""
    if command is not headrace and (options := [each for each in command.params if isinstance(each, click.Option)]):
        text += "\n| flag | variable | default | meaning |\n|---|---|---|---|\n"
        for option in options:
            plain = isinstance(option.default, int | float | str) and not option.is_flag
            cells = option.opts[0], option.envvar, option.default if plain else None
            text += row(*("" if cell is None else f"`{cell}`" for cell in cells), option.help or "")
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        text += commands(command.get_command(context, name), f"{path} {name}")
    return text


def pages() -> dict[Path, str]:
    return {
        DOCS / "job.md": NOTE + JOB + "".join(section(title, model) for title, model in SECTIONS.items()),
        DOCS / "command.md": NOTE + COMMAND + commands(headrace, "headrace"),
    }


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content)
