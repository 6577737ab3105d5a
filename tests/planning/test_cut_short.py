"""A source whose pass spans epochs, in which a ramp or a curriculum cuts its rows in other ways."""

import numpy as np
import pytest

from headrace_server.planning import order_of
from headrace_server.planning.dealing import RankSpec
from headrace_server.planning.ranges import Ranges
from tests.planning.harness import Planned, contents, skewed

LENGTHS = {"large": skewed(1500, 30), "small": skewed(210, 30, seed=1)}
RAMP = {"ramp": {"start": 2, "end": 9, "period": 7}}
BUCKETS = {"buckets": [{"length": 8, "rows": 4}, {"length": 30, "rows": 2}]}
RECUTS = {
    "ramp": RAMP,
    "stratified ramp": RAMP | {"stratify": True},
    "curriculum": {"curriculum": 2, "batch": {"max_tokens": 64}},
    "curriculum of buckets": {"curriculum": 2, "batch": BUCKETS},
}
CUTS = {"together": {"mix": "together"}, "rounds": {"sources": {"large": {"rounds": 30}}}}


def first_pass(plan):
    dealt = [plan.plan.deal(0, len(plan), RankSpec(rank, plan.ranks)) for rank in range(plan.ranks)]
    real = [~np.repeat(own.dummies, own.sizes * (own.sources == 0)) & (own.passes(0) == 0) for own in dealt]
    return sorted(np.concatenate([own.rows[0].entries[at] for own, at in zip(dealt, real, strict=True)]).tolist())


@pytest.mark.parametrize("window", [1, 2**18])
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("recut", RECUTS)
def test_its_pass_holds_each_row_once(recut, cut, window):
    plan = Planned(LENGTHS, order=2, ranks=2, window=window, epochs=12, **RECUTS[recut], **CUTS[cut])
    assert order_of(plan.job) == 2
    assert first_pass(plan) == list(range(1500))


def test_the_first_order_stays_as_it_was():
    assert first_pass(Planned(LENGTHS, order=1, ranks=2, epochs=12, mix="together", **RAMP)) != list(range(1500))


@pytest.mark.parametrize("job", [RAMP, RAMP | {"mix": {"fillup": True}}, {"mix": "together", "batch": {"max_rows": 4}}])
def test_the_orders_agree_on_other_jobs(job):
    old, new = (Planned(LENGTHS, order=order, epochs=3, **job) for order in (1, 2))
    assert order_of(new.job) == 1
    assert list(map(contents, old.steps())) == list(map(contents, new.steps()))


@pytest.mark.parametrize("seed", range(20))
def test_ranges_behave_as_the_lists_that_they_stand_for(seed):
    random = np.random.default_rng(seed)
    spans = (random.permutation(12)[:, None] * 5 + np.arange(5)).ravel()
    values, others = spans[random.random(60) < 0.8], random.integers(0, 70, seed * 3)
    own, other = Ranges.of(values), Ranges.of(others)
    assert own.within(other).values().tolist() == [value for value in values if value in others]
    assert own.without(other).values().tolist() == [value for value in values if value not in others]
    assert other.sorted().values().tolist() == sorted(set(others))
    assert own.at(Ranges.span(3, 20)).values().tolist() == values[3:23].tolist()
    assert own.sorted().count_below(others).tolist() == [(values < each).sum() for each in others]
