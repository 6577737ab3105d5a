"""`headrace jobs`: the status page, in a terminal."""

import contextlib
import time
from collections.abc import Iterator
from typing import cast

import click
from rich.console import Group, RenderableType
from rich.live import Live

from headrace._transport.channels import DEFAULT_PORT
from headrace.errors import UnavailableError
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.cli import queries
from headrace_server.cli.printing import console, finding_text, plain, print_json, table
from headrace_server.core.findings import finding
from headrace_server.core.formatting import duration, percent, short, size
from headrace_server.monitoring.status import (
    FailedOpening,
    FeederStatus,
    JobStatus,
    OpeningStatus,
    PlacedFinding,
    RankStatus,
    ServerStatus,
    placed,
)

WATCH_SECONDS = 2
SHOWN_ENDED = 8
NEARBY = f"127.0.0.1:{DEFAULT_PORT}"
SERVER_HELP = f"The server. Default: HEADRACE_SERVER, or {NEARBY}."


@click.command()
@click.option("--server", metavar="HOST:PORT", envvar="HEADRACE_SERVER", default=NEARBY, help=SERVER_HELP)
@queries.token_option
@click.option("--by-rank", is_flag=True, help="List the ranks of every job, and not only of one in trouble.")
@click.option("--watch", is_flag=True, help="Update until Ctrl-C.")
@queries.json_option
def jobs(server: str, token_file: str | None, by_rank: bool, watch: bool, as_json: bool) -> None:
    """Show what is wrong, and what is running."""
    if watch and as_json:
        raise click.UsageError("--watch has no meaning with --json; leave one out")

    def ask() -> ServerStatus:
        return cast(ServerStatus, queries.ask_server(server, token_file, pb.InspectRequest(question="jobs")))

    if as_json:
        print_json(ask())
    elif not watch:
        console().print(_screen(ask(), by_rank))
    else:
        live = Live(_screen(ask(), by_rank), console=console(), auto_refresh=False)
        with live, contextlib.suppress(KeyboardInterrupt):
            while True:
                live.refresh()
                time.sleep(WATCH_SECONDS)
                try:
                    live.update(_screen(ask(), by_rank))
                except UnavailableError as error:  # it may be restarting
                    live.update(plain(str(error), "red"))


def _screen(status: ServerStatus, by_rank: bool) -> Group:
    return Group(*[each for part in _parts(status, by_rank) for each in ("", part)][1:])


def _parts(status: ServerStatus, by_rank: bool) -> Iterator[RenderableType]:
    if status.get("state") == "stopping":
        yield plain("The server is shutting down. These are the jobs as they last ran.", "yellow")
    findings = status.get("findings") or _findings_of_an_older_server(status)
    yield Group(*(finding_text(own, _about(own, status["time"])) for own in findings)) if findings else "No findings."
    running = [job for job in status["jobs"] if job["state"] == "running"]
    latest = len(running) + SHOWN_ENDED
    shown = [job for number, job in enumerate(status["jobs"]) if number < latest or job["findings"]]
    if shown:
        headings = ["job", "state", ">step", ">epoch", ">ranks", ">tokens/s", ">waiting", ">padding", ">left"]
        yield table(headings, map(_job, shown))
    if not running and not status["opening"]:
        yield plain("No job is running.")
    for job in running:
        if by_rank or any(own["rank"] is not None for own in job["findings"]):
            headings = [">rank", "host", "state", ">step", ">behind", ">waiting", ">tokens/s", ">reconnects"]
            yield Group(plain(f"{_name(job)}:"), table(headings, map(_rank, job["ranks"])))
    for each in status["opening"]:
        done = f" ({each['done']:,} of {each['total']:,})" if each["total"] else ""
        yield plain(f"{_name(each)} has been opening for {duration(each['seconds'])}: {each['stage']}{done}")
    if not status["cache"]:  # the rest is for admins
        return
    headings = ["feeder", "node", "address", ">process", ">reads", ">sending", ">sent"]
    yield table(headings, map(_feeder, status["feeders"]))
    cache = status["cache"]
    held = f" holds {size(cache['bytes'])}" if "bytes" in cache else " is being measured"
    free = f", and its disk has {size(cache['free_bytes'])} free" if "free_bytes" in cache else ""
    yield plain(f"The cache at {cache['folder']}{held}{free}.")


def _findings_of_an_older_server(status: ServerStatus) -> list[PlacedFinding]:
    """It has no list of all, and its texts hold their remedies."""
    if "findings" in status:
        return []
    told = [(job, own["kind"], own["text"], None) for job in status["jobs"] for own in job["findings"]]
    refused = [(own, "refused", f"It was refused: {own['error']}", own["time"]) for own in status["failures"]]
    found = [placed(finding(kind, text, ""), "", _name(job), time) for job, kind, text, time in (*told, *refused)]
    problem = status.get("users_problem")
    return found + [placed(finding("users_file", f"Not in force: {problem}.", ""))] * bool(problem)


def _about(own: PlacedFinding, now: float) -> str:
    name = f"{own['user']}/{own['job']}" if own["user"] else own["job"] or "the server"
    times = f"{own['count']:,} times, last " * (own["count"] > 1)
    return name if own["ended"] is None else f"{name} ({times}{duration(now - own['ended'])} ago)"


def _name(job: JobStatus | OpeningStatus | FailedOpening) -> str:
    return f"{job['user']}/{job['name']}" if job.get("user") else job["name"]  # an older server has no users


def _job(job: JobStatus) -> tuple[str, ...]:
    running = job["state"] == "running"
    return (
        _name(job),
        job["state"],
        f"{job['step']:,}" + ("" if job["steps"] is None else f"/{job['steps']:,}"),
        str(job["epoch"]),
        f"{job['connected_ranks']}/{job['world_size']}" if running else str(job["world_size"]),
        short(job["tokens_per_second"]) if running else "",
        percent(job["wait_share"]),
        percent(job["padding_share"]),
        "" if job["seconds_left"] is None else duration(job["seconds_left"]),
    )


def _rank(rank: RankStatus) -> tuple[str, ...]:
    step = "-" if rank["state"] == "missing" else f"{rank['step']:,}"
    rates = f"{rank['lag_steps']:,}", percent(rank["wait_share"]), short(rank["tokens_per_second"])
    known = rates if rank["state"] == "ok" else "-" * len(rates)
    return str(rank["rank"]), rank["host"] or "-", rank["state"], step, *known, f"{rank['reconnects']:,}"


def _feeder(feeder: FeederStatus) -> tuple[str, ...]:
    numbers = str(feeder["pid"]), str(feeder["reads"]), size(feeder["bytes_per_second"]) + "/s"
    return feeder["name"], feeder["node"], feeder["address"], *numbers, size(feeder["sent_bytes"])
