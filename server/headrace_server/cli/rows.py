"""`headrace rows`: from a step to its rows, and from a row to its steps."""

import re
from collections.abc import Sequence
from typing import Any

import click
from rich.cells import cell_len

from headrace._runtime.progress import printable
from headrace_server.cli import queries
from headrace_server.cli.printing import LEGEND, console, has_marks, lines_of, print_json
from headrace_server.core.formatting import counted
from headrace_server.ingest.formats import FORMATS
from headrace_server.inspection.options import DEFAULT_CHARS, DEFAULT_ROWS

WHY_SKIPPED = {
    "too_long": "it is too long, and the source has `too_long: skip`",
    "no_target": "it has no target",
    "broken": "it cannot be read, and the source has `on_error: skip`",
    "filtered": "it does not meet the source's `where`",
    "held_out": "it is held out for evaluation",
    "not_held_out": "it is not among the rows that are held out for this set",
    "empty": "it has no token",
}
LEFT_OUT = {"excluded": "excluded", "removed": "left out with its file"}
NO_LINE_NUMBER = "A row's number in its file is no line number: it counts from 0, without blank lines or a header."
WITHOUT_LINES = (".bin", ".npy", *(f".{ending}" for ending, own in FORMATS.items() if not own.IS_TEXT))

Answer = dict[str, Any]


def _source_and_id(_: click.Context, __: click.Parameter, given: str | None) -> tuple[str | None, int | None]:
    if given is None:
        return None, None
    if not (found := re.fullmatch(r"(?:(.+):)?\s*([0-9]{1,18})\s*", given, re.DOTALL)):
        raise click.BadParameter(f"expected a source and a row id, as in train:42, and found {given!r}")
    return found[1], int(found[2])


@click.command()
@queries.job_argument
@click.option("--step", type=int, metavar="N", help="List the rows of this step, counted from 0.")
@click.option("--rank", type=int, help="With --step: only this rank's.")
@click.option("--offset", type=int, help="With --step: pass over this many rows.")
@click.option("--row", metavar="SOURCE:ID", callback=_source_and_id, help="List the steps that hold this row.")
@click.option(
    "--document",
    metavar="SOURCE:ID",
    callback=_source_and_id,
    help="As --row, for a row of the files of a source with `chunk`. There --row takes a chunk's number.",
)
@click.option("--from-step", type=int, metavar="N", help="With --row: search from here.")
@click.option("--steps", type=int, help="With --row: search this many steps. Default: all, or one endless epoch.")
@click.option("--eval", metavar="NAME", help="Look in this evaluation set.")
@click.option("--limit", type=int, help=f"List at most about this many. Default: {DEFAULT_ROWS:,}.")
@click.option(
    "--chars", type=int, help=f"Show about this much of each column, or 0 for none. Default: {DEFAULT_CHARS}."
)
@queries.ranks_option
@queries.state_option
@queries.json_option
@queries.server_option
@queries.token_option
def rows(
    job_file: str,
    row: tuple[str | None, int | None],
    document: tuple[str | None, int | None],
    ranks: int | None,
    as_json: bool,
    server: str | None,
    token_file: str | None,
    **options: Any,
) -> None:
    """Show which rows a step holds, or which steps hold a row."""
    if document[1] is not None and (row[1] is not None or options["step"] is not None):
        raise click.UsageError("give one of --step, --row and --document")
    options["source"], options["row"] = row if document[1] is None else document
    options["document"] = document[1] is not None or None
    answer = queries.ask_about_job("rows", job_file, server, token_file, ranks, options)
    if as_json:
        print_json(answer)
        return
    lines, found = (_of_row(answer), [answer["row"]]) if "row" in answer else (_of_step(answer), answer["rows"])
    if has_marks(found):
        lines += ["", LEGEND]
    if any(not each["file"].lower().endswith(WITHOUT_LINES) for each in found if "file" in each):
        lines += ["", NO_LINE_NUMBER]
    console().out("\n".join(lines))


