"""The scaler against a model of feeders that each serve a fixed rate."""

import pytest

from headrace_server.cluster.scaling import Scaler, Usage


class Model:
    def __init__(self, least=2, most=16):
        self.now = self.building = self.waited = self.active = 0
        self.scaler = Scaler(least, most, self.usage)

    def usage(self):
        # A large job that never waits must not hide the other.
        return Usage(self.building, {"small": (self.waited, self.active), "large": (0, 1000 * self.now)})

    def run(self, seconds, demand, other_wait=0.0):
        """`demand` is in feeders. Returns each second's count."""
        counts = []
        for _ in range(seconds):
            counts.append(count := self.scaler.wanted)
            served = min(demand, max(count, 1))
            self.now, self.building, self.active = self.now + 1, self.building + served, self.active + 1
            self.waited += other_wait + (1 - served / demand if demand else 0)
            self.scaler.observe(self.now, count)
        return counts


@pytest.mark.parametrize("least", [0, 1, 2])
@pytest.mark.parametrize("demand", [2.2, 5, 9.5, 15])
def test_it_grows_to_the_demand_stays_there_and_shrinks_when_that_ends(least, demand):
    model = Model(least)
    model.run(60, demand)
    (steady,) = set(model.run(600, demand))
    assert 0.97 * demand <= steady <= demand + 1
    assert model.run(60, 0)[-1] == least


def test_it_keeps_to_its_bounds():
    assert max(Model(most=5).run(120, 100)) == 5


def test_a_short_pause_as_for_a_checkpoint_costs_no_feeder():
    model = Model()
    model.run(60, 8)
    assert set(model.run(20, 0) + model.run(60, 8)) == {8}


def test_less_demand_frees_some_feeders_and_nobody_waits():
    model = Model()
    model.run(60, 15)
    waited = model.waited
    assert model.run(120, 3)[-1] == 5
    assert model.waited == waited


def test_waiting_that_feeders_do_not_cause_adds_none():
    assert set(Model().run(120, 0.1, other_wait=0.5)) == {2}


def test_nothing_is_decided_while_feeders_start():
    model = Model()
    for model.now in range(100):
        model.building = model.waited = model.active = 2 * model.now
        model.scaler.observe(model.now, listening=1)
    assert model.scaler.wanted == 2
