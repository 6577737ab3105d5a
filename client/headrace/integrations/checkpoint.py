"""For `torch.distributed.checkpoint`: a model, its optimizer and the loader's position, saved as one.

checkpoints = Checkpoints("runs/wiki", loader, model, optimizer)
checkpoints.resume()
for step in loader:
    ...
    checkpoints.save()
"""

import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from headrace.loader import Loader

__all__ = ["Checkpoints", "TrainingState"]


class TrainingState:
    """A `Stateful` for `dcp.save`, `dcp.async_save` and `dcp.load`. It loads on any world size, sharded or not."""

    def __init__(self, loader: Loader, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._loader, self._model, self._optimizer = loader, model, optimizer

    def state_dict(self) -> dict[str, Any]:
        # Only keys that are here get loaded. Without this one, a scheduler made after loading would take the saved,
        # decayed rate for its base.
        for group in self._optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"].clone() if torch.is_tensor(group["lr"]) else group["lr"])
        unused = not self._optimizer.state
        model, optimizer = get_state_dict(self._model, self._optimizer)
        if unused:  # torch made the state with an idle update, which must not count in Adam's bias correction
            for state in self._optimizer.state.values():
                if torch.is_tensor(state.get("step")):
                    state["step"].zero_()
        return {"loader": self._loader.state_dict(), "model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state["loader"])
        set_state_dict(
            self._model, self._optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


class Checkpoints:
    """The folders `step-N` under one folder, which all ranks share. Every rank makes the same calls.

    `others` are further objects with `state_dict` and `load_state_dict`, such as a gradient scaler.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        loader: Loader,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        **others: Any,
    ) -> None:
        self.folder = Path(folder)
        self._loader = loader
        self._contents = {"training": TrainingState(loader, model, optimizer), "others": _Others(others)}

    def save(self) -> Path:
        """Call it between steps, after the optimizer's update."""
        path = self.folder / f"step-{self._loader.position}"
        dcp.save(dict(self._contents), checkpoint_id=path)  # type: ignore[attr-defined]
        return path

    def latest(self) -> Path | None:
        """The newest whole checkpoint. `.metadata` is written last, so one that was cut short has none."""
        whole = [path.parent for path in self.folder.glob("step-*/.metadata")]
        numbered = {int(found[1]): path for path in whole if (found := re.fullmatch(r"step-(\d+)", path.name))}
        return numbered[max(numbered)] if numbered else None

    def resume(self) -> Path | None:
        """Loads the latest checkpoint and returns its path. With none, it changes nothing."""
        if path := self.latest():
            dcp.load(dict(self._contents), checkpoint_id=path)  # type: ignore[attr-defined]
        return path


class _Others:
    def __init__(self, objects: dict[str, Any]) -> None:
        self._objects = objects

    def state_dict(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self._objects.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, each in self._objects.items():
            each.load_state_dict(state.get(name, {}))
