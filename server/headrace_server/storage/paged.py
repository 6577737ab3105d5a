"""Reads scattered bytes from many blocks in S3, through this process's memory and the machine's local cache.

A window is made of spans of consecutive rows, and its batches take their rows from all of them. So where a window
can be kept until it is used up, a missing row brings its neighbours, and the first reads fetch the spans in parallel.
Where it cannot, the neighbours would be lost again before their turn, so only the row's own pages are fetched.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.errors import StaleRunError
from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of
from headrace_server.storage.blocks import DAMAGED, SHORT_ROW_BYTES, Block
from headrace_server.storage.mapped import join_ranges
from headrace_server.storage.s3.bucket import Bucket
from headrace_server.storage.s3.client import tally
from headrace_server.storage.s3.pages import (
    PAGE,
    PAGE_BITS,
    SEALED,
    Slabs,
    are_sound,
    first_id,
    page_count,
    room_for,
    runs_of,
    salt_of,
)

# A row's neighbours are this share of a window: a sixth of a span, so what lies past a span's ends costs as much.
NEIGHBOURHOODS, MOST_NEIGHBOURS = 768, 256
# A pass's last window is up to twice the size of the others, and ranks do not leave one at the same time.
WINDOWS_KEPT = 3
LEAST_MEMORY, USUAL_MEMORY = 16 * 2**20, 512 * 2**20
# In pages: what is fetched together and forgotten together, and one request.
BUFFER_PAGES, REQUEST_PAGES = 8192, 512
# The table of addresses takes memory where it was written to, so it is made anew after so many pages.
TABLE_PAGES = 2**22


class _Buffer(NamedTuple):
    pages: Ints
    content: Array
    address: int


class PagedBlocks:
    """It answers as `MappedBlocks` does. Pages are numbered through all blocks, and checked as they enter memory."""

    def __init__(self, bucket: Bucket, blocks: Sequence[Block]) -> None:
        self.working_bytes = 0  # a window's
        self._has_short_rows = True
        self._bucket, self._blocks = bucket, blocks
        self._first_pages = offsets_of([page_count(block.file_size) for block in blocks])
        self._first_bytes = self._first_pages << PAGE_BITS
        self._ids = np.array([first_id(block.name) for block in blocks], np.int64)
        self._salts = np.array([salt_of(block.name) for block in blocks], np.int64)
        self._addresses = np.zeros(self._first_pages[-1] + 1, np.int64)  # 0 if the page is not in memory
        self._buffers: deque[_Buffer] = deque()
        self._slabs = Slabs(int(self._first_pages[-1]))
        self._space, self._held_bytes, self._forgotten = pa.py_buffer(b""), 0, 0
        self._regions: tuple[Ints, Array] | None = None
        self._lock = threading.Lock()

    def expect_windows_of(self, size: int, rows: int) -> None:
        self.working_bytes, self._has_short_rows = size, size < SHORT_ROW_BYTES * rows

    def pick(self, numbers: Ints, starts: Ints, dtype: np.dtype[np.generic], count: int = 1) -> Array:
        """`count` values at each start, as [count, starts]. Values are aligned, so none lies on two pages."""
        places, width = self._first_bytes.take(numbers) + starts, dtype.itemsize
        # Only where the values cross into the next page must the later ones be looked up.
        crossing = np.flatnonzero(places & (PAGE - 1) > PAGE - count * width)
        later = np.add.outer(np.arange(1, count) * width, places[crossing])
        space, found = self._reach(np.concatenate([places, later.ravel()]))
        found >>= width.bit_length() - 1
        positions = np.add.outer(np.arange(count), found[: len(places)])
        positions[1:, crossing] = found[len(places) :].reshape(later.shape)
        return np.frombuffer(space, dtype, space.size // width).take(positions)

    def gather(self, numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        """These ranges of bytes, joined."""
        places = self._first_bytes.take(numbers) + starts
        if not sizes.min(initial=1):
            places, sizes = places[sizes > 0], sizes[sizes > 0]
        places, sizes = _cut_at_pages(places, sizes)
        return join_ranges(*self._reach(places), sizes)

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Nothing can change a page in memory."""
        return contextlib.nullcontext()

    def refresh(self) -> None:
        """A block is named by its content, so a checked page stays right."""

    def _reach(self, places: Ints) -> tuple[pa.Buffer, Ints]:
        """Memory that has all these bytes, and keeps them alive, and their positions in it."""
        pages = places >> PAGE_BITS
        with self._lock:
            addresses = self._addresses.take(pages)
            if addresses.min(initial=1):
                space = self._space
            else:
                try:
                    missing = np.flatnonzero(addresses == 0)
                    self._load(_distinct(wanted := pages[missing]))
                    addresses[missing], space = self._addresses.take(wanted), self._span()
                finally:
                    self._make_room()
        addresses += np.bitwise_and(places, PAGE - 1, out=pages)
        addresses -= space.address
        return space, addresses

    def _span(self) -> pa.Buffer:
        """From the first buffer to the last. What lies between them is never touched."""
        low = min((each.address for each in self._buffers), default=0)
        high = max((each.address + each.content.nbytes for each in self._buffers), default=0)
        return pa.foreign_buffer(low, high - low, base=list(self._buffers))

    def _make_room(self) -> None:
        most = LEAST_MEMORY + WINDOWS_KEPT * self.working_bytes * self._fits_in_memory()
        while self._held_bytes > most:
            oldest = self._buffers.popleft()
            self._addresses[oldest.pages] = 0
            self._held_bytes -= oldest.content.nbytes
            self._forgotten += len(oldest.pages)
        if self._forgotten > TABLE_PAGES:
            self._addresses, self._forgotten = np.zeros(len(self._addresses), np.int64), 0
            for each in self._buffers:
                self._addresses[each.pages] = each.address + np.arange(len(each.pages)) * SEALED
        self._space = self._span()

    def _fits_in_memory(self) -> bool:
        """Short rows must be kept somewhere, or each would cost a whole page."""
        size = min(WINDOWS_KEPT * self.working_bytes, int(self._first_bytes[-1]))
        return size <= USUAL_MEMORY or (self._has_short_rows and not self._fits_on_disk())

    def _fits_on_disk(self) -> bool:
        size = min(WINDOWS_KEPT * self.working_bytes, int(self._first_bytes[-1]))
        return self._bucket.local is not None and size <= self._bucket.local.ring.capacity

    def _load(self, missing: Ints) -> None:
        if self._fits_in_memory():
            missing = self._with_neighbours(missing)
            missing = missing[self._addresses.take(missing) == 0]
        is_large = self._fits_in_memory() and self.working_bytes >= BUFFER_PAGES * PAGE
        slab_pages = BUFFER_PAGES if is_large else BUFFER_PAGES // 2
        while len(missing):
            content = self._slabs.take(len(missing), slab_pages)
            pages, missing = missing[: len(content)], missing[len(content) :]
            absent = self._from_disk(pages, content)
            if len(absent) and not self._fits_in_memory() and self._fits_on_disk():
                self._fill_disk(pages[absent], absent, content)
            elif len(absent) == len(pages):
                self._from_bucket(pages, content)
            elif len(absent):
                content[absent] = self._from_bucket(pages[absent], room_for(len(absent)))
            tally.add("local_cache_hit_bytes", (len(pages) - len(absent)) * SEALED)
            tally.add("local_cache_miss_bytes", len(absent) * SEALED)
            self._buffers.append(buffer := _Buffer(pages, content, content.ctypes.data))
            self._addresses[pages] = buffer.address + np.arange(len(pages)) * SEALED
            self._held_bytes += content.nbytes

    def _fill_disk(self, wanted: Ints, rows: Ints, into: Array) -> None:
        """Fetches these pages into those rows, and their neighbours into the local cache alone."""
        wider = self._with_neighbours(wanted)
        for start in range(0, len(wider), BUFFER_PAGES):
            pages = wider[start : start + BUFFER_PAGES]
            content = self._from_bucket(pages, room_for(len(pages)))
            own = slice(*wanted.searchsorted([pages[0], pages[-1] + 1]))
            into[rows[own]] = content[pages.searchsorted(wanted[own])]

    def _with_neighbours(self, pages: Ints) -> Ints:
        """So many rows take more pages in a column of tokens than in one of offsets."""
        if not self.working_bytes:
            return pages
        if self._regions is None:
            self._regions = _regions_of(self._blocks, self._first_pages)
        bounds, shares = self._regions
        regions = bounds.searchsorted(pages, "right") - 1
        sizes = np.clip(shares[regions] * (self.working_bytes / NEIGHBOURHOODS / PAGE), 1, MOST_NEIGHBOURS).astype(int)
        starts, at = np.unique(pages - (pages - bounds[regions]) % sizes, return_index=True)
        return expand_ranges(starts, np.minimum(sizes[at], bounds[regions[at] + 1] - starts))

    def _identify(self, pages: Ints) -> tuple[Ints, Ints]:
        """Each page's block, and its number there."""
        owners = self._first_pages.searchsorted(pages, "right") - 1
        return owners, pages - self._first_pages[owners]

    def _from_disk(self, pages: Ints, into: Array) -> Ints:
        """Gives the positions of those that it lacks."""
        if not self._bucket.local:
            return np.arange(len(pages))
        owners, numbers = self._identify(pages)
        found = self._bucket.local.ring.read(self._ids[owners] + numbers, self._salts[owners] ^ numbers, into)
        return np.flatnonzero(~found)

    def _from_bucket(self, pages: Ints, into: Array) -> Array:
        (owners, numbers), client = self._identify(pages), self._bucket.client
        salts = self._salts[owners] ^ numbers

        def fetch(rows: slice) -> None:
            name, start = self._blocks[owners[rows.start]].name, int(numbers[rows.start]) * SEALED
            for _ in range(2):  # the damage may have been done on the way
                content = client.get_range(f"blocks/{name}", start, start + into[rows].nbytes)
                if content is None and not client.head(f"blocks/{name}"):
                    raise StaleRunError(f"the block {name} is missing from {client.url}; open the job again")
                if content is not None and len(content) == into[rows].nbytes:
                    into[rows] = np.frombuffer(content, np.uint8).reshape(-1, SEALED)
                    if are_sound(into[rows], salts[rows]).all():
                        return
            self._bucket.remove("blocks", [name])
            raise StaleRunError(f"the block {name} in {client.url} {DAMAGED}; open the job again")

        runs = runs_of(pages, numbers)
        client.each(
            fetch, [slice(at, min(at + REQUEST_PAGES, b)) for a, b in runs for at in range(a, b, REQUEST_PAGES)]
        )
        if self._bucket.local:
            self._bucket.local.ring.write(self._ids[owners] + numbers, into)
        return into


