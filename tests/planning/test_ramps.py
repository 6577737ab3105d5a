"""Ramps and learning rates, with a test for each mistake that PyText and zensols make."""

import numpy as np
import pytest

from headrace.errors import JobError
from headrace.job import Ramp
from headrace_server.planning.ramps import ramp_stages, ramp_value
from tests.planning.harness import Planned, skewed


def values(count, **ramp):
    return [ramp_value(Ramp(**ramp), position) for position in range(count)]


def factors(plan, beyond=0):
    return plan.schedule.lr_factors(0, len(plan) + beyond).tolist()


@pytest.mark.parametrize(
    ("ramp", "reason"),
    [
        ({"period": -1}, "ramp.period"),
        ({"period": 0}, "ramp.period"),
        ({"kind": "exponential", "gamma": 1}, "ramp.gamma"),
        ({"kind": "exponential", "gamma": 0.5}, "ramp.gamma"),
        ({"kind": "exponential", "start": 64, "end": 8}, "start 64 is above end 8"),
    ],
)
def test_a_ramp_that_would_divide_by_zero_or_stand_still_is_refused(ramp, reason):
    with pytest.raises(JobError, match=reason):
        Planned([5], ramp=ramp)


def test_a_linear_ramp_reaches_its_end_on_time_when_every_does_not_divide_the_period():
    assert values(12, every=4) == [32] * 4 + [122] * 4 + [212] * 2 + [256] * 2


def test_ramps_round_up_exactly():
    assert values(20, start=16, end=100, period=19)[19] == 100
    assert values(2, kind="exponential", start=100, end=256, gamma=1.1)[1] == 110


def test_an_exponential_ramp_ends_at_an_exact_power():
    assert ramp_stages(Ramp(kind="exponential", start=1, end=1000, gamma=10)).through(99) == {
        0: 1,
        1: 10,
        2: 100,
        3: 1000,
    }


def test_a_linear_ramp_may_shrink():
    assert values(5, start=10, end=1, period=3) == [10, 7, 4, 1, 1]


def test_the_stages_of_a_ramp_over_a_trillion_tokens_are_found_without_visiting_each():
    stages = ramp_stages(Ramp(of="accumulate", unit="tokens", start=1, end=4, period=3 * 10**12))
    assert stages.through(10**13) == {0: 1, 1: 2, 10**12 + 1: 3, 2 * 10**12 + 1: 4}


def test_max_tokens_ramps_by_epoch():
    plan = Planned([10] * 48, ramp={"of": "max_tokens", "stages": {0: 40, 2: 120}}, epochs=3)
    assert [{len(batch.rows) for batch in epoch} for epoch in plan.epochs()] == [{4}, {4}, {12}]


def test_accumulate_ramps_by_epoch_and_keeps_a_short_last_step():
    plan = Planned([5] * 7, batch={"max_rows": 1}, ramp={"of": "accumulate", "stages": {0: 4, 1: 3}}, epochs=3)
    assert plan.records["rounds"].tolist() == [4, 3, 3, 3, 1, 3, 3, 1]


@pytest.mark.parametrize("mode", ["shuffled", "weighted"])
@pytest.mark.parametrize(("unit", "stages"), [("steps", {0: 1, 3: 2, 5: 4}), ("tokens", {0: 1, 25: 2, 70: 4})])
def test_accumulate_ramps_by_steps_or_tokens(mode, unit, stages):
    ramp = {"of": "accumulate", "unit": unit, "stages": stages}
    plan = Planned([10] * 100, batch={"max_rows": 1}, ramp=ramp, steps=7, mix=mode)
    assert plan.records["rounds"].tolist() == [1, 1, 1, 2, 2, 4, 4]


def test_a_run_in_tokens_ends_with_the_step_that_reaches_them():
    assert [len(Planned([10] * 4, batch={"max_rows": 2}, tokens=tokens)) for tokens in (1, 100, 101)] == [1, 5, 6]


@pytest.mark.parametrize("length", [{"epochs": 4}, {"steps": 37}, {"tokens": 30_000}])
def test_the_learning_rate_is_sized_from_the_true_steps_under_a_ramp_and_a_mix(length):
    lengths = {"a": skewed(300), "b": skewed(90, seed=1)}
    ramp = {"start": 2, "end": 9, "period": 2}
    plan = Planned(lengths, ranks=3, accumulate=2, ramp=ramp, lr="linear", mix={"fillup": True}, **length)
    assert len(plan.steps()) == len(plan)
    assert factors(plan, 1) == pytest.approx(np.linspace(1, 0, len(plan) + 1))


def test_warm_up_is_in_steps_or_a_ratio_and_never_guessed_from_its_type():
    def warm_steps(**warmup):
        plan = Planned([5] * 100, batch={"max_rows": 1}, lr={"schedule": "constant_with_warmup", **warmup})
        return sum(factor < 1 for factor in factors(plan))

    assert (warm_steps(warmup_steps=1), warm_steps(warmup_steps=1.0), warm_steps(warmup_ratio=1)) == (1, 1, 100)
    assert warm_steps(warmup_ratio=0.29) == 29
    with pytest.raises(JobError, match="warmup_ratio"):
        warm_steps(warmup_ratio=100.0)


@pytest.mark.parametrize("schedule", ["linear", "cosine", "cosine_with_restarts", "polynomial"])
def test_a_decay_stays_at_its_end_after_lr_steps(schedule):
    plan = Planned([5] * 40, batch={"max_rows": 1}, lr={"schedule": schedule, "steps": 10, "end_ratio": 0.1})
    assert factors(plan)[9] > 0.1
    assert factors(plan)[10:] == pytest.approx([0.1] * 30)


def test_a_polynomial_that_only_warms_up_does_not_divide_by_zero():
    plan = Planned([5] * 4, batch={"max_rows": 1}, lr={"schedule": "polynomial", "warmup_steps": 4})
    assert factors(plan, 1) == [0, 0.25, 0.5, 0.75, 0]


@pytest.mark.parametrize(("scale", "grown"), [("sqrt", 2), ("linear", 4)])
def test_the_learning_rate_can_follow_the_ramp(scale, grown):
    plan = Planned([5] * 8, ramp={"stages": {0: 2, 1: 8}}, epochs=2, lr={"scale": scale})
    assert factors(plan, 1) == [1, 1, 1, 1, grown, grown]


def test_an_endless_run_takes_its_curve_from_lr_steps():
    ramp, lr = {"stages": {0: 1, 1: 2}}, {"schedule": "linear", "steps": 8, "scale": "linear"}
    schedule = Planned([5] * 4, ramp=ramp, epochs="endless", lr=lr).schedule
    assert schedule.length is None
    assert schedule.lr_factors(3, 10).tolist() == [5 / 8, 8 / 8, 6 / 8, 4 / 8, 2 / 8, 0, 0]
    assert schedule.epoch_at(1001) == (499, 1002)
