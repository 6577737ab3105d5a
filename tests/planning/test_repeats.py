"""A small source that repeats to fill a round is planned from counts, with the result of laying out its rows."""

import tracemalloc

import pytest

from headrace_server.planning import summary
from tests.planning.harness import Planned, skewed

WEIGHTED = {"mix": {"mode": "weighted"}, "loss": "causal"}
BATCHES = [
    {"max_tokens": 1024},
    {"max_tokens": 1024, "rows_multiple": 4, "pad_multiple": 8},
    {"max_tokens": 1024, "max_rows": 12},
    {"max_rows": 8},
    {"buckets": [{"length": 50, "rows": 16}, {"length": 200, "rows": 4}]},
    {"buckets": [{"length": 200, "rows": 4}], "drop_remainder": True},
    {"max_tokens": 1024, "layout": "packed"},
]


@pytest.mark.parametrize("batch", BATCHES, ids=str)
@pytest.mark.parametrize(("rows", "ranks"), [(1, 1), (4, 3), (37, 37), (150, 75)])
@pytest.mark.slow
def test_a_summary_from_counts_equals_one_from_rows(batch, rows, ranks):
    catalog = Planned(skewed(rows), ranks=ranks, batch=batch, steps=3, **WEIGHTED).catalog
    for number in range(len(catalog.passes)):
        assert catalog.rounds(number).tolist() == summary.summarize_rounds(catalog.cut(number, 0), 0).tolist()


@pytest.mark.parametrize("batch", [*BATCHES[:5], BATCHES[-1]], ids=str)
def test_planning_lays_out_no_round(monkeypatch, batch):
    monkeypatch.setattr(summary, "cut_window", None)
    assert len(Planned(skewed(1000), ranks=1024, batch=batch, steps=200, **WEIGHTED)) == 200


def test_planning_for_the_largest_world_takes_a_few_bytes_for_each_row_of_a_round():
    tracemalloc.start()
    try:
        plan = Planned(skewed(1000), ranks=65_536, batch={"max_tokens": 4096}, steps=10, **WEIGHTED)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 10 * plan.records["rows"][0]
