"""A monitor that is told of made-up trainers, on a clock of its own."""

import itertools
import random
from concurrent.futures import Future

from headrace.errors import DataError
from headrace.job import Job
from headrace_proto.v1 import headrace_pb2 as pb
from headrace_server.coordinator.registry import Lease, Trainer
from headrace_server.core.tasks import TaskRunner, in_background
from headrace_server.core.users import OPERATOR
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

    def open(self, user=OPERATOR, **keys):
        job = Job.load({"name": "lm", "sources": self.path, "batch": {"max_rows": 2}, "steps": 5000} | keys)
        spec, runner = RunSpec(job, 1), TaskRunner()
        runs = LoadedRuns(self.cache, Roots())
        runs = runs.of(user) if user.name else runs
        lease = Lease(spec, runner, in_background(lambda: Opener(runs).open(spec, runner)), user=user)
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

    def report_for(self, trainers, seconds, step_of, **fields):
        """Each trainer reports once a second, at a moment of its own. A field is a function of rank and time."""
        chance, start = random.Random(0), int(self.now) + 1
        moments = sorted((chance.random(), number) for number in range(len(trainers)))
        for second, (moment, number) in itertools.product(range(start, start + seconds), moments):
            self.now, rank = second + moment, trainers[number].rank_spec.rank
            own = {name: of(rank, self.now) for name, of in fields.items()}
            self.report(trainers[number], step=int(step_of(rank, self.now)), **own)

    def train(self, trainers, seconds, step_of=lambda rank, now: 5 * now, **fields):
        """As trainers that are in their loops."""
        self.report_for(trainers, seconds, step_of, active_seconds=lambda rank, now: now, **fields)

    def refuse(self, name, error="no such file", user=OPERATOR):
        job = Job.load({"name": name, "sources": "absent", "batch": {"max_rows": 2}})
        self.monitor.opening_began(opening := Lease(RunSpec(job, 1), TaskRunner(), Future(), user=user))
        opening.future.set_exception(DataError(error))
        self.monitor.opening_ended(opening)

    def scrape(self):
        return exposition(self.monitor)

    def tokens(self):
        return value(self.scrape(), "tokens_served_total", run="lm")

    def job(self):
        return self.monitor.jobs()["jobs"][0]

    def findings(self):
        return [(finding["kind"], finding["rank"]) for finding in self.job()["findings"]]
