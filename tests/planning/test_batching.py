"""How rows become batches and rounds, with a test for each mistake that fairseq and Lingvo make."""

import heapq
import random

import numpy as np
import pytest

from headrace.errors import DataError
from headrace_server.planning.limits import Limits, cost_of
from headrace_server.planning.packing import pack
from headrace_server.planning.passes import Pass, Shard
from headrace_server.planning.randomness import ascending, permutation
from headrace_server.planning.windows import cut_window
from headrace_server.runs.plan_warnings import plan_warnings
from tests.planning.harness import ArrayIndex, Planned, contents, rows_of, skewed

BUCKETS = [{"length": 8, "rows": 4}, {"length": 40, "rows": 3}, {"length": 200, "rows": 2}]
EVERY_KIND = [
    {"max_rows": 4},
    {"max_tokens": 400},
    {"max_tokens": 400, "pool": 0},
    {"max_tokens": 400, "layout": "packed"},
    {"buckets": BUCKETS},
]


def sizes(plan):
    return [len(batch.rows) for batch in plan.batches()]


def useful_compute(plan):
    rounds = plan.catalog.rounds(0)
    return rounds["useful"].sum() / rounds["paid"].sum()


@pytest.mark.parametrize("epochs", [1, 3])
def test_every_epoch_asked_for_is_served(epochs):
    assert len(Planned([5] * 4, batch={"max_rows": 2}, epochs=epochs).epochs()) == epochs


@pytest.mark.parametrize("batch", EVERY_KIND)
def test_fewer_rows_than_ranks_gives_the_other_ranks_dummies(batch):
    batches = Planned([5, 7], batch=batch, ranks=4, loss="causal").batches()
    assert sorted((len(batch.rows), batch.targets) for batch in batches) == [(0, 0), (0, 0), (1, 4), (1, 6)]
    assert [(batch.lengths, batch.weight) for batch in batches if not batch.rows] == [((5,), 0)] * 2


@pytest.mark.parametrize("batch", EVERY_KIND[:3] + EVERY_KIND[4:])
@pytest.mark.parametrize("lengths", [[0] * 30, [0, 9, 0] * 10])
def test_empty_rows_are_served_like_any_others(batch, lengths):
    plan = Planned(lengths, batch=batch, ranks=2)
    assert sorted(rows_of(plan.batches())) == list(range(30))
    assert list(map(contents, plan.steps(3))) == list(map(contents, plan.steps()))


def test_a_trailing_dummy_takes_nothing_from_the_other_batches_of_its_step():
    ((_, second_rank),) = Planned([5] * 3, batch={"max_rows": 1}, ranks=2, accumulate=2).steps()
    assert [batch.weight for batch in second_rank] == [2 / 3, 0]


def test_a_dummy_is_a_row_with_targets_even_if_its_round_has_none():
    plan = Planned([6, 6, 1], batch={"max_rows": 1}, ranks=2, loss="causal", shuffle=False)
    assert [batch.lengths for batch in plan.batches() if not batch.rows] == [(6,)]


@pytest.mark.parametrize("batch", EVERY_KIND)
def test_batches_differ_between_epochs_even_among_rows_of_one_length(batch):
    first, second = Planned([20] * 200, batch=batch, epochs=2, loss="tokens").epochs()
    assert not {frozenset(batch.rows) for batch in first} & {frozenset(batch.rows) for batch in second}


@pytest.mark.parametrize("batch", EVERY_KIND)
@pytest.mark.parametrize("window", [1, 10_000])
def test_a_curriculum_runs_from_short_to_long_and_then_shuffles(batch, window):
    plan = Planned(skewed(600), batch=batch, curriculum=2, epochs=3, window=window, loss="tokens")
    means = [[np.mean(batch.lengths) for batch in epoch] for epoch in plan.epochs()]
    assert [own == sorted(own) for own in means] == [True, True, False]


def test_a_last_batch_that_is_no_multiple_is_kept():
    assert sizes(Planned([5] * 10, batch={"max_tokens": 100, "rows_multiple": 8}, shuffle=False)) == [8, 2]


@pytest.mark.parametrize("pool", [None, 0, 3])
def test_with_a_fixed_row_count_only_the_last_round_is_short(pool):
    plan = Planned(skewed(1003), batch={"max_rows": 4, "pool": pool}, ranks=2, window=1)
    assert plan.catalog.passes[0].plan.windows == 3
    assert sizes(plan) == [4] * 250 + [2, 1]


def test_any_other_tail_is_spread_over_the_ranks():
    assert sizes(Planned([10] * 48, batch={"max_tokens": 100}, ranks=4)) == [6] * 8


def test_a_bucket_takes_its_bound_and_pads_to_it():
    plan = Planned([8, 9, 40, 41, 200], batch={"buckets": BUCKETS}, shuffle=False)
    assert [(batch.lengths, batch.shape) for batch in plan.batches()] == [
        ((41, 200), (200, 2)),
        ((8,), (8, 4)),
        ((9, 40), (40, 3)),
    ]


@pytest.mark.parametrize("window", [1, 10_000])
def test_unshuffled_buckets_fill_in_order_of_arrival_across_windows(window):
    lengths, waiting, expected = skewed(1000), {8: [], 40: [], 200: []}, []
    for row, length in enumerate(lengths):
        bucket = next(bucket for bucket in BUCKETS if length <= bucket["length"])
        waiting[bucket["length"]].append(row)
        if len(waiting[bucket["length"]]) == bucket["rows"]:
            expected.append(waiting[bucket["length"]])
            waiting[bucket["length"]] = []
    plan = Planned(lengths, batch={"buckets": BUCKETS}, shuffle=False, window=window)
    assert [list(batch.rows) for batch in plan.batches()] == expected + [rows for rows in waiting.values() if rows]


