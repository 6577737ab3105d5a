"""How sources share a run, with a test for each mistake that Emmental makes."""

import random
from collections import Counter
from typing import get_args

import numpy as np
import pytest

from headrace.errors import DataError, LimitError
from headrace.job import Mix
from headrace_server.planning.mixers import MIXERS
from tests.planning.harness import Planned, rows_of, skewed

ONE_ROW = {"batch": {"max_rows": 1}}
TENFOLD = {"short": skewed(20_000, 60), "long": 10 * skewed(3000, 60, seed=1)}


def weighted(lengths, weights, unit="tokens", temperature=None, **job):
    sources = {name: {"weight": weight} for name, weight in weights.items()}
    return Planned(lengths, sources=sources, mix={"mode": "weighted", "unit": unit, "temperature": temperature}, **job)


def share(batches, source, unit="tokens"):
    amount = {"tokens": lambda b: sum(b.lengths), "rows": lambda b: len(b.rows), "batches": lambda b: 1}[unit]
    return sum(amount(batch) for batch in batches if batch.source == source) / sum(map(amount, batches))


@pytest.mark.parametrize("asked", [0.05, 0.3, 0.5, 0.9])
@pytest.mark.parametrize("batch", [{"max_tokens": 2048}, {"max_tokens": 2048, "layout": "packed"}])
def test_token_shares_are_within_one_percent_after_200_steps_when_rows_differ_tenfold(asked, batch):
    plan = weighted(TENFOLD, {"short": asked, "long": 1 - asked}, batch=batch, steps=200, ranks=2, loss="causal")
    assert share(plan.batches(), "short") == pytest.approx(asked, abs=0.003)


@pytest.mark.parametrize("unit", ["tokens", "rows", "batches"])
@pytest.mark.parametrize("batch", [{"max_rows": 8}, {"max_tokens": 1024}])
def test_weights_share_out_the_unit_asked_for(unit, batch):
    plan = weighted(TENFOLD, {"short": 3, "long": 1}, unit, batch=batch, steps=200)
    assert share(plan.batches(), "short", unit) == pytest.approx(0.75, abs=0.01)


def test_temperature_flattens_the_weights_or_else_the_sizes():
    lengths = {"large": [5] * 900, "small": [5] * 100}
    for weights in ({"large": 9, "small": 1}, {}):
        assert share(weighted(lengths, weights, temperature=2, steps=400, **ONE_ROW).batches(), "small") == 0.25


@pytest.mark.parametrize(("length", "change"), [({"steps": 40}, 20), ({"tokens": 400}, 200)])
def test_weights_change_at_their_stage_in_the_unit_of_the_run(length, change):
    plan = weighted(
        {"a": [10] * 50, "b": [10] * 50}, {"a": {0: 1, change: 0}, "b": {0: 0, change: 1}}, **length, **ONE_ROW
    )
    assert [batch.source for batch in plan.batches()] == ["a"] * 20 + ["b"] * 20


def test_a_stage_that_passes_within_one_step_is_skipped():
    weights = {"a": {0: 1, 3: 0, 6: 1, 25: 0}, "b": {0: 0, 3: 1, 6: 0, 25: 1}}
    plan = weighted({"a": [10] * 9, "b": [10] * 9}, weights, tokens=50, **ONE_ROW)
    assert [batch.source for batch in plan.batches()] == ["a", "a", "a", "b", "b"]


def test_many_short_stages_do_not_starve_a_rare_source():
    annealed = {step: 49 + step / 1e6 for step in range(0, 1000, 5)}
    plan = weighted({"common": [5] * 500, "rare": [5] * 50}, {"common": annealed, "rare": 1}, steps=1000, **ONE_ROW)
    assert share(plan.batches(), "rare") == pytest.approx(0.02, abs=0.001)


def test_a_new_future_stage_keeps_the_past_and_repeats_no_row():
    lengths, job = {"a": skewed(4000), "b": skewed(4000, seed=1)}, {"batch": {"max_tokens": 512}, "ranks": 2}
    before = weighted(lengths, {"a": 1, "b": 1}, steps=100, **job)
    after = weighted(lengths, {"a": {0: 1, 60: 9}, "b": 1}, steps=160, **job)
    assert after.steps(stop=60) == before.steps(stop=60)
    assert share(after.batches()[120:], "a") == pytest.approx(0.9, abs=0.01)
    for source in lengths:
        assert set(Counter(rows_of(after.batches(), source)).values()) == {1}


def test_a_weighted_source_repeats_only_after_all_its_rows_and_in_a_new_order():
    served = rows_of(weighted({"a": skewed(60)}, {}, batch={"max_tokens": 400}, steps=60).batches())
    assert sorted(served[:60]) == sorted(served[60:120]) == list(range(60))
    assert served[:60] != served[60:120]


