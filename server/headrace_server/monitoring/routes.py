"""The pages that tell about jobs. The HTTP port guards them all."""

import json
from collections.abc import Callable
from typing import NamedTuple

from prometheus_client import generate_latest

from headrace_server.monitoring.metrics import registry_of
from headrace_server.monitoring.monitor import Monitor
from headrace_server.pages import status_page


class Page(NamedTuple):
    content_type: str
    body: bytes
    headers: tuple[tuple[str, str], ...] = ()


def routes_of(monitor: Monitor) -> dict[str, Callable[[], Page]]:
    registry = registry_of(monitor)

    def status() -> Page:
        html, policy = status_page(monitor.jobs(history=True))
        headers = (("Content-Security-Policy", f"{policy}; frame-ancestors 'none'"),)
        return Page("text/html; charset=utf-8", html.encode(), headers)

    return {
        "/": status,
        "/status.json": lambda: Page("application/json", json.dumps(monitor.jobs(history=True)).encode()),
        "/metrics": lambda: Page("text/plain; version=0.0.4; charset=utf-8", generate_latest(registry)),
    }
