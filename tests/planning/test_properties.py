"""What holds for every job, checked on seeded random ones. A failure names its seed."""

import random
from collections import Counter

import numpy as np
import pytest

from headrace.errors import DataError
from headrace_server.core.arrays import round_up
from headrace_server.planning.dealing import RankSpec
from tests.planning.harness import Planned, contents, rows_of

LONGEST = 48
LIMITS = "max_rows", "max_tokens"
# From here on the jobs have `stratify`, `shapes` or both.
NEW_KEYS = 1000
SEEDS = [*range(200), *range(NEW_KEYS, NEW_KEYS + 150)]


def random_lengths(rng):
    count = rng.choice([1, 2, 3, rng.randint(4, 40), rng.randint(40, 400)])
    draw = rng.choice(
        [
            lambda: rng.randint(2, LONGEST),
            lambda: min(LONGEST, 2 + int(rng.expovariate(0.2))),
            lambda: rng.choice([2, 3, LONGEST]),
            lambda: 17,
        ]
    )
    return [draw() for _ in range(count)]


def random_batch(rng):
    kind = rng.choice(["tokens", "rows", "both", "packed", "buckets"])
    if kind == "buckets":
        bounds = [*sorted(rng.sample(range(2, LONGEST), rng.randint(0, 3))), LONGEST]
        return {"buckets": [{"length": bound, "rows": rng.randint(1, 6)} for bound in bounds]}
    batch = {"pad_multiple": rng.choice([1, 1, 3, 8]), "pool": rng.choice([None, None, None, 0, 1, 3])}
    if kind != "rows":
        batch["max_tokens"] = rng.choice([LONGEST, rng.randint(LONGEST, 400)])
    if kind in ("rows", "both") or rng.random() < 0.2:
        batch["max_rows"] = rng.randint(1, 12)
    return batch | ({"layout": "packed"} if kind == "packed" else {"rows_multiple": rng.choice([1, 1, 2, 4])})


