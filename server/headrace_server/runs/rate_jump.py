"""Warns when a resume moves the learning rate, as lengthening a run does to most schedules."""

from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from headrace.errors import JobError
from headrace.job import LearningRate
from headrace_server.planning.learning_rate import Curve, ramp_scale
from headrace_server.planning.schedule import Schedule

LARGEST_MOVE = 0.1  # as a share of the peak


class StoredRate(BaseModel):
    """What a state holds of the rate: enough to give its factor at any step."""

    lr: dict[str, Any] = Field(default_factory=dict)  # as the job states it
    curves: list[Curve] = Field(default_factory=list)  # by their first steps; none if the length does not matter

    def curve_at(self, step: int) -> Curve:
        return next((own for own in reversed(self.curves) if own.start <= step), Curve())


def rate_of(schedule: Schedule) -> StoredRate:
    lr = schedule.job.lr
    curves = dict.fromkeys(own.curve for own in schedule.phases if lr.needs_length)
    return StoredRate(lr=lr.model_dump(mode="json", exclude_unset=True), curves=list(curves))


def rate_warnings(schedule: Schedule, saved: StoredRate | None, step: int) -> list[str]:
    """`saved` is None for a state of the first release."""
    if saved is None or not step:
        return []
    ramp, now, curve = schedule.through(step + 1).steps["ramp"], schedule.job.lr, saved.curve_at(step)
    growth = ramp[[min(step, len(ramp) - 1)]] / ramp[0]
    try:
        earlier = LearningRate.model_validate(saved.lr)
        before = float((curve.factors(earlier, np.array([step])) * ramp_scale(earlier, growth))[0])
    except (ValueError, ArithmeticError, JobError):  # a later release's schedule must not stop a resume
        return []
    peak = max(float(ramp_scale(own, growth)[0]) for own in (earlier, now))
    after = float(schedule.lr_factors(step, step + 1)[0])
    if abs(after - before) <= LARGEST_MOVE * peak:
        return []
    cause, remedy = "`lr` is not as it was", "restore `lr`"
    if dict(earlier) == dict(now) and curve.length and schedule.length:
        cause = (
            f"the schedule is sized from the run's length, which was {curve.length:,} steps and is {schedule.length:,}"
        )
        remedy = "restore the length"
        if curve.positions(np.array(step)) == step:
            remedy = f"set `lr.steps: {curve.total}`, which keeps the old curve and then stays at its last value"
    return [
        f"at step {step:,} the learning rate's factor was {before:.3g} when the state was saved, and is {after:.3g} "
        f"now, as {cause}; if that is not meant, {remedy}"
    ]
