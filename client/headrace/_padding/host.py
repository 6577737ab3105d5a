"""Pads with NumPy and Arrow, which on a CPU are several times faster than torch's indexing.

Values stay narrow until the last pass, and everything is done by runs of values and of padding, not by slots.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import DTypeLike

from headrace._padding.geometry import Inputs, PaddingPlan, Placement, by_batch, padding_plans, sequence_inputs
from headrace._wire.frames import Array, SourceRows
from headrace._wire.protocol import IGNORED_LABEL

# From this mean size up, as with audio features, a Python loop over the runs costs less than a second copy.
LONG_RUN_BYTES = 2**13


class HostPadder:
    device = torch.device("cpu")
    works_ahead = False

    def __init__(self, long_run_bytes: int = LONG_RUN_BYTES) -> None:
        self._long_run_bytes = long_run_bytes

    def start(self, sources: Sequence[SourceRows]) -> Callable[[], list[list[Inputs]]]:
        return lambda: [_pad(rows, self._long_run_bytes) for rows in sources]


def _pad(rows: SourceRows, long_run_bytes: int) -> list[Inputs]:
    by_name: dict[str, Sequence[object]] = {}
    for plan in padding_plans(rows):
        for output, flat in zip(plan.outputs, _flat_outputs(plan, long_run_bytes)):
            by_name[output.name] = _tensors(flat, plan.placement.bounds, plan.shapes_of(output))
        if sequences := plan.sequences:
            ends = _tensors(sequences.ends, sequences.bounds, [(-1,)] * len(rows.sizes))
            by_name |= sequence_inputs(sequences, ends)
    return by_batch(by_name, len(rows.sizes))


def _tensors(flat: Array, bounds: list[int], shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    # Cut by NumPy, each tensor has a storage of its own size, so saving one batch does not save its frame.
    convert = torch.from_numpy
    return [convert(flat[start:stop].reshape(shape)) for start, stop, shape in zip(bounds, bounds[1:], shapes)]


def _flat_outputs(plan: PaddingPlan, long_run_bytes: int) -> Iterator[Array]:
    values, placement = plan.values, plan.placement
    runs, pad = _run_lengths(placement), plan.outputs[0].pad
    filler = pad if _fits(pad, values) else 0
    has_padding = placement.bounds[-1] > len(values)
    add_padding = _interleave if values.nbytes < long_run_bytes * len(runs) else _copy_runs
    spread = add_padding(values, runs, filler) if has_padding else values
    last_with_values = [output for output in plan.outputs if output.kind == "values"][-1]
    for output in plan.outputs:
        if output.kind == "mask":
            yield _copy(_alternating(runs, real=True).view(np.uint8), output.dtype)
        elif output.kind == "positions":
            yield _positions(placement)
        else:
            # The frame's own bytes are read-only, and no two outputs may share memory.
            usable = has_padding and output is last_with_values and spread.dtype == output.dtype
            flat = spread if usable else _copy(spread, output.dtype)
            if has_padding and output.pad != filler:
                padding = _alternating(runs, real=False)
                np.copyto(flat, flat.dtype.type(output.pad), where=padding[:, None] if flat.ndim > 1 else padding)
            if output.ignore_first:
                flat[placement.starts[placement.lengths > 0]] = IGNORED_LABEL
            yield flat


def _empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    # From Arrow's pool: malloc often returns a frame's pages to the system, and getting them back doubles the cost.
    return np.ndarray(shape, dtype, pa.allocate_buffer(max(math.prod(shape) * np.dtype(dtype).itemsize, 1)))


def _copy(values: Array, dtype: DTypeLike) -> Array:
    copy = _empty(values.shape, dtype)
    copy[...] = values
    return copy


def _run_lengths(placement: Placement) -> Array:
    """The slots of [values, the padding after them], in order. Lines with no padding between them are one run."""
    gaps = placement.widths - placement.lengths
    short = np.flatnonzero(gaps > 0)
    before = np.cumsum(placement.lengths)
    runs = np.zeros((len(short) + 1, 2), np.int64)
    runs[:-1, 0] = before[short] - placement.lengths[short] if placement.left else before[short]
    runs[-1, 0] = before[-1]
    runs[1:, 0] -= runs[:-1, 0].copy()
    runs[:-1, 1] = gaps[short]
    return runs


def _alternating(runs: Array, real: bool) -> Array:
    """True in the slots that are real, or in those that are not."""
    pattern = np.zeros(runs.shape, bool)
    pattern[:, int(not real)] = True
    return np.repeat(pattern.ravel(), runs.ravel())


def _copy_runs(values: Array, runs: Array, pad: float) -> Array:
    spread = _empty((int(runs.sum()), *values.shape[1:]), values.dtype)
    read = written = 0
    for length, gap in runs.tolist():
        spread[written : written + length] = values[read : read + length]
        spread[written + length : written + length + gap] = pad
        read, written = read + length, written + length + gap
    return spread


def _interleave(values: Array, runs: Array, pad: float) -> Array:
    """Lays all the padding behind the values, and has Arrow interleave the runs as if they were strings."""
    offsets = np.zeros(runs.size + 1, np.int64)
    np.cumsum(runs.T, out=offsets[1:])
    pieces = _empty((int(offsets[-1]), *values.shape[1:]), values.dtype)
    pieces[: len(values)], pieces[len(values) :] = values, pad
    offsets *= pieces.strides[0]
    order = np.arange(runs.size, dtype=np.int64).reshape(2, -1).T.ravel()
    strings = pa.Array.from_buffers(pa.large_binary(), len(order), [None, pa.py_buffer(offsets), pa.py_buffer(pieces)])
    taken = strings.take(pa.Array.from_buffers(pa.int64(), len(order), [None, pa.py_buffer(order)]))
    return np.frombuffer(taken.buffers()[2], values.dtype, pieces.size).reshape(pieces.shape)


def _fits(pad: float, values: Array) -> bool:
    """Whether the pad value survives the type that the values came in."""
    with np.errstate(all="ignore"):
        return bool(np.array(pad).astype(values.dtype).item() == pad)


def _positions(placement: Placement) -> Array:
    slots = placement.bounds[-1]
    narrow = np.int32 if slots < 2**31 else np.int64
    positions: Array = np.arange(slots, dtype=narrow)
    positions -= np.repeat(placement.starts.astype(narrow), placement.widths)
    return _copy(np.maximum(positions, 0, out=positions) if placement.left else positions, np.int64)
