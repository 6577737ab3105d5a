"""An endless run grows in place."""

import dataclasses

import numpy as np
import pytest

from tests.planning.harness import Planned

LENGTHS = [5, 9, 3, 7] * 40
KEYS = {"batch": {"max_tokens": 32}, "accumulate": 3}
MIXES = [{"mode": "shuffled"}, {"mode": "weighted"}]


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.slow
def test_growing_keeps_earlier_timelines_and_gives_the_steps_of_a_finite_run(mix):
    schedule = Planned(LENGTHS, epochs="endless", mix=mix, **KEYS).schedule
    early = schedule.through(10)
    before = dataclasses.astuple(early)
    late = [schedule.through(stop) for stop in range(10, 3000, 100)][-1]
    for was, now in zip(before, dataclasses.astuple(early)):
        assert np.array_equal(was, now)

    finite = Planned(LENGTHS, steps=2500, mix=mix, **KEYS).schedule.through(0)
    assert np.array_equal(finite.steps, late.steps[:2500])
    assert np.array_equal(finite.references, late.rounds_of(0, 2500))
    for timeline in early, late, finite:
        assert timeline.bounds.tolist() == [0, *np.cumsum(timeline.steps["rounds"])]
        assert timeline.epoch_bounds.tolist() == [0, *np.cumsum(np.bincount(timeline.steps["epoch"]))]


@pytest.mark.slow
def test_an_endless_run_copies_its_past_only_when_it_has_doubled():
    schedule = Planned([5] * 2000, batch={"max_rows": 1}, epochs="endless").schedule
    timelines = [schedule.through(stop) for stop in range(40_000, 160_000, 4000)]
    assert len({len(timeline.steps) for timeline in timelines}) > 15
    assert len({timeline.steps.ctypes.data for timeline in timelines}) <= 3
