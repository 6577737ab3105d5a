"""Hands out consecutive steps: takes frames from the prefetcher, has them padded, and counts what goes out."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from headrace._padding import Inputs, Padder
from headrace._runtime.stripes import StripedPrefetcher
from headrace._wire.frames import Frame
from headrace.batch import Batch, Step
from headrace.stats import StatsRecorder

PendingFrame = tuple[Frame, Callable[[], Sequence[Iterable[Inputs]]]]


class Cursor:
    def __init__(self, frames: StripedPrefetcher, padder: Padder, recorder: StatsRecorder, eval_name: str) -> None:
        self.lr_factors: dict[int, float] = {}  # by step, of the frame being handed out
        self._frames, self._padder, self._recorder, self._eval_name = frames, padder, recorder, eval_name
        self._steps: Iterator[Step] = iter(())
        self._ahead: PendingFrame | None = None

    def advance(self) -> Step:
        while (step := self._next_step()) is None:
            self._refill()
        for batch, (source, rows, slots) in zip(step, self._amounts):
            counts = self._counts[source]
            if self._has_broken:
                self._recorder.note_broken(batch.source, batch._rows.broken_in(batch._number))
            counts.batches += 1
            counts.slots += slots
            if batch.is_dummy:
                counts.dummies += 1
            else:
                counts.rows += rows
                counts.tokens += batch.tokens
        self._recorder.steps += 1
        if self._padder.works_ahead and not self._ahead and (frame := self._frames.take(wait=False)):
            self._ahead = self._start(frame)
        return step

    def close(self) -> None:
        self._frames.close()
        self._steps = iter(())
        self._ahead = None

    def _next_step(self) -> Step | None:
        with self._recorder.padding.running():  # on the host, a batch is finished only now
            return next(self._steps, None)

    def _start(self, frame: Frame) -> PendingFrame:
        with self._recorder.padding.running():
            return frame, self._padder.start(list(frame.rows.values()))

    def _refill(self) -> None:
        recorder = self._recorder
        if self._ahead is None:
            with (recorder.waiting if recorder.steps else recorder.first_wait).running():
                taken = self._frames.take()
            assert taken
            self._ahead = self._start(taken)
        (frame, finish), self._ahead = self._ahead, None
        with recorder.padding.running():
            self._steps = steps_of(frame, finish(), self._eval_name)
        self._amounts, self.lr_factors = frame.amounts(), dict(enumerate(frame.lr_factors, frame.first))
        self._counts = {source: recorder.counts(self._eval_name, rows.name) for source, rows in frame.rows.items()}
        self._has_broken = any(rows.broken for rows in frame.rows.values())
        recorder.bytes += frame.row_bytes


def steps_of(frame: Frame, padded: Sequence[Iterable[Inputs]], eval_name: str) -> Iterator[Step]:
    """Each is made when it is wanted. A thousand at once would keep the garbage collector busy."""
    numbered = {source: enumerate(inputs) for source, inputs in zip(frame.rows, padded)}
    split, per_batch = eval_name or "train", frame.batches()
    for index, (count, epoch, lr_factor, *totals) in enumerate(frame.steps(), frame.first):
        batches = []
        for source, tokens, targets, weight, is_dummy in itertools.islice(per_batch, count):
            number, inputs = next(numbered[source])
            for name, shape in frame.rows[source].feature_shapes.items():
                inputs[name] = inputs[name].unflatten(-1, shape)
            batches.append(Batch(inputs, frame.rows[source], number, split, tokens, targets, weight, is_dummy))
        yield Step(batches, index, epoch, lr_factor, *totals)
