"""The steps of a whole run."""

import bisect
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from headrace.errors import JobError, LimitError
from headrace.job import Change, Job, LearningRate, Mix
from headrace.job.values import MAX_EPOCHS, MAX_STEPS
from headrace_server.core.arrays import Array, Floats, offsets_of
from headrace_server.planning.catalog import REFERENCE, PassCatalog
from headrace_server.planning.cursors import Position
from headrace_server.planning.learning_rate import Curve, ramp_scale
from headrace_server.planning.mixers import Mixer
from headrace_server.planning.phases import Changes, Phase
from headrace_server.planning.ramps import NEVER, ramp_value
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


class _Mixing:
    """The steps that a mixer makes from one position on."""

    def __init__(self, mixer: Mixer, catalog: PassCatalog, position: Position, clock: Clock) -> None:
        self._mix = functools.partial(mixer.mix, catalog, position, clock)
        self._chunks: Iterator[StepChunk] | None = None
        self._made, self._ahead = 0, deque[StepChunk]()
        self.position: Callable[[], Position] = lambda: position  # after those that were taken

    def take(self, most: int = NEVER) -> tuple[StepChunk, bool]:
        """The next steps, and whether they end their chunk."""
        chunk = self._ahead.popleft() if self._ahead else self._make()
        if not (is_whole := len(chunk.sizes) <= most):
            chunk, others = chunk.split(most)
            self._ahead.appendleft(others)
        self.position = functools.partial(chunk.position_after, len(chunk.sizes))
        return chunk, is_whole

    def coming(self) -> Iterator[StepChunk]:
        """Without taking them."""
        yield from list(self._ahead)
        while True:
            self._ahead.append(self._make())
            yield self._ahead[-1]

    def _make(self) -> StepChunk:
        # A mixer that raised cannot go on, and the cause may pass. So it starts again, and makes the same chunks.
        chunks, self._chunks = self._chunks or itertools.islice(self._mix(), self._made, None), None
        chunk = next(chunks)
        self._chunks, self._made = chunks, self._made + 1
        return chunk


