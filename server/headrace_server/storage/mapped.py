"""Reads scattered bytes from many mapped blocks in one native call, and checks each segment before its first use."""

import contextlib
import itertools
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from headrace.errors import StaleRunError
from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of
from headrace_server.storage.blocks import CHECKSUM, DAMAGED, SEGMENT, SEGMENT_BITS, SHORT_ROW_BYTES, Block
from headrace_server.storage.cache import Cache

# Pages that a process has mapped count as its memory, though they are the page cache's. Past this, and past what
# readers say that they will come back to, all maps are dropped.
RESIDENT_BYTES = 256 * 2**20
MOST_MAPS = 16_384
# Smaller files are read whole, as a process may have only 65,530 maps.
SMALLEST_MAP = 2 * SEGMENT
# From this mean size up, as with audio, reading a range costs less than mapping its pages.
LONG_RANGE = 2 * SEGMENT
# Looking at hundreds of files for every rank would take longer than reading its rows.
FEW_BLOCKS, REFRESH_SECONDS = 16, 1


class _Residency:
    """What this process has mapped, over all sources."""

    def __init__(self) -> None:
        self.members: weakref.WeakSet[MappedBlocks] = weakref.WeakSet()
        self.lock = threading.Lock()
        self.bytes = self.maps = 0

    def make_room(self) -> None:
        if self.bytes <= RESIDENT_BYTES and self.maps <= MOST_MAPS:
            return
        with self.lock:
            members = list(self.members)
            if self.maps <= MOST_MAPS and self.bytes <= RESIDENT_BYTES + sum(each.kept_bytes for each in members):
                return
            self.bytes = self.maps = 0
        for mapped in members:
            mapped.unmap()


_residency = _Residency()


class _Space(NamedTuple):
    """The memory from the first of some mapped files to the last. What lies between them is never touched."""

    buffer: pa.Buffer
    positions: Ints


