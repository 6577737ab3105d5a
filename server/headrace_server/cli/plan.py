"""`headrace plan`: a dry run."""

import itertools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
from rich.console import RenderableType
from rich.text import Text

from headrace._runtime.progress import printable
from headrace.errors import UsageError
from headrace_server.cli import queries
from headrace_server.cli.printing import LEGEND, console, finding_text, has_marks, lines_of, plain, print_json, table
from headrace_server.core.findings import OF_PLANS, QUOTE, RunWarning, needs_a_look, yaml_line
from headrace_server.core.formatting import counted, percent, short, size
from headrace_server.inspection.options import DEFAULT_SAMPLES
from headrace_server.pages import plan_report

SHOWN_EPOCH_GROUPS = 12
# Beside 1 for a job that is refused, and 2 for a wrong flag.
FOUND_STATUS = 3
UNITS = "token", "target"

Plan = dict[str, Any]


@click.command()
@queries.job_argument
@queries.ranks_option
@queries.state_option
@click.option("--steps", type=int, help="Describe only this many first steps. Default: all, or one endless epoch.")
@click.option("--buckets", type=int, metavar="N", help="Propose the N bucket bounds that suit the data best.")
@click.option("--html", type=click.Path(dir_okay=False, path_type=Path), help="Also write a report, as one file.")
@click.option("--rows", type=int, metavar="N", help=f"Show this many rows of each source. Default: {DEFAULT_SAMPLES}.")
@click.option(
    "--html-rows", is_flag=True, help="Put those rows in the report too. Without this it holds no row's text."
)
@click.option("--strict", is_flag=True, help=f"Exit with status {FOUND_STATUS} if any finding is a warning.")
@click.option(
    "--allow",
    type=click.Choice(list(OF_PLANS)),
    multiple=True,
    metavar="KIND",
    help="With --strict, do not fail on findings of this kind; repeatable.",
)
@queries.json_option
@queries.server_option
@queries.token_option
def plan(
    job_file: str,
    ranks: int | None,
    html: Path | None,
    html_rows: bool,
    strict: bool,
    allow: tuple[str, ...],
    as_json: bool,
    server: str | None,
    token_file: str | None,
    **options: Any,
) -> None:
    """Show what a run would serve, without training.

    It prepares the data as the run would, so the run then starts from the cache.
    """
    if html_rows and not html:
        raise UsageError("--html-rows has a meaning only with --html; name the report's file")
    if allow and not strict:
        raise UsageError("--allow has a meaning only with --strict; add that")
    if html:
        _check_report(html, job_file)
    answer = queries.ask_about_job("plan", job_file, server, token_file, ranks, options)
    if "findings" not in answer:
        if strict:
            raise UsageError("this server is too old to look for findings, so --strict would pass any plan; upgrade it")
        answer["findings"] = [RunWarning("data", own).as_finding() for own in answer["warnings"]]
    # The report and the verdict come first, as a reader such as `head` may close the pipe.
    if html:
        _write_report(html, answer if html_rows else _without_rows(answer))
    failing = [own["kind"] for own in answer["findings"] if strict and needs_a_look(own) and own["kind"] not in allow]
    try:
        _print(answer, as_json)
    finally:
        if failing:
            kinds = ", ".join(dict.fromkeys(failing))
            click.echo(f"headrace: --strict fails on {printable(kinds)}; change the job, or --allow a kind", err=True)
            sys.exit(FOUND_STATUS)


def _print(plan: Plan, as_json: bool) -> None:
    if as_json:
        print_json(plan)
        return
    out = console()
    for number, part in enumerate(_parts(plan)):
        out.print(*[""] * bool(number), part, sep="\n")


def _write_report(html: Path, plan: Plan) -> None:
    try:
        html.write_text(plan_report(plan).html, "utf-8")
    except OSError as error:
        raise UsageError(f"cannot write the report to {html} ({error.strerror}); check --html") from None
    click.echo(f"headrace: the report is in {printable(str(html))}", err=True)


