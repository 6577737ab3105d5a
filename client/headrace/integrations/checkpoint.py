"""For `torch.distributed.checkpoint`: a model, its optimizer and the loader's position, saved as one.

checkpoints = Checkpoints("runs/wiki", loader, model, optimizer)
checkpoints.resume()
for step in loader:
    ...
    checkpoints.save()
"""

import io
import json
import os
import re
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_model_state_dict,
    set_optimizer_state_dict,
)
from torch.utils._pytree import tree_leaves

from headrace._runtime.states import STATE_FILE
from headrace.errors import StateError, UsageError
from headrace.loader import Loader
from headrace.optim import initial_lr

__all__ = ["Checkpoints", "TrainingState"]


class TrainingState:
    """A `Stateful` for `dcp.save`, `dcp.async_save` and `dcp.load`. It loads on any world size, sharded or not."""

    def __init__(self, loader: Loader, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._loader, self._model, self._optimizer = loader, model, optimizer

    def state_dict(self) -> dict[str, Any]:
        # Only keys that are here get loaded. Without this one, a scheduler made after loading would take the saved,
        # decayed rate for its base.
        for group in self._optimizer.param_groups:
            initial_lr(group)
        unused = not self._optimizer.state
        model, optimizer = get_state_dict(self._model, self._optimizer)
        if unused:  # torch made the state with an idle update, which must not count in Adam's bias correction
            for state in self._optimizer.state.values():
                if torch.is_tensor(state.get("step")):
                    state["step"].zero_()
        return {"loader": self._loader.state_dict(), "model": model, "optimizer": optimizer}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(state["loader"])
        set_model_state_dict(self._model, state["model"])
        # A parameter that has had no gradient yet, such as the head of a rare source, has no state.
        lenient = StateDictOptions(strict=False)
        set_optimizer_state_dict(self._model, self._optimizer, state["optimizer"], options=lenient)


class Checkpoints:
    """The folders `step-N` under one folder, which all ranks share. Every rank makes the same calls.

    `others` are further objects with `state_dict` and `load_state_dict`, such as a gradient scaler. They are
    saved whole, from one rank.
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
        self._loader, self._optimizer, self._others = loader, optimizer, others
        self._training = TrainingState(loader, model, optimizer)

    def save(self) -> Path:
        """Call it between steps, after the optimizer's update."""
        path = self.folder / f"step-{self._loader.position}"
        contents = {"training": self._training, "others": self._others_as_bytes()}
        dcp.save(contents, checkpoint_id=path)  # type: ignore[attr-defined]
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            (path / STATE_FILE).write_text(json.dumps(self._loader.state_dict()))  # for `headrace plan` and `rows`
        return path

    def latest(self) -> Path | None:
        """The newest whole checkpoint. `.metadata` is written last, so one that was cut short has none."""
        whole = [path.parent for path in self.folder.glob("step-*/.metadata")]
        numbered = {int(found[1]): path for path in whole if (found := re.fullmatch(r"step-(\d+)", path.name))}
        return numbered[max(numbered)] if numbered else None

    def resume(self) -> Path | None:
        """Loads the latest checkpoint and returns its path. With none, it changes nothing."""
        if not (path := self.latest()):
            return None
        # torch then makes a state for every parameter, and we keep those that were saved.
        self._optimizer.zero_grad()
        self._optimizer.state.clear()
        training = self._training.state_dict()
        saved = dcp.FileSystemReader(path).read_metadata().state_dict_metadata  # type: ignore[attr-defined]
        training["optimizer"]["state"] = {
            name: state
            for name, state in training["optimizer"]["state"].items()
            if any(f"training.optimizer.state.{name}.{key}" in saved for key in state)
        }
        contents: dict[str, Any] = {"training": training, "others": b""}
        dcp.load(contents, checkpoint_id=path)  # type: ignore[attr-defined]
        others = torch.load(io.BytesIO(contents["others"]), map_location="cpu", weights_only=False)
        if missing := sorted(self._others.keys() - others.keys()):
            raise StateError(f"{path} holds no state for {missing}; it has {sorted(others)}, so pass only those")
        self._training.load_state_dict(contents["training"])
        for name, each in self._others.items():
            each.load_state_dict(others[name])
        return path

    def _others_as_bytes(self) -> bytes:
        """As one value, since torch would load only the keys that a fresh object happens to have."""
        states = {name: each.state_dict() for name, each in self._others.items()}
        for name, state in states.items():
            if any(hasattr(leaf, "full_tensor") for leaf in tree_leaves(state)):
                raise UsageError(f"`{name}` is sharded, and would be saved from one rank; save it with `dcp.save`")
        torch.save(states, buffer := io.BytesIO())
        return buffer.getvalue()
