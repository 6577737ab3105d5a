"""A state of the first release resumes its order, also where a new run gets the second."""

import json

import pytest

from tests.project.test_releases import SAVE_AT, release  # noqa: F401
from tests.project.trainer import train
from tests.support.data import write_tokens

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::headrace.HeadraceWarning")]


def test_a_state_keeps_the_first_order_of_a_pass_that_a_ramp_recuts(release, tmp_path):  # noqa: F811
    sources = {
        name: write_tokens(tmp_path / f"{name}.parquet", [3] * rows) for name, rows in (("large", 90), ("small", 20))
    }
    job = {"sources": sources, "mix": "together", "epochs": 5, "ramp": {"start": 2, "end": 6, "period": 4}}
    old = release.train({"run": {"job": job, "save_at": SAVE_AT}}, tmp_path / "cache")["run"]
    resumed, fresh = train(job, state=old["state"]), train(job)
    assert resumed["steps"] == old["steps"][SAVE_AT:] != fresh["steps"][SAVE_AT:]
    assert [json.loads(own["state"]["identity"])["order"] for own in (resumed, fresh)] == [1, 2]