def _check_report(html: Path, job_file: str) -> None:
    """Before the data is prepared, which may take hours."""
    if not os.path.isdir(html.parent):  # noqa: PTH112 (Path's own raises for a name that is too long)
        raise UsageError(f"cannot write the report to {html}, as there is no folder {html.parent}; check --html")
    if html.resolve() == Path(job_file).resolve():
        raise UsageError(f"--html is {html}, which is the job; name another file, such as report.html")


def _without_rows(plan: Plan) -> Plan:
    findings = [own | {"text": own["text"].partition(QUOTE)[0]} for own in plan["findings"]]
    return plan | {"samples": [], "warnings": [], "findings": findings}


def _parts(plan: Plan) -> Iterator[RenderableType]:
    length = "endless" if plan["steps"] is None else counted(plan["steps"], "step")
    partly = "" if plan["described_steps"] == plan["steps"] else f"; figures for the first {plan['described_steps']:,}"
    yield plain(f"{plan['name']}: {length} on {counted(plan['ranks'], 'rank')}{partly}", "bold")
    yield Text("\n").join(map(finding_text, plan["findings"])) or plain("No findings.", "green")
    yield table(["", ""], _facts(plan))
    yield table(
        ["source", ">files", ">rows", ">tokens", ">median", ">longest", ">passes", f">% {plan['mix_unit']}", ">useful"],
        map(_source, plan["sources"]),
    )
    if changes := plan.get("changes"):
        yield table([">from step", "change", ">steps of the run", ">rows skipped"], map(_change, changes))
    if plan["eval"]:
        sets = [(each["name"], *_stored(each), f"{each['steps']:,}") for each in plan["eval"]]
        yield table(["evaluation set", ">files", ">rows", ">tokens", ">steps"], sets)
    if changed := list(_changed_rows(plan)):
        yield table(["in each pass over", ">rows", "are", ">tokens lost", ">targets lost"], changed)
    yield from _samples(plan)
    yield from (_suggestion(plan, own) for own in plan.get("suggestions", []))
    if proposal := plan["proposal"]:
        yield plain(
            f"These buckets give at most {percent(proposal['useful_compute'])} useful compute. That leaves out the "
            "short batches and dummies with which each bucket ends an epoch, so one with few rows may cost more than "
            "it saves. Plan again with them for the exact figure. They replace the job's `batch`:"
        )
        lines = [
            f"    - {{length: {bucket['length']}, rows: {bucket['rows']}}}  # {percent(share)} of the rows"
            for bucket, share in zip(proposal["buckets"], proposal["shares"])
        ]
        yield "\n".join(["batch:", "  buckets:", *lines])


def _facts(plan: Plan) -> Iterator[tuple[str, str]]:
    steps, largest = plan["described_steps"], plan["largest_batch"]
    if plan["mix"] != "weighted":
        yield "steps per epoch", _epochs(plan["steps_per_epoch"])
    yield "tokens", f"{plan['tokens']:,} ({short(plan['tokens'] / steps)} a step)"
    yield "rows", f"{plan['rows']:,} ({short(plan['rows'] / steps)} a step)"
    if ramp := plan.get("ramp"):
        yield "ramp", f"{ramp['of']} from {ramp['first']:,} to {ramp['last']:,}"
    if lr := plan.get("lr"):
        yield "learning rate", lr["text"]
    yield "targets", f"{plan['targets']:,}"
    random = percent(plan["random_useful_compute"])
    yield "useful compute", f"{percent(plan['useful_compute'])} (random batches of as many rows: {random})"
    yield "padding", f"{percent(plan['padding_share'])} of the slots"
    yield "balance", f"the mean batch is {percent(plan['balance'])} of the largest in its round"
    if "shapes" in plan:  # an older server does not say
        measured = f" in {plan['measured_steps']:,} of the steps" * (plan["measured_steps"] < steps)
        yield "between steps", f"{_variances(plan, plan)} (0% if all steps are alike)"
        yield "shapes", f"{plan['shapes']:,}{measured}"
    shape = " x ".join(f"{extent:,}" for extent in largest["shape"])
    if widths := largest.get("widths"):
        shape = " + ".join(f"{largest['rows']:,} x {width:,} ({name})" for name, width in widths.items())
    where = f"at step {largest['step']:,} on rank {largest['rank']}, from {largest['source']}"
    searched = "" if largest.get("exact", True) else "; later steps were not searched"
    yield "largest batch", f"{shape} = {largest['slots']:,} slots, {where}{searched}"
    yield "cache", size(plan["cache_bytes"])


