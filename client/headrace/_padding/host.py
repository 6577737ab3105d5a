"""Pads with NumPy and Arrow, which on a CPU are several times faster than torch's indexing.

Values stay narrow until the last pass, and everything is done by stretches rather than by slots.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import DTypeLike

from headrace._padding.geometry import Inputs, Placement, Sheet, by_batch, sequence_inputs, sheets_of
from headrace._wire.frames import Array, SourceRows
from headrace._wire.protocol import IGNORED_LABEL

# From this mean size up, as with audio features, a Python loop over the stretches costs less than a second copy.
LONG_STRETCH_BYTES = 2**13


class HostPadder:
    device = torch.device("cpu")
    works_ahead = False

    def start(self, sources: Sequence[SourceRows]) -> Callable[[], list[list[Inputs]]]:
        return lambda: [_pad(rows) for rows in sources]


def _pad(rows: SourceRows) -> list[Inputs]:
    by_name: dict[str, Sequence[object]] = {}
    for sheet in sheets_of(rows):
        for output, flat in zip(sheet.outputs, _flat_outputs(sheet)):
            by_name[output.name] = _tensors(flat, sheet.placement.bounds, sheet.shapes_of(output))
        if sequences := sheet.sequences:
            ends = _tensors(sequences.ends, sequences.bounds, [(-1,)] * len(rows.sizes))
            by_name |= sequence_inputs(sequences, ends)
    return by_batch(by_name, len(rows.sizes))


def _tensors(flat: Array, bounds: list[int], shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
    # Cut by NumPy, each tensor has a storage of its own size, so saving one batch does not save its frame.
    convert = torch.from_numpy
    return [convert(flat[start:stop].reshape(shape)) for start, stop, shape in zip(bounds, bounds[1:], shapes)]


def _flat_outputs(sheet: Sheet) -> Iterator[Array]:
    values, placement = sheet.values, sheet.placement
    step_chunks, pad = _step_chunks(placement), sheet.outputs[0].pad
    filler = pad if _fits(pad, values) else 0
    has_padding = placement.bounds[-1] > len(values)
    spread = _spread(values, step_chunks, filler) if has_padding else values
    last_with_values = [output for output in sheet.outputs if output.kind == "values"][-1]
    for output in sheet.outputs:
        if output.kind == "mask":
            yield _copy(_alternating(step_chunks, real=True).view(np.uint8), output.dtype)
        elif output.kind == "positions":
            yield _positions(placement)
        else:
            # The frame's own bytes are read-only, and no two outputs may share memory.
            usable = has_padding and output is last_with_values and spread.dtype == output.dtype
            flat = spread if usable else _copy(spread, output.dtype)
            if has_padding and output.pad != filler:
                padding = _alternating(step_chunks, real=False)
                np.copyto(flat, flat.dtype.type(output.pad), where=padding[:, None] if flat.ndim > 1 else padding)
            if output.hides_first:
                flat[placement.starts[placement.lengths > 0]] = IGNORED_LABEL
            yield flat


def _empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    # From Arrow's pool: malloc often returns a frame's pages to the system, and getting them back doubles the cost.
    return np.ndarray(shape, dtype, pa.allocate_buffer(max(math.prod(shape) * np.dtype(dtype).itemsize, 1)))


def _copy(values: Array, dtype: DTypeLike) -> Array:
    copy = _empty(values.shape, dtype)
    copy[...] = values
    return copy


def _step_chunks(placement: Placement) -> Array:
    """The slots of [values, the padding after them], in order. Lines with no padding between them are one stretch."""
    gaps = placement.widths - placement.lengths
    short = np.flatnonzero(gaps > 0)
    before = np.cumsum(placement.lengths)
    step_chunks = np.zeros((len(short) + 1, 2), np.int64)
    step_chunks[:-1, 0] = before[short] - placement.lengths[short] if placement.left else before[short]
    step_chunks[-1, 0] = before[-1]
    step_chunks[1:, 0] -= step_chunks[:-1, 0].copy()
    step_chunks[:-1, 1] = gaps[short]
    return step_chunks


def _alternating(step_chunks: Array, real: bool) -> Array:
    """True in the slots that are real, or in those that are not."""
    pattern = np.zeros(step_chunks.shape, bool)
    pattern[:, int(not real)] = True
    return np.repeat(pattern.ravel(), step_chunks.ravel())


def _spread(values: Array, step_chunks: Array, pad: float) -> Array:
    if values.nbytes < LONG_STRETCH_BYTES * len(step_chunks):
        return _interleave(values, step_chunks, pad)
    spread = _empty((int(step_chunks.sum()), *values.shape[1:]), values.dtype)
    read = written = 0
    for length, gap in step_chunks.tolist():
        spread[written : written + length] = values[read : read + length]
        spread[written + length : written + length + gap] = pad
        read, written = read + length, written + length + gap
    return spread


def _interleave(values: Array, step_chunks: Array, pad: float) -> Array:
    """Lays all the padding behind the values, and has Arrow interleave the stretches as if they were strings."""
    offsets = np.zeros(step_chunks.size + 1, np.int64)
    np.cumsum(step_chunks.T, out=offsets[1:])
    pieces = _empty((int(offsets[-1]), *values.shape[1:]), values.dtype)
    pieces[: len(values)], pieces[len(values) :] = values, pad
    offsets *= pieces.strides[0]
    order = np.arange(step_chunks.size, dtype=np.int64).reshape(2, -1).T.ravel()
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
