"""A loader's steps epoch by epoch, and which of them a loop that leaves an epoch early skips.

Python closes an iterator when the `for` loop over it ends early. That is the only sign of a `break`, and an exception
gives the same sign. Wherever it is in doubt whether the run goes on to the next epoch, a state skips nothing.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from headrace._runtime.session import inside_data_loader
from headrace.batch import Step
from headrace.errors import EndlessError, UsageError

if TYPE_CHECKING:
    from headrace.loader import Loader


class Skip(NamedTuple):
    """Steps that the loop over epochs is about to pass over, or just has."""

    start: int
    stop: int
    handling: BaseException | None  # what the loop itself runs in the handler of, as a retry does

    def applies_at(self, position: int) -> bool:
        """A save in `except` or `finally` belongs to a run that was interrupted, and did not choose to move on."""
        return position in (self.start, self.stop) and sys.exc_info()[1] in (None, self.handling)


class Epoch:
    """The steps of one epoch that lay ahead when it was reached."""

    def __init__(self, loader: Loader, index: int, first: int, stop: int | None) -> None:
        self._loader = loader
        self.index, self.first, self.stop = index, first, stop
        self._moves, self._handling = loader._moves, sys.exc_info()[1]
        self._loops = 0  # over its steps, under way
        self._is_current = True  # the loop over epochs stands at this one

    def __len__(self) -> int:
        if self.stop is None:
            raise EndlessError("an endless weighted run is one epoch with no length; give the job `steps` or `tokens`")
        return self.stop - self.first

    def __getitem__(self, _: object) -> NoReturn:
        raise inside_data_loader()

    def __iter__(self) -> Iterator[Step]:
        loader = self._loader
        if self.stop is not None and loader.position >= self.stop:
            raise UsageError(f"epoch {self.index} has been served; call `loader.seek({self.first})` to see it again")
        if loader.position < self.first:
            loader._move(self.first, asked=False)
        loader._skip = None
        return self._steps()

    def _steps(self) -> Iterator[Step]:
        self._loops += 1
        try:
            yield from self._loader._steps(self.stop)
        except GeneratorExit:
            if self._loops == 1 and self._is_current and self._moves == self._loader._moves and self.stop is not None:
                self._skip(self._loader.position, self.stop)
            raise
        finally:
            self._loops -= 1

    def _skip(self, start: int, stop: int) -> None:
        self._loader._skip = Skip(start, stop, self._handling) if start < stop else None

    def _release(self) -> None:
        """The loop over epochs no longer stands here, so it skips no more than it already has."""
        loader = self._loader
        if self._is_current and loader._skip and loader.position < loader._skip.stop:
            loader._skip = None
        self._is_current = False


class Epochs(Iterator[Epoch]):
    def __init__(self, loader: Loader) -> None:
        self._epochs = _epochs_of(loader)

    def __next__(self) -> Epoch:
        return next(self._epochs)

    def __iter__(self) -> Iterator[Epoch]:
        """Not `self`, so that a `break` shows even if this is kept in a variable or a progress bar."""
        for epoch in self._epochs:
            try:
                yield epoch
            except GeneratorExit:
                epoch._release()
                raise


def _epochs_of(loader: Loader) -> Iterator[Epoch]:
    first, length = loader.position, loader._open().length
    while length is None or first < length:
        location = loader._open().locate(first)
        epoch = Epoch(loader, location.epoch, first, location.epoch_stop if location.HasField("epoch_stop") else None)
        if loader.position < first:
            epoch._skip(loader.position, first)
        try:
            yield epoch
        finally:
            epoch._release()
        position = loader.position
        if loader._moves != epoch._moves:
            first = position
        elif epoch.stop is None:
            return
        else:
            first = max(epoch.stop, position)
            # An epoch that was not begun may still be, as after `list(loader.epochs())`.
            if epoch.first < position < first and not loader._closed:
                loader._move(first, asked=False)
                epoch._skip(position, first)
