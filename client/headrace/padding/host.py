"""Pads with NumPy, which on a CPU is several times faster than torch's indexing."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from headrace.frames import Array, Rows
from headrace.padding import Inputs
from headrace.padding.geometry import IGNORED_LABEL, Output, Placement, outputs_of, place, sequence_bounds


class HostPadder:
    works_ahead = False

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def start(self, sources: Sequence[Rows]) -> Callable[[], list[list[Inputs]]]:
        return lambda: [self._pad(rows) for rows in sources]

    def _pad(self, rows: Rows) -> list[Inputs]:
        batches: list[Inputs] = [{} for _ in rows.sizes]

        def serve(name: str, flat: Array, bounds: list[int], shapes: Sequence[tuple[int, ...]]) -> None:
            for inputs, start, stop, shape in zip(batches, bounds, bounds[1:], shapes):
                inputs[name] = torch.from_numpy(flat[start:stop].reshape(shape)).to(self.device)

        for column in rows.layout.columns:
            if column.name in rows.strings:
                continue
            placement = place(rows, column)
            real, shapes = _real(placement), placement.shapes
            for output in outputs_of(rows.layout, column):
                if output.kind == "values":
                    values = _values(
                        rows.numbers[column.name].values, column.features, column.dtype, output, placement, real
                    )
                    own = [(*shape, column.features) for shape in shapes] if column.features else shapes
                    serve(output.name, values, placement.bounds, own)
                else:
                    flat = real.astype(np.int64) if output.kind == "mask" else _positions(placement)
                    serve(output.name, flat, placement.bounds, shapes)
            if rows.layout.packed and column.name == rows.layout.length_column:
                ends, bounds, longest = sequence_bounds(placement)
                serve("cu_seq_lens_q", ends, bounds, [(-1,)] * len(batches))
                for inputs, most in zip(batches, longest):
                    inputs.update(
                        cu_seq_lens_k=inputs["cu_seq_lens_q"], max_length_q=most, max_length_k=most, use_cache=False
                    )
        return batches


def _real(placement: Placement) -> Array:
    """Which slots hold a value."""
    runs = np.empty((len(placement.lengths), 2), np.int64)
    runs[:, int(placement.left)] = placement.lengths
    runs[:, int(not placement.left)] = placement.widths - placement.lengths
    return np.repeat(np.tile([not placement.left, placement.left], len(runs)), runs.ravel())


def _values(values: Array, features: int, dtype: str, output: Output, placement: Placement, real: Array) -> Array:
    shape = (len(real), features) if features else (len(real),)
    if len(values) == len(real) * (features or 1):
        padded = values.reshape(shape).astype(dtype)
    else:
        # Scattering narrow values and widening them afterwards is the faster order.
        narrow = values.dtype.kind == "f" or np.iinfo(values.dtype).min <= output.pad <= np.iinfo(values.dtype).max
        values = values if narrow and (values.dtype.kind != "f" or not output.pad) else values.astype(dtype)
        padded = np.full(shape, output.pad, values.dtype) if output.pad else np.zeros(shape, values.dtype)
        element = np.dtype((np.void, values.itemsize * features)) if features else values.dtype
        padded.view(element).reshape(-1)[real] = values.view(element)
        padded = padded.astype(dtype, copy=False)
    if output.hides_first:
        padded[placement.starts[placement.lengths > 0]] = IGNORED_LABEL
    return padded


def _positions(placement: Placement) -> Array:
    positions: Array = np.arange(placement.bounds[-1]) - np.repeat(placement.starts, placement.widths)
    return np.maximum(positions, 0, out=positions) if placement.left else positions
