"""Reads many ranges of bytes from users' files, and gives them only if the files are still as they were listed."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from headrace.errors import DataError
from headrace_server.core.arrays import Array, Ints, expand_ranges, offsets_of
from headrace_server.ingest.failures import RETRY_SECONDS, is_transient
from headrace_server.ingest.files import explained
from headrace_server.ingest.stores import has_become_link, is_url, store_of
from headrace_server.storage.blocks import Origin
from headrace_server.storage.mapped import join_ranges

# Gaps between an object's ranges are fetched too, the smallest first, up to this share of what is wanted.
MOST_WASTE = 0.2
LARGEST_GAP, LARGEST_REQUEST = 2**20, 8 * 2**20
PARALLEL_REQUESTS = 32
# Mapping a file costs as much as reading this many ranges one by one.
FEWEST_MAPPED = 16
# Mapped pages count as a process's memory, and one range may bring 2 MiB of them. So they are let go after this many.
RANGES_PER_COPY, RESIDENT_BYTES = 128, 2**28


def read_ranges(files: Sequence[Origin], numbers: Ints, starts: Ints, sizes: Ints) -> Array:
    """The ranges, joined. Each lies in the file that its number names."""
    numbers, starts, sizes = numbers[sizes > 0], starts[sizes > 0], sizes[sizes > 0]
    if not len(sizes):
        return np.empty(0, np.uint8)
    used, numbers = np.unique(numbers, return_inverse=True)
    files = [files[number] for number in used.tolist()]
    is_remote = any(is_url(file.location) for file in files)
    bases = offsets_of([file.size + LARGEST_GAP + 1 for file in files])  # so no gap between two files is small
    positions = bases[numbers] + starts
    firsts, lengths = merged(positions, sizes, MOST_WASTE if is_remote else 0)
    places = offsets_of(lengths)
    buffer = pa.allocate_buffer(int(places[-1]))
    bounds = firsts.searchsorted(bases).tolist()
    reads = [
        (file, firsts[first:stop] - base, lengths[first:stop], memoryview(buffer)[places[first] : places[stop]])
        for file, base, first, stop in zip(files, bases.tolist(), bounds, bounds[1:])
    ]
    try:
        (_fetch_patiently if is_remote else _read_local)(reads)
    except DataError:
        for file in files:
            if has_become_link(file.location):
                raise _changed(file) from None
        raise
    within = firsts.searchsorted(positions, "right") - 1
    if len(firsts) == 1 == len(sizes):
        return np.frombuffer(buffer, np.uint8)
    return join_ranges(buffer, places[within] + positions - firsts[within], sizes)


def merged(starts: Ints, sizes: Ints, waste: float) -> tuple[Ints, Ints]:
    """Ranges in ascending order that cover these, and at most `waste` times their bytes besides."""
    order = np.argsort(starts)
    starts, stops = starts[order], np.maximum.accumulate((starts + sizes)[order])
    gaps = np.maximum(starts[1:] - stops[:-1], 0)
    bridged = gaps == 0
    if waste:
        smallest = np.argsort(gaps, kind="stable")
        affordable = np.cumsum(gaps[smallest]) <= waste * (stops[-1] - starts[0] - gaps.sum())
        bridged[smallest[affordable & (gaps[smallest] <= LARGEST_GAP)]] = True
    firsts = starts[np.append(True, ~bridged)]
    return firsts, stops[np.append(~bridged, True)] - firsts


Read = tuple[Origin, Ints, Ints, memoryview]  # a file, the starts and sizes of its ranges, and where they go


def _read_local(reads: list[Read]) -> None:
    """What is not in the page cache is first asked for, in all files, so that the disk reads it all at once."""
    waiting = []
    for file, starts, sizes, into in reads:
        with _opened(file) as descriptor:
            if len(starts) < FEWEST_MAPPED or not _copy_mapped(descriptor, file.size, starts, sizes, into):
                parts = _parts(starts, sizes, into)
                waiting.append((file, [part for part in parts if not _read_or_ask(descriptor, *part)]))
    for file, missing in waiting:
        with _opened(file) if missing else contextlib.nullcontext(-1) as descriptor:
            for start, part in missing:
                while part:
                    if not (count := os.preadv(descriptor, [part], start)):
                        raise _changed(file)
                    start, part = start + count, part[count:]
    for file, *_ in reads:
        _check_unchanged(file)


@contextlib.contextmanager
def _opened(file: Origin) -> Iterator[int]:
    with explained(file.name):
        descriptor = os.open(file.location, os.O_RDONLY)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def _read_or_ask(descriptor: int, start: int, into: memoryview) -> bool:
    """Whether the range could be read without waiting."""
    if not hasattr(os, "RWF_NOWAIT"):
        return False
    try:
        if os.preadv(descriptor, [into], start, os.RWF_NOWAIT) == len(into):
            return True
    except OSError:  # also where the file system cannot tell
        pass
    os.posix_fadvise(descriptor, start, len(into), os.POSIX_FADV_WILLNEED)
    return False


def _copy_mapped(descriptor: int, size: int, starts: Ints, sizes: Ints, into: memoryview) -> bool:
    """Whether it worked. The kernel copies: for a page that the file has lost it fails, where `memcpy` would crash."""
    if not (copy := _kernel_copy()):
        return False
    try:
        mapped = mmap.mmap(descriptor, size, access=mmap.ACCESS_READ)
    except (OSError, ValueError):
        return False
    with mapped:
        sources, address = np.stack([starts + _address(mapped), sizes], axis=1), _address(into)
        for first in range(0, len(sources), RANGES_PER_COPY):
            part = sources[first : first + RANGES_PER_COPY]
            target = np.array([address, count := int(part[:, 1].sum())], np.int64)
            if copy(os.getpid(), target.ctypes.data, 1, part.ctypes.data, len(part), 0) != count:
                return False
            address += count
            if size > RESIDENT_BYTES:
                mapped.madvise(mmap.MADV_DONTNEED)
    return True


def _address(memory: Any) -> int:
    return int(np.frombuffer(memory, np.uint8).ctypes.data)


@functools.cache
def _kernel_copy() -> Callable[..., int] | None:
    if function := getattr(ctypes.CDLL(None), "process_vm_readv", None):
        vector = ctypes.c_void_p, ctypes.c_ulong
        function.argtypes, function.restype = [ctypes.c_int, *vector, *vector, ctypes.c_ulong], ctypes.c_ssize_t
    return function


def _fetch_patiently(reads: list[Read]) -> None:
    for seconds in RETRY_SECONDS:
        try:
            return _fetch(reads)
        except DataError as error:
            if not is_transient(error):
                raise
        time.sleep(seconds)
    return _fetch(reads)


def _fetch(reads: list[Read]) -> None:
    pool, files = _pool(os.getpid()), [file for file, *_ in reads]

    def request(file: Origin, stream: pa.NativeFile, parts: list[tuple[int, memoryview]]) -> None:
        for start, part in parts:
            try:
                with explained(file.name):
                    content = stream.read_at(len(part), start)
            except DataError:
                _check_unchanged(file)
                raise
            if len(content) < len(part):
                raise _changed(file)
            part[:] = content

    # Several requests to a task, as a future costs a tenth of one.
    size = max(1, min(16, sum(len(starts) for _, starts, _, _ in reads) // (4 * PARALLEL_REQUESTS)))
    for first in range(0, len(reads), 256):  # which bounds the open files, if some are on a disk
        group, tasks = reads[first : first + 256], []
        for (file, starts, sizes, into), stream in zip(group, pool.map(_open, files[first : first + 256])):
            counts = -(-sizes // LARGEST_REQUEST)
            passed = expand_ranges(np.zeros_like(counts), counts) * LARGEST_REQUEST
            lengths = np.minimum(np.repeat(sizes, counts) - passed, LARGEST_REQUEST)
            parts = list(_parts(np.repeat(starts, counts) + passed, lengths, into))
            tasks += [(file, stream, parts[at : at + size]) for at in range(0, len(parts), size)]
        list(pool.map(request, *zip(*tasks)))
    list(pool.map(_check_unchanged, files))


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """It is made again after a fork."""
    return ThreadPoolExecutor(PARALLEL_REQUESTS, "headrace-fetch")


def _open(file: Origin) -> pa.NativeFile:
    with explained(file.name):
        return store_of(file.location).open(file.location)


def _parts(starts: Ints, sizes: Ints, into: memoryview) -> Iterator[tuple[int, memoryview]]:
    into, bounds = into.cast("B"), itertools.pairwise(offsets_of(sizes).tolist())
    return ((start, into[first:stop]) for start, (first, stop) in zip(starts.tolist(), bounds))


def _check_unchanged(file: Origin) -> None:
    """After the read, so that a change during it is seen too."""
    with explained(file.name):
        if store_of(file.location).describe(file.location) != (file.size, file.version):
            raise _changed(file)


def _changed(file: Origin) -> DataError:
    return DataError(
        f"{file.name} changed while the job was reading it in place; if its tokens are as they were, as after "
        "`touch` or `chmod`, resume from the last state, and otherwise restore the file first"
    )