class MappedBlocks:
    """Positions are given as a block's number and a byte in it."""

    def __init__(self, cache: Cache, blocks: Sequence[Block]) -> None:
        self.working_bytes = 0  # what reads come back to again and again
        self._cache, self._blocks = cache, blocks
        self._first_segments = offsets_of([block.segments for block in blocks])
        self._checked = np.zeros(self._first_segments[-1], bool)
        self._resident = np.zeros(self._first_segments[-1], bool)
        self._ready = np.zeros(len(blocks), bool)  # mapped, and looked at since the last `refresh`
        self._addresses = np.zeros(len(blocks), np.int64)
        self._maps: dict[int, pa.Buffer] = {}  # entries are only added, as reads under way hold on to it
        self._low, self._high = sys.maxsize, 0
        self._versions: dict[int, tuple[int, int, int]] = {}
        self._paths: dict[int, str] = {}
        self._resident_bytes = self._changes = 0
        self._refreshed = 0.0
        self._thread = threading.local()
        self._lock = threading.RLock()
        with _residency.lock:
            _residency.members.add(self)

    @property
    def kept_bytes(self) -> int:
        return min(self.working_bytes, self._resident_bytes)

    def expect_windows_of(self, size: int, rows: int) -> None:
        """Short rows share pages, so a window's batches come back to them. Mapping them again would be slow."""
        self.working_bytes = size if size < SHORT_ROW_BYTES * rows else 0

    def pick(self, numbers: Ints, starts: Ints, dtype: np.dtype[np.generic], count: int = 1) -> Array:
        """`count` values at each start, as [count, starts]."""
        with self.reading():
            space = self._reach(numbers, starts, count * dtype.itemsize)
            values = np.frombuffer(space.buffer, dtype, space.buffer.size // dtype.itemsize)
            return values.take(space.positions // dtype.itemsize + np.arange(count)[:, None])

    def gather(self, numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        """These ranges of bytes, joined."""
        with self.reading():
            space = self._reach(numbers, starts, sizes)
            if sizes.sum() > LONG_RANGE * len(sizes):
                return self._read(numbers, starts, sizes)
            return join_ranges(space.buffer, space.positions, sizes)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """A file may be written to after its segments were checked, so those read from are looked at again afterwards.

        Reads within one of these share that look.
        """
        if getattr(self._thread, "reads", None) is not None:
            yield
            return
        reads = self._thread.reads = []
        try:
            yield
        finally:
            self._thread.reads = None
            if reads:
                with self._lock:
                    numbers = reads[0][1][:1] if len(self._blocks) == 1 else np.concatenate([each for _, each in reads])
                    for number in np.flatnonzero(np.bincount(numbers)).tolist():
                        self._look_at(number)
                    if self._changes != reads[0][0]:
                        raise StaleRunError(f"a block in {self._cache.root} changed as it was read; open the job again")

    def refresh(self) -> None:
        """Has files looked at before they are next read, as reading a shortened map would crash."""
        if len(self._blocks) <= FEW_BLOCKS or time.monotonic() - self._refreshed > REFRESH_SECONDS:
            self._ready[:], self._refreshed = False, time.monotonic()

    def unmap(self) -> None:
        with self._lock:
            for number in self._maps:
                self._resident[self._segments_of(number)] = False
            self._maps, self._low, self._high, self._resident_bytes = {}, sys.maxsize, 0, 0
            self._ready[:] = False

    def _reach(self, numbers: Ints, starts: Ints, sizes: Ints | int) -> _Space:
        if not len(numbers):
            return _Space(pa.py_buffer(b""), starts)
        _residency.make_room()
        alone = len(self._blocks) == 1
        with self._lock:
            if not self._ready.all() and len(stale := numbers[~self._ready[numbers]]):
                self._make_ready(np.flatnonzero(np.bincount(stale)).tolist(), numbers)
            if not (alone and self._resident.all()):
                self._check(numbers, starts, sizes)
            self._thread.reads.append((self._changes, numbers))
            if alone:
                return _Space(self._maps[0], starts)
            buffer = pa.foreign_buffer(self._low, self._high - self._low, base=self._maps)
            return _Space(buffer, self._addresses[numbers] + (starts - self._low))

    def _read(self, numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        bounds = offsets_of(sizes).tolist()
        joined: Array = np.frombuffer(pa.allocate_buffer(bounds[-1]), np.uint8)
        for number, start, (first, stop) in zip(numbers.tolist(), starts.tolist(), itertools.pairwise(bounds)):
            try:
                with open(self._path(number), "rb") as file:  # noqa: PTH123
                    file.seek(start)
                    if file.readinto(joined[first:stop].data) < stop - first:
                        raise self._damaged(number)
            except OSError as error:
                raise self._unreadable(number, error) from None
        return joined

    def _segments_of(self, number: int) -> slice:
        return slice(self._first_segments[number], self._first_segments[number + 1])

    def _path(self, number: int) -> str:
        if number not in self._paths:
            self._paths[number] = str(self._cache.path("blocks", self._blocks[number].name))
        return self._paths[number]

    def _make_ready(self, stale: list[int], needed: Ints) -> None:
        before = self._changes
        for number in stale:
            self._look_at(number)
        for number in stale if self._changes == before else np.unique(needed).tolist():
            if number not in self._maps:
                try:
                    self._map(number)
                except OSError as error:
                    raise self._unreadable(number, error) from None
            self._ready[number] = True

    def _look_at(self, number: int) -> None:
        try:
            status = os.stat(self._path(number))  # noqa: PTH116 (a Path costs more than the call)
        except OSError as error:
            raise self._unreadable(number, error) from None
        if status.st_size != self._blocks[number].file_size:
            raise self._damaged(number)
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if self._versions.setdefault(number, version) != version:
            self._versions[number], self._checked[self._segments_of(number)] = version, False
            self._changes += 1
            self.unmap()

    def _unreadable(self, number: int, error: OSError) -> StaleRunError:
        return StaleRunError(f"cannot read the block {self._path(number)} ({error.strerror}); open the job again")

    def _map(self, number: int) -> None:
        small = self._blocks[number].file_size < SMALLEST_MAP
        with pa.OSFile(self._path(number)) if small else pa.memory_map(self._path(number)) as file:
            content = file.read_buffer(None if small else 1)
            if not small:  # Arrow has the disk fetch whatever is read from a map, but any part keeps all of it mapped
                content = pa.foreign_buffer(content.address, file.size(), base=content)
        self._maps[number] = content
        self._addresses[number] = content.address
        self._low, self._high = min(self._low, content.address), max(self._high, content.address + content.size)
        _residency.maps += not small

    def _check(self, numbers: Ints, starts: Ints, sizes: Ints | int) -> None:
        bases = self._first_segments[numbers]
        # An empty range may start at the very end of its block's last segment.
        last = np.maximum(starts + sizes - 1, 0) >> SEGMENT_BITS
        first = np.minimum(starts >> SEGMENT_BITS, last)
        counts = last - first + 1
        if counts.max() > 2:
            touched = expand_ranges(bases + first, counts)
        else:
            touched = np.concatenate([bases + first, bases + last])
        if not len(new := touched[~self._resident[touched]]):
            return
        new = np.unique(new)
        unchecked = new[~self._checked[new]]
        owners = self._first_segments.searchsorted(unchecked, "right") - 1
        by_block: dict[int, list[int]] = {}
        for number, segment in zip(owners.tolist(), (unchecked - self._first_segments[owners]).tolist()):
            by_block.setdefault(number, []).append(segment)
        for number, segments in by_block.items():
            self._ask_for(number, segments)
        for number, segments in by_block.items():
            self._verify(number, segments)
        self._checked[new] = self._resident[new] = True
        self._resident_bytes += len(new) * SEGMENT
        _residency.bytes += len(new) * SEGMENT

    def _ask_for(self, number: int, segments: list[int]) -> None:
        """The disk then reads them all at once, and only them. Page faults would read one at a time, and far more."""
        if hasattr(os, "posix_fadvise"):
            with contextlib.suppress(OSError), open(self._path(number), "rb", buffering=0) as file:  # noqa: PTH123
                for start in (*(segment * SEGMENT for segment in segments), self._blocks[number].size):
                    os.posix_fadvise(file.fileno(), start, SEGMENT, os.POSIX_FADV_WILLNEED)

    def _verify(self, number: int, segments: list[int]) -> None:
        content, block = memoryview(self._maps[number]), self._blocks[number]
        expected = np.frombuffer(content, CHECKSUM, block.segments, block.size)[segments].tolist()
        parts = (content[segment * SEGMENT : min((segment + 1) * SEGMENT, block.size)] for segment in segments)
        if list(map(xxhash.xxh3_64_intdigest, parts)) != expected:
            raise self._damaged(number)

    def _damaged(self, number: int) -> StaleRunError:
        self._cache.check_writable(f"the damaged block {self._path(number)} cannot be made again")
        with contextlib.suppress(OSError):
            os.unlink(self._path(number))  # noqa: PTH108
        self._ready[:] = False
        return StaleRunError(f"the block {self._path(number)} {DAMAGED}; open the job again")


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
