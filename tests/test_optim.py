"""The scheduler and the AdamW groups, with a test for each mistake that zensols makes."""

import copy
import itertools

import pytest
import torch
from torch import nn

import headrace
from tests.support.data import write_tokens

RATES = (0.1, 0.02)
STEPS = 12


@pytest.fixture
def job(tmp_path):
    lr = {"schedule": "cosine", "warmup_steps": 3}
    return {"sources": write_tokens(tmp_path / "a.parquet", [4] * 6), "batch": {"max_rows": 1}, "epochs": 2, "lr": lr}


def make_optimizer(rate=float):
    return torch.optim.SGD([{"params": [nn.Parameter(torch.zeros(1))], "lr": rate(base)} for base in RATES])


def rates_applied(optimizer):
    """Updates with a gradient of 1, and sees how far the weights moved."""
    weights = [group["params"][0] for group in optimizer.param_groups]
    for weight in weights:
        weight.data.zero_()
        weight.grad = torch.ones(1)
    optimizer.step()
    return [-weight.item() for weight in weights]


def due(step):
    return pytest.approx([base * step.lr_factor for base in RATES])


@pytest.mark.parametrize(("before", "after"), [(0, 1), (0, 2), (0, 0), (1, 0)])
@pytest.mark.parametrize("rate", [float, torch.tensor])
def test_each_update_has_its_steps_rate_however_the_scheduler_is_stepped(job, rate, before, after):
    optimizer = make_optimizer(rate)
    with headrace.Loader(job) as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        for step in loader:
            for _ in range(before):
                schedule.step()
            assert rates_applied(optimizer) == due(step)
            for _ in range(after):
                schedule.step()
    assert step.index == STEPS - 1


def test_the_rate_can_be_read_before_the_update_and_survives_skipped_updates(job):
    optimizer = make_optimizer()
    with headrace.Loader(job) as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        assert isinstance(schedule, torch.optim.lr_scheduler.LRScheduler)
        for step in loader:
            assert schedule.get_last_lr() == [group["lr"] for group in optimizer.param_groups] == due(step)
            if step.index % 3:  # as a GradScaler skips an update after an overflow
                assert rates_applied(optimizer) == due(step)
            schedule.step()
    assert schedule.get_last_lr() == [0, 0]


@pytest.mark.parametrize("order", list(itertools.permutations(["loader", "optimizer", "scheduler"])), ids="-".join)
def test_a_run_restored_in_any_order_follows_its_new_length(job, order):
    optimizer = make_optimizer()
    with headrace.Loader(job) as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        for _ in itertools.islice(loader, 7):
            optimizer.step()
            schedule.step()
        saved = copy.deepcopy((loader.state_dict(), optimizer.state_dict(), schedule.state_dict()))

    optimizer = make_optimizer()
    with headrace.Loader(job | {"epochs": 4}) as loader:
        for part in order:
            if part == "loader":
                loader.load_state_dict(saved[0])
            elif part == "optimizer":
                optimizer.load_state_dict(saved[1])
            else:
                schedule = headrace.optim.scheduler(optimizer, loader)
                schedule.load_state_dict(saved[2])
        for step in loader:
            assert [group["lr"] for group in optimizer.param_groups] == due(step)
            assert rates_applied(optimizer) == due(step)
            schedule.step()
    assert step.index == 2 * STEPS - 1


def test_the_rate_follows_a_seek_and_an_epoch_left_early(job):
    optimizer = make_optimizer()
    with headrace.Loader(job) as loader:
        headrace.optim.scheduler(optimizer, loader)
        loader.seek(2)
        assert rates_applied(optimizer) == due(loader.step(2))
        for epoch in loader.epochs():
            step = next(iter(epoch))
            assert rates_applied(optimizer) == due(step)
    assert step.index == 6


def test_an_optimizer_wrapped_by_accelerate_follows_the_schedule(job, request):
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState

    request.addfinalizer(lambda: AcceleratorState._reset_state(reset_partial_state=True))
    optimizer = Accelerator(cpu=True).prepare(make_optimizer())
    with headrace.Loader(job) as loader:
        headrace.optim.scheduler(optimizer, loader)
        for step in loader:
            assert rates_applied(optimizer) == due(step)


def test_a_group_added_later_follows_the_schedule(job):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=RATES[0])
    with headrace.Loader(job) as loader:
        headrace.optim.scheduler(optimizer, loader)
        optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(1))], "lr": RATES[1]})
        for step in loader:
            assert rates_applied(optimizer) == due(step)


def test_saving_a_fresh_optimizer_as_a_distributed_checkpoint_moves_no_weight(job):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = nn.Linear(2, 2)
    optimizer, weights = headrace.optim.adamw(model, lr=0.5, weight_decay=0.5), model.weight.detach().clone()
    with headrace.Loader(job) as loader:
        loader.seek(5)
        headrace.optim.scheduler(optimizer, loader)
        get_optimizer_state_dict(model, optimizer)
    assert torch.equal(model.weight, weights)


class GridRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2, 4))


def exempt_names(model):
    decayed, exempt = headrace.optim.param_groups(model, 0.1)
    assert (decayed["weight_decay"], exempt["weight_decay"]) == (0.1, 0)
    names = {id(parameter): name for name, parameter in model.named_parameters() if parameter.requires_grad}
    assert sorted(map(id, decayed["params"] + exempt["params"])) == sorted(names)
    return {names[id(parameter)] for parameter in exempt["params"]}


def test_parameters_are_exempt_by_what_they_are_and_not_by_their_names():
    parts = {"a": nn.LayerNorm([2, 4], bias=False), "b": GridRMSNorm(), "c": nn.BatchNorm1d(4), "head": nn.Linear(4, 1)}
    parts |= {"LayerNorm": nn.Linear(4, 4, bias=False), "relative_attention_bias": nn.Embedding(4, 4)}
    model = nn.ModuleDict(parts | {"frozen": nn.Linear(4, 4).requires_grad_(False), "tied": nn.Linear(4, 4, False)})
    model.tied.weight = model.LayerNorm.weight
    assert exempt_names(model) == {"a.weight", "b.weight", "c.weight", "c.bias", "head.bias"}


@pytest.mark.parametrize("kind", ["llama", "t5", "gpt2", "distilbert"])
def test_real_models_decay_no_normalisation_weight_and_every_table(kind):
    from transformers import AutoConfig, AutoModel

    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.for_model(kind, num_hidden_layers=1))
    names = [name for name, _ in model.named_parameters()]
    assert exempt_names(model) == {
        name for name in names if "norm" in name.lower() or "ln_" in name or name.endswith(".bias")
    }


def test_adamw_passes_its_options_on():
    optimizer = headrace.optim.adamw(nn.Linear(2, 2), lr=0.3, weight_decay=0.2, betas=(0.8, 0.9))
    settings = [(group["lr"], group["weight_decay"], group["betas"]) for group in optimizer.param_groups]
    assert settings == [(0.3, 0.2, (0.8, 0.9)), (0.3, 0, (0.8, 0.9))]
