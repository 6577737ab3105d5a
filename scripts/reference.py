"""Writes docs/job.md from the job's schema, and docs/command.md from the command's flags."""

import json
import types
import typing
from pathlib import Path

import click
from pydantic import BaseModel

from headrace.job import Batching, Bucket, Change, Column, Condition, Job, LearningRate, Mix, Ramp, Source
from headrace.job.sources import Flat
from headrace.job.templates import Turns
from headrace_server.cli.main import headrace

DOCS = Path(__file__).parents[1] / "docs"
NOTE = "<!-- Written by scripts/reference.py. Change the code, and run `make docs`. -->\n"
JOB = """# The job

A job tells Headrace which files to read, how to batch their rows, and how long the run is. This page lists every key.
The job below trains a language model for three epochs, in batches of up to 16,384 tokens, and has one evaluation set:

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

Pass a job to `headrace.Loader` as a YAML or JSON file, a dict or a `headrace.Job`. It needs only `sources` and one
limit under `batch`. An unknown key, or a combination with no meaning, is refused with the reason, so a typo cannot
silently change a run. Whole numbers may be written as `16_384` or `1e9`.

[Data](data.md), [batching](batching.md) and [schedules](schedules.md) explain the keys with examples. The tables use
these words:

| word | meaning |
|---|---|
| source | A named set of files, whose rows are the training examples. |
| batch | The rows of one forward pass on one rank. |
| round | One batch for each rank. |
| step | One optimizer update, made of `accumulate` rounds. |
| slot | One position in a batch, which holds a real token or padding. |
| target | One term of the loss, such as a token to predict. |
| window | A large part of a source whose rows are shuffled and sorted together. |
"""
SECTIONS = {
    "At the top": Job,
    "Each of `sources` and `eval`": Source,
    "Each of `columns`": Column,
    "A `chat` of templates": Turns,
    "Each of `where`": Condition,
    "`flat`": Flat,
    "`batch`": Batching,
    "Each of `buckets`": Bucket,
    "`ramp`": Ramp,
    "`mix`": Mix,
    "`lr`": LearningRate,
    "Each of `changes`": Change,
}
COMMAND = """# The command

The `headrace` command runs a server, and lets you look at jobs and at the cache without training. This page lists every
subcommand and flag.

```sh
headrace plan job.yaml --ranks 8       # what would this job serve to 8 ranks?
headrace rows job.yaml --step 120      # which rows are in step 120?
headrace serve --data-root /data       # run a server for the files under /data
headrace jobs                          # what is that server running now?
headrace cache                         # what prepared data is on the disk?
```

[Inspecting a run](inspecting.md), [operating a server](operating.md), [monitoring](monitoring.md) and
[the cache](cache.md) explain them with examples. In the tables, a **feeder** is a server process that streams data to
trainers, and a **window** is a large part of a source whose rows are shuffled, sorted and cut into batches together.

Many flags can also be set by an environment variable. If you set both, the flag wins. To give several data roots in one
variable, separate them with commas. An error is printed as a message, with exit status 1, or 2 for a wrong flag.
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
