"""The optimizer's side of a job: a scheduler that follows the loader, and AdamW groups.

This module needs torch, so `headrace` imports it only when `headrace.optim` is first used.
"""

import weakref
from typing import Any

import torch
from torch import nn
from torch.optim import AdamW, Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from headrace.loader import Loader

__all__ = ["Scheduler", "adamw", "param_groups", "scheduler"]


# An optimizer obeys only its latest scheduler, as when a second stage of training has a loader of its own.
_active_hooks: weakref.WeakKeyDictionary[Optimizer, list[RemovableHandle]] = weakref.WeakKeyDictionary()


class Scheduler(LRScheduler):
    """Sets each group's rate to its `initial_lr` times the step's `lr_factor`.

    It counts nothing itself. So it does not matter in which order a run is restored, nor whether `step` is called
    twice or not at all: the rate is set once more just before each update.
    """

    def __init__(self, optimizer: Optimizer, loader: Loader) -> None:
        self._loader = loader
        self._moved_to: int | None = None
        # Accelerate, Lightning and ZeRO wrap the optimizer in ones that run no hooks. ZeRO's are not even torch's.
        inner = optimizer
        while hasattr(inner, "optimizer"):
            inner = inner.optimizer
        super().__init__(optimizer if isinstance(optimizer, Optimizer) else inner)
        while earlier := _active_hooks.get(inner):
            earlier.pop().remove()
        self._hooks = _active_hooks[inner] = [
            inner.register_step_pre_hook(lambda *_: self._before_update()),
            inner.register_load_state_dict_post_hook(lambda _: self.step()),
        ]
        loader.on_move(self._after_move)

    def step(self, epoch: int | None = None) -> None:
        """Puts in force the rate of the step that the loader will hand out next."""
        self._set_rates(self._loader.position)

    def get_lr(self) -> list[float | torch.Tensor]:
        factor = self._loader.lr_factor(self.last_epoch)
        return [base * factor for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        """Nothing: the position is in the loader's state, and the base rates are in the optimizer's."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step()

    def _after_move(self) -> None:
        self._moved_to = self._loader.position
        if self._hooks:  # a later scheduler empties the list
            self.step()

    def _before_update(self) -> None:
        # torch.distributed.checkpoint makes an optimizer's state with an update at rate 0, which must stay harmless.
        if any(self._last_lr) and not any(group["lr"] for group in self.optimizer.param_groups):
            return
        position = self._loader.position
        under_way = position if position in (0, self._moved_to) else position - 1
        is_set = (under_way, len(self.optimizer.param_groups)) == (self.last_epoch, len(self._last_lr))
        if not is_set or self._job is not self._loader.job:  # a change may have moved the factor
            self._set_rates(under_way)

    def _set_rates(self, step: int) -> None:
        groups = self.optimizer.param_groups
        self.last_epoch, self._job = step, self._loader.job
        self.base_lrs = [initial_lr(group) for group in groups]
        self._last_lr = self.get_lr()
        for group, rate in zip(groups, self._last_lr):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(rate)  # a compiled or captured update holds on to this tensor
            else:
                group["lr"] = rate


def initial_lr(group: dict[str, Any]) -> Any:
    """The rate that factors multiply. It is recorded in the group on first use."""
    if "initial_lr" not in group:  # a group added later, or restored from a run without a scheduler
        group["initial_lr"] = group["lr"].clone() if isinstance(group["lr"], torch.Tensor) else group["lr"]
    return group["initial_lr"]


def scheduler(optimizer: Optimizer, loader: Loader) -> Scheduler:
    """A scheduler that applies the job's `lr` at the loader's position."""
    return Scheduler(optimizer, loader)


def param_groups(model: nn.Module, weight_decay: float = 0.0) -> list[dict[str, Any]]:
    """Two groups of the trainable parameters: those that decay, and the biases and normalisation weights."""
    normalising = {id(own) for module in model.modules() if _normalises(module) for own in module.parameters(False)}
    decayed: list[nn.Parameter] = []
    exempt: list[nn.Parameter] = []
    for parameter in model.parameters():
        if parameter.requires_grad:
            (exempt if parameter.ndim < 2 or id(parameter) in normalising else decayed).append(parameter)
    return [{"params": decayed, "weight_decay": weight_decay}, {"params": exempt, "weight_decay": 0.0}]


def _normalises(module: nn.Module) -> bool:
    """Finds the rare normalisation with weights of several dimensions. Models' own classes share no base."""
    return any(kind.__name__.endswith(("LayerNorm", "RMSNorm", "GroupNorm")) for kind in type(module).__mro__)


def adamw(model: nn.Module, lr: float = 1e-3, *, weight_decay: float = 0.0, **options: Any) -> AdamW:
    """AdamW over `param_groups`. Other options, such as `betas` and `fused`, go to torch."""
    return AdamW(param_groups(model, weight_decay), lr=lr, weight_decay=weight_decay, **options)
