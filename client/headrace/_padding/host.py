"""Pads with NumPy and Arrow, which on a CPU are several times faster than torch's indexing.

A frame is padded in narrow types, by runs of values and of padding. Each batch is widened only as it is handed out,
so its tensors are written once, and are still in the CPU's cache when they are used.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import DTypeLike

from headrace._padding.geometry import Inputs, Output, PaddingPlan, Placement, by_batch, padding_plans, sequence_inputs
from headrace._wire.frames import Array, SourceRows
from headrace._wire.heap import keep_freed_memory
from headrace._wire.protocol import IGNORED_LABEL

# From this mean size up, as with audio features, a Python loop over the runs costs less than a second copy.
LONG_RUN_BYTES = 2**13


class HostPadder:
    device = torch.device("cpu")
    works_ahead = False

    def __init__(self, long_run_bytes: int = LONG_RUN_BYTES) -> None:
        keep_freed_memory()  # each batch is allocated anew
        self._long_run_bytes = long_run_bytes

    def start(self, sources: Sequence[SourceRows]) -> Callable[[], Sequence[Iterable[Inputs]]]:
        return lambda: [_pad(rows, self._long_run_bytes) for rows in sources]


def _pad(rows: SourceRows, long_run_bytes: int) -> Iterator[Inputs]:
    by_name: dict[str, Iterable[object]] = {}
    for plan in padding_plans(rows):
        for output, (flat, is_final) in zip(plan.outputs, _flat_outputs(plan, long_run_bytes)):
            shapes = plan.shapes_of(output)
            by_name[output.name] = _tensors(flat, plan.placement.bounds, shapes, None if is_final else output.dtype)
        if sequences := plan.sequences:
            ends = list(_tensors(sequences.ends, sequences.bounds, [(-1,)] * len(rows.sizes)))
            by_name |= sequence_inputs(sequences, ends)
    return by_batch(by_name, len(rows.sizes))


def _tensors(
    flat: Array, bounds: list[int], shapes: Sequence[tuple[int, ...]], copy_as: str | None = None
) -> Iterator[torch.Tensor]:
    # Cut by NumPy, each tensor has a storage of its own size, so saving one batch does not save its frame.
    convert, dtype = torch.from_numpy, copy_as and np.dtype(copy_as)
    for start, stop, shape in zip(bounds, bounds[1:], shapes):
        part = flat[start:stop].reshape(shape)
        yield convert(part.astype(dtype) if copy_as else part)


def _flat_outputs(plan: PaddingPlan, long_run_bytes: int) -> Iterator[tuple[Array, bool]]:
    """Each output's values for the whole frame, and whether they may be handed out as they are."""
    values, placement = plan.values, plan.placement
    runs, pad = _run_lengths(placement), plan.outputs[0].pad
    has_padding = placement.bounds[-1] > len(values)
    if plan.scale != 1:
        filler, spread = pad, _copy_runs(values, runs, pad, plan.scale)
    else:
        filler = pad if _fits(pad, values.dtype) else 0
        add_padding = _interleave if values.nbytes < long_run_bytes * len(runs) else _copy_runs
        spread = add_padding(values, runs, filler) if has_padding else values
    # The frame's own bytes are read-only, and no two outputs may share memory.
    is_spare = spread is not values and sum(output.kind == "values" for output in plan.outputs) == 1
    for output in plan.outputs:
        if output.kind == "mask":
            yield _alternating(runs, real=True).view(np.uint8), False
        elif output.kind == "positions":
            yield _positions(placement), False
        elif (repads := has_padding and output.pad != filler) or output.ignore_first:
            flat = _copy(spread, _narrowest(spread.dtype, output))
            if repads:
                padding = _alternating(runs, real=False)
                np.copyto(flat, flat.dtype.type(output.pad), where=padding[:, None] if flat.ndim > 1 else padding)
            if output.ignore_first:
                flat[placement.starts[placement.lengths > 0]] = IGNORED_LABEL
            yield flat, flat.dtype == output.dtype
        else:
            yield spread, is_spare and spread.dtype == output.dtype


def _narrowest(dtype: np.dtype[Any], output: Output) -> DTypeLike:
    """A type for the values, the output's pad and an ignored label."""
    signed = np.promote_types(dtype, np.int8)
    return signed if output.dtype == "int64" and signed.kind == "i" and _fits(output.pad, signed) else output.dtype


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


def _copy_runs(values: Array, runs: Array, pad: float, scale: float = 1) -> Array:
    spread = _empty((int(runs.sum()), *values.shape[1:]), values.dtype if scale == 1 else np.float32)
    read = written = 0
    for length, gap in runs.tolist():
        run = spread[written : written + length]
        run[...] = values[read : read + length]
        if scale != 1:
            run *= np.float32(scale)  # while it is in the CPU's cache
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


def _fits(pad: float, dtype: np.dtype[Any]) -> bool:
    """Whether the pad value survives this type."""
    with np.errstate(all="ignore"):
        return bool(np.array(pad).astype(dtype).item() == pad)


def _positions(placement: Placement) -> Array:
    slots = placement.bounds[-1]
    narrow = np.int32 if slots < 2**31 else np.int64
    positions: Array = np.arange(slots, dtype=narrow)
    positions -= np.repeat(placement.starts.astype(narrow), placement.widths)
    return np.maximum(positions, 0, out=positions) if placement.left else positions
