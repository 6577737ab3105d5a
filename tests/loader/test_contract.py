"""What the design promises of a Loader. Every test runs in the process and through a real server."""

import copy
import itertools
import json
import pickle
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import headrace
from tests.support.data import bytes_of, random_lengths, row_ids, tokens_of, write_tokens

LENGTHS = random_lengths(300)


@pytest.fixture
def job(tmp_path):
    return {"sources": write_tokens(tmp_path / "rows.parquet", LENGTHS), "batch": {"max_tokens": 256}, "epochs": 2}


def read(job, address, **options):
    with headrace.Loader(job, server=address, **options) as loader:
        steps = list(loader)
        assert len(steps) == len(loader)
        return steps


@pytest.mark.parametrize("seed", range(12))
def test_every_row_comes_once_an_epoch_within_the_limits(tmp_path, address, seed):
    random = np.random.default_rng(seed)
    lengths = random_lengths(int(random.choice([2, 9, 80, 400])), int(random.integers(3, 90)), seed)
    world, pad_multiple = int(random.integers(1, 6)), int(random.choice([1, 8]))
    batch = {"max_tokens": int(random.integers(96, 600)), "max_rows": int(random.integers(1, 30))}
    paths = [write_tokens(tmp_path / "a.parquet", lengths[:1]), write_tokens(tmp_path / "b.parquet", lengths[1:], 1)]
    job = {"sources": paths, "batch": batch | {"pad_multiple": pad_multiple}, "epochs": 2, "loss": "causal"}
    job |= {"accumulate": int(random.integers(1, 4)), "ranks": int(random.choice([world, 3])), "seed": seed}
    seen = [[], []]
    for index, steps in enumerate(
        zip(*(read(job, address, rank=r, world_size=world) for r in range(world)), strict=True)
    ):
        rows = [row for step in steps for row in row_ids(step)]
        tokens = sum(lengths[row] for row in rows)
        assert {(s.index, len(s), s.rows, s.tokens, s.targets) for s in steps} == {
            (index, len(steps[0]), len(rows), tokens, tokens - len(rows))
        }
        assert sum(each.weight for step in steps for each in step) == pytest.approx(world)
        seen[steps[0].epoch] += rows
        for each in itertools.chain(*steps):
            count, width = each["input_ids"].shape
            assert count <= batch["max_rows"] and count * width <= batch["max_tokens"] and width % pad_multiple == 0
            for row, ids, mask, labels in zip(each.row_ids, each["input_ids"], each["attention_mask"], each["labels"]):
                own, padding = tokens_of(row, lengths[row]), width - lengths[row]
                assert ids.tolist() == own + [0] * padding
                assert mask.tolist() == [1] * len(own) + [0] * padding
                assert labels.tolist() == own + [-100] * padding
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(len(lengths)))


def test_the_server_and_the_process_give_the_same_bytes(job, server):
    assert list(map(bytes_of, read(job, server.address))) == list(map(bytes_of, read(job, None)))


def test_a_job_may_be_an_object_a_dict_or_a_file(job, address, tmp_path):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    forms = headrace.Job(**job), job, tmp_path / "job.yaml", str(tmp_path / "job.yaml")
    assert len({str([row_ids(step) for step in read(form, address)]) for form in forms}) == 1


def test_a_run_may_be_sized_in_steps_or_tokens(job, address):
    del job["epochs"]
    assert len(read(job | {"steps": 101}, address)) == 101
    tokens = [step.tokens for step in read(job | {"tokens": 20_000}, address)]
    assert sum(tokens[:-1]) < 20_000 <= sum(tokens)


def test_an_endless_run_has_no_length_and_goes_on(job, address):
    with headrace.Loader(job | {"epochs": "endless"}, server=address) as loader:
        with pytest.raises(headrace.HeadraceError, match="endless"):
            len(loader)
        steps = list(itertools.islice(loader, 600))
        assert [step.index for step in steps] == list(range(600)) and steps[-1].epoch > 10
        assert bytes_of(loader.step(5000)) == bytes_of(read(job | {"epochs": 150}, address)[5000])


