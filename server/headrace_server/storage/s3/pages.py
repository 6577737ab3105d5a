"""A block as it lies in S3 and in the local cache: pages of 4 KiB, each followed by its checksum.

So any range of pages can be fetched in one request and checked alone, and a row costs little more than its size.
A checksum also covers the page's block and place, so a sound page in the wrong place is found out too.
"""

import itertools
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from headrace_server.core.arrays import Array, Ints

PAGE_BITS = 12
PAGE = 1 << PAGE_BITS
SEALED = PAGE + 8
# A page's id is a hash of its block's name, and its number in the low bits.
NUMBER_BITS = 22
FREE_SLABS = 2  # of each size, in a process
_free_slabs: dict[int, deque[pa.Buffer]] = {}


def page_count(size: int) -> int:
    return -(-size // PAGE)


def first_id(block: str) -> int:
    return xxhash.xxh3_64_intdigest(block.encode()) >> (NUMBER_BITS + 1) << NUMBER_BITS


def salt_of(block: str) -> int:
    """Two blocks may share their ids by chance, but not this as well."""
    return xxhash.xxh3_64_intdigest(block.encode(), 1) >> 1


def room_for(count: int) -> Array:
    """Arrow's allocator keeps freed memory for a moment, which spares a fault for each page."""
    room: Array = np.frombuffer(pa.allocate_buffer(count * SEALED), np.uint8)
    return room.reshape(count, SEALED)


class Slabs:
    """Room for pages, in memory that is used again and again. Fresh memory takes longer to fault in than to fill.

    Room is cut from one slab after another, and a slab is free once nothing refers to any part of it.
    """

    def __init__(self, most_pages: int) -> None:
        self._most_pages, self._rest = most_pages, room_for(0)

    def take(self, count: int, slab_pages: int) -> Array:
        """Room for up to `count` pages. One thread may call it at a time, and any may let go of the result."""
        if not len(self._rest):
            self._rest = _slab(slab_pages) if slab_pages < self._most_pages else room_for(self._most_pages)
        room, self._rest = self._rest[:count], self._rest[count:]
        return room


def _slab(pages: int) -> Array:
    free = _free_slabs.setdefault(pages, deque(maxlen=FREE_SLABS))
    try:
        memory = free.pop()
    except IndexError:
        memory = pa.allocate_buffer(pages * SEALED)
    slab: Array = np.frombuffer(memory, np.uint8)  # the base of every view
    weakref.finalize(slab, free.append, memory).atexit = False  # other threads may read on
    return slab.reshape(pages, SEALED)


def sealed(block: str, parts: Sequence[Any]) -> Array:
    content = np.concatenate([np.frombuffer(part, np.uint8) for part in parts])
    pages, whole = room_for(page_count(len(content))), len(content) // PAGE
    pages[:whole, :PAGE] = content[: whole * PAGE].reshape(whole, PAGE)
    pages[whole:] = 0
    pages[whole:, : len(content) % PAGE] = content[whole * PAGE :]
    checksums_in(pages)[:] = checksums_of(hashes_of(pages), salt_of(block) ^ np.arange(len(pages)))
    return pages


def are_sound(pages: Array, salts: Ints) -> Array:
    sound: Array = checksums_in(pages) == checksums_of(hashes_of(pages), salts)
    return sound


def hashes_of(pages: Array) -> Iterator[int]:
    return map(xxhash.xxh3_64_intdigest, pages[:, :PAGE])


def checksums_of(hashes: Iterable[int], salts: Ints) -> Ints:
    """`salts` has, for each page, `salt_of` its block XOR its number."""
    checksums: Ints = np.fromiter(hashes, np.uint64, len(salts)).view(np.int64) ^ salts
    return checksums


def checksums_in(pages: Array) -> Ints:
    return pages.view("<i8")[:, -1]


def runs_of(*keys: Ints) -> list[tuple[int, int]]:
    """The ranges of positions within which all of these count up by one."""
    ends = np.flatnonzero(np.any([np.diff(key) != 1 for key in keys], axis=0)) + 1
    bounds = [0, *ends.tolist(), len(keys[0])]
    return list(itertools.pairwise(bounds)) if len(keys[0]) else []
