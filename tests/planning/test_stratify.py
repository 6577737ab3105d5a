"""What `stratify` promises, beyond the rules that every order keeps."""

from collections import Counter

import numpy as np
import pytest

from headrace_server.planning.limits import cost_of
from tests.planning.harness import Planned, contents, rows_of

FAIR = {"stratify": True, "loss": "tokens", "ranks": 8}
BATCHES = {
    "padded": {"max_tokens": 4096},
    "multiples": {"max_tokens": 8192, "max_rows": 128, "pad_multiple": 8, "rows_multiple": 2},
    "packed": {"max_tokens": 4096, "layout": "packed"},
    "shapes": {"max_tokens": 4096, "shapes": 12},
    "buckets": {"buckets": [{"length": 2**power, "rows": 2 ** (12 - power)} for power in range(4, 11)]},
    "rows": {"max_rows": 24},
}


def long_tail(count, median=60, seed=0):
    return np.random.default_rng(seed).lognormal(np.log(median), 0.9, count).astype(int).clip(2, 1024)


def real(step):
    return [batch for own in step for batch in own if batch.rows]


def between_steps(steps):
    """The share of the variance of log length, over tokens, that lies between steps."""
    lengths = [np.concatenate([batch.lengths for batch in real(step)]) for step in steps]
    means, rows = [np.average(np.log(own), weights=own) for own in lengths], np.concatenate(lengths)
    return np.cov(means, aweights=list(map(sum, lengths)), ddof=0) / np.cov(np.log(rows), aweights=rows, ddof=0)


def busy_share(steps, packed=False):
    """The cost of the batches over what the ranks pay when each round waits for its costliest."""

    def cost(batch):
        width, rows = batch.shape if batch.shape[0] else (max(batch.lengths), len(batch.rows))
        return cost_of(np.array(batch.lengths)).sum() if packed else rows * cost_of(width)

    costs = np.array([list(map(cost, turn)) for step in steps for turn in zip(*step)], float)
    return costs.mean() / costs.max(axis=1).mean()


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize(("ranks", "accumulate"), [(8, 1), (1, 8), (3, 3)])
def test_steps_follow_the_distribution_and_rounds_cost_alike(name, ranks, accumulate):
    job = FAIR | {"batch": BATCHES[name], "ranks": ranks, "accumulate": accumulate, "window": 4000}
    steps = Planned(long_tail(20_000), **job).steps()
    if name == "rows":  # the batch with the longest rows holds much of a step's tokens and of its cost
        assert between_steps(steps) < 0.2
        return
    assert between_steps(steps) < 0.1
    assert busy_share(steps, name == "packed") > (0.88 if name in ("buckets", "multiples") else 0.93)


def test_steps_are_of_one_length_without_it():
    assert between_steps(Planned(long_tail(20_000), ranks=8, batch=BATCHES["padded"]).steps()) > 0.5


@pytest.mark.parametrize(
    "ramp",
    [
        {"of": "accumulate", "unit": "steps", "stages": {0: 1, 7: 3, 20: 2}},
        {"of": "accumulate", "unit": "tokens", "stages": {0: 1, 500_000: 3}},
        {"of": "max_tokens", "stages": {0: 2048, 1: 8192}},
    ],
)
def test_steps_stay_fair_under_a_ramp(ramp):
    batch = {} if ramp["of"] == "max_tokens" else BATCHES["padded"]
    steps = Planned({"a": long_tail(9000), "b": long_tail(3000, 200)}, ramp=ramp, batch=batch, epochs=2, **FAIR).steps()
    assert between_steps(steps) < 0.1 and busy_share(steps) > 0.88


@pytest.mark.parametrize("accumulate", [1, 4, 8])
def test_every_rank_gets_every_range_of_lengths(accumulate):
    steps = Planned(long_tail(40_000), batch={"max_tokens": 2048}, accumulate=accumulate, **FAIR).steps()
    widths = np.log([[max(batch.lengths) for batch in turn] for step in steps for turn in zip(*step)])
    assert np.ptp(widths.mean(axis=0)) < 0.2 * widths.std()
    assert np.bincount(widths.argmax(axis=1), minlength=8).min() > 0.8 * len(widths) / 8


