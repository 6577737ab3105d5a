"""Finds the column of a batch that holds its audio or its features."""

from typing import NamedTuple

import torch

from headrace._wire.frames import Array
from headrace.batch import Batch
from headrace.errors import UsageError

SAMPLES, FEATURES = "input_values", "input_features"


class Signal(NamedTuple):
    name: str
    values: torch.Tensor  # [rows, time] or [rows, time, features], whichever way the batch has them
    lengths: Array  # on the host
    is_transposed: bool  # the batch has time last

    @property
    def real(self) -> torch.Tensor:
        """False for padding, in a shape that broadcasts with the values."""
        real = mask_of(self.lengths, self.values.shape[1], self.values.device)
        return real if self.values.ndim == 2 else real[:, :, None]

    def mean(self, values: torch.Tensor) -> torch.Tensor:
        """Over each row's own time."""
        real = self.real
        return values.where(real, 0).sum(1, keepdim=True) / real.sum(1, keepdim=True).clamp(min=1)

    def put_into(self, batch: Batch, values: torch.Tensor) -> Batch:
        changed, own = batch.copy(), values.to(batch[self.name].dtype)
        changed[self.name] = own.mT.contiguous() if self.is_transposed else own
        return changed


def signal_of(batch: Batch, column: str | None, usual: tuple[str, ...], dimensions: tuple[int, ...]) -> Signal:
    """Without `column`, it is the first of the usual ones that the batch has."""
    if not isinstance(batch, Batch):
        raise UsageError(f"expected a headrace.Batch, found a {type(batch).__name__}; pass each batch of a step")
    name = column or next((name for name in usual if name in batch), usual[-1])
    if name not in batch:
        raise UsageError(f"the batch has no {name!r}, only {list(batch)}; name its column with `column=`")
    values = batch[name]
    if not values.is_floating_point() or values.ndim not in dimensions:
        wanted = " or ".join({2: "samples", 3: "features, such as `fbank` makes"}[own] for own in dimensions)
        found = f"{values.dtype} of shape {list(values.shape)}"
        raise UsageError(f"{name!r} holds {found}, and this takes floating-point {wanted}; check `column=`")
    extent = batch._extent(name)
    if extent.pads_left or len(extent.lengths) != len(values):
        raise UsageError(f"{name!r} must be padded on the right; remove `side: left` and `layout: packed` from the job")
    return Signal(name, (values.mT if extent.axis == 2 else values).float(), extent.lengths, extent.axis == 2)


def to_device(values: Array, device: torch.device) -> torch.Tensor:
    return torch.from_numpy(values).to(device, non_blocking=True)


def mask_of(lengths: Array, width: int, device: torch.device) -> torch.Tensor:
    return torch.arange(width, device=device) < to_device(lengths, device)[:, None]