def add_ramp(rng, job):
    key = rng.choice(["accumulate", *(key for key in LIMITS if key in job["batch"])])
    key = "accumulate" if job["mix"]["mode"] == "weighted" else key
    start = job["batch"].pop(key, 1)
    units = ["steps", "tokens"] + ["epochs"] * (job["mix"]["mode"] != "weighted")
    unit = rng.choice(units) if key == "accumulate" else "epochs"
    period = {"epochs": 2, "steps": 7, "tokens": 900}[unit]
    course = rng.choice(
        [
            {"kind": "linear", "start": start, "end": 3 * start, "period": period},
            {"kind": "exponential", "start": start, "end": 4 * start, "period": period, "gamma": 1.5},
            {"stages": {0: 2 * start, period // 2: start, period: 3 * start}},
        ]
    )
    job["ramp"] = {"of": key, "unit": unit} | course


def add_stratify_or_shapes(rng, job, lengths):
    batch = job["batch"]
    may_have_shapes = "buckets" not in batch and "layout" not in batch and job.get("ramp", {}).get("of") not in LIMITS
    if may_have_shapes and rng.random() < 0.5:
        batch |= {"shapes": rng.randint(1, 5), "pool": None}
    if "shapes" not in batch or rng.random() < 0.5:
        job |= {"stratify": True, "shuffle": True, "curriculum": 0}
        job["columns"] = {name: rng.choice(["text", "text", "other"]) for name in lengths}


def random_job(seed):
    rng = random.Random(seed)
    lengths = {name: random_lengths(rng) for name in "abc"[: rng.randint(1, 3)]}
    mode = rng.choice(["shuffled", "shuffled", "sequential", "together", "weighted"])
    job = {"seed": seed, "batch": random_batch(rng), "mix": {"mode": mode}, "shuffle": rng.random() < 0.8}
    job |= {"loss": rng.choice(["causal", "tokens"]), "normalize": rng.choice(["step", "step", "source", "mean"])}
    job["batch"]["drop_remainder"] = rng.random() < 0.15
    if mode == "weighted":
        job |= rng.choice([{"steps": rng.randint(1, 40)}, {"tokens": rng.randint(1, 8000)}])
        job["mix"]["unit"] = rng.choice(["tokens", "rows", "batches"])
        job["sources"] = {name: {"weight": {0: rng.uniform(0.1, 1), 9: rng.uniform(0.1, 1)}} for name in lengths}
    else:
        job |= {"epochs": rng.randint(1, 3), "curriculum": rng.choice([0, 0, 1])}
        job["mix"]["fillup"] = rng.random() < 0.15
    if rng.random() < 0.4:
        add_ramp(rng, job)
    else:
        job["accumulate"] = rng.choice([1, 1, 2, 3])
    if rng.random() < 0.2 and job.get("ramp", {"of": "accumulate"})["of"] == "accumulate":
        job.setdefault("sources", {}).setdefault("a", {})["batch"] = {"buckets": [{"length": LONGEST, "rows": 2}]}
    if seed >= NEW_KEYS:
        add_stratify_or_shapes(rng, job, lengths)
    return lengths, job | {"ranks": rng.choice([1, 1, 2, 3, 4, 8]), "window": rng.choice([1, 1, 10_000])}


def plan_of(seed):
    lengths, job = random_job(seed)
    try:
        return Planned(lengths, **job)
    except DataError as error:
        assert "drop_remainder" in str(error) and job["batch"]["drop_remainder"]
        job["batch"]["drop_remainder"] = False
        return Planned(lengths, **job)


def check_limits(plan, step, batch):
    ramp = plan.job.ramp and int(plan.records["ramp"][step])
    limits = plan.job.batch_of(plan.job.sources[batch.source], ramp)
    count, longest = len(batch.lengths), max(batch.lengths)
    if limits.shapes:
        width, rows = batch.shape
        assert width % limits.pad_multiple == 0 and width * rows <= (limits.max_tokens or np.inf)
        assert rows <= (limits.max_rows or np.inf) and (rows < limits.rows_multiple or rows % limits.rows_multiple == 0)
        count_of_shapes, limits = limits.shapes, plan.plan.job.batch_of(plan.plan.job.sources[batch.source])
        assert len(limits.buckets) <= count_of_shapes
    if limits.buckets:
        fitting = next(bucket for bucket in limits.buckets if bucket.length >= longest)
        assert batch.shape in [(bucket.length, bucket.rows) for bucket in limits.buckets]
        assert batch.shape == (fitting.length, fitting.rows) or not batch.rows
        assert count <= batch.shape[1] and longest <= batch.shape[0]
        return
    if limits.layout == "packed":
        assert batch.slots == round_up(sum(batch.lengths), limits.pad_multiple)
    else:
        assert batch.slots == count * round_up(longest, limits.pad_multiple)
    assert batch.slots <= (limits.max_tokens or np.inf)
    assert count <= (limits.max_rows or np.inf)
    assert count < limits.rows_multiple or count % limits.rows_multiple == 0


def check_step(plan, index, step):
    kinds = plan.columns if plan.job.stratify else {name: name for name in plan.lengths}
    assert len({tuple(kinds[batch.source] for batch in own) for own in step}) == 1, "the ranks differ in keys or counts"
    assert all(any(batch.rows for batch in turn) for turn in zip(*step)), "a round holds only dummies"
    batches = [batch for own in step for batch in own]
    for batch in batches:
        check_limits(plan, index, batch)
        if batch.rows:
            assert batch.lengths == tuple(plan.lengths[batch.source][list(batch.rows)])
            assert batch.targets == plan.indexes[batch.source].targets[list(batch.rows)].sum()
        else:
            assert (len(batch.lengths), batch.targets, batch.weight) == (1, 0, 0)
    record, real = plan.records[index], [batch for batch in batches if batch.rows]
    assert record["rows"] == len(rows_of(real))
    assert record["tokens"] == sum(sum(batch.lengths) for batch in real)
    assert record["targets"] == sum(batch.targets for batch in real)
    expected = {
        "step": 1,
        "source": len({batch.source for batch in real}),
        "mean": record["targets"] / record["mean_targets"],
    }
    assert sum(batch.weight for batch in batches) / len(step) == pytest.approx(expected[plan.job.normalize])


def check_coverage(plan):
    job = plan.job
    for name, lengths in plan.lengths.items():
        everything = list(range(len(lengths)))
        if job.mix.mode == "weighted":
            servings = Counter(rows_of(plan.batches(), name))
            spread = max(servings.values(), default=0) - min(servings[row] for row in everything)
            assert spread <= 1 or job.batch.drop_remainder or job.batch_of(job.sources[name]).has_fixed_shapes
            continue
        for batches in plan.epochs():
            served = sorted(rows_of(batches, name))
            if job.batch.drop_remainder:
                assert len(set(served)) == len(served) or job.mix.fillup or job.mix.mode == "together"
            elif job.mix.fillup:
                assert sorted(set(served)) == everything
            elif job.mix.mode != "together" or len(plan.lengths) == 1:
                assert served == everything


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.slow
def test_a_random_job_keeps_every_promise_on_any_world_size(seed):
    plan, rng = plan_of(seed), random.Random(seed)
    planned = plan.steps()
    assert len(planned) == len(plan) > 0
    for index, step in enumerate(planned):
        check_step(plan, index, step)
    check_coverage(plan)

    # A resume is a fresh planner that starts at some step, on some other world size.
    first = rng.randrange(len(plan))
    world_size = rng.choice([size for size in (1, 2, 3, 5, 11) if size != plan.ranks])
    for index, step in enumerate(plan_of(seed).steps(world_size, first, min(first + 12, len(plan))), first):
        check_step(plan, index, step)
        assert contents(step) == contents(planned[index])


@pytest.mark.parametrize("seed", SEEDS[::5])
@pytest.mark.slow
def test_a_step_is_the_same_whichever_steps_are_dealt_with_it(seed):
    plan = plan_of(seed)
    stop = min(len(plan), 15)
    for rank_spec in RankSpec(plan.ranks - 1, plan.ranks), RankSpec(1, 5):
        assert [plan.batches_of(rank_spec, index, index + 1)[0] for index in range(stop)] == plan.batches_of(
            rank_spec, 0, stop
        )


@pytest.mark.parametrize("seed", SEEDS[203::5])
def test_a_run_resumes_at_every_step(seed):
    plan = plan_of(seed)
    stop = min(len(plan), 12)
    for first, step in enumerate(plan.steps(stop=stop)):
        assert plan_of(seed).steps(None, first, first + 1) == [step]


@pytest.mark.parametrize("seed", SEEDS[1::5])
@pytest.mark.slow
def test_the_order_does_not_depend_on_the_length_of_the_run(seed):
    plan, (lengths, job) = plan_of(seed), random_job(seed)
    job["batch"]["drop_remainder"] = plan.job.batch.drop_remainder
    if "tokens" in job:
        job["tokens"] *= 3
    else:
        job |= {"epochs": "endless", "steps": None}
    stop = min(len(plan), 60)
    assert Planned(lengths, **job).steps(stop=stop) == plan.steps(stop=stop)


@pytest.mark.parametrize("seed", SEEDS[2::5])
@pytest.mark.slow
def test_an_infeed_batch_joins_the_batches_of_its_devices(seed):
    plan = plan_of(seed)
    stop = min(len(plan), 10)
    for index, (hosts, devices) in enumerate(zip(plan.steps(2, stop=stop, infeed=2), plan.steps(4, stop=stop))):
        assert contents(hosts) == contents(devices)
        assert len(hosts[0]) == len(hosts[1])
        weights = [sum(batch.weight for own in step for batch in own) / len(step) for step in (hosts, devices)]
        assert weights[0] == pytest.approx(weights[1]), index
        for batch in hosts[0] + hosts[1]:
            assert batch.shape == (0, 0) or (max(batch.lengths) <= batch.shape[0] and len(batch.rows) <= batch.shape[1])
