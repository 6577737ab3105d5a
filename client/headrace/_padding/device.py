"""Pads on the trainer's device, so that only narrow values and a few numbers for each row have to cross to it.

Every size is known on the host, so no operation here reads a result back. A frame takes a few dozen kernels, however
many batches it holds.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from headrace._padding.geometry import Inputs, PaddingPlan, by_batch, padding_plans, sequence_inputs
from headrace._wire.frames import Array, SourceRows
from headrace._wire.protocol import IGNORED_LABEL

# Few kernels take unsigned types wider than a byte, so those cross as the signed type of the same bits.
SIGNED: dict[str, str] = {"uint16": "int16", "uint32": "int32"}
# Vectorised kernels need this, and compiled models copy any input that lacks it.
ALIGNMENT = 16
SMALLEST_BUFFER = 2**16

DeviceWork = Callable[[list[torch.Tensor]], list[torch.Tensor]]


class DevicePadder:
    works_ahead = True

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._transfer = CudaTransfer(device) if device.type == "cuda" else Transfer(device)

    def start(self, sources: Sequence[SourceRows]) -> Callable[[], list[list[Inputs]]]:
        by_source = [[_Column(plan) for plan in padding_plans(rows)] for rows in sources]
        columns = [column for own in by_source for column in own]

        def pad(copies: list[torch.Tensor]) -> list[torch.Tensor]:
            remaining = iter(copies)
            return [flat for column in columns for flat in column.pad(*[next(remaining) for _ in column.arrays])]

        wait = self._transfer.launch([array for column in columns for array in column.arrays], pad)

        def finish() -> list[list[Inputs]]:
            flats = iter(wait())
            return [
                list(
                    by_batch({name: cut for column in own for name, cut in column.cut(flats).items()}, len(rows.sizes))
                )
                for rows, own in zip(sources, by_source)
            ]

        return finish


class _Column:
    """One column's way through the device: the arrays to send, the work on their copies, and the cuts into batches."""

    def __init__(self, plan: PaddingPlan) -> None:
        self._plan = plan
        placement, values = plan.placement, plan.values
        # Slack after each batch aligns the next one. It is more padding of the batch's last line.
        self._bounds, slack = _aligned(placement.bounds)
        spans = placement.widths.copy()
        spans[np.cumsum(placement.lines) - 1] += slack
        starts = placement.starts + np.repeat(self._bounds[:-1] - placement.bounds[:-1], placement.lines)
        origins = np.cumsum(placement.lengths) - placement.lengths
        narrow = np.int32 if self._bounds[-1] < 2**30 else np.int64
        lines = np.array([spans, starts, placement.lengths, origins], narrow)
        if not len(values):  # padding slots look up element 0 before they are filled
            values = np.zeros((1, *values.shape[1:]), values.dtype)
        self.arrays: list[Array] = [values.view(SIGNED.get(values.dtype.name, values.dtype)), lines]
        if plan.sequences:
            self._sequence_bounds, slack = _aligned(plan.sequences.bounds)
            self.arrays.append(np.insert(plan.sequences.ends, np.repeat(plan.sequences.bounds[1:], slack), 0))

    def pad(self, values: torch.Tensor, lines: torch.Tensor, *ends: torch.Tensor) -> Iterator[torch.Tensor]:
        """Each output for all batches, flat. It gathers, as a scatter needs a sort when torch is set deterministic."""
        slots, own = int(self._bounds[-1]), self._plan.values.dtype
        # Without `output_size`, this would wait for the sum of the spans.
        line = torch.repeat_interleave(lines[0], output_size=slots)
        start, length, origin = lines[1:].index_select(1, line)
        position = torch.arange(slots, dtype=lines.dtype, device=lines.device).sub_(start)
        padding = (position < 0).logical_or_(position >= length)
        gathered = values.index_select(0, (origin + position).masked_fill_(padding, 0))
        if own.name in SIGNED:
            gathered = gathered.to(torch.int64).bitwise_and_(int(np.iinfo(own).max))
        if self._plan.scale != 1:
            gathered = gathered.float().mul_(self._plan.scale)
        by_slot = (slots, *[1] * (values.ndim - 1))
        for output in self._plan.outputs:
            if output.kind == "mask":
                yield padding.logical_not().to(torch.int64)
            elif output.kind == "positions":
                yield position.clamp(min=0).to(torch.int64)
            else:
                flat = gathered.to(getattr(torch, output.dtype)).masked_fill(padding.view(by_slot), output.pad)
                if output.ignore_first:
                    flat.masked_fill_(((position == 0) & ~padding).view(by_slot), IGNORED_LABEL)
                yield flat
        for each in ends:
            yield each.clone()  # a view would keep the whole copy alive

    def cut(self, flats: Iterator[torch.Tensor]) -> dict[str, Sequence[object]]:
        plan = self._plan
        by_name: dict[str, Sequence[object]] = {
            output.name: _views(next(flats), self._bounds, plan.shapes_of(output)) for output in plan.outputs
        }
        if plan.sequences:
            shapes = [(size,) for size in np.diff(plan.sequences.bounds).tolist()]
            by_name |= sequence_inputs(plan.sequences, _views(next(flats), self._sequence_bounds, shapes))
        return by_name


