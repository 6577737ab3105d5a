"""Makes the Trainer's epochs the job's: `state.epoch`, the strategies named "epoch", and the callbacks' events."""

from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback, TrainerControl, TrainerState

from headrace.integrations.common import epoch_around
from headrace.loader import Loader


def follow_epochs(handler: CallbackHandler, loader: Loader) -> "EpochCount":
    # The count comes first, so that every other callback sees it.
    count = EpochCount(loader)
    handler.callbacks = [count, *handler.callbacks, EpochEnds(count, handler)]
    return count


class EpochCount(TrainerCallback):
    def __init__(self, loader: Loader) -> None:
        self._loader = loader
        self._epoch, self._first, self.stop = 0, 0, 0

    def on_train_begin(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.stop = 0

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step > self.stop:
            self.locate(state)
        state.epoch = self._epoch + (state.global_step - self._first) / (self.stop - self._first)

    def locate(self, state: TrainerState) -> None:
        """Finds the epoch of the last step taken, whose end a change may have moved."""
        if state.global_step:
            self._epoch, self._first, stop = epoch_around(self._loader, state.global_step - 1)
            self.stop = stop or state.max_steps


class EpochEnds(TrainerCallback):
    """The Trainer itself announces the beginning of the first epoch and the end of the last."""

    def __init__(self, count: EpochCount, handler: CallbackHandler) -> None:
        self._count, self._handler = count, handler

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        if state.global_step == self._count.stop and not (control.should_training_stop or control.should_epoch_stop):
            self._handler.on_epoch_end(args, state, control)
            if not control.should_training_stop:
                self._handler.on_epoch_begin(args, state, control)
