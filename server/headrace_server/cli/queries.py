"""Puts a question to a server, or answers it in this process, which then needs no part of the `server` extra."""

import json
import os
from pathlib import Path
from typing import Any

import click

from headrace._runtime.progress import ProgressBar
from headrace._runtime.states import STATE_FILE, Saved, parse_state, resumed_job, state_dict
from headrace._transport.channels import Endpoint, read_token
from headrace.errors import AccessError, StateError
from headrace.job import Job
from headrace.job.values import MAX_RANKS
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb

MAX_STATE_BYTES = 64 * 2**20

job_argument = click.argument("job_file", metavar="JOB")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
token_option = click.option(
    "--token-file", metavar="FILE", help="A file with the server's token. Default: HEADRACE_TOKEN."
)
server_option = click.option(
    "--server",
    metavar="HOST:PORT",
    envvar="HEADRACE_SERVER",
    help="Ask this server. Default: HEADRACE_SERVER, or with none, work here with the cache at HEADRACE_CACHE.",
)
ranks_option = click.option(
    "--ranks",
    type=click.IntRange(1, MAX_RANKS),
    help="The world size at the run's first start, for a job with no `ranks`. Default: 1.",
)
state_option = click.option(
    "--state",
    metavar="FILE",
    help="A loader's state as JSON, or a checkpoint's folder. It gives the run's ranks, and its calls of `change`.",
)


def ask_server(server: str, token_file: str | None, request: pb.InspectRequest) -> dict[str, Any]:
    from headrace_server.api.inspect_client import ask

    request.protocol = PROTOCOL
    endpoint = Endpoint.of(server, read_token(token_file) if token_file else None)
    try:
        answer: dict[str, Any] = ask(endpoint, request, ProgressBar(shown=True))
    except AccessError as error:  # the server words its remedy for a loader
        raise AccessError(str(error).replace("as `token`", "with --token-file")) from None
    return answer


def ask_about_job(
    question: str, job_file: str, server: str | None, token_file: str | None, ranks: int | None, options: dict[str, Any]
) -> dict[str, Any]:
    job = Job.load(job_file)
    stated = {name: value for name, value in options.items() if value is not None}
    if "state" in stated:
        saved = _read_state(Path(stated["state"]).expanduser())
        assert saved.state
        job, stated["state"] = resumed_job(job, saved), state_dict(saved.state, saved.state.step, ())
    request = pb.InspectRequest(question=question, job=job.to_json(), options=json.dumps(stated), ranks=ranks or 0)
    answer = ask_server(server, token_file, request) if server else _answer_here(request)
    if not (job.ranks or ranks or "state" in stated):
        click.echo("headrace: this is for 1 rank. For more, give --ranks: it changes what each step holds.", err=True)
    return answer


def _read_state(path: Path) -> Saved:
    path = path / STATE_FILE if os.path.isdir(path) else path  # noqa: PTH112 (Path's own raises for a long name)
    remedy = "write it with `json.dump(loader.state_dict(), file)`"
    try:
        with path.open("rb") as file:
            return parse_state(json.loads(file.read(MAX_STATE_BYTES)))
    except OSError as error:
        raise StateError(f"cannot read the state {path} ({error.strerror}); check --state, or {remedy}") from None
    except (ValueError, RecursionError):
        raise StateError(f"{path} is not JSON; {remedy}") from None


def _answer_here(request: pb.InspectRequest) -> dict[str, Any]:
    from headrace_server.ingest.files import Roots
    from headrace_server.inspection.queries import Query
    from headrace_server.local import open_here
    from headrace_server.runs.loaded import LoadedRuns
    from headrace_server.runs.opening import Opener
    from headrace_server.storage.cache import Cache

    question, cache, show = Query.read(request), Cache(), ProgressBar(shown=True)
    assert question.spec
    opener = Opener(LoadedRuns(cache, Roots()))
    try:
        opened, answer = open_here(opener, question.spec, lambda own: question.answer(own.run, cache), show)
    finally:
        show(None)
    opened.close()
    return answer