@pytest.mark.parametrize("name", BATCHES)
@pytest.mark.parametrize("ranks", [1, 8])
def test_members_change_though_no_two_lengths_are_equal(name, ranks):
    batch = BATCHES[name] | ({"max_tokens": 8192} if "max_tokens" in BATCHES[name] else {})
    job = FAIR | {"batch": batch, "ranks": ranks, "epochs": 2}
    lengths = np.random.default_rng(0).permutation(1000) + 20
    (first, second), (other, _) = (Planned(lengths, seed=seed, **job).epochs() for seed in (0, 1))
    members = [{frozenset(batch.rows) for batch in own if batch.rows} for own in (first, second, other)]
    assert max(len(members[0] & own) for own in members[1:]) <= 0.1 * len(members[0])


SOURCES = {"a": long_tail(14_000), "b": long_tail(700, 200, 1), "c": long_tail(2000, 50, 2), "d": long_tail(30, seed=3)}


@pytest.mark.parametrize(("ranks", "accumulate"), [(8, 1), (1, 5), (4, 3)])
def test_in_an_epoch_every_source_is_within_a_batch_of_its_share_of_each_step(ranks, accumulate):
    job = FAIR | {"batch": BATCHES["padded"], "ranks": ranks, "accumulate": accumulate}
    steps = Planned(SOURCES, **job).steps()
    counts = np.array(
        [[[batch.source for own in step for batch in own].count(name) for name in SOURCES] for step in steps]
    )
    due = counts.sum(axis=1, keepdims=True) * counts.sum(axis=0) / counts.sum()
    assert np.abs(counts - due).max() < 1 and np.abs((counts - due).cumsum(axis=0)).max() < 2


@pytest.mark.parametrize("unit", ["tokens", "rows", "batches"])
@pytest.mark.parametrize("weights", [(7, 1, 1, 1), (1, 1, 0, 0), (50, 30, 19, 1)])
def test_by_weight_every_source_is_within_a_batch_of_its_share_of_each_step(unit, weights):
    job = {"mix": {"mode": "weighted", "unit": unit}, "steps": 300, "batch": BATCHES["padded"]}
    job["sources"] = {name: {"weight": weight} for name, weight in zip(SOURCES, weights)}
    steps = Planned(SOURCES, **job, **FAIR).steps()
    amounts, largest = np.zeros((len(steps), len(SOURCES))), 0
    for number, step in enumerate(steps):
        for batch in real(step):
            amount = {"tokens": sum(batch.lengths), "rows": len(batch.rows), "batches": 1}[unit]
            amounts[number, list(SOURCES).index(batch.source)] += amount
            largest = max(largest, amount)
    errors = amounts - amounts.sum(axis=1, keepdims=True) * weights / sum(weights)
    assert np.abs(errors).max() <= largest and np.abs(errors.cumsum(axis=0)).max() <= 2 * largest


@pytest.mark.parametrize("job", [{}, {"mix": "weighted", "steps": 60}])
@pytest.mark.parametrize(
    "difference", [{"columns": {"a": 0, "b": 0, "c": 1}}, {"loss": "causal"}, {"batch": {"layout": "packed"}}]
)
def test_only_sources_that_agree_share_a_round(job, difference):
    keys = difference if "columns" in difference else {"sources": {"c": difference}}
    plan = Planned({name: long_tail(3000) for name in "abc"}, batch=BATCHES["padded"], **FAIR | job | keys)
    for world_size in 8, 3:
        found = Counter(
            frozenset(batch.source for batch in turn) for step in plan.steps(world_size) for turn in zip(*step)
        )
        assert found[frozenset("ab")] and found[frozenset("c")] and all(own == {"c"} for own in found if "c" in own)


