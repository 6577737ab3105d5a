"""Which buckets `shapes` chooses."""

import itertools

import numpy as np
import pytest

from headrace_server.planning.limits import cost_of
from tests.planning.harness import Planned, skewed


def shapes_of(plan):
    return sorted({batch.shape for batch in plan.batches()})


def test_no_other_widths_waste_less():
    lengths = np.repeat([3, 9, 10, 17, 30, 31, 44, 60], [900, 300, 700, 100, 800, 200, 50, 400])

    def paid(widths):
        return cost_of(np.array(widths)[np.searchsorted(widths, lengths)]).sum()

    best = min(([*some, 60] for some in itertools.combinations(np.unique(lengths)[:-1], 3)), key=paid)
    assert shapes_of(Planned(lengths, batch={"max_tokens": 120, "shapes": 4})) == [(own, 120 // own) for own in best]


def test_a_shape_is_left_out_if_its_short_round_would_waste_more_than_it_saves():
    plans = [Planned(skewed(3000), batch={"max_tokens": 2048, "shapes": 16}, ranks=ranks) for ranks in (1, 64)]
    assert len(shapes_of(plans[0])) > 8 > 4 > len(shapes_of(plans[1]))


@pytest.mark.parametrize("job", [{}, {"mix": "weighted", "steps": 400}])
def test_sources_share_the_shapes_and_count_as_often_as_they_are_served(job):
    lengths = {"short": np.tile([4, 8, 16], 3000), "long": np.repeat([100, 150, 200], 1)}
    weights = {"sources": {"short": {"weight": 0.001}}} if job else {}
    plan = Planned(lengths, batch={"max_tokens": 400, "shapes": 3}, **job | weights)
    widths = [bucket.length for bucket in plan.plan.job.batch_of(plan.plan.job.sources["short"]).buckets]
    assert widths == ([100, 150, 200] if job else [8, 16, 200]) and len(shapes_of(plan)) <= 3


def test_a_row_that_the_sample_misses_still_fits():
    lengths = np.full(400_000, 5)
    lengths[100] = 90
    assert shapes_of(Planned(lengths, batch={"max_tokens": 9000, "shapes": 2})) == [(5, 1800), (90, 100)]
