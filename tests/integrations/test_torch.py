"""Plain torch: DDP, FSDP2 and tensor parallelism, with torch.distributed.checkpoint."""

import numpy as np
import pytest
import torch
import torch.distributed as distributed
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import headrace
from headrace.integrations.checkpoint import Checkpoints
from headrace.integrations.evaluation import mean_loss
from headrace.integrations.packing import check_packing
from tests.integrations.processes import on_processes
from tests.integrations.reference import CLIP, STOP, optimizer_for, tiny_model, weights_of
from tests.support.data import row_ids


def test_the_reference_run_has_all_that_it_claims(reference):
    steps = [step for pair in reference.pairs for step in pair]
    assert any(batch.is_dummy for step in steps for batch in step)
    assert {len(step) for step in steps} == {2, 3, 4}
    assert reference.pairs[STOP - 1][0].epoch == reference.pairs[STOP][0].epoch == 1
    assert min(reference.norms) < CLIP < max(reference.norms)  # so both the scale and the clipping matter
    assert np.abs(reference.weights - weights_of(tiny_model())).max() > 0.05


def train(job, folder, wrap, stop=None, late_scheduler=False):
    model = tiny_model()
    if wrap == "fsdp2":
        for module in [*model.model.layers, model]:
            fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    wrapped = DistributedDataParallel(model) if wrap == "ddp" else model
    optimizer = optimizer_for(model)
    with headrace.Loader(job) as loader:
        schedule = None if late_scheduler else headrace.optim.scheduler(optimizer, loader)
        checkpoints = Checkpoints(folder, loader, wrapped, optimizer)
        checkpoints.resume()
        schedule = schedule or headrace.optim.scheduler(optimizer, loader)
        first = loader.position
        for step in loader:
            check_packing(wrapped)  # its backward pass must leave no trace
            for batch in step.no_sync(wrapped):
                (wrapped(**batch).loss * batch.weight).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if loader.position == stop:
                checkpoints.save()
                break
        weights = weights_of(model)
        return first, weights, mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss)


def whole_and_resumed(job, folder, wrap):
    distributed.init_process_group("gloo")
    whole = train(job, folder, wrap)
    train(job, folder, wrap, stop=STOP)
    return whole, train(job, folder, wrap), train(job, folder, wrap, late_scheduler=True)


@pytest.mark.parametrize("wrap", ["ddp", "fsdp2"])
def test_two_processes_match_one_big_batch_and_resume_on_any_world(reference, tmp_path, wrap):
    runs = [run for rank in on_processes(2, whole_and_resumed, reference.job, tmp_path, wrap) for run in rank]
    with pytest.warns(UserWarning, match="torch.distributed is disabled"):
        runs.append(train(reference.job, tmp_path, None))
    assert [first for first, _, _ in runs] == [0, STOP, STOP, 0, STOP, STOP, STOP]
    for _, weights, loss in runs:
        reference.check(weights)
        assert loss == pytest.approx(reference.valid_loss, abs=1e-5)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_resuming_takes_the_newest_whole_checkpoint_and_the_other_objects(reference, tmp_path):
    model, extra = tiny_model(), torch.nn.Linear(1, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    with headrace.Loader(reference.job) as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        checkpoints = Checkpoints(tmp_path, loader, model, optimizer, extra=extra, schedule=schedule)
        assert checkpoints.resume() is None
        for position in (2, 7, 8):
            loader.seek(position)
            torch.nn.init.constant_(extra.bias, position)
            path = checkpoints.save()
        assert {float(state["step"]) for state in optimizer.state.values()} == {0}
        (path / ".metadata").unlink()
        assert (checkpoints.resume().name, loader.position, extra.bias.item()) == ("step-7", 7, 7)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_an_unused_head_and_a_second_optimizer_resume_as_they_were(reference, tmp_path):
    def parts():
        heads = torch.nn.ModuleList(torch.nn.Linear(2, 1) for _ in range(3))
        return heads, torch.optim.AdamW(heads[:2].parameters()), torch.optim.AdamW(heads[2].parameters())

    (heads, first, second), (fresh, *restored) = parts(), parts()
    (heads[0](torch.ones(2)) + heads[2](torch.ones(2))).backward()
    first.step(), second.step()
    with headrace.Loader(reference.job) as loader:
        Checkpoints(tmp_path, loader, heads, first, second=second).save()
        Checkpoints(tmp_path, loader, fresh, restored[0], second=restored[1]).resume()
        for ours, theirs in zip(restored, (first, second)):
            assert len(ours.state) == 2
            torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])
        with pytest.raises(headrace.StateError, match=r"no state for \['third'\]"):
            Checkpoints(tmp_path, loader, fresh, restored[0], third=second).resume()


def rows_by_group(job):
    distributed.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    found = []
    for options in ({"group": mesh["dp"]}, {"group": mesh["dp"].get_group()}, {"split_size": 2}):
        with headrace.Loader(job, **options) as loader:
            found.append([(row_ids(step), [batch.weight for batch in step]) for step in loader])
    return found


def test_tensor_parallel_peers_read_the_same_batches(reference):
    for process, found in enumerate(on_processes(4, rows_by_group, reference.job)):
        steps = [pair[process // 2] for pair in reference.pairs]
        assert found == [[(row_ids(step), [batch.weight for batch in step]) for step in steps]] * 3
