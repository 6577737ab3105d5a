"""Pads on the trainer's device, so that only narrow values and a few numbers for each row have to cross to it.

Every size is known on the host, so no operation here reads a result back. A frame takes a few dozen kernels, however
many batches it holds.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from headrace._padding.geometry import Inputs, PaddingPlan, by_batch, padding_plans, sequence_inputs
from headrace._padding.transfer import ALIGNMENT, CudaTransfer, Transfer
from headrace._wire.frames import Array, SourceRows
from headrace._wire.protocol import IGNORED_LABEL

# Few kernels take unsigned types wider than a byte, so those cross as the signed type of the same bits.
SIGNED: dict[str, str] = {"uint16": "int16", "uint32": "int32"}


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
                by_batch({name: cut for column in own for name, cut in column.cut(flats).items()}, len(rows.sizes))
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
        lines = np.array(
            [spans, starts, placement.lengths, origins], np.int32 if self._bounds[-1] < 2**30 else np.int64
        )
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