def test_step_reads_without_moving_and_seek_moves(job, address):
    whole = list(map(bytes_of, read(job, address)))
    with headrace.Loader(job, server=address) as loader:
        assert bytes_of(loader.step(7)) == whole[7] and loader.position == 0
        loader.seek(50)
        seen = []
        for step in loader:
            seen.append(bytes_of(step))
            if len(seen) == 3:
                loader.seek(10)
        assert seen == whole[50:53] + whole[10:]


def test_a_loop_goes_on_where_the_last_one_broke_off(job, address):
    with headrace.Loader(job, server=address) as loader:
        first = [step.index for step in itertools.islice(loader, 5)]
        assert first + [step.index for step in loader] == list(range(len(loader)))
        with pytest.raises(headrace.HeadraceError, match="finished its run"):
            iter(loader)
        loader.seek(0)
        assert next(iter(loader)).index == 0


def test_epochs_are_the_same_steps_and_know_their_size(job, address):
    whole = read(job, address)
    with headrace.Loader(job, server=address) as loader:
        loader.seek(3)
        epochs = [(len(epoch), [(step.epoch, step.index) for step in epoch]) for epoch in loader.epochs()]
    assert [size for size, _ in epochs] == [len(steps) for _, steps in epochs]
    assert [{epoch for epoch, _ in steps} for _, steps in epochs] == [{0}, {1}]
    assert epochs[0][1] + epochs[1][1] == [(step.epoch, step.index) for step in whole[3:]]


def test_leaving_an_epoch_early_goes_on_with_the_next(job, address):
    with headrace.Loader(job, server=address) as loader:
        assert [next(iter(epoch)).epoch for epoch in loader.epochs()] == [0, 1]


def test_evaluation_serves_each_row_once_and_leaves_the_position(job, address, tmp_path):
    job["eval"] = {"valid": write_tokens(tmp_path / "valid.parquet", random_lengths(23, seed=1))}
    by_rank = []
    for rank in range(3):
        with headrace.Loader(job, server=address, rank=rank, world_size=3) as loader:
            training = iter(loader)
            next(training)
            by_rank.append(list(loader.eval("valid")))
            assert len(by_rank[-1]) == len(loader.eval("valid")) and next(training).index == 1
    assert len(set(map(len, by_rank))) == 1
    assert sorted(row for steps in by_rank for step in steps for row in row_ids(step)) == list(range(23))


def test_a_rank_with_nothing_gets_a_dummy_with_targets_and_no_weight(tmp_path, address):
    job = {"sources": write_tokens(tmp_path / "one.parquet", [5]), "batch": {"max_rows": 4}, "loss": "causal"}
    ((dummy,),) = read(job, address, rank=1, world_size=2)
    assert (dummy.is_dummy, dummy.weight, dummy.targets, len(dummy.row_ids)) == (True, 0, 0, 0)
    assert dummy["labels"].tolist() == [tokens_of(0, 5)]


def test_a_batch_is_a_mapping_with_attributes_that_survive_a_move(tmp_path, address):
    columns = {"uid": ["a", None, "é"], "score": pa.array([0.5, 1.5, 2.5], pa.float32()), "ok": [True, False, True]}
    path = write_tokens(tmp_path / "rows.parquet", [4, 3, 2], **columns)
    ((batch,),) = read({"sources": {"web": path}, "batch": {"max_rows": 3}, "shuffle": False}, address)
    assert isinstance(batch, Mapping) and not isinstance(batch, dict)
    for each in (
        batch,
        batch.to("cpu"),
        batch.to(torch.float64),
        copy.deepcopy(batch),
        pickle.loads(pickle.dumps(batch)),
    ):
        assert set(each) == {"input_ids", "attention_mask", "score", "ok"}
        assert (each.source, each.row_ids.tolist(), each.targets, each.weight) == ("web", [0, 1, 2], 3, 1)
        assert each.strings == {"uid": ["a", None, "é"]}
        assert each["input_ids"].dtype == each["attention_mask"].dtype == torch.int64
        assert each["score"].tolist() == [0.5, 1.5, 2.5] and each["ok"].tolist() == [True, False, True]
        assert each.lengths("input_ids").tolist() == [4, 3, 2]
        assert each.mask("input_ids").tolist() == each["attention_mask"].bool().tolist()