@pytest.mark.parametrize("window", [1, 10_000])
def test_dropping_leaves_only_full_buckets_of_unequal_limits(window):
    lengths = skewed(1001)
    plan = Planned(lengths, batch={"buckets": BUCKETS, "drop_remainder": True}, ranks=2, window=window)
    assert all(len(batch.rows) == batch.shape[1] for batch in plan.batches())
    by_bucket = np.bincount(np.searchsorted([8, 40], lengths))
    assert len(set(rows_of(plan.batches()))) == 1001 - (by_bucket % [8, 6, 4]).sum()


def test_the_dropped_rows_are_random_and_not_always_the_shortest():
    plan = Planned(range(2, 105), batch={"max_rows": 5, "drop_remainder": True}, ranks=2, epochs=4, window=1)
    dropped = [frozenset(range(103)) - set(rows_of(epoch)) for epoch in plan.epochs()]
    assert [len(rows) for rows in set(dropped)] == [3] * 4
    assert set(sizes(plan)) == {5}


def test_dropping_under_a_token_limit_drops_less_than_a_round():
    assert sizes(Planned([10] * 87, batch={"max_tokens": 100, "drop_remainder": True}, ranks=4)) == [10] * 8


def test_dropping_every_row_is_refused():
    with pytest.raises(DataError, match="would drop them all"):
        Planned([5] * 7, batch={"max_rows": 4, "drop_remainder": True}, ranks=2)


def test_another_world_size_gets_equal_shares():
    (step,) = Planned([10] * 24, batch={"max_tokens": 60}, ranks=4).steps(3)
    assert [[len(batch.rows) for batch in own] for own in step] == [[4, 4]] * 3


@pytest.mark.parametrize(("layout", "least"), [("padded", 0.98), ("packed", 0.995)])
def test_little_compute_is_lost_to_padding_or_waiting(layout, least):
    plan = Planned(skewed(20_000, 2048), batch={"max_tokens": 16_384, "layout": layout}, ranks=8, loss="causal")
    assert useful_compute(plan) > least
    # Balance is not bought with steps: there are no more than a plain cut of the sorted rows would take.
    in_order = Planned(np.sort(plan.lengths["train"])[::-1], batch={"max_tokens": 16_384}, ranks=8, shuffle=False)
    assert len(plan) <= len(in_order)


def test_packed_ranks_are_balanced_on_attention_and_not_only_on_tokens():
    plan = Planned([4096] * 8 + [16] * 2048, batch={"max_tokens": 4096, "layout": "packed"}, ranks=4, loss="causal")
    assert all(len({cost_of(np.array(own[0].lengths)).sum() for own in step}) == 1 for step in plan.steps())


@pytest.mark.parametrize("seed", range(20))
def test_packing_in_waves_equals_placing_one_row_at_a_time(seed):
    lengths = np.sort(skewed(random.Random(seed).randint(1, 300), seed=seed))[::-1]
    order, counts = pack(lengths, Limits(max_tokens=500, packed=True), 3)
    loads = [(0, batch, []) for batch in range(len(counts))]
    for row, length in enumerate(lengths.tolist()):
        load, batch, rows = loads[0]
        heapq.heapreplace(loads, (load + length, batch, [*rows, row]))
    assert order.tolist() == [row for _, _, rows in sorted(loads, key=lambda load: load[1]) for row in rows]


def test_a_window_draws_rows_from_all_over_the_source():
    plan = Pass("train", Shard(0, 10**9, 10**11), (0,), ranks=8, limits=Limits(max_tokens=16_384))
    starts, counts = plan.ranges(plan.windows // 2)
    assert counts.sum() == plan.window_rows
    assert set(starts // (10**9 // 8)) == set(range(8))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.int64])
def test_the_order_does_not_depend_on_how_the_index_stores_lengths(dtype):
    lengths, limits = skewed(300), Limits(max_tokens=100_000, max_rows=9, pad_multiple=16)
    plan = Pass("train", Shard(0, 300, int(lengths.sum())), (0,), ranks=2, limits=limits)
    stored, plain = (cut_window(plan, ArrayIndex(own, own), 0) for own in (lengths.astype(dtype), lengths))
    assert (stored.rows.entries == plain.rows.entries).all() and (stored.grid == plain.grid).all()


def test_sorting_handles_lengths_past_16_bits():
    lengths = skewed(500, 5_000_000)
    assert (lengths[ascending(lengths, (0,))] == np.sort(lengths)).all()


def test_every_order_of_three_is_about_as_likely():
    _, counts = np.unique([permutation((seed,), 3) for seed in range(1200)], axis=0, return_counts=True)
    assert len(counts) == 6 and 160 < counts.min() <= counts.max() < 240


@pytest.mark.parametrize(
    ("job", "warns"),
    [
        ({}, True),
        ({"accumulate": 2, "ranks": 2}, True),
        ({"curriculum": 1, "batch": {"max_rows": 1}}, True),
        ({"normalize": "mean"}, False),
        ({"loss": "rows"}, False),
        ({"batch": {"max_tokens": 1024}}, False),
        ({"batch": {"max_rows": 16, "pool": 0}}, False),
    ],
)
def test_uneven_targets_under_a_fixed_row_count_draw_a_warning(job, warns):
    found = plan_warnings(Planned(skewed(2000), **{"batch": {"max_rows": 16}, "loss": "causal"} | job).schedule)
    messages = [own.message for own in found]
    assert ["normalize: mean" in message for message in messages] == [True] * warns
