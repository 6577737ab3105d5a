"""A run's epochs, ramp and learning rate: their names, where they turn, and where they do not fit the run."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from headrace.job.schedules import DECAYING
from headrace_server.core.arrays import Ints
from headrace_server.core.findings import Finding, finding
from headrace_server.core.formatting import counted, percent
from headrace_server.planning.learning_rate import decay_start, lr_factors, warmup_steps
from headrace_server.planning.schedule import Schedule

MOST_MARKS = 100  # of each kind
# A rate may be 0 for this share of the steps, and a curve may be longer than the run by this share of itself.
IDLE_SHARE, UNUSED_SHARE = 0.02, 0.1
# As shares of the run.
LONGEST_WARMUP, SHORTEST_CURVE = 0.5, 0.5
# A number would be wrong again as soon as the remedy of another finding changed the step count.
WHOLE_RUN = {"lr": {"steps": None}}


def describe_schedules(schedule: Schedule, stop: int) -> dict[str, Any]:
    job, steps = schedule.job, schedule.through(stop).steps[:stop]
    marks = [("epoch", step, f"epoch {steps['epoch'][step]:,} begins") for step in _turns(steps["epoch"])]
    if job.ramp:
        marks += [("ramp", step, f"{job.ramp.of} becomes {steps['ramp'][step]:,}") for step in _turns(steps["ramp"])]
    turns = _rate_turns(schedule)
    marks += [("rate", step, text) for text, step in turns.items() if 0 < step < stop]
    warmup = f", after {counted(turns['warm-up ends'], 'step')} of warm-up" * bool(turns["warm-up ends"])
    floor = f", down to {job.lr.end_ratio:g}" * (job.lr.schedule in DECAYING)
    length = f" at step {job.lr.steps or 0:,}" * bool(job.lr.steps and floor)
    scaled = f", scaled with the ramp ({job.lr.scale})" * bool(job.lr.scale)
    return {
        "lr": {"schedule": job.lr.schedule, "text": f"{job.lr.schedule}{warmup}{floor}{length}{scaled}"},
        "marks": [{"kind": kind, "step": step, "text": text} for kind, step, text in sorted(marks, key=lambda m: m[1])],
    }


def _turns(values: Ints) -> list[int]:
    """The steps at which a value changes, or evenly spaced ones among them."""
    steps = np.flatnonzero(np.diff(values)) + 1
    return [int(step) for step in steps[:: -(-len(steps) // MOST_MARKS) or 1]]


def _rate_turns(schedule: Schedule) -> dict[str, int]:
    lr = schedule.job.lr
    total = lr.steps or schedule.phases[-1].curve.total or schedule.length or 0
    places = {"warm-up ends": warmup_steps(lr, total)}
    places |= {"decay begins": decay_start(lr, total)} if lr.schedule == "wsd" else {}
    places |= {"decay ends": total} if lr.schedule in DECAYING else {}
    return {text: _step_at(schedule, place) for text, place in places.items()}


def _step_at(schedule: Schedule, place: int) -> int:
    """Changes stretch the rate's curve, so a place on it is not always that step."""
    curve = next(own.curve for own in reversed(schedule.phases) if own.curve.position <= place)
    if curve.total is None or curve.length is None or curve.total == curve.position:
        return place
    return round(curve.start + (place - curve.position) * (curve.length - curve.start) / (curve.total - curve.position))


def zero_rate(schedule: Schedule) -> Iterator[Finding]:
    lr, length = schedule.job.lr, schedule.length
    if not lr.steps or lr_factors(lr, length, np.array([2**53]))[0] > 1e-12:
        return
    cause = f"as `lr.steps` ends the schedule at step {lr.steps:,}. Those steps teach the model nothing."
    if length is None:
        text = f"The learning rate is 0 for the rest of this endless run, {cause}"
        remedy = "End the run there, with this in place of `epochs`, or keep a rate with `lr.end_ratio`."
        yield finding("zero_rate", text, remedy, setting={"steps": lr.steps})
    elif (idle := length - lr.steps) > IDLE_SHARE * length:
        text = f"The learning rate is 0 for {percent(idle / length)} of the steps ({idle:,} of {length:,}), {cause}"
        yield finding("zero_rate", text, "Let the schedule follow the run's length:", setting=WHOLE_RUN)


def unfinished_schedules(schedule: Schedule) -> Iterator[Finding]:
    """Of a run that ends before its rate or its ramp gets where the job says."""
    job, lr = schedule.job, schedule.job.lr
    if (length := schedule.length) is None:
        return
    last = f"{schedule.lr_factors(length - 1, length)[0]:.2g}"
    if (warmup := _rate_turns(schedule)["warm-up ends"]) > LONGEST_WARMUP * length:
        text = f"The warm-up takes {warmup:,} steps, and the run has {length:,}, so most of it trains at a lower rate."
        key, value = ("warmup_ratio", 0.05) if lr.warmup_ratio else ("warmup_steps", max(1, length // 20))
        yield finding("rate_length", text, "Shorten the warm-up:", setting={"lr": {key: value}})
    elif lr.schedule in DECAYING and lr.steps and lr.steps - length > UNUSED_SHARE * lr.steps:
        text = f"The run ends after {length:,} of the schedule's {lr.steps:,} steps, with the rate still at {last}."
        remedy = "Unless you mean to lengthen the run later, let the schedule follow its length:"
        yield finding("rate_length", text, remedy, setting=WHOLE_RUN)
    elif lr.schedule in DECAYING and lr.end_ratio and lr.steps and lr.steps < SHORTEST_CURVE * length:
        text = f"The schedule ends after {lr.steps:,} of the run's {length:,} steps, and the rate then stays at {last}."
        remedy = "Unless that is meant, let the schedule follow the run's length:"
        yield finding("rate_length", text, remedy, setting=WHOLE_RUN)
    steps = schedule.through(length).steps[:length]
    if (ramp := job.ramp) and (reached := int(steps["ramp"][-1])) != (end := ramp.extremes[-1]):
        text = f"The run ends with `{ramp.of}` at {reached:,}, before the ramp gets it to {end:,}."
        span = {"epochs": steps["epoch"][-1], "steps": length - 1, "tokens": steps["tokens"][:-1].sum()}[ramp.unit]
        if ramp.stages or not span:
            yield finding("unfinished_ramp", text, f"Lengthen the run, or end the ramp within its {ramp.unit}.")
        else:
            # Larger steps make a run shorter, and the ramp must still end within it.
            period = max(1, int(span) // 2 * (reached if ramp.unit == "steps" and not job.steps else end) // end)
            setting = {"period": period} | ({"every": 1} if ramp.every > period else {})
            yield finding("unfinished_ramp", text, "Lengthen the run, or shorten the ramp:", setting={"ramp": setting})