def test_masks_come_from_lengths_and_not_from_the_pad_value(tmp_path, address):
    pq.write_table(
        pa.table({"input_ids": [[0, 7, 0], [0]], "attention_mask": [[1, 1, 1], [1]]}), tmp_path / "a.parquet"
    )
    ((batch,),) = read({"sources": str(tmp_path), "batch": {"max_rows": 2}}, address)
    assert batch["attention_mask"].tolist() == [[1, 1, 1], [1, 0, 0]]


def test_integers_of_any_size_survive_in_one_batch(tmp_path, address):
    rows = [[1, 2], [-100, 300], [40_000, 3], [-(2**40), 2**62]]
    for number, row in enumerate(rows):
        pq.write_table(pa.table({"input_ids": [row], "label": [row[0]]}), tmp_path / f"{number}.parquet")
    ((batch,),) = read({"sources": str(tmp_path / "*.parquet"), "batch": {"max_rows": 4}}, address)
    assert batch["input_ids"].tolist() == [rows[row] for row in batch.row_ids]
    assert batch["label"].tolist() == [rows[row][0] for row in batch.row_ids]


def test_skipped_rows_are_counted_and_keep_the_others_ids(tmp_path, address, caplog):
    source = {"path": write_tokens(tmp_path / "rows.parquet", [5, 99, 1, 6]), "max_length": 10, "too_long": "skip"}
    job = {"sources": {"web": source}, "batch": {"max_rows": 8}, "loss": "causal"}
    with (
        pytest.warns(headrace.HeadraceWarning, match=r"no target are skipped \(1\)"),
        headrace.Loader(job, server=address) as loader,
    ):
        assert [sorted(row_ids(step)) for step in loader] == [[0, 3]]
    assert loader.stats.skipped == {"web": {"no_target": 1, "too_long": 1}}
    assert (loader.stats.rows, loader.stats.tokens, loader.stats.slots) == (2, 11, 12)
    assert "1 (too_long)" in caplog.text


def test_a_state_counts_steps_handed_out_and_is_the_same_on_all_ranks(job, address):
    states = []
    for rank in range(2):
        with headrace.Loader(job, server=address, rank=rank, world_size=2) as loader:
            list(itertools.islice(loader, 4))
            assert loader.state_dict(step=9)["step"] == 9
        states.append(json.loads(json.dumps(loader.state_dict())))
    assert states[0] == states[1] and states[0]["step"] == 4
    assert {key: type(value) for key, value in states[0].items()} == {"version": int, "step": int, "identity": str}


def test_a_folder_that_changes_cannot_split_the_ranks(tmp_path, address):
    write_tokens(tmp_path / "data/b.parquet", LENGTHS)
    job = {"sources": str(tmp_path / "data"), "batch": {"max_tokens": 256}}
    with headrace.Loader(job, server=address, rank=0, world_size=2) as first:
        steps = len(first)
        write_tokens(tmp_path / "data/a.parquet", LENGTHS)
        with headrace.Loader(job, server=address, rank=1, world_size=2) as second:
            assert sorted(row for step in [*first, *second] for row in row_ids(step)) == list(range(300))
    assert len(read(job, address, rank=0, world_size=2)) > steps


def test_a_lone_loader_sees_the_files_as_they_are_now(job, address, tmp_path):
    with headrace.Loader(job, server=address) as earlier:
        steps = len(earlier)
        write_tokens(tmp_path / "rows.parquet", LENGTHS[:10])
        assert sum(step.rows for step in read(job, address)) == 20
        assert len(list(earlier)) == steps


def test_ranks_come_from_torchrun_and_peers_of_a_split_share_batches(job, address, monkeypatch):
    second = list(map(bytes_of, read(job, address, rank=1, world_size=2)))
    monkeypatch.setenv("WORLD_SIZE", "4")
    for rank in "2", "3":
        monkeypatch.setenv("RANK", rank)
        assert list(map(bytes_of, read(job, address, split_size=2))) == second


