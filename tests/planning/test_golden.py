"""Pins the order, which saved states depend on.

If this fails, runs saved by earlier releases would resume on other rows. Do not update the values: undo the change,
or give it a new line in ORDERS and keep this order for states of version 1.
"""

import hashlib
import json

import pytest

from headrace_server.planning import ORDER_VERSION
from headrace_server.planning.passes import WINDOW_ROWS
from tests.planning.harness import Planned, contents, rows_of, skewed

LENGTHS = {"a": skewed(3000), "b": skewed(700, 60, seed=1), "tiny": skewed(3, 20, seed=2)}
COMMON = {"seed": 7, "ranks": 3, "window": 1, "loss": "causal", "epochs": 2, "batch": {"max_tokens": 512}}
BUCKETS = [{"length": 16, "rows": 8}, {"length": 64, "rows": 4}, {"length": 200, "rows": 2}]
WEIGHTS = {"a": {"weight": {0: 3, 40: 1}}, "b": {"weight": 2}, "tiny": {"weight": 0.5}}
JOBS = {
    "tokens": {},
    "multiples": {"batch": {"max_tokens": 1024, "max_rows": 24, "rows_multiple": 4, "pad_multiple": 8}},
    "rows": {"batch": {"max_rows": 8}, "accumulate": 2},
    "pooled rows": {"batch": {"max_rows": 8, "pool": 5}},
    "pooled tokens": {"batch": {"max_tokens": 512, "pool": 5}},
    "unsorted": {"batch": {"max_tokens": 512, "pool": 0}},
    "unshuffled": {"shuffle": False, "mix": "sequential"},
    "packed": {"batch": {"max_tokens": 512, "layout": "packed"}},
    "buckets": {"batch": {"buckets": BUCKETS}},
    "dropped rows": {"batch": {"max_rows": 8, "drop_remainder": True}},
    "dropped tokens": {"batch": {"max_tokens": 512, "drop_remainder": True}},
    "dropped buckets": {"batch": {"buckets": BUCKETS, "drop_remainder": True}},
    "curriculum": {"curriculum": 1},
    "long curriculum": {"curriculum": 1, "epochs": 1, "batch": {"max_rows": 1}},
    "ramp": {"batch": {}, "ramp": {"start": 4, "end": 9, "period": 1}, "sources": {"a": {"rounds": 100}}},
    "together": {"mix": "together", "epochs": 40},
    "fillup": {"mix": {"fillup": True}, "epochs": 1},
    "rotate": {"parts": {"a": [1000, 2000]}, "epochs": 3},
    "weighted": {"mix": {"mode": "weighted", "temperature": 2}, "epochs": None, "steps": 700, "sources": WEIGHTS},
    "weighted rows": {
        "mix": {"mode": "weighted", "unit": "rows"},
        "epochs": None,
        "steps": 500,
        "batch": {"max_rows": 4},
    },
}
GOLDEN = {
    "tokens": "afe24f3e838ad79d",
    "multiples": "89255d221097ecf0",
    "rows": "578f03e332ecc928",
    "pooled rows": "d024a75c1db2279b",
    "pooled tokens": "87510ee1dfb86ac8",
    "unsorted": "13247973d775f62d",
    "unshuffled": "798d254527f603e9",
    "packed": "fef8c30678a0293a",
    "buckets": "d8f8eb5300720d1b",
    "dropped rows": "abc457ab09096aad",
    "dropped tokens": "862ce6adba69fd54",
    "dropped buckets": "9e84339549745f62",
    "curriculum": "ac344893481da62e",
    "long curriculum": "2b57624c43872784",
    "ramp": "b86778c6bf4a7606",
    "together": "4d95af01f52e7fbe",
    "fillup": "6a1adbb20b082d7d",
    "rotate": "80921548b47f6795",
    "weighted": "8b56905e799e2b50",
    "weighted rows": "897fe18f0acd3519",
}