@pytest.mark.parametrize("mode", ["sequential", "together"])
def test_modes_that_give_each_round_a_source_keep_to_that(mode):
    steps = Planned({"a": long_tail(9000), "b": long_tail(6000)}, mix=mode, batch=BATCHES["padded"], **FAIR).steps()
    sources = ["".join({batch.source for batch in turn}) for step in steps for turn in zip(*step)]
    assert sources == (sorted(sources) if mode == "sequential" else ["a", "b"] * len(steps))
    assert between_steps(steps) < 0.1 and all(batch.rows for step in steps for own in step for batch in own)


def test_rounds_count_as_they_do_without_it():
    plan = Planned(SOURCES, batch=BATCHES["padded"], sources={"a": {"rounds": 3}, "d": {"rounds": 0}}, **FAIR)
    counts = Counter(batch.source for batch in plan.batches() if batch.rows)
    assert (counts["a"], counts["d"]) == (3 * 8, 0)


@pytest.mark.parametrize("batch", [BATCHES["padded"], BATCHES["packed"], BATCHES["shapes"]])
@pytest.mark.parametrize("first", ["a", "ab"])
def test_a_source_that_starts_later_leaves_the_steps_before_it_alone(batch, first):
    job, lengths = FAIR | {"mix": "weighted", "steps": 40, "batch": batch}, {name: SOURCES[name] for name in first}
    later = Planned({"new": long_tail(900, 400)} | lengths, sources={"new": {"weight": {0: 0, 25: 1}}}, **job).steps()
    assert later[:25] == Planned(lengths, **job).steps(stop=25) and "new" in dict(contents(later[25]))


@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_rows_of_nearly_one_length_keep_full_batches(layout):
    lengths = np.random.default_rng(0).integers(4000, 4097, 320)
    plan = Planned(lengths, batch={"max_tokens": 8192, "layout": layout}, **FAIR)
    assert {len(batch.rows) for batch in plan.batches()} == {2}


def test_packed_sources_of_short_and_of_long_rows_are_cut_to_one_cost():
    lengths = {"short": long_tail(9000, 30), "long": np.random.default_rng(0).integers(1000, 3000, 400)}
    assert busy_share(Planned(lengths, batch={"max_tokens": 16_384, "layout": "packed"}, **FAIR).steps(), True) > 0.88


def test_rounds_shrink_to_batches_of_a_few_long_rows():
    lengths = np.random.default_rng(0).lognormal(5, 1.4, 20_000).astype(int).clip(2)
    lengths = lengths[lengths <= 4096]
    plan = Planned(lengths, batch={"max_tokens": 16_384}, **FAIR)
    assert busy_share(plan.steps()) > 0.955 and sorted(rows_of(plan.batches())) == list(range(len(lengths)))


@pytest.mark.parametrize("world_size", [2, 4])
def test_a_world_that_divides_the_planned_one_gets_the_same_batches(world_size):
    plan = Planned(SOURCES, batch=BATCHES["padded"], mix="weighted", steps=10, **FAIR)
    for planned, dealt in zip(plan.steps(), plan.steps(world_size)):
        assert sorted(batch.rows for batch in real(dealt)) == sorted(batch.rows for batch in real(planned))
        assert len(dealt[0]) == 8 // world_size


def test_a_dropped_remainder_is_about_one_round_where_rows_are_long():
    lengths, batch = long_tail(10_000, median=600, seed=5), {"max_tokens": 2048, "drop_remainder": True}
    plan = Planned(lengths, **FAIR, seed=5, epochs=6, batch=batch)
    dropped = len(lengths) - np.bincount(plan.records["epoch"], plan.records["rows"])
    assert dropped.max() <= 2 * 6 * len(lengths) / len(plan)


def test_one_rank_packs_as_tightly_as_without():
    job = {"loss": "causal", "batch": {"max_tokens": 1024, "layout": "packed"}}
    plain, fair = (len(Planned(long_tail(5000), stratify=own, **job)) for own in (False, True))
    assert fair <= 1.01 * plain
