"""The pages that tell about jobs. The HTTP port guards them all."""

from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import generate_latest

from headrace_server.monitoring.monitor import Monitor


class Page(NamedTuple):
    content_type: str
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()


def routes_of(monitor: Monitor) -> dict[str, Callable[[], Page]]:
    return {"/metrics": lambda: Page("text/plain; version=0.0.4; charset=utf-8", generate_latest(monitor.metrics))}