@pytest.mark.parametrize("batch", [{"max_rows": 4}, {"max_tokens": 40}, {"max_tokens": 40, "layout": "packed"}])
def test_a_tiny_weighted_source_repeats_to_fill_its_rounds(batch):
    batches = weighted({"tiny": [10] * 3}, {}, batch=batch, steps=6, ranks=3, loss="tokens").batches()
    assert {len(batch.rows) for batch in batches} == {4}
    assert Counter(rows_of(batches)) == {0: 24, 1: 24, 2: 24}


@pytest.mark.parametrize("mix", ["together", "sequential", {"fillup": True}, "weighted"])
def test_an_empty_source_is_named_before_the_first_step(mix):
    with pytest.raises(DataError, match="source 'b' has no rows"):
        Planned({"a": [5], "b": []}, mix=mix, steps=3, **ONE_ROW)


def test_together_obeys_rounds_and_holds_accumulate_rounds_of_every_source():
    sources = {"a": {"rounds": 3}}
    plan = Planned({"a": [5] * 9, "b": [5] * 2}, sources=sources, mix="together", accumulate=2, **ONE_ROW)
    assert [[batch.source for batch in own] for (own,) in plan.steps()] == [["a", "b", "a", "b"], ["a", "b"]]


def test_zero_rounds_means_none():
    plan = Planned({"a": [5] * 3, "b": [5] * 2}, sources={"a": {"rounds": 0}}, **ONE_ROW)
    assert [batch.source for batch in plan.batches()] == ["b", "b"]


def test_a_source_cut_short_goes_on_in_the_next_epoch_and_reaches_its_tail():
    plan = Planned([5] * 7, sources={"train": {"rounds": 3}}, shuffle=False, epochs=3, **ONE_ROW)
    assert [rows_of(epoch) for epoch in plan.epochs()] == [[0, 1, 2], [3, 4, 5], [6, 0, 1]]


def test_the_interleaving_comes_from_the_seed_and_the_epoch_and_no_global_generator():
    def turns(seed, noise):
        random.seed(noise)
        np.random.seed(noise)
        plan = Planned({"a": [5] * 20, "b": [5] * 20}, seed=seed, epochs=2, **ONE_ROW)
        return ["".join(batch.source for batch in epoch) for epoch in plan.epochs()]

    assert turns(0, noise=1) == turns(0, noise=2)
    assert len({*turns(0, 1), *turns(1, 1)}) == 4


def test_adding_a_source_leaves_the_order_of_the_others_alone():
    alone, job = {"b": skewed(100)}, {"batch": {"max_tokens": 400}}
    assert rows_of(Planned({"a": skewed(70)} | alone, **job).batches(), "b") == rows_of(Planned(alone, **job).batches())


def test_shards_rotate_by_epoch():
    plan = Planned([5] * 6, parts={"train": [1, 3, 2]}, epochs=4, **ONE_ROW)
    assert [sorted(rows_of(epoch)) for epoch in plan.epochs()] == [[0], [1, 2, 3], [4, 5], [0]]


def test_a_tiny_first_shard_does_not_get_a_long_run_refused():
    assert len(Planned([5] * 100_001, parts={"train": [1, 100_000]}, steps=150_000, **ONE_ROW)) == 150_000


@pytest.mark.parametrize(
    "job",
    [
        {"steps": 10**7},
        {"tokens": 10**15},
        {"sources": {"train": {"rounds": 10**7}}},
        {"tokens": 10**15, "mix": "weighted"},
    ],
)
def test_a_run_past_the_limits_is_refused_before_it_is_planned(job):
    with pytest.raises(LimitError, match="past the limit"):
        Planned([5] * 3, **ONE_ROW, **job)


def test_each_kind_of_normalize_divides_by_what_it_says():
    def weights(**job):
        sources = {"b": {"loss_weight": 2} | job.pop("b", {})}
        lengths = {"a": [10, 30], "b": [10, 50]}
        plan = Planned(lengths, sources=sources, mix="together", loss="tokens", shuffle=False, **ONE_ROW, **job)
        return [batch.weight for batch in plan.batches()]

    assert weights() == pytest.approx([10 / 20, 2 * 10 / 20, 30 / 80, 2 * 50 / 80])
    assert weights(normalize="mean") == pytest.approx([10 / 50, 2 * 10 / 50, 30 / 50, 2 * 50 / 50])
    assert weights(normalize="source") == weights(b={"loss": "rows"}) == [1, 2, 1, 2]


def test_every_mode_in_the_schema_has_a_mixer():
    assert set(get_args(Mix.model_fields["mode"].annotation)) == set(MIXERS)