FAIR = {"stratify": True}
STRATIFIED_JOBS = {
    name: JOBS[name] | FAIR for name in JOBS if name not in ("unshuffled", "curriculum", "long curriculum")
} | {
    "sequential": {"mix": "sequential"} | FAIR,
    "unlike columns": {"columns": {"a": 0, "b": 1, "tiny": 1}, "accumulate": 2} | FAIR,
    "matched rounds": {"mix": "sequential", "window": 10_000, "batch": {"max_tokens": 400}} | FAIR,
    "shapes": {"batch": {"max_tokens": 512, "shapes": 6}} | FAIR,
    "shapes alone": {"batch": {"max_tokens": 512, "shapes": 6}},
    "weighted shapes alone": JOBS["weighted"] | {"batch": {"max_tokens": 512, "shapes": 6}},
}
STRATIFIED_GOLDEN = {
    "tokens": "9df3e81a1eb61fe2",
    "multiples": "51e4d6388a583add",
    "rows": "b5380df3eeeb0399",
    "pooled rows": "98b02bdb840b91df",
    "pooled tokens": "e1db21b94397a011",
    "unsorted": "d28ed8b2e98e29b8",
    "packed": "67540a86e0dd6937",
    "buckets": "6dc4fb4d0e36f5fa",
    "dropped rows": "57a503a9c3e4fbe2",
    "dropped tokens": "cf569956b8310c33",
    "dropped buckets": "436583dac53ddde8",
    "ramp": "fcd7c9564999a243",
    "together": "7137f47579fb5968",
    "fillup": "724a3a68422bd307",
    "rotate": "802e89fd0c1f910c",
    "weighted": "3206b65db91310b4",
    "weighted rows": "363e0a06d35a51c5",
    "sequential": "d0f20d98efb9c89e",
    "unlike columns": "94da8d4d0f5f53c9",
    "matched rounds": "3502c132e1e5c37d",
    "shapes": "6f0e3f9f192fb787",
    "shapes alone": "d1ea71347c98e772",
    "weighted shapes alone": "a6a649d56ca48849",
}


def digest(value):
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def steps_of(name, jobs):
    lengths = {source: own for source, own in LENGTHS.items() if source != "tiny" or "dropped" not in name}
    return Planned(lengths, **COMMON | jobs[name]).steps()


def order_of(name, jobs=JOBS):
    return digest([contents(step) for step in steps_of(name, jobs)])


def test_the_order_is_version_two():
    assert ORDER_VERSION == 2


def test_a_small_job_row_by_row():
    plan = Planned([5, 9, 3, 9, 12, 4, 4, 7, 2, 6, 11, 3], batch={"max_tokens": 24}, ranks=2, epochs=2)
    assert [[own[0].rows for own in step] for step in plan.steps()] == [
        [(6, 5, 2, 11, 8), (1, 3)],
        [(4, 10), (7, 9, 0)],
        [(5, 6, 11, 2, 8), (3, 1)],
        [(4, 10), (7, 9, 0)],
    ]


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.slow
def test_every_step_holds_the_rows_it_always_has(name):
    assert order_of(name) == GOLDEN[name]


@pytest.mark.parametrize("name", STRATIFIED_JOBS)
def test_so_does_every_step_under_stratify_or_shapes(name):
    assert order_of(name, STRATIFIED_JOBS) == STRATIFIED_GOLDEN[name]


def test_full_sized_stratified_windows():
    plan = Planned(skewed(2 * WINDOW_ROWS + 1000, 3000), batch={"max_tokens": 16_384}, ranks=8, stratify=True)
    assert digest(rows_of(plan.batches())) == "053477d15eca8996"


def test_full_sized_windows():
    plan = Planned(skewed(2 * WINDOW_ROWS + 1000), batch={"max_tokens": 16_384}, ranks=2)
    assert digest(rows_of(plan.batches())) == "c5c3a20a4d98ba8d"
