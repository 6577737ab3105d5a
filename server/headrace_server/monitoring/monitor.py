"""Follows the registry and the feeders, and keeps the metrics."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge

from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.monitoring.counts import Counts, Snapshot
from headrace_server.runs.registry import Opening, Trainer
from headrace_server.storage.cache import Cache


class Monitor:
    def __init__(self, cache: Cache) -> None:
        self.counts = Counts()  # of the server's own process
        self.metrics = CollectorRegistry()
        self._tokens = Counter("headrace_tokens_served", "Real tokens handed out.", ["run"], registry=self.metrics)
        self._feeders = Gauge("headrace_feeders", "Feeders that listen.", registry=self.metrics)
        self._served: dict[str, int] = {}
        self._trainers: dict[str, Trainer] = {}
        self._listening: dict[str, dict[str, Any]] = {}
        self._feeders.set_function(lambda: len(self._listening))

    def jobs(self) -> dict[str, Any]:
        trainers = [
            {"run": each.run.name, "rank": each.seat.rank, "step": each.step} for each in [*self._trainers.values()]
        ]
        return {"trainers": trainers, "feeders": list(self._listening.values())}

    def opening_began(self, opening: Opening) -> None:
        pass

    def opening_ended(self, opening: Opening) -> None:
        pass

    def trainer_joined(self, trainer: Trainer) -> None:
        self._trainers[trainer.name] = trainer

    def trainer_reported(self, trainer: Trainer, report: pb.ReportRequest) -> None:
        tokens = sum(received.tokens for received in report.received)
        self._tokens.labels(trainer.run.name).inc(max(0, tokens - self._served.get(trainer.name, 0)))
        self._served[trainer.name] = tokens

    def trainer_left(self, trainer: Trainer) -> None:
        del self._trainers[trainer.name]

    def feeder_started(self, name: str, node: str, address: str, pid: int) -> None:
        self._listening[name] = {"name": name, "node": node, "address": address, "pid": pid}

    def feeder_reported(self, name: str, counts: Snapshot) -> None:
        pass

    def feeder_ended(self, name: str, reason: str) -> None:
        self._listening.pop(name, None)