def _variances(plan: Plan, figures: Plan) -> str:
    sources = f", {percent(figures['source_variance_between_steps'])} of that in source" * (len(plan["sources"]) > 1)
    return f"{percent(figures['length_variance_between_steps'])} of the variance in length{sources}"


def _suggestion(plan: Plan, trial: Plan) -> RenderableType:
    settings = yaml_line(trial["settings"])
    gain = f"For a compiled model, `{settings}` gives this job {counted(trial['shapes'], 'shape')}"
    if trial["key"] == "stratify":
        gain = f"For steps that are fair samples, `{settings}` leaves {_variances(plan, trial)} between steps"
    return plain(
        f"{gain}. Over an epoch, useful compute would be about {percent(trial['useful_compute'])}, "
        f"in {trial['steps_factor']:.2f} times the steps."
    )


def _epochs(lengths: list[int]) -> str:
    groups = [(steps, len(list(alike))) for steps, alike in itertools.groupby(lengths)]
    if len(groups) > SHOWN_EPOCH_GROUPS:
        return f"{min(lengths):,} to {max(lengths):,}, in {len(lengths):,} epochs"
    return "; ".join(f"{steps:,}" + f" for {count:,} epochs" * (count > 1) for steps, count in groups)


def _stored(source: Plan) -> tuple[str, ...]:
    return f"{source['files']:,}", f"{source['rows']:,}", short(source["tokens"])


def _source(source: Plan) -> tuple[str, ...]:
    lengths, useful = source["lengths"], source["useful_compute"]
    figures = f"{lengths['median']:,}", f"{lengths['longest']:,}", f"{source['passes']:,.2f}", percent(source["share"])
    return source["name"], *_stored(source), *figures, "" if useful is None else percent(useful)


def _change(change: Plan) -> tuple[str, ...]:
    before, after = ("endless" if own is None else f"{own:,}" for own in (change["steps_before"], change["steps"]))
    skipped = change["skipped_rows"]
    return (
        f"{change['step']:,}",
        change["text"],
        f"{before} to {after}" * (before != after),
        f"{skipped:,}" * bool(skipped),
    )


def _changed_rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    for source in *plan["sources"], *plan["eval"]:
        for reason, count in (source["skipped"] | source["cut"]).items():
            lost = source.get("lost", {}).get(reason)  # a broken row has no known size
            sizes = [f"{lost[unit + 's']:,} ({percent(lost[unit + '_share'])})" if lost else "" for unit in UNITS]
            yield source["name"], f"{count:,}", reason if reason in source["cut"] else f"skipped ({reason})", *sizes


def _samples(plan: Plan) -> Iterator[RenderableType]:
    if has_marks(samples := plan.get("samples", [])):
        yield LEGEND
    for (name, is_eval), rows in itertools.groupby(samples, lambda row: (row["source"], row["eval"])):
        is_alone = len(plan["sources"]) + len(plan["eval"]) == 1
        lines = [] if is_alone else [plain(f"{'evaluation set' if is_eval else 'source'} {name}", "bold")]
        for row in rows:
            place = f"row {row['id']}" + f" from {row['offset']}" * bool(row["offset"])
            sizes = f"length {row['length']:,}, {counted(row['targets'], 'target')}"
            lines.append(plain(f"{place}, in {row['file']}: {sizes}", "dim"))
            lines += (plain(f"  {own}") for own in lines_of(row))
        yield Text("\n").join(lines)
