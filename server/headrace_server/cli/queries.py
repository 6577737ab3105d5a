"""Puts a question to a server, or answers it in this process, which then needs no part of the `server` extra."""

import json
from typing import Any

import click

from headrace._runtime.progress import ProgressBar
from headrace._transport.channels import Endpoint, read_token
from headrace.errors import AccessError
from headrace.job import Job
from headrace.job.values import MAX_RANKS
from headrace.version import PROTOCOL
from headrace_proto.v1 import headrace_pb2 as pb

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
    request = pb.InspectRequest(question=question, job=job.to_json(), options=json.dumps(stated), ranks=ranks or 0)
    answer = ask_server(server, token_file, request) if server else _answer_here(request)
    if not (job.ranks or ranks):
        click.echo("headrace: this is for 1 rank. For more, give --ranks: it changes what each step holds.", err=True)
    return answer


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