def test_a_loader_opens_lazily(tmp_path, address):
    loader = headrace.Loader({"sources": str(tmp_path / "late.parquet"), "batch": {"max_rows": 2}}, server=address)
    write_tokens(tmp_path / "late.parquet", [3, 4, 5])
    with pickle.loads(pickle.dumps(loader)) as copied:
        assert len(copied) == 2


def test_a_rank_is_told_that_it_joined_older_files(job, address, tmp_path):
    with headrace.Loader(job, server=address, rank=1, world_size=2) as first:
        steps = len(first)
        write_tokens(tmp_path / "rows.parquet", LENGTHS[:10])
        with pytest.warns(headrace.HeadraceWarning, match="files changed"):
            assert len(read(job, address, rank=0, world_size=2)) == steps


def test_a_packed_rows_first_label_is_ignored_under_any_loss_and_that_is_said(tmp_path, address):
    path = write_tokens(tmp_path / "rows.parquet", [3, 2], labels=[[7, 8, 9], [-100, 5]])
    with pytest.warns(headrace.HeadraceWarning, match="1 rows have a real one"):
        ((batch,),) = read({"sources": path, "loss": "tokens", "batch": {"max_tokens": 8, "layout": "packed"}}, address)
    assert (batch["labels"].tolist(), batch.targets) == ([[-100, 8, 9, -100, 5]], 3)


def test_a_dummy_has_targets_even_where_an_evaluation_step_has_none(job, tmp_path):
    job |= {"ranks": 1, "loss": "causal", "batch": {"max_rows": 1}}
    job["eval"] = {"valid": write_tokens(tmp_path / "valid.parquet", [1, 4])}
    with headrace.Loader(job, rank=1, world_size=2) as loader:
        assert [(step[0].is_dummy, step[0].lengths().item()) for step in loader.eval("valid")] == [(True, 4)] * 2


def test_a_warm_up_alone_warms_up_and_constant_says_that_it_ignores_one(job):
    assert [step.lr_factor for step in read(job | {"lr": {"warmup_steps": 2}}, None)[:4]] == [0, 0.5, 1, 1]
    with pytest.warns(headrace.HeadraceWarning, match="ignores the warm-up"):
        assert read(job | {"lr": {"schedule": "constant", "warmup_steps": 2}}, None)[0].lr_factor == 1


def test_only_an_optimizers_latest_scheduler_sets_its_rate(job):
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=1)
    for lr, rates in ({"warmup_steps": 4}, [0, 0.25]), ({}, [1, 1]):
        with headrace.Loader(job | {"lr": lr}) as loader:
            schedule = headrace.optim.scheduler(optimizer, loader)
            for rate, _ in zip(rates, loader):
                optimizer.step()
                assert optimizer.param_groups[0]["lr"] == rate
                schedule.step()


def test_fillers_never_get_a_label_that_a_loss_would_count(tmp_path):
    path = write_tokens(tmp_path / "rows.parquet", [3, 2], spam=[True, False], mood=["up", "down"])

    def job_with(labels):
        columns = {"input_ids": None, "labels": {"from": "spam"} | labels, "mood": {"classes": ["up", "down"]}}
        return {"sources": {"a": {"path": path, "columns": columns}}, "batch": {"buckets": [{"length": 4, "rows": 3}]}}

    with pytest.raises(headrace.JobError, match="served as bool, which cannot hold the pad value -100"):
        read(job_with({}), None)
    ((batch,),) = read(job_with({"dtype": "int64"}), None)
    assert batch["labels"][2] == batch["mood"][2] == -100
    assert batch.mask("labels").tolist() == [True, True, False]


def test_the_same_rows_in_other_files_leave_a_live_runs_record_alone(job, tmp_path, cache_folder):
    job["sources"] = str(tmp_path)
    with headrace.Loader(job) as live:
        first = bytes_of(live.step(0))
        (record,) = cache_folder.glob("*/runs/*/*")
        before = record.read_bytes()
        write_tokens(tmp_path / "rows.parquet", LENGTHS[:100])
        write_tokens(tmp_path / "tail.parquet", LENGTHS[100:], first_row=100)
        assert bytes_of(read(job, None)[0]) == first and record.read_bytes() == before
