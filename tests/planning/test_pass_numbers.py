"""Each dealt entry knows which pass over its source it belongs to."""

from collections import Counter

import pytest

from headrace_server.planning.dealing import RankSpec
from tests.planning.harness import Planned, skewed

JOBS = {
    "epochs": {"epochs": 3},
    "fillup": {"epochs": 1, "mix": {"fillup": True}},
    "weighted": {"steps": 170, "mix": "weighted"},  # past the passes after which orders are reused
    "buckets": {"epochs": 2, "batch": {"buckets": [{"length": 16, "rows": 4}, {"length": 40, "rows": 2}]}},
}


@pytest.mark.parametrize("stratify", [False, True])
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("world_size", [2, 3])
def test_the_nth_serving_of_a_row_is_in_pass_n(name, world_size, stratify):
    job = {"ranks": 2, "accumulate": 4, "batch": {"max_tokens": 64}, "stratify": stratify} | JOBS[name]
    plan, servings = Planned({"a": skewed(90, 40), "b": skewed(14, 40, seed=1)}, **job), {}
    for rank in range(world_size):
        dealt = plan.plan.deal(0, len(plan), RankSpec(rank, world_size))
        for source, rows in dealt.rows.items():
            real = ~dealt.dummies[dealt.sources == source].repeat(dealt.sizes[dealt.sources == source])
            for entry, number in zip(rows.entries[real].tolist(), dealt.passes(source)[real].tolist()):
                servings.setdefault((source, entry), Counter())[number] += 1
    assert len(servings) == 104 and max(map(len, servings.values())) > (128 if name == "weighted" else 1)
    for found in servings.values():
        assert found == Counter(range(len(found)))
