"""Writes blocks: an uncompressed Arrow IPC stream, then a checksum for each segment of it.

Segments let a feeder check just the bytes it reads. A block is named by its content, so equal data is stored once.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import xxhash

from headrace_server.core.arrays import Array
from headrace_server.core.columns import BROKEN, Column, ColumnType, to_ipc
from headrace_server.core.digests import Digest
from headrace_server.storage.cache import Cache

SEGMENT_BITS = 16
SEGMENT = 1 << SEGMENT_BITS
CHECKSUM = np.dtype("<u8")
SHORT_ROW_BYTES = 4096  # rows below this size share pages
BLOCK_ROWS = 2**17
BLOCK_BYTES = 32 * 2**20
DAMAGED = "was damaged and is removed"  # in a message, this tells damage from a file that was not found
FLAGS = ColumnType("scalar", "bool")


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
class Origin:
    """The user's token file, for a block that holds only the offsets of its rows. Nothing in `storage` opens it."""

    name: str
    location: str
    size: int
    version: str
    id_limit: int  # ids lie below it; 0 if that is not known
    start: int = 0  # the byte of the block's first token
    is_grouped: bool = False  # its index makes documents of several rows

    @property
    def whole_file(self) -> "Origin":
        return replace(self, start=0, is_grouped=False)


@dataclass(frozen=True)
class Block:
    name: str
    size: int  # without the checksums
    rows: int
    columns: dict[str, Stored]
    broken: int = 0  # rows that hold nothing, for any of the reasons in ABSENCES
    origin: Origin | None = None

    @property
    def segments(self) -> int:
        return -(-self.size // SEGMENT)

    @functools.cached_property
    def file_size(self) -> int:
        return self.size + self.segments * CHECKSUM.itemsize


def write_block(cache: Cache, columns: Mapping[str, Column], only_describe: bool = False) -> Block:
    stream = to_ipc({name: column.to_arrow() for name, column in columns.items()})
    content = memoryview(stream)
    checksums = _checksums(content)
    batch = pa.ipc.open_stream(stream).read_next_batch()
    stored = {name: _locate(column, array, stream) for (name, column), array in zip(columns.items(), batch.columns)}
    broken = int(np.count_nonzero(columns[BROKEN].values)) if BROKEN in columns else 0
    block = Block(xxhash.xxh3_128_hexdigest(checksums), stream.size, batch.num_rows, stored, broken)
    # On a network file system, replacing a file would crash those who have it mapped.
    if not only_describe and not all_present(cache, [block]):
        cache.backend.write_block(block.name, content, checksums)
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
        if (stored := cache.backend.read_block(block.name, block.file_size)) is None:
            lost.append(block.name)
            continue
        content = memoryview(stored)
        if len(content) != block.file_size or _checksums(content[: block.size]) != content[block.size :]:
            cache.remove("blocks", block.name)
            lost.append(block.name)
    return lost


def _checksums(content: memoryview) -> bytes:
    segments = (content[start : start + SEGMENT] for start in range(0, len(content), SEGMENT))
    return np.fromiter(map(xxhash.xxh3_64_intdigest, segments), CHECKSUM).tobytes()


def all_present(cache: Cache, blocks: Iterable[Block]) -> bool:
    """Whether every file is there at its size. A reader that finds deeper damage removes the file."""
    return cache.backend.has_blocks({block.name: block.file_size for block in blocks})


class BlockWriter:
    """Batches whose types differ go into different blocks. Settling that is for whoever sees the whole source."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._blocks: list[Block] = []
        self._held: list[tuple[dict[str, Column], Array]] = []
        self._types: dict[str, ColumnType] = {}
        self._rows = self._bytes = 0

    def add(self, columns: dict[str, Column], broken: Array) -> None:
        """The columns hold the rows for which `broken` is 0. If there is none, there are no columns."""
        types = {name: column.type for name, column in columns.items()}
        size = sum(column.values.nbytes for column in columns.values())
        differs = types and self._types and types != self._types
        if differs or self._rows + len(broken) > BLOCK_ROWS or self._bytes + size > BLOCK_BYTES:
            self._flush()
        self._held.append((columns, broken))
        self._types, self._rows, self._bytes = types or self._types, self._rows + len(broken), self._bytes + size

    def finish(self) -> list[Block]:
        self._flush()
        return self._blocks

    def _flush(self) -> None:
        if self._held:
            broken = np.concatenate([broken for _, broken in self._held])
            batches = [columns for columns, _ in self._held if columns]
            joined = {name: _joined([batch[name] for batch in batches]) for name in self._types}
            self._held, self._types, self._rows, self._bytes = [], {}, 0, 0
            del batches
            self._blocks.append(write_block(self._cache, _with_broken(joined, broken)))


def empty_block(cache: Cache, types: Mapping[str, ColumnType], absences: Array) -> Block:
    """A block of absent rows alone, with the columns that they could not show."""
    none = np.empty(0, np.uint8)
    columns = {
        name: Column(own, np.empty(0, own.dtype), None if own.kind == "scalar" else none) for name, own in types.items()
    }
    return write_block(cache, _with_broken(columns, absences))


def _joined(parts: list[Column]) -> Column:
    lengths = [part.lengths for part in parts if part.lengths is not None]
    values = np.concatenate([part.values for part in parts])
    return Column(parts[0].type, values, np.concatenate(lengths) if lengths else None)


def _with_broken(columns: dict[str, Column], broken: Array) -> dict[str, Column]:
    if not broken.any():
        return columns

    def spread(own: Array) -> Array:
        whole = np.zeros(len(broken), own.dtype)
        whole[broken == 0] = own
        return whole

    spread_out = {
        name: own._replace(values=spread(own.values))
        if own.lengths is None
        else own._replace(lengths=spread(own.lengths))
        for name, own in columns.items()
    }
    return spread_out | {BROKEN: Column(FLAGS, broken.astype(bool) if broken.max() == 1 else broken)}
