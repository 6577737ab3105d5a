"""Warm-up, a stable rate, and a decay at the end."""

import pytest
import torch

import headrace
from tests.planning.harness import Planned


def planned(steps=50, **lr):
    return Planned([5] * steps, batch={"max_rows": 1}, lr={"schedule": "wsd", **lr})


@pytest.mark.slow
@pytest.mark.parametrize("end", [0, 0.1])
@pytest.mark.parametrize(("warmup", "decay_steps"), [(7, 20), (0, 50), (30, 20)])
@pytest.mark.parametrize("decay", ["linear", "cosine", "sqrt"])
def test_the_factors_equal_those_of_transformers(decay, warmup, decay_steps, end):
    from transformers import get_wsd_schedule

    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    kind = {"sqrt": "1-sqrt"}.get(decay, decay)
    (theirs,) = get_wsd_schedule(optimizer, warmup, decay_steps, 50, decay_type=kind, min_lr_ratio=end).lr_lambdas
    for length in {"decay_steps": decay_steps}, {"decay_ratio": decay_steps / 50}:
        ours = planned(warmup_steps=warmup, decay=decay, end_ratio=end, **length).schedule.lr_factors(0, 55)
        assert ours.tolist() == pytest.approx(list(map(theirs, range(55))), abs=1e-12)


@pytest.mark.parametrize(
    ("lr", "cause"),
    [
        ({}, "needs one of `decay_steps` and `decay_ratio`"),
        ({"decay_steps": 5, "decay_ratio": 0.1}, "needs one of"),
        ({"schedule": "cosine", "decay_steps": 5}, "has no meaning with `cosine`"),
        ({"warmup_steps": 40, "decay_ratio": 0.5}, "40 steps of warm-up and 25 of decay do not fit in 50"),
    ],
)
def test_a_curve_with_no_meaning_is_refused(lr, cause):
    with pytest.raises(headrace.JobError, match=cause):
        planned(**lr)
