"""A loader's steps epoch by epoch, and which of them a loop that leaves an epoch early skips.

Python closes an iterator when the `for` loop over it ends early. That is the only sign of a `break`, and an exception
gives the same sign. Wherever it is in doubt whether the run goes on to the next epoch, a state skips nothing.
"""

import math
import sys
from collections.abc import Iterator

from headrace._runtime.stream import SkippedSteps, StepStream
from headrace._runtime.world import NotADataset
from headrace.batch import Step
from headrace.errors import EndlessError, UsageError


class Epoch(NotADataset):
    """The steps of one epoch that lay ahead when it was reached."""

    def __init__(self, stream: StepStream, index: int, first: int, stop: int | None) -> None:
        self._stream = stream
        self.index, self._first, self._stop = index, first, stop
        self._plans = len(stream.replanned)
        self._seeks, self._handling = stream.seeks, sys.exc_info()[1]
        self._loops = 0  # over its steps, under way
        self._is_current = True  # the loop over epochs stands at this one

    @property
    def first(self) -> int:
        self._follow_changes()
        return self._first

    @property
    def stop(self) -> int | None:
        self._follow_changes()
        return self._stop

    def __len__(self) -> int:
        if self.stop is None:
            raise EndlessError("an endless weighted run is one epoch with no length; give the job `steps` or `tokens`")
        return self.stop - self.first

    def __iter__(self) -> Iterator[Step]:
        stream = self._stream
        if self.first == self.stop:  # a change has left it no step
            return iter(())
        if self.stop is not None and stream.position >= self.stop:
            raise UsageError(f"epoch {self.index} has been served; call `loader.seek({self.first})` to see it again")
        if stream.position < self.first:
            stream.move(self.first, is_seek=False)
        stream.skipped = None
        return self._steps()

    def _steps(self) -> Iterator[Step]:
        self._loops += 1
        try:
            yield from self._stream.steps(lambda: self.stop)
        except GeneratorExit:
            if self._loops == 1 and self._is_current and self._seeks == self._stream.seeks and self.stop is not None:
                self._skip(self._stream.position, self.stop)
            raise
        finally:
            self._loops -= 1

    def _follow_changes(self) -> None:
        if not (since := self._stream.replanned[self._plans :]):
            return
        session = self._stream.open()
        end = math.inf if session.length is None else session.length
        first = int(min(self._first, *since, end))
        while (found := session.locate(first)).epoch < self.index and first < end:
            first = found.epoch_stop
        stop = found.epoch_stop if found.HasField("epoch_stop") else None
        self._first, self._stop = first, stop if found.epoch == self.index else first
        self._plans = len(self._stream.replanned)

    def _skip(self, start: int, stop: int) -> None:
        self._stream.skipped = SkippedSteps(start, stop, self._handling) if start < stop else None

    def _leave(self) -> None:
        """The loop over epochs no longer stands here, so it skips no more than it already has."""
        stream = self._stream
        if self._is_current and stream.skipped and stream.position < stream.skipped.stop:
            stream.skipped = None
        self._is_current = False


class EpochIterator(Iterator[Epoch]):
    def __init__(self, stream: StepStream) -> None:
        self._epochs = _epochs_of(stream)

    def __next__(self) -> Epoch:
        return next(self._epochs)

    def __iter__(self) -> Iterator[Epoch]:
        """Not `self`, so that a `break` shows even if this is kept in a variable or a progress bar."""
        for epoch in self._epochs:
            try:
                yield epoch
            except GeneratorExit:
                epoch._leave()
                raise


def _epochs_of(stream: StepStream) -> Iterator[Epoch]:
    first = stream.position
    while (length := stream.last_session().length) is None or first < length:
        location = stream.open().locate(first)
        epoch = Epoch(stream, location.epoch, first, location.epoch_stop if location.HasField("epoch_stop") else None)
        if stream.position < first:
            epoch._skip(stream.position, first)
        try:
            yield epoch
        finally:
            epoch._leave()
        position = stream.position
        if stream.seeks != epoch._seeks:
            first = position
        elif epoch.stop is None:
            return
        else:
            first = max(epoch.stop, position)
            # An epoch that was not begun may still be, as after `list(loader.epochs())`.
            if epoch.first < position < first and not stream.closed:
                stream.move(first, is_seek=False)
                epoch._skip(position, first)