def _of_step(answer: Answer) -> list[str]:
    totals, found = answer["totals"], answer["rows"]
    sums = ", ".join(counted(totals[name + "s"], name) for name in ("row", "token", "target"))
    title = f"step {answer['step']:,} of {printable(answer['eval'] or answer['name'])} (epoch {answer['epoch']})"
    has_chunks = any("documents" in row for row in found)
    cells = [
        [
            str(row["batch"]),
            str(row["rank"]),
            f"{row['source']}:{row['id']}" + f" from {row['offset']}" * bool(row["offset"]),
            str(row["length"]),
            str(row["targets"]),
            row["file"],
            str(row["file_row"]),
            *[_documents(row)] * has_chunks,
            "  ".join([f"({_left_out(row)})"] * ("left_out" in row) + lines_of(row)),
        ]
        for row in found
    ]
    lines = [f"{title}: {sums}, lr factor {answer['lr_factor']:.4g}", ""]
    for change in answer.get("changes", ()):
        skipped = f", which passes over {counted(change['skipped_rows'], 'row')}" * bool(change["skipped_rows"])
        lines.insert(-1, f"It begins with the change `{printable(change['text'])}`{skipped}.")
    headings = [
        ">batch",
        ">rank",
        "row",
        ">length",
        ">targets",
        "file",
        ">in file",
        *["documents"] * has_chunks,
        "contents",
    ]
    lines += _aligned(headings, cells) if cells else ["No row is left to list: see --offset, or this rank has a dummy."]
    if answer["next_offset"] is not None:
        lines += ["", f"There are more: go on with --offset {answer['next_offset']}."]
    return lines


def _of_row(answer: Answer) -> list[str]:
    row, steps = answer["row"], answer["steps"]
    place = f", row {row['file_row']} of {row['file']}" if "file" in row else ""
    lines = [printable(f"{row['source']}:{row['id']}{place}" + f", length {row.get('length')}" * ("length" in row))]
    lines += [f"It is {_left_out(row)}."] * ("left_out" in row)
    lines += [
        f"It is skipped by the change at step {step:,}, and counts as served." for step in row.get("skipped_at", ())
    ]
    if row["skipped"] in LEFT_OUT:
        return lines
    if row["skipped"]:
        return [*lines, f"It is in no step: {WHY_SKIPPED.get(row['skipped'], row['skipped'])}."]
    lines += [f"documents {_documents(row)}"] * ("documents" in row)
    lines += map(printable, lines_of(row))
    keys = ["step", "epoch", "batch", "rank"] + ["chunk"] * any("chunk" in step for step in steps)
    keys += ["offset"] * (row["pieces"] > 1)
    first, stop = answer["searched"]
    if steps:
        lines += [
            "",
            *_aligned([">" + key for key in keys], [[str(step.get(key, "")) for key in keys] for step in steps]),
        ]
    else:
        lines += ["", f"It is in none of the steps from {first:,} to {stop - 1:,}."]
    if "renumbered_at" in answer:
        lines += [
            "",
            f"At step {stop:,} `chunk` changes, and with it the ids; follow a row of the files with --document.",
        ]
    elif answer["next_step"] is not None:
        lines += ["", f"The run goes on: search further with --from-step {answer['next_step']}."]
    return lines


def _left_out(row: Answer) -> str:
    found = row.get("left_out")
    return f"{LEFT_OUT[found['reason']]} from step {found['step']:,} on" if found else ""


def _documents(row: Answer) -> str:
    ids = [part["id"] for part in row.get("documents", ())]
    return f"{ids[0]} to {ids[-1]}" if len(ids) > 1 else "".join(map(str, ids))


def _aligned(headings: Sequence[str], cells: Sequence[Sequence[str]]) -> list[str]:
    """One line for each row, however long. rich's tables would take a minute over the rows of a large step."""
    grid = [[heading.lstrip(">") for heading in headings], *([printable(cell) for cell in row] for row in cells)]
    widths = [max(map(cell_len, column)) for column in zip(*grid)]

    def padded(cell: str, heading: str, width: int) -> str:
        room = " " * (width - cell_len(cell))
        return room + cell if heading.startswith(">") else cell + room

    return ["  ".join(map(padded, row, headings, widths)).rstrip() for row in grid]
