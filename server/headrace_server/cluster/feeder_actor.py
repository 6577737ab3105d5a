"""One feeder, as a Ray actor with a gRPC port of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from headrace_server.api.feeder import FeederService
from headrace_server.api.ports import Port
from headrace_server.cluster.nodes import NodeCheck
from headrace_server.core.counters import Counts, Snapshot
from headrace_server.core.row_workers import RowLimits
from headrace_server.core.settings import Listening
from headrace_server.core.users import Accounts
from headrace_server.feeding.feeder import Feeder
from headrace_server.ingest.files import Roots
from headrace_server.runs.loaded import LoadedRuns

Result = TypeVar("Result")


@dataclass(frozen=True)
class FeederSettings:
    node_check: NodeCheck
    listening: Listening
    ports: Sequence[int]
    memory_bytes: int
    roots: Roots
    rows: RowLimits | None = None


class FeederActor:
    def __init__(self) -> None:
        self._counts = Counts()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="headrace-grpc", daemon=True).start()

    def start(self, settings: FeederSettings, host: str) -> tuple[int, int]:
        """Its port, and its process."""
        settings.node_check.check()
        self._users = settings.listening.users
        feeder = Feeder(
            LoadedRuns(settings.node_check.cache, settings.roots, settings.memory_bytes), rows=settings.rows
        )

        async def listen() -> int:
            self._service = FeederService(feeder, settings.listening.max_streams, self._counts)
            self._port = Port(settings.listening, self._counts, self._service)
            return await self._port.start(host, settings.ports)

        return self._on_loop(listen()), os.getpid()

    def heartbeat(self, accounts: Accounts | None) -> Snapshot:
        """It goes through the event loop, so an answer shows that calls are being taken."""
        self._users.replace(accounts)  # only the server reads the users file

        async def tidy() -> Snapshot:
            self._service.tidy()
            return self._counts.snapshot()

        return self._on_loop(tidy())

    def drain(self, seconds: float) -> None:
        self._on_loop(self._port.drain(seconds))

    def _on_loop(self, coroutine: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
