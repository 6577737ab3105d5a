"""`headrace serve`: its flags and its log."""

import importlib.util
import json
import logging
import os
import re
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeVar

import click

from headrace.errors import UsageError
from headrace_server.cli.amounts import BYTES, amount
from headrace_server.core.settings import Settings

Command = TypeVar("Command", bound=Callable[..., Any])
PORT, FILE = click.IntRange(0, 65_535), click.Path(path_type=Path)
MOST_FEEDERS = 4096
SERVER_MODULES = "ray", "prometheus_client", "psutil", "grpc_health", "grpc_reflection", "uvicorn"


class Root(click.types.StringParamType):
    name = "path"
    envvar_list_splitter = ","  # not a colon, which URLs have


def flag(name: str, help: str, **more: Any) -> Callable[[Command], Command]:
    """Every flag can come from the environment too."""
    field = name.replace("-", "_")
    more.setdefault("default", getattr(Settings, field, None))
    variable = f"HEADRACE_{field.upper()}"
    return click.option(f"--{name}", help=help, envvar=variable, show_envvar=True, show_default=True, **more)


def _port_range(_: click.Context, __: click.Parameter, text: str | None) -> range | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+)-(\d+)", text)) or not 0 < int(found[1]) <= int(found[2]) < 2**16:
        raise click.BadParameter("write it as FIRST-LAST, as in 7080-7089")
    return range(int(found[1]), int(found[2]) + 1)


def _feeder_count(_: click.Context, __: click.Parameter, text: str | None) -> int | range | None:
    if text is None:
        return None
    if found := re.fullmatch(r"\s*\+?(\d{1,9})(?::(\d{1,9}))?\s*", text):
        least, most = int(found[1]), int(found[2] or found[1])
        if least <= most <= MOST_FEEDERS:
            return range(least, most + 1) if least < most else least
    raise click.BadParameter(f"write a number up to {MOST_FEEDERS:,}, or LEAST:MOST, as in 2:16")


@click.command()
@flag("host", "The address to listen on. Any but loopback needs --token-file or --users, and TLS or --insecure.")
@flag("port", "The gRPC port, for trainers. 0 takes a free one, which the log names.", type=PORT)
@flag("http-port", "The port of the status page, /metrics, /healthz and /readyz. 0 as above.", type=PORT)
@flag(
    "cache",
    "Where prepared data is kept: a folder that all nodes share, or s3://bucket/prefix. Default: ~/.cache/headrace.",
    metavar="PATH",
)
@flag("local-cache", "With a cache in S3, the folder where each machine keeps what it reads.", type=FILE)
@flag(
    "local-cache-size",
    "The most that this folder holds on each machine, as in 500GB. Default: 20GB.",
    callback=amount(BYTES, "20GB or 1TiB"),
    metavar="SIZE",
)
@flag(
    "data-root",
    "A folder or URL that jobs may read under, but for those of --users; repeatable. Default: here.",
    type=Root(),
    multiple=True,
)
@flag("ray-address", "A Ray cluster to join from one of its nodes, or `auto`. Default: start a private Ray.")
@flag(
    "feeders",
    "Feeder processes, or a range such as 2:16 to scale by how long trainers wait. Default: one a worker node, "
    "and at least two.",
    callback=_feeder_count,
    metavar="COUNT",
)
@flag("feeder-ports", "Ports for feeders, as FIRST-LAST. Default: any.", callback=_port_range, metavar="RANGE")
@flag(
    "feeder-memory",
    "MiB of cut windows that each feeder keeps; up to 8 times that if it would keep cutting them again.",
    type=click.IntRange(1),
)
@flag(
    "row-workers",
    "Processes in which a feeder decodes and processes each job's rows. Default: one a core, up to 16.",
    type=click.IntRange(1, 1024),
)
@flag("row-timeout", "Seconds that decoding one row may take, and processing it.", type=click.FloatRange(0.1, 86_400))
@flag("token-file", "A file with the token that every call must carry.", type=FILE)
@flag("users", "A YAML file of users, each with a token and data roots. It is read again when it changes.", type=FILE)
@flag("status-token-file", "A file with a second token, which opens only the HTTP port.", type=FILE)
@flag("public-status", "Let anyone who reaches the HTTP port see job names and metrics.", is_flag=True)
@flag("tls-cert", "The server's certificate chain, as PEM, for gRPC and HTTP.", type=FILE)
@flag("tls-key", "Its private key. Every node must have the TLS files, at the same paths.", type=FILE)
@flag("tls-client-ca", "Admit only gRPC clients whose certificate this authority signed.", type=FILE)
@flag("insecure", "Allow a host other than loopback without TLS.", is_flag=True)
@flag("max-jobs", "Jobs that may be open at once.", type=click.IntRange(1))
@flag("max-streams", "Trainers that may be connected, and reads that each feeder takes.", type=click.IntRange(1, 2**20))
@flag("drain-seconds", "How long reads under way may take to end at SIGTERM.", type=click.FloatRange(0, 3600))
@flag(
    "pause-seconds",
    "How long a job may take no batch, as when it saves, before the status page calls it stalled.",
    type=click.FloatRange(1, 86_400),
)
@flag("log-format", "How to write the log.", type=click.Choice(["text", "json"], False), default="text")
@flag("log-level", "The least to log.", type=click.Choice(["debug", "info", "warning"], False), default="info")
def serve(log_format: str, log_level: str, **settings: Any) -> None:
    """Run the service."""
    if missing := [name for name in SERVER_MODULES if importlib.util.find_spec(name) is None]:
        raise UsageError(f"the server needs {', '.join(missing)}; install Headrace with its extra `server`")
    for root in settings["data_root"]:
        if "://" not in root and not Path(root).expanduser().exists():
            raise UsageError(f"the data root {root} does not exist; check --data-root")
    _start_logging(log_format, log_level)
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    from headrace_server.service import Service

    Service(Settings(**settings)).run()


class JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(line | ({"traceback": self.formatException(record.exc_info)} if record.exc_info else {}))


def _start_logging(style: str, level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines() if style == "json" else logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
    logging.getLogger("headrace").setLevel(level.upper())
