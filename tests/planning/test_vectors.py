"""Headrace gives what PyText, Lingvo, Emmental, fairseq and zensols give, on vectors made by running them."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from headrace.errors import DataError, JobError, UsageError
from headrace.topology import Topology
from tests.planning.harness import Planned


def vectors(name):
    cases = json.loads((Path(__file__).parent / "vectors" / f"{name}.json").read_text())
    return pytest.mark.parametrize(
        ("given", "expected"), [(case["input"], case["expected"]) for case in cases], ids=range(len(cases))
    )


def cut(lengths, **batch):
    if not lengths:
        # A departure: an empty source gives no batches there, and an error that names it here.
        with pytest.raises(DataError, match="'train' has no rows"):
            Planned(lengths, batch=batch, shuffle=False)
        return []
    return [list(dealt.rows) for dealt in Planned(lengths, batch=batch, shuffle=False).batches()]


@vectors("batch_size_schedule")
@pytest.mark.slow
def test_batch_sizes_ramp_as_in_pytext(given, expected):
    keys = {"start": "start_batch_size", "end": "end_batch_size", "period": "epoch_period", "every": "step_size"}
    ramp = {
        ours: given[theirs] for ours, theirs in (keys | {"kind": "kind", "gamma": "gamma"}).items() if theirs in given
    }
    plan = Planned([5] * max(expected), ramp=ramp, epochs=given["num_epochs"], shuffle=False)
    first_steps = plan.schedule.through(1).epoch_bounds[:-1]
    assert plan.records["rows"][first_steps].tolist() == expected


@vectors("pooling")
def test_pools_are_sorted_as_in_pytext(given, expected):
    pool = 0 if not given["sort"] else given["pool_num_batches"] if given["batcher"] == "pooling" else 1
    assert cut(given["lengths"], max_rows=given["batch_size"], pool=pool) == expected


@vectors("token_batches")
@pytest.mark.slow
def test_token_batches_are_cut_as_in_fairseq(given, expected):
    batch = {"max_tokens": given["max_tokens"], "max_rows": given["max_sentences"], "rows_multiple": given["multiple"]}
    if given["max_tokens"] is None and given["max_sentences"] is None:
        # A departure: with no limit fairseq makes all the data one batch, and Headrace asks for a limit.
        with pytest.raises(JobError, match="no batch limit"):
            cut(given["lengths"], **batch)
        batch["max_rows"] = 1_000_000
    batches = cut(given["lengths"], **batch)
    assert [len(rows) for rows in batches] == expected
    assert [row for rows in batches for row in rows] == list(range(len(given["lengths"])))


@vectors("infeed_scaling")
def test_batch_sizes_scale_as_in_lingvo(given, expected):
    rows, per_replica = given["batch_size"], given["devices_per_replica"]
    hosts = given["num_tpu_hosts"] if given["use_per_host_infeed"] and given["num_tpu_hosts"] else 1
    # An asynchronous replica is a job of its own.
    replicas = given["replicas"] if given["sync"] else 1
    topology = Topology(per_replica * replicas, given["devices_per_split"], hosts)
    workers = Topology(per_replica * given["replicas"])
    assert topology.splits == expected["num_splits_per_client"]
    for convert, name, exact in (
        (topology.split_to_infeed, "split_to_infeed", Fraction(rows * topology.splits, hosts)),
        (topology.infeed_to_global, "infeed_to_global", Fraction(rows * hosts)),
        (topology.global_to_infeed, "global_to_infeed", Fraction(rows, hosts)),
        (workers.global_to_device, "global_to_worker", Fraction(rows, workers.devices)),
    ):
        if exact.denominator > 1:
            # A departure: where Lingvo floors, and so shrinks the global batch, Headrace refuses.
            assert expected[name] in (None, int(exact))
            with pytest.raises(UsageError, match="do not divide"):
                convert(rows)
        elif expected[name] is None:
            # A departure: Lingvo allows per-host infeed on TPUs only, and Headrace on any device.
            assert given["device"] != "tpu" and convert(rows) == exact
        else:
            assert convert(rows) == expected[name]


@vectors("task_order")
@pytest.mark.slow
def test_sources_take_turns_as_in_emmental(given, expected):
    # A departure: Emmental passes over an empty source in silence and Headrace refuses one, so it is left out here.
    counts = {str(task): count for task, count in enumerate(given["batch_counts"]) if count}
    mode = {"mixed": "together", "round_robin": "shuffled", "sequential": "sequential"}[given["scheduler"]]
    plan = Planned(
        {task: [5] * count for task, count in counts.items()},
        sources={task: {"rounds": given["n_batches"][int(task)]} for task in counts if given.get("n_batches")},
        mix={"mode": mode, "fillup": given["fillup"]},
        batch={"max_rows": 1},
        shuffle=False,
    )
    steps = [[[int(batch.source), batch.rows[0]] for batch in own] for (own,) in plan.steps()]
    assert len(plan) == expected["num_steps"]
    tasks = range(len(given["batch_counts"]))
    assert [[row for step in steps for own, row in step if own == task] for task in tasks] == expected["per_task"]
    # A round robin's interleaving comes from Python's generator there, and from the job's seed here.
    assert mode == "shuffled" or steps == expected["steps"]


@vectors("lr_schedule")
def test_learning_rates_follow_the_schedules_of_zensols(given, expected):
    name, options = given["name"], given["kwargs"]
    lr = {"schedule": name, "cycles": options.get("num_cycles"), "timescale": options.get("timescale")}
    lr["warmup_steps"] = given["num_warmup_steps"]
    if name == "polynomial":
        lr |= {"power": options.get("power", 1), "end_ratio": options.get("lr_end", 1e-7) / given["base_lr"]}
    plan = Planned([5] * given["num_training_steps"], batch={"max_rows": 1}, lr=lr)
    np.testing.assert_allclose(plan.schedule.lr_factors(0, given["num_steps"]), expected, rtol=0, atol=1e-9)
