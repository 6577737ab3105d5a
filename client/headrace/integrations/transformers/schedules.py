"""Stretches the Trainer's own schedule, `lr_scheduler_type`, over the steps that are left after each change."""

import math
from collections.abc import Callable
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from headrace.loader import Loader

WITHOUT_LENGTH = "constant", "constant_with_warmup", "inverse_sqrt", "reduce_lr_on_plateau", "greedy"


class StretchedCurve:
    """The schedule is made for the run as it began, so the steps before a change keep their rates at a resume."""

    def __init__(self, loader: Loader, args: Any, steps: int) -> None:
        self._loader, self._args = loader, args
        self.follow(steps)
        self.first_steps = self._lengths[0]

    def follow(self, steps: int) -> None:
        """`steps` are those that the Trainer will now run."""
        changes = self._loader._stream.open().opened.train.changes
        self._starts = [own.step for own in changes]
        self._lengths = [*(self._steps_run(own.steps_before or math.inf) for own in changes), steps]

    def apply(self, scheduler: Any) -> bool:
        """Whether the scheduler will follow changes."""
        if self._args.lr_scheduler_type in WITHOUT_LENGTH:
            return True
        if isinstance(scheduler, LambdaLR):
            scheduler.lr_lambdas = list(map(self._stretched, scheduler.lr_lambdas))
        return isinstance(scheduler, LambdaLR)

    def _stretched(self, factor_at: Callable[[Any], float]) -> Callable[[int], float]:
        return lambda step: factor_at(self._place_of(step))

    def _place_of(self, step: int) -> float:
        """Where a step lies on the curve."""
        place, first, pace = 0.0, 0, 1.0
        for start, length in zip(self._starts, self._lengths[1:]):
            if step <= start:
                break
            place, first = place + pace * (start - first), start
            pace = (self.first_steps - place) / max(1, length - start)
        return place + pace * (step - first)

    def _steps_run(self, length: float) -> int:
        epochs, most = self._args.num_train_epochs, self._args.max_steps
        return int(min(length, most) if most > 0 else math.ceil(length * epochs / math.ceil(epochs)))