class Schedule:
    """A finite run is planned whole when this is made, and an endless one to its last change and then as asked for."""

    def __init__(self, catalog: PassCatalog, mixer: Mixer, changes: Changes) -> None:
        self.catalog, self.mixer = catalog, mixer  # the catalog and the job end as those of the last phase
        self.job = job = catalog.job
        self._unit = "steps" if job.steps else "tokens" if job.tokens else "epochs"
        self._goal = NEVER if job.epochs == "endless" else job.steps or job.tokens or job.epochs or 1
        self._starts = tuple(change.step for change in changes.all)
        self._builder, self._reached, self._lock = TimelineBuilder(self._starts), Clock(), threading.Lock()
        self._mixing, self._last_pass = _Mixing(mixer, catalog, Position(), Clock()), -1
        self.phases = [Phase(0, None, catalog, np.empty(0, REFERENCE), Curve())]
        for number, change in enumerate(changes.all):
            self._plan_until(change.step)
            self._change(changes, number)
        self._timeline = self._builder.timeline()
        self.length: int | None = None
        if job.epochs != "endless":
            self._plan(self._unit, self._goal, trim=True)
            self.length = len(self._timeline.steps)
        self._stretch(self.length)

    def phase_at(self, step: int) -> Phase:
        return self.phases[self.phase_number(step)]

    def phase_number(self, step: int) -> int:
        return bisect.bisect(self._starts, step)

    def in_phases(self, first: int, stop: int) -> Iterator[tuple[Phase, int, int]]:
        """These steps in parts that each lie in one phase. There is always one."""
        inner = self._starts[bisect.bisect(self._starts, first) : bisect.bisect_left(self._starts, stop)]
        for start, end in itertools.pairwise([first, *dict.fromkeys(inner), stop]):
            yield self.phase_at(start), start, end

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
        parts = [own.curve.factors(self.job.lr, np.arange(a, b)) for own, a, b in self.in_phases(first, stop)]
        return np.concatenate(parts) * ramp_scale(self.job.lr, growth)

    def epoch_at(self, step: int) -> tuple[int, int | None]:
        """A step's epoch, and the first step after that epoch if there is one."""
        if not self.mixer.has_epochs:
            return 0, self.length
        timeline = self.through(step + 1)
        epoch = int(timeline.steps["epoch"][min(step, len(timeline.steps) - 1)])
        return epoch, int(timeline.epoch_bounds[epoch + 1])

    def _plan_until(self, step: int) -> None:
        """Ends the last phase at a change."""
        if step > self._reached.steps:
            self._stretch(None if self._goal == NEVER else self._projected_length())
        while self._reached.steps < step and not self._is_over:
            self._add(*self._mixing.take(step - self._reached.steps))
            self._check_size(1)
        if self._is_over:
            raise JobError(
                f"the change at step {step:,}: it lies past the end of the run, which has {self._end():,} steps; "
                "remove it, or lengthen the run"
            )

    def _change(self, changes: Changes, number: int) -> None:
        change = changes.all[number]
        skipped = self._skip(change)
        position = self._mixing.position()
        catalog, position = changes.apply(number, self.catalog, position)
        # A skip alone leaves the later steps as they were, unless stages count steps or tokens.
        if not change.only_skips or has_stages(self.job):
            catalog.shared.forget_from(
                max([self._last_pass, *(own.number or 0 for own in position.cursors.values())]) + 1
            )
            self._mixing = _Mixing(self.mixer, catalog, position, replace(self._reached, epochs=position.epoch))
        self.catalog, self.job = catalog, catalog.job
        self.phases.append(Phase(change.step, change, catalog, skipped, self.phases[-1].curve, self.phases[-1].length))

    def _skip(self, change: Change) -> Array:
        parts, left = [np.empty(0, REFERENCE)], change.skip or 0
        while left:
            chunk, is_whole = self._mixing.take(left)
            self._pass(chunk, is_whole)
            parts.append(chunk.references)
            left -= len(chunk.sizes)
            if self._is_over:
                raise JobError(
                    f"the change at step {change.step:,}: it skips {change.skip:,} steps, and the run has only "
                    f"{(change.skip or 0) - left:,} left; skip fewer, or lengthen the run"
                )
            self._check_size(1)
        return np.concatenate(parts)

    @property
    def _is_over(self) -> bool:
        return self._reached.at(self._unit) >= self._goal

    def _end(self) -> int:
        """The length of a run that is over."""
        if self._unit == "tokens":
            return int(np.cumsum(self._builder.timeline().steps["tokens"]).searchsorted(self._goal)) + 1
        return self._goal if self._unit == "steps" else self._reached.steps

    def _projected_length(self) -> int:
        """The run's length if no further change came."""
        steps, tokens, chunks = self._reached.steps, self._reached.tokens, self._mixing.coming()
        while self._unit != "steps":
            chunk = next(chunks)
            if self._unit == "tokens" and len(chunk.sizes):
                totals = tokens + np.cumsum(self.catalog.records(chunk.references, "tokens"))
                if (tokens := int(totals[-1])) >= self._goal:
                    ends = np.cumsum(chunk.sizes) * self.catalog.parts - 1
                    return steps + int(totals[ends].searchsorted(self._goal)) + 1
            steps += len(chunk.sizes)
            if self._unit == "epochs" and chunk.epoch + 1 >= self._goal:
                return steps
            _check_limit("steps", steps, MAX_STEPS)
            _check_limit("epochs", chunk.epoch, MAX_EPOCHS)
        return self._goal

    def _stretch(self, length: int | None) -> None:
        """Gives the last phase its part of the rate's curve."""
        phase = self.phases[-1]
        phase.length = length
        if self.job.lr.needs_length:
            phase.curve = phase.curve.stretched(phase.start, length)
        phase.curve.factors(self.job.lr, np.zeros(0))  # refuses a curve that does not fit the run

    def _plan(self, unit: str, goal: int, trim: bool) -> None:
        begun = self._reached.at(unit) if trim else 0  # earlier phases say nothing of this one's pace
        before = self._sizes() if trim else [0] * 3
        self._check_size(1)
        while self._reached.at(unit) < goal:
            self._add(*self._mixing.take())
            growth = (goal - begun) / max(1, self._reached.at(unit) - begun)
            self._check_size(growth if self._reached.at(unit) > begun or not begun else 1, before)
        self._timeline = self._builder.timeline(self._end() if trim else None)

    def _pass(self, chunk: StepChunk, is_whole: bool) -> None:
        """For steps that are served or skipped."""
        assert not self.mixer.has_epochs or chunk.epoch == self._reached.epochs, "a mixer yields one chunk an epoch"
        self._reached = replace(self._reached, epochs=chunk.epoch + is_whole)
        self._last_pass = int(chunk.references["pass"].max(initial=self._last_pass))

    def _add(self, chunk: StepChunk, is_whole: bool) -> None:
        self._pass(chunk, is_whole)
        if not len(chunk.sizes):
            return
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
        self._reached = Clock(self._reached.epochs, self._reached.steps + len(steps), tokens)

    def _sizes(self) -> list[int]:
        return [self._reached.epochs * self.mixer.has_epochs, self._reached.steps, self._builder.rounds]

    def _check_size(self, growth: float, before: Sequence[int] = (0, 0, 0)) -> None:
        """Refuses early, by projecting what is planned so far. Where that is rough, the run gets the benefit."""
        if self._reached.epochs < max(map(len, self.catalog.shards)):
            growth = min(growth, 1)  # the shards still to come may be far larger
        if ramp := self.job.ramp:
            growth = max(min(growth, 1), growth * min(ramp.extremes) / max(ramp.extremes))
        units = "epochs", "steps", "rounds" if self.catalog.parts == 1 else "batches"
        for unit, count, earlier, limit in zip(units, self._sizes(), before, (MAX_EPOCHS, MAX_STEPS, MAX_ROUNDS)):
            _check_limit(unit, earlier + round((count - earlier) * growth), limit)


def _check_limit(unit: str, count: int, limit: int) -> None:
    if count > limit:
        raise LimitError(
            f"the run would take about {count:,} {unit}, past the limit of {limit:,}; "
            "shorten it, or use larger batches or more data"
        )


def has_stages(job: Job) -> bool:
    """Whether a ramp or a weight goes by steps or tokens."""
    return bool(job.ramp and job.ramp.unit != "epochs") or any(
        len(own.weight or ()) > 1 for own in job.sources.values()
    )
