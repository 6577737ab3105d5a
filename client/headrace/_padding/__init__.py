"""Turns a frame's unpadded rows into tensors. A whole frame is padded at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from headrace._padding.geometry import Inputs as Inputs
from headrace._wire.frames import SourceRows
from headrace.errors import UsageError

if TYPE_CHECKING:
    import torch


class Padder(Protocol):
    device: torch.device
    works_ahead: bool  # whether `start` returns before the work is done, so that a frame is best started early

    def start(self, sources: Sequence[SourceRows]) -> Callable[[], Sequence[Iterable[Inputs]]]:
        """Begins on a frame. The result is called when its first batch is needed, and gives each source's batches."""


def padder_for(device: torch.device | str | int | None) -> Padder:
    try:
        import torch
    except ImportError:
        raise UsageError("batches are torch tensors, and torch is not installed; install it") from None
    from headrace._padding.device import DevicePadder
    from headrace._padding.host import HostPadder

    try:
        chosen = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except (RuntimeError, TypeError) as error:
        raise UsageError(f"device is {device!r} ({error}); use one such as 'cpu' or 'cuda:0'") from None
    if chosen.type == "cpu":
        return HostPadder()
    try:
        # This also gives "cuda" its index, so that batches stay on one card if the current one changes later.
        chosen = torch.empty(0, device=chosen).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise UsageError(f"device is {device!r}, which torch cannot use here ({reason}); choose another") from None
    return DevicePadder(chosen)
