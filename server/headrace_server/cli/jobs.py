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
from headrace_server.cli.printing import console, plain, print_json, table
from headrace_server.core.formatting import duration, percent, short, size
from headrace_server.monitoring.status import FeederStatus, JobStatus, RankStatus, ServerStatus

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
    """Show what is running, and which rank is behind."""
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
    running = [job for job in status["jobs"] if job["state"] == "running"]
    shown = status["jobs"][: len(running) + SHOWN_ENDED]
    if shown:
        headings = ["job", "state", ">step", ">epoch", ">ranks", ">tokens/s", ">waiting", ">padding", ">left"]
        yield table(headings, map(_job, shown))
    if not running and not status["opening"]:
        yield plain("No job is running.")
    for job in running:
        lines: list[RenderableType] = [plain(f"{job['name']}: {each['text']}", "yellow") for each in job["findings"]]
        if lines or by_rank:
            headings = [">rank", "host", "state", ">step", ">behind", ">waiting", ">tokens/s", ">reconnects"]
            yield Group(*(lines or [plain(f"{job['name']}:")]), table(headings, map(_rank, job["ranks"])))
    for each in status["opening"]:
        done = f" ({each['done']:,} of {each['total']:,})" if each["total"] else ""
        yield plain(f"{each['name']} has been opening for {duration(each['seconds'])}: {each['stage']}{done}")
    for failure in status["failures"]:
        ago = duration(status["time"] - failure["time"])
        yield plain(f"{failure['name']} was refused {ago} ago: {failure['error']}", "red")
    headings = ["feeder", "node", "address", ">process", ">reads", ">sending", ">sent"]
    yield table(headings, map(_feeder, status["feeders"]))
    cache = status["cache"]
    held = f" holds {size(cache['bytes'])}" if "bytes" in cache else " is being measured"
    free = f", and its disk has {size(cache['free_bytes'])} free" if "free_bytes" in cache else ""
    yield plain(f"The cache at {cache['folder']}{held}{free}.")


def _job(job: JobStatus) -> tuple[str, ...]:
    running = job["state"] == "running"
    return (
        job["name"],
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
    steps = f"{rank['step']:,}", f"{rank['lag_steps']:,}"
    rates = percent(rank["wait_share"]), short(rank["tokens_per_second"])
    return str(rank["rank"]), rank["host"], rank["state"], *steps, *rates, f"{rank['reconnects']:,}"


def _feeder(feeder: FeederStatus) -> tuple[str, ...]:
    numbers = str(feeder["pid"]), str(feeder["reads"]), size(feeder["bytes_per_second"]) + "/s"
    return feeder["name"], feeder["node"], feeder["address"], *numbers, size(feeder["sent_bytes"])
