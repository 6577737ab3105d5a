"""A monitor that is told of made-up trainers, on a clock of its own."""

import itertools

from headrace.job import Job
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.registry import Lease, Trainer
from headrace_server.core.tasks import TaskRunner, in_background
from headrace_server.ingest.files import Roots
from headrace_server.monitoring.metrics import exposition
from headrace_server.monitoring.monitor import Monitor
from headrace_server.runs.loaded import LoadedRuns
from headrace_server.runs.opening import Opener
from headrace_server.runs.requests import RunSpec
from headrace_server.storage.cache import Cache
from tests.monitoring.support import value
from tests.support.data import random_lengths, write_tokens


class SimulatedServer:
    def __init__(self, folder):
        self.now, self.cache = 0.0, Cache()
        self.monitor = Monitor(self.cache, lambda: self.now, sample_seconds=None)
        self.path = write_tokens(folder / "rows.parquet", random_lengths(2000))
        self._names = map(str, itertools.count())

    def open(self, **keys):
        job = Job.load({"name": "lm", "sources": self.path, "batch": {"max_rows": 2}, "steps": 5000} | keys)
        spec, runner = RunSpec(job, 1), TaskRunner()
        lease = Lease(spec, runner, in_background(lambda: Opener(LoadedRuns(self.cache, Roots())).open(spec, runner)))
        lease.opened.close()
        return lease

    def join(self, run, rank=0, world=1, name=None, returning=False, step=0):
        rank_spec = pb.Seat(rank=rank, world_size=world)
        trainer = Trainer(name or next(self._names), run, rank_spec, f"ipv4:10.0.0.{rank % 250}:5000", returning, step)
        self.monitor.trainer_joined(trainer)
        return trainer

    def world(self, size, **keys):
        run = self.open(**keys)
        return [self.join(run, rank, size) for rank in range(size)]

    def report(self, trainer, step=1, tokens=0, **fields):
        fields.setdefault("received", [pb.Received(source="train", tokens=tokens, batches=step)])
        self.monitor.trainer_reported(trainer, pb.ReportRequest(step=step, **fields))
        if fields.get("leaving"):
            self.monitor.trainer_left(trainer)

    def scrape(self):
        return exposition(self.monitor)

    def tokens(self):
        return value(self.scrape(), "tokens_served_total", run="lm")

    def job(self):
        return self.monitor.jobs()["jobs"][0]

    def findings(self):
        return [(finding["kind"], finding["rank"]) for finding in self.job()["findings"]]