def _distinct(pages: Ints) -> Ints:
    """Marking and sorting are both several times faster than the hashing of `np.unique`."""
    low, high = int(pages.min()), int(pages.max())
    if high - low < 16 * len(pages):
        is_wanted = np.zeros(high - low + 1, bool)
        is_wanted[pages - low] = True
        return np.flatnonzero(is_wanted) + low
    pages = np.sort(pages)
    distinct: Ints = pages[np.append(True, pages[1:] != pages[:-1])]
    return distinct


def _cut_at_pages(places: Ints, sizes: Ints) -> tuple[Ints, Ints]:
    """Few short rows cross a page, so only those are worked on."""
    reach = (places & (PAGE - 1)) + sizes
    if not len(crossing := np.flatnonzero(reach > PAGE)):
        return places, sizes
    added, starts = (reach[crossing] - 1) >> PAGE_BITS, places[crossing]
    firsts = expand_ranges((starts >> PAGE_BITS) + 1, added) << PAGE_BITS
    at = np.repeat(crossing + 1, added) + np.arange(len(firsts))
    is_old = np.ones(len(places) + len(firsts), bool)
    is_old[at] = False
    new_places, new_sizes = np.empty((2, len(is_old)), np.int64)
    new_places[is_old], new_sizes[is_old] = places, sizes
    new_places[at] = firsts
    new_sizes[at - 1] = firsts - new_places[at - 1]
    new_sizes[at] = np.minimum(np.repeat(starts + sizes[crossing], added) - firsts, PAGE)
    return new_places, new_sizes


def _regions_of(blocks: Sequence[Block], first_pages: Ints) -> tuple[Ints, Array]:
    """The pages at which a block's arrays begin, and each array's share of its block."""
    starts = [
        first + (at >> PAGE_BITS)
        for block, first in zip(blocks, first_pages.tolist())
        for own in block.columns.values()
        for at in (own.values_at, own.offsets_at)
    ]
    bounds = np.unique(np.concatenate([first_pages, np.array(starts, np.int64)]))
    return bounds, np.diff(bounds) / np.diff(first_pages)[first_pages.searchsorted(bounds[:-1], "right") - 1]