def _aligned(bounds: list[int]) -> tuple[Array, Array]:
    """Bounds that are aligned even for elements of one byte, and the slack that this leaves after each batch."""
    sizes = np.diff(bounds)
    slack = -sizes % ALIGNMENT
    return np.concatenate([[0], np.cumsum(sizes + slack)]), slack


def _views(flat: torch.Tensor, bounds: Array, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    # `.data` cuts the tie to the frame. Else writing to one batch would look to autograd like a change of all the
    # others, and `torch.compile` would take the frame's size for a property of its input.
    strides = {shape: [math.prod(shape[axis + 1 :]) for axis in range(len(shape))] for shape in set(shapes)}
    starts = (bounds * math.prod(flat.shape[1:])).tolist()
    return [flat.as_strided(shape, strides[shape], start).data for shape, start in zip(shapes, starts)]


def _pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class BufferPool:
    """Buffers for copies in flight, oldest first. When all are busy it grows, so that nobody has to wait."""

    def __init__(self, allocate: Callable[[int], torch.Tensor]) -> None:
        self._allocate = allocate
        self._in_flight: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()
        self._size = SMALLEST_BUFFER

    def acquire(self, size: int) -> torch.Tensor:
        if self._in_flight and self._in_flight[0][1].query():
            buffer, _ = self._in_flight.popleft()
            if len(buffer) >= size:
                return buffer
        # Pinning is slow, so sizes only ever double, and it soon stops.
        self._size = max(self._size, 1 << (size - 1).bit_length())
        return self._allocate(self._size)

    def release(self, buffer: torch.Tensor, copied: torch.cuda.Event) -> None:
        self._in_flight.append((buffer, copied))


class Transfer:
    """For any device: the copy and the work are queued where the trainer's own work is."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def launch(self, arrays: Sequence[Array], work: DeviceWork) -> Callable[[], list[torch.Tensor]]:
        """Has `work` run on the arrays' copies. The function returned gives its results, ready for the trainer."""
        starts = _starts(arrays)
        buffer = _write(arrays, starts, torch.empty(starts[-1], dtype=torch.uint8, device="cpu"))
        results = work(_read(arrays, starts, buffer.to(self.device)))
        return lambda: results


class CudaTransfer(Transfer):
    """Works beside the trainer, and the host never waits for it.

    A pinned buffer is written only after its last copy has ended, and memory from the side stream is not reused until
    the trainer's stream is done with it.
    """

    def __init__(self, device: torch.device, allocate: Callable[[int], torch.Tensor] = _pinned) -> None:
        super().__init__(device)
        # Of high priority, so that its few small kernels do not queue behind the model's large ones.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._pool = BufferPool(allocate)

    def launch(self, arrays: Sequence[Array], work: DeviceWork) -> Callable[[], list[torch.Tensor]]:
        starts = _starts(arrays)
        with torch.cuda.stream(self._stream):  # which also makes its card the current one, for the pinning
            buffer = self._pool.acquire(starts[-1])
            copy = _write(arrays, starts, buffer).to(self.device, non_blocking=True)
            self._pool.release(buffer, self._stream.record_event())
            results = work(_read(arrays, starts, copy))
            done = self._stream.record_event()

        def wait() -> list[torch.Tensor]:
            trainers = torch.cuda.current_stream(self.device)
            trainers.wait_event(done)
            for result in results:
                result.record_stream(trainers)
            return results

        return wait


def _starts(arrays: Sequence[Array]) -> list[int]:
    return [0, *np.cumsum([(array.nbytes // ALIGNMENT + 1) * ALIGNMENT for array in arrays], dtype=np.int64).tolist()]


def _write(arrays: Sequence[Array], starts: list[int], buffer: torch.Tensor) -> torch.Tensor:
    memory = buffer.numpy()
    for array, start in zip(arrays, starts):
        np.ndarray(array.shape, array.dtype, memory, start)[...] = array
    return buffer[: starts[-1]]


def _read(arrays: Sequence[Array], starts: list[int], buffer: torch.Tensor) -> list[torch.Tensor]:
    return [
        buffer[start : start + array.nbytes].view(getattr(torch, array.dtype.name)).view(array.shape)
        for array, start in zip(arrays, starts)
    ]
