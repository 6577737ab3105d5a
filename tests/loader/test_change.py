"""`loader.change`, beside the same change written in the job."""

import json
import pickle
import signal
import subprocess
import sys
from collections import Counter

import pytest
import torch
import yaml

import headrace
from headrace._runtime.states import parse_state, state_dict
from tests.support.data import bytes_of, random_lengths, row_ids, write_tokens
from tests.support.servers import wait_until

pytestmark = pytest.mark.filterwarnings("error::headrace.errors.HeadraceWarning")

LENGTHS = random_lengths(120)
SMALLER = {"batch": {"max_tokens": 100}}


@pytest.fixture
def job(tmp_path):
    source = write_tokens(tmp_path / "data/rows.parquet", LENGTHS)
    return {"sources": {"web": {"path": source}}, "batch": {"max_tokens": 200}, "epochs": 2, "lr": "linear"}


def written(job, *changes):
    return job | {"changes": [{"step": step, **keys} for step, keys in changes]}


def steps_of(job, address=None, **options):
    with headrace.Loader(job, server=address, **options) as loader:
        return [bytes_of(step) for step in loader]


def take(loader, count):
    return [bytes_of(step) for _, step in zip(range(count), loader)]


KILLED = """
import json, os, signal, sys
import headrace

job, changes, state, server = sys.argv[1:]
changes = {own.pop("step"): own for own in json.loads(changes)}
loader = headrace.Loader(job, server=server or None, rank=1, world_size=2)
for step in loader:
    if loader.position in changes:
        loader.change(**changes[loader.position])
    if loader.position == max(changes):
        with open(state, "w") as file:
            json.dump(loader.state_dict(), file)
    if loader.position == max(changes) + 2:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_a_change_a_save_and_a_kill_resume_with_the_old_file_as_the_written_change_runs(job, address, tmp_path):
    more = write_tokens(tmp_path / "more.parquet", LENGTHS[:40], first_row=120)
    sources = {"web": {"path": [job["sources"]["web"]["path"], more], "exclude": [3, 77]}, "code": {"path": more}}
    new = written(job, (2, SMALLER | {"accumulate": 2}), (4, {"sources": sources}), (7, {"skip": 2}))
    (old := tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    arguments = old, json.dumps(new["changes"]), tmp_path / "state.json", address or ""
    assert subprocess.run([sys.executable, "-c", KILLED, *arguments], timeout=200).returncode == -signal.SIGKILL
    state = json.loads((tmp_path / "state.json").read_text())
    for rank in 0, 1:
        whole = steps_of(new, address, rank=rank, world_size=2)
        assert whole[:2] == steps_of(job, address, rank=rank, world_size=2)[:2] and len(whole) > 12
        assert steps_of(old, address, rank=rank, world_size=2, state=state) == whole[7:]
        assert steps_of(new, address, rank=rank, world_size=2, state=state) == whole[7:]


def test_a_running_loop_goes_on_with_the_changed_steps_and_keeps_its_statistics(job, address):
    with headrace.Loader(job, server=address) as loader:
        seen, before = [], len(loader)
        for step in loader:
            seen.append(bytes_of(step))
            if step.index == 4:
                loader.change(**SMALLER)
        assert seen == steps_of(written(job, (5, SMALLER)), address)
        assert len(loader) == len(seen) == loader.stats.steps > before
        assert loader.stats.rows == 2 * len(LENGTHS)
        assert loader.job.changes[0].step == 5 and loader.job.at().batch.max_tokens == 100


@pytest.mark.parametrize("keys", [SMALLER, {"accumulate": 3}, {"skip": 4}, {"skip": 17}])
@pytest.mark.parametrize("ahead", [iter, list])
def test_epochs_follow_a_change(job, keys, ahead):
    job |= {"epochs": 3}
    with headrace.Loader(written(job, (5, keys))) as loader:
        expected = [(epoch.index, [bytes_of(step) for step in epoch]) for epoch in loader.epochs()]
    with headrace.Loader(job) as loader:
        found = []
        for epoch in ahead(loader.epochs()):
            found.append((epoch.index, []))
            for step in epoch:
                found[-1][1].append(bytes_of(step))
                if step.index == 4:
                    loader.change(**keys)
            assert len(epoch) == len(found[-1][1])
    assert found == expected


def test_a_state_saved_after_leaving_an_epoch_and_changing_begins_the_next_epoch(job):
    with headrace.Loader(job) as loader:
        for epoch in loader.epochs():
            if epoch.index:
                break
            take(epoch, 3)
            loader.change(**SMALLER)
            state = loader.state_dict()
        assert state["step"] == epoch.first
        assert [loader.step(epoch.first + away).epoch for away in (-1, 0)] == [0, 1]


def test_the_step_that_ran_out_of_memory_is_served_again_in_smaller_batches(job):
    with headrace.Loader(job) as loader:
        trained = Counter()
        for step in loader:
            if step.index == 3 and not loader.job.changes:
                loader.seek(step.index)
                loader.change(**SMALLER, accumulate=2)
                continue
            assert step.index < 3 or all(batch["input_ids"].numel() <= 100 for batch in step)
            trained.update(row_ids(step))
    assert trained == dict.fromkeys(range(len(LENGTHS)), 2)


@pytest.mark.parametrize(
    ("keys", "error", "reason"),
    [
        ({}, headrace.JobError, "step 3: it sets nothing"),
        ({"accumulate": 0}, headrace.JobError, "step 3: accumulate"),
        ({"batch": {"max_token": 9}}, headrace.JobError, "did you mean `max_tokens`"),
        ({"batch": {"max_tokens": 20}}, headrace.DataError, "above what fits the smallest batch"),
        ({"sources": {"wbe": {"exclude": [1]}}}, headrace.JobError, r"the sources are \['web'\]"),
        ({"sources": {"web": {"weight": 2}}}, headrace.JobError, "no meaning"),
        ({"sources": {"web": {"exclude": [120]}}}, headrace.HeadraceError, "120"),
        ({"sources": {"new": {"path": "missing.parquet"}}}, headrace.HeadraceError, "missing.parquet"),
        ({"sources": {"new": {"data": [{"input_ids": [1, 2]}]}}}, headrace.JobError, "in memory"),
        ({"skip": 1000}, headrace.JobError, "step 3"),
    ],
)
def test_a_refused_change_leaves_the_loader_as_it_was(job, address, keys, error, reason):
    with headrace.Loader(job, server=address) as loader:
        seen = []
        for step in loader:
            seen.append(bytes_of(step))
            if step.index == 2:
                state, length = loader.state_dict(), len(loader)
                with pytest.raises(error, match=reason):
                    loader.change(**keys)
                assert (loader.state_dict(), len(loader), loader.job.changes) == (state, length, [])
    assert seen == steps_of(job, address)


def test_a_written_change_in_the_past_is_refused_and_leaves_the_loader_as_it_was(job):
    with headrace.Loader(job) as loader:
        state = loader.state_dict(6)
    with headrace.Loader(written(job, (5, SMALLER))) as loader:
        first = take(loader, 2)
        with pytest.raises(headrace.StateError, match="step 5"):
            loader.load_state_dict(state)
        assert first + take(loader, 1000) == steps_of(written(job, (5, SMALLER)))


def test_changes_at_one_step_apply_in_order_and_once_however_they_are_written_in(job):
    job = written(job, (3, {"skip": 1}), (9, {"accumulate": 2}))
    made = [(3, {"skip": 1}), (3, {"batch": {"max_tokens": 150}}), (3, SMALLER)]
    with headrace.Loader(job) as loader:
        take(loader, 3)
        for _, keys in made:
            loader.change(**keys)
        state, rest = loader.state_dict(), take(loader, 1000)
    in_full = written(job, (3, {"skip": 1}), *made, (9, {"accumulate": 2}))
    in_one = written(job, (3, SMALLER | {"skip": 2}), (9, {"accumulate": 2}))
    assert rest == steps_of(in_full)[3:]
    assert [steps_of(own, state=state) for own in (job, in_full, in_one)] == [rest] * 3


def test_a_change_written_at_the_step_of_a_carried_one_comes_after_it(job):
    with headrace.Loader(job) as loader:
        take(loader, 3)
        loader.change(batch={"max_tokens": 150})
        state = loader.state_dict()
    both = written(job, (3, {"batch": {"max_tokens": 150}}), (3, SMALLER))
    assert steps_of(written(job, (3, SMALLER)), state=state) == steps_of(both)[3:]


def test_seeking_back_keeps_a_change_and_loading_an_earlier_state_drops_it(job, address):
    with headrace.Loader(job, server=address) as loader:
        take(loader, 2)
        earlier = loader.state_dict()
        take(loader, 4)
        loader.change(**SMALLER)
        loader.seek(2)
        assert take(loader, 1000) == steps_of(written(job, (6, SMALLER)), address)[2:]
        assert steps_of(job, address, state=loader.state_dict(2)) == steps_of(written(job, (6, SMALLER)), address)[2:]
        loader.seek(4)
        loader.change(accumulate=2)
        assert take(loader, 1000) == steps_of(written(job, (4, {"accumulate": 2}), (6, SMALLER)), address)[4:]
        loader.load_state_dict(earlier)
        assert take(loader, 1000) == steps_of(job, address)[2:] and not loader.job.changes


def test_a_change_of_ranks_is_planned_for_them_after_a_resume_on_that_many(job):
    with headrace.Loader(job, rank=0, world_size=2) as loader:
        state = loader.state_dict(3)
    with headrace.Loader(job, rank=2, world_size=3, state=state) as loader:
        loader.change(ranks=3)
        rest = take(loader, 1000)
    assert rest == steps_of(written(job | {"ranks": 2}, (3, {"ranks": 3})), rank=2, world_size=3)[3:]


def test_changes_that_name_ever_more_files_leave_the_state_small(job):
    paths = [f"/data/corpora/web/crawl-2031/part-{number:05}.parquet" for number in range(100)]
    carried = [{"step": step, "sources": {"web": {"path": paths[: step + 1]}}} for step in range(100)]
    with headrace.Loader(job) as loader:
        state = state_dict(parse_state(loader.state_dict()).state, 100, carried)
    assert len(json.dumps(state)) < 8_000 and parse_state(state).carried == carried


def test_a_carried_change_survives_pickling_and_is_refused_under_a_job_that_it_does_not_fit(job):
    with headrace.Loader(job) as loader:
        loader.change(sources={"web": {"exclude": torch.tensor([5, 6])}})
        state = loader.state_dict()
    with pickle.loads(pickle.dumps(headrace.Loader(job, state=state))) as loader:
        assert {row for step in loader for row in row_ids(step)} == set(range(len(LENGTHS))) - {5, 6}
    with pytest.raises(headrace.StateError, match="do not fit this job"):
        headrace.Loader(job | {"sources": {"other": job["sources"]["web"]}}, state=state)
    with pytest.raises(headrace.StateError, match="pass what"):
        headrace.Loader(job, state=state | {"identity": state["identity"][:-9]})


@pytest.mark.parametrize("before_the_update", [False, True])
def test_the_scheduler_follows(job, before_the_update):
    optimizer, rates = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2), []
    optimizer.register_step_post_hook(lambda *_: rates.append(optimizer.param_groups[0]["lr"]))
    with headrace.Loader(job) as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        for step in loader:
            if step.index == 4 and before_the_update:
                loader.change(**SMALLER)
            optimizer.step()
            schedule.step()
            if step.index == 4 and not before_the_update:
                loader.change(**SMALLER)
    with headrace.Loader(written(job, (5, SMALLER))) as loader:
        assert rates == [2 * step.lr_factor for step in loader]


def test_a_warning_is_not_given_again_at_a_change(job):
    with headrace.Loader(job | {"eval": {"valid": job["sources"]["web"]}}) as loader:
        with pytest.warns(headrace.HeadraceWarning, match="also in the evaluation set"):
            steps = len(loader.eval("valid"))
        loader.change(accumulate=2)
        assert len(take(loader.eval("valid"), 1000)) == steps


@pytest.fixture
def ranks(job, server):
    job |= {"epochs": 4}
    with (
        headrace.Loader(job, server=server.address, rank=0, world_size=2) as first,
        headrace.Loader(job, server=server.address, rank=1, world_size=2) as second,
    ):
        take(first, 3), take(second, 3)
        yield first, second


def test_the_server_refuses_a_rank_with_other_arguments_which_may_then_do_as_the_others(job, server, ranks):
    ranks[0].change(accumulate=2)
    with pytest.raises(headrace.UsageError, match=r"rank 0 .*accumulate=2.* step 3, and rank 1 .*accumulate=3"):
        ranks[1].change(accumulate=3)
    ranks[1].change(accumulate=2)
    found = [take(loader, 1000) for loader in ranks]
    changed = written(job, (3, {"accumulate": 2}))
    assert found == [steps_of(changed, server.address, rank=rank, world_size=2)[3:] for rank in (0, 1)]


def test_the_server_refuses_a_rank_at_another_step(ranks):
    ranks[0].change(accumulate=2)
    ranks[1].seek(2)
    with pytest.raises(headrace.UsageError, match=r"at step 3, and rank 1 .* at step 2"):
        ranks[1].change(accumulate=2)


def test_all_ranks_are_stopped_if_one_makes_no_change(ranks):
    def is_stopped(loader):
        try:
            loader.seek(4)
            take(loader, 1)
        except headrace.UsageError as error:
            return str(error)

    ranks[0].change(accumulate=2)
    for loader in reversed(ranks):
        assert "at step 3, and rank 1 went on without" in wait_until(lambda own=loader: is_stopped(own))


def test_ranks_may_go_back_and_change_one_after_the_other(job, ranks):
    state = ranks[0].state_dict(1)
    take(ranks[0], 1000), take(ranks[1], 1000)
    for loader in ranks:
        loader.load_state_dict(state)
        loader.change(sources={"web": {"exclude": [7]}})
        assert len(take(loader, 1000)) == len(loader) - 1
