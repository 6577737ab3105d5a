"""Takes a frame's arrays to a device in one copy, and on CUDA keeps that work beside the trainer's.

The rules on CUDA: the host never waits for the device; a pinned buffer is written only after its last copy has ended;
and memory from the side stream is not reused until the trainer's stream is done with it.
"""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
import torch

from headrace._wire.frames import Array

# Vectorised kernels need this, and compiled models copy any input that lacks it.
ALIGNMENT = 16
SMALLEST_BUFFER = 2**16

DeviceWork = Callable[[list[torch.Tensor]], list[torch.Tensor]]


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
