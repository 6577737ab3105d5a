"""Hands out consecutive steps: takes frames from the prefetcher, has them padded, and counts what goes out."""

from collections import deque
from collections.abc import Callable

from headrace.batch import Batch, Step
from headrace.frames import Frame
from headrace.padding import Inputs, Padder
from headrace.prefetch import Prefetcher
from headrace.stats import Meter

Started = tuple[Frame, Callable[[], list[list[Inputs]]]]


class Cursor:
    def __init__(self, frames: Prefetcher, padder: Padder, meter: Meter, eval_name: str, first: int) -> None:
        self.position = first
        self.frame: Frame | None = None
        self._frames, self._padder, self._meter, self._eval_name = frames, padder, meter, eval_name
        self._steps: deque[Step] = deque()
        self._next_batch = 0
        self._ahead: Started | None = None

    def advance(self) -> Step:
        if not self._steps:
            self._refill()
        assert self.frame
        step, facts, first = self._steps.popleft(), self.frame.batches, self._next_batch
        self._next_batch += len(step)
        for source, rows, tokens, _, slots, _, is_dummy in facts[first : self._next_batch]:
            tally = self._tallies[source]
            tally.batches += 1
            tally.slots += slots
            if is_dummy:
                tally.dummies += 1
            else:
                tally.rows += rows
                tally.tokens += tokens
        self._meter.steps += 1
        self.position += 1
        if self._padder.works_ahead and not self._ahead and (frame := self._frames.take(wait=False)):
            self._ahead = self._start(frame)
        return step

    def close(self) -> None:
        self._frames.close()
        self._steps.clear()
        self._ahead = None

    def _start(self, frame: Frame) -> Started:
        with self._meter.padding.running():
            return frame, self._padder.start(list(frame.rows.values()))

    def _refill(self) -> None:
        meter = self._meter
        if self._ahead is None:
            with (meter.waiting if meter.steps else meter.first_wait).running():
                taken = self._frames.take()
            assert taken
            self._ahead = self._start(taken)
        (frame, finish), self._ahead = self._ahead, None
        with meter.padding.running():
            self._steps.extend(steps_of(frame, finish(), self._eval_name))
        self.frame, self._next_batch = frame, 0
        self._tallies = {source: meter.tally(self._eval_name, rows.name) for source, rows in frame.rows.items()}
        meter.bytes += frame.row_bytes


def steps_of(frame: Frame, padded: list[list[Inputs]], eval_name: str) -> list[Step]:
    numbered = {source: enumerate(inputs) for source, inputs in zip(frame.rows, padded)}
    split, batches = eval_name or "train", []
    for source, _, tokens, targets, _, weight, is_dummy in frame.batches:
        number, inputs = next(numbered[source])
        batches.append(Batch(inputs, frame.rows[source], number, split, tokens, targets, weight, is_dummy))
    steps, taken = [], 0
    for index, (count, epoch, lr_factor, rows, tokens, targets) in enumerate(frame.steps, frame.first):
        steps.append(Step(batches[taken : taken + count], index, epoch, lr_factor, rows, tokens, targets))
        taken += count
    return steps
