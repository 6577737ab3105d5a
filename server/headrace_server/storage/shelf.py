"""Reads scattered bytes from many mapped blocks in one native call, and checks each segment before its first use."""

import contextlib
import os
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from headrace.errors import StaleRunError
from headrace_server.arrays import Array, Ints, expand_ranges, offsets_of
from headrace_server.storage.blocks import CHECKSUM, SEGMENT, SEGMENT_BITS, Block
from headrace_server.storage.cache import Cache

# Pages that a process has mapped count as its memory. Past this, maps are dropped; the page cache keeps what it can.
RESIDENT_BYTES = 256 * 2**20
MOST_MAPS = 16_384
# Smaller files are read whole, as a process may have only 65,530 maps.
SMALLEST_MAP = 2 * SEGMENT


class _Residency:
    """What all shelves of this process have mapped."""

    def __init__(self) -> None:
        self.shelves: weakref.WeakSet[Shelf] = weakref.WeakSet()
        self.lock = threading.Lock()
        self.bytes = self.maps = 0

    def make_room(self) -> None:
        if self.bytes > RESIDENT_BYTES or self.maps > MOST_MAPS:
            with self.lock:
                shelves, self.bytes, self.maps = list(self.shelves), 0, 0
            for shelf in shelves:
                shelf.unmap()


_residency = _Residency()


class _Space(NamedTuple):
    """The memory from the first of some mapped files to the last. What lies between them is never touched."""

    buffer: pa.Buffer
    positions: Ints


class Shelf:
    """Positions are given as a block's number and a byte in it."""

    def __init__(self, cache: Cache, blocks: Sequence[Block]) -> None:
        self._cache, self._blocks = cache, blocks
        self._first_segments = offsets_of([block.segments for block in blocks])
        self._checked = np.zeros(self._first_segments[-1], bool)
        self._resident = np.zeros(self._first_segments[-1], bool)
        self._addresses = np.zeros(len(blocks), np.int64)
        self._maps: dict[int, pa.Buffer] = {}
        self._versions: dict[int, tuple[int, int, int]] = {}
        self._paths: dict[int, str] = {}
        self._lock = threading.Lock()
        with _residency.lock:
            _residency.shelves.add(self)

    def pick(self, numbers: Ints, starts: Ints, dtype: np.dtype[np.generic], count: int = 1) -> Array:
        """`count` values at each start, as [count, starts]."""
        space = self._reach(numbers, starts, count * dtype.itemsize)
        values = np.frombuffer(space.buffer, dtype, space.buffer.size // dtype.itemsize)
        return values.take(space.positions // dtype.itemsize + np.arange(count)[:, None])

    def gather(self, numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        """These ranges of bytes, joined."""
        space = self._reach(numbers, starts, sizes)
        return join_ranges(space.buffer, space.positions, sizes)

    def unmap(self) -> None:
        with self._lock:
            for number in self._maps:
                self._resident[self._segments_of(number)] = False
            self._maps.clear()

    def _reach(self, numbers: Ints, starts: Ints, sizes: Ints | int) -> _Space:
        _residency.make_room()
        used = np.flatnonzero(np.bincount(numbers)).tolist() if len(self._blocks) > 1 else [0]
        with self._lock:
            maps = [self._mapped(number) for number in used]
            if len(used) > 1 or not self._resident[self._segments_of(used[0])].all():
                self._check(numbers, starts, sizes)
            if len(used) == 1:
                return _Space(maps[0], starts)
            addresses = self._addresses[numbers]
        low, high = min(each.address for each in maps), max(each.address + each.size for each in maps)
        return _Space(pa.foreign_buffer(low, high - low, base=maps), addresses + (starts - low))

    def _segments_of(self, number: int) -> slice:
        return slice(self._first_segments[number], self._first_segments[number + 1])

    def _mapped(self, number: int) -> pa.Buffer:
        """Looks at the file each time: one that changed is checked again, and reading a shortened map would crash."""
        block = self._blocks[number]
        path = self._paths.get(number) or self._paths.setdefault(number, str(self._cache.path("blocks", block.name)))
        try:
            status = os.stat(path)  # noqa: PTH116 (a Path costs more than the call)
            version = status.st_ino, status.st_size, status.st_mtime_ns
            if status.st_size != block.file_size:
                raise self._damaged(number)
            if self._versions.get(number) != version:
                self._maps.pop(number, None)
                self._checked[self._segments_of(number)] = self._resident[self._segments_of(number)] = False
                self._versions[number] = version
            if number not in self._maps:
                small = block.file_size < SMALLEST_MAP
                with pa.OSFile(path) if small else pa.memory_map(path) as file:
                    self._maps[number] = file.read_buffer()
                self._addresses[number] = self._maps[number].address
                _residency.maps += not small
        except OSError as error:
            raise StaleRunError(f"cannot read the block {path} ({error.strerror}); open the job again") from None
        return self._maps[number]

    def _check(self, numbers: Ints, starts: Ints, sizes: Ints | int) -> None:
        bases = self._first_segments[numbers]
        # An empty range may start at the very end of its block's last segment.
        last = np.maximum(starts + sizes - 1, 0) >> SEGMENT_BITS
        first = np.minimum(starts >> SEGMENT_BITS, last)
        counts = last - first + 1
        if counts.max(initial=0) > 2:
            touched = expand_ranges(bases + first, counts)
        else:
            touched = np.concatenate([bases + first, bases + last])
        if not len(new := touched[~self._resident[touched]]):
            return
        new = np.unique(new)
        unchecked = new[~self._checked[new]]
        owners = self._first_segments.searchsorted(unchecked, "right") - 1
        for number, segment in zip(owners.tolist(), (unchecked - self._first_segments[owners]).tolist()):
            content, size = memoryview(self._maps[number]), self._blocks[number].size
            found = xxhash.xxh3_64_intdigest(content[segment * SEGMENT : min((segment + 1) * SEGMENT, size)])
            if found != int(np.frombuffer(content, CHECKSUM, 1, size + segment * CHECKSUM.itemsize)[0]):
                raise self._damaged(number)
        self._checked[new] = self._resident[new] = True
        _residency.bytes += len(new) * SEGMENT

    def _damaged(self, number: int) -> StaleRunError:
        with contextlib.suppress(OSError):
            os.unlink(self._paths[number])  # noqa: PTH108
        return StaleRunError(f"the block {self._paths[number]} was damaged and is removed; open the job again")


def join_ranges(buffer: pa.Buffer, starts: Ints, sizes: Ints) -> Array:
    """Copies ranges of bytes into one array, by one `memcpy` each.

    The ranges become every second value of a binary array, and Arrow's `take` picks those. The values between them
    are nonsense, and never read. The last offset only tells `take` how much memory to reserve.
    """
    total = int(sizes.sum())
    if not total:
        return np.empty(0, np.uint8)
    offsets = np.empty(2 * len(starts) + 2, np.int64)
    offsets[0], offsets[-1] = 0, min(2 * total + total // len(starts) + 64, buffer.size)
    offsets[1:-1:2] = starts
    offsets[2:-1:2] = starts + sizes
    ranges = pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), buffer])
    wanted = pa.Array.from_buffers(pa.int64(), len(starts), [None, pa.py_buffer(np.arange(1, len(ranges), 2))])
    return np.frombuffer(ranges.take(wanted).buffers()[2], np.uint8, total)
