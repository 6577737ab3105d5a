"""The steps of a whole run."""

import threading

import numpy as np

from headrace.errors import LimitError
from headrace.job import Job, LearningRate, Mix
from headrace.job.values import MAX_EPOCHS, MAX_STEPS
from headrace_server.core.arrays import Floats, offsets_of
from headrace_server.planning.catalog import PassCatalog
from headrace_server.planning.learning_rate import lr_factors, ramp_scale
from headrace_server.planning.mixers import Mixer
from headrace_server.planning.ramps import ramp_value
from headrace_server.planning.timeline import STEP, Clock, StepChunk, Timeline, TimelineBuilder

MAX_ROUNDS = 200_000_000


def eval_job(job: Job, name: str) -> Job:
    """The job that serves one evaluation set once, in order."""
    source = job.eval[name]
    plain = {"epochs": 1, "steps": None, "tokens": None, "accumulate": 1, "shuffle": False, "curriculum": 0}
    plain["stratify"] = False
    unscheduled: dict[str, object] = {"ramp": None, "mix": Mix(), "lr": LearningRate(), "normalize": "step", "eval": {}}
    own = {"sources": {name: source.model_copy(update={"batch": None})}, "batch": job.eval_batch_of(source)}
    return job.model_copy(update=plain | unscheduled | own)


class Schedule:
    """A finite run is planned whole when this is made. An endless one is planned as far as it is asked for."""

    def __init__(self, catalog: PassCatalog, mixer: Mixer) -> None:
        self.catalog, self.mixer = catalog, mixer
        self.job = job = catalog.job
        self._timeline = TimelineBuilder().timeline()
        self._lock = threading.Lock()
        self._restart()
        self.length: int | None = None
        if job.epochs != "endless":
            unit = "steps" if job.steps else "tokens" if job.tokens else "epochs"
            self._plan(unit, job.steps or job.tokens or job.epochs or 1, trim=True)
            self.length = len(self._timeline.steps)
        lr_factors(job.lr, self.length, np.zeros(0))  # refuses a curve that does not fit the run

    def through(self, stop: int) -> Timeline:
        """A timeline with at least the steps before `stop`, or all that the run has."""
        if self.length is None and len(self._timeline.steps) < stop:
            with self._lock:
                if (planned := len(self._timeline.steps)) < stop:
                    self._plan("steps", max(stop, min(planned + min(planned, 4096), MAX_STEPS)), trim=False)
        return self._timeline

    def lr_factors(self, first: int, stop: int) -> Floats:
        """It reaches past the end of the run, where a scheduler stands after its last step."""
        steps, positions = self.through(stop).steps, np.arange(first, stop)
        growth = steps["ramp"][np.minimum(positions, len(steps) - 1)] / steps["ramp"][0]
        return lr_factors(self.job.lr, self.length, positions) * ramp_scale(self.job.lr, growth)

    def epoch_at(self, step: int) -> tuple[int, int | None]:
        """A step's epoch, and the first step after that epoch if there is one."""
        if not self.mixer.has_epochs:
            return 0, self.length
        timeline = self.through(step + 1)
        epoch = int(timeline.steps["epoch"][min(step, len(timeline.steps) - 1)])
        return epoch, int(timeline.epoch_bounds[epoch + 1])

    def _restart(self) -> None:
        self._chunks = self.mixer.mix(self.catalog)
        self._builder = TimelineBuilder()
        self._reached = Clock()

    def _plan(self, unit: str, goal: int, trim: bool) -> None:
        try:
            while self._reached.at(unit) < goal:
                self._add(next(self._chunks))
                self._check_size(goal / max(1, self._reached.at(unit)))
        except BaseException:
            self._restart()  # a mixer that raised cannot go on, and the cause may pass
            raise
        stop = None
        if trim and unit == "steps":
            stop = goal
        elif trim and unit == "tokens":
            stop = int(np.cumsum(self._builder.timeline().steps["tokens"]).searchsorted(goal)) + 1
        self._timeline = self._builder.timeline(stop)

    def _add(self, chunk: StepChunk) -> None:
        assert not self.mixer.has_epochs or chunk.epoch == self._reached.epochs, "a mixer yields one chunk an epoch"
        ramp = self.job.ramp
        steps = np.empty(len(chunk.sizes), STEP)
        steps["epoch"] = chunk.epoch
        steps["ramp"] = ramp_value(ramp, chunk.epoch) if ramp and ramp.of != "accumulate" else chunk.accumulate
        steps["rounds"] = chunk.sizes
        steps["mean_targets"] = chunk.mean_targets
        records, starts = self.catalog.records(chunk.references), offsets_of(chunk.sizes)[:-1] * self.catalog.parts
        for field in ("rows", "tokens", "targets", "slots"):
            steps[field] = np.add.reduceat(records[field], starts)
        steps["bytes"] = np.add.reduceat(self.catalog.bytes_of(chunk.references, records), starts)
        self._builder.add(chunk.epoch, steps, chunk.references)
        tokens = self._reached.tokens + int(steps["tokens"].sum())
        self._reached = Clock(chunk.epoch + 1, self._reached.steps + len(steps), tokens)

    def _check_size(self, growth: float) -> None:
        """Refuses early, by projecting what is planned so far. Where that is rough, the run gets the benefit."""
        if self._reached.epochs < max(map(len, self.catalog.shards)):
            growth = min(growth, 1)  # the shards still to come may be far larger
        if ramp := self.job.ramp:
            growth = max(min(growth, 1), growth * min(ramp.extremes) / max(ramp.extremes))
        epochs = self._reached.epochs if self.mixer.has_epochs else 0
        sizes = ("epochs", epochs, MAX_EPOCHS), ("steps", self._reached.steps, MAX_STEPS)
        for unit, count, limit in (
            *sizes,
            ("rounds" if self.catalog.parts == 1 else "batches", self._builder.rounds, MAX_ROUNDS),
        ):
            if round(count * growth) > limit:
                raise LimitError(
                    f"the run would take about {round(count * growth):,} {unit}, past the limit of {limit:,}; "
                    "shorten it, or use larger batches or more data"
                )
