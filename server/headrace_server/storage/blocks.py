"""Writes blocks: an uncompressed Arrow IPC stream, then a checksum for each segment of it.

Segments let a feeder check just the bytes it reads. A block is named by its content, so equal data is stored once.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from headrace_server.core.columns import BROKEN, Column, ColumnType, to_ipc
from headrace_server.core.digests import Digest
from headrace_server.storage.cache import Cache

SEGMENT_BITS = 16
SEGMENT = 1 << SEGMENT_BITS
CHECKSUM = np.dtype("<u8")


@dataclass(frozen=True)
class Stored:
    """Where a column lies in its block, so that readers need not parse the file."""

    type: ColumnType
    dtype: str  # as stored
    elements: int
    values_at: int
    offsets_at: int  # 0 for scalars
    values_digest: Digest
    lengths_digest: Digest


@dataclass(frozen=True)
class Block:
    name: str
    size: int  # without the checksums
    rows: int
    columns: dict[str, Stored]
    broken: int = 0

    @property
    def segments(self) -> int:
        return -(-self.size // SEGMENT)

    @functools.cached_property
    def file_size(self) -> int:
        return self.size + self.segments * CHECKSUM.itemsize


def write_block(cache: Cache, columns: Mapping[str, Column]) -> Block:
    stream = to_ipc({name: column.to_arrow() for name, column in columns.items()})
    content = memoryview(stream)
    checksums = _checksums(content)
    batch = pa.ipc.open_stream(stream).read_next_batch()
    stored = {name: _locate(column, array, stream) for (name, column), array in zip(columns.items(), batch.columns)}
    broken = int(np.count_nonzero(columns[BROKEN].values)) if BROKEN in columns else 0
    block = Block(xxhash.xxh3_128_hexdigest(checksums), stream.size, batch.num_rows, stored, broken)
    # On a network file system, replacing a file would crash those who have it mapped.
    if not all_present(cache, [block]):
        cache.write(cache.path("blocks", block.name), content, checksums)
    return block


def _locate(column: Column, array: pa.Array, stream: pa.Buffer) -> Stored:
    buffers = array.buffers()
    return Stored(
        column.type,
        column.values.dtype.name,
        elements=len(column.values) // (column.type.features or 1),
        values_at=buffers[-1].address - stream.address if len(column.values) else 0,
        offsets_at=0 if column.lengths is None else buffers[1].address - stream.address,
        values_digest=Digest.of(column.values),
        lengths_digest=Digest(column.rows, 0) if column.lengths is None else Digest.of(column.lengths),
    )


def bytes_of(blocks: Iterable[Block]) -> int:
    """What they take in the cache, where equal ones are one file."""
    return sum({block.name: block.file_size for block in blocks}.values())


def remove_damaged(cache: Cache, blocks: Sequence[Block]) -> list[str]:
    """Reads these blocks whole, removes those that fail their checksums, and gives the names of all that are lost."""
    lost = []
    for block in blocks:
        try:
            content = memoryview(cache.path("blocks", block.name).read_bytes())
        except OSError:
            lost.append(block.name)
            continue
        if len(content) != block.file_size or _checksums(content[: block.size]) != content[block.size :]:
            cache.remove("blocks", block.name)
            lost.append(block.name)
    return lost


def _checksums(content: memoryview) -> bytes:
    segments = (content[start : start + SEGMENT] for start in range(0, len(content), SEGMENT))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, segments), CHECKSUM).tobytes()


def all_present(cache: Cache, blocks: Iterable[Block]) -> bool:
    """Whether every file is there at its size. A reader that finds deeper damage removes the file."""
    try:
        return all(cache.path("blocks", block.name).stat().st_size == block.file_size for block in blocks)
    except OSError:
        return False
