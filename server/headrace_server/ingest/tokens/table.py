"""Blocks whose tokens stay in the user's files, as a table like any other."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.errors import DataError
from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.core.columns import BROKEN, Column, ColumnType
from headrace_server.core.digests import Digest, key_of
from headrace_server.ingest.tokens.ranges import read_ranges
from headrace_server.storage.blocks import FLAGS, Block, Origin, Stored, write_block
from headrace_server.storage.cache import Cache
from headrace_server.storage.tables import Table

# Where each row lies among the tokens that its block began with. Only a block that has lost rows needs it.
PLACE = "\x00place"
INTEGER = ColumnType("scalar", "int64")


class TokenTable(Table):
    def __init__(self, cache: Cache, blocks: Sequence[Block]) -> None:
        super().__init__(cache, blocks)
        origins = [block.origin for block in blocks if block.origin]
        numbers = {file: number for number, file in enumerate(dict.fromkeys(own.whole_file for own in origins))}
        self._files, self._file_numbers = list(numbers), np.array([numbers[own.whole_file] for own in origins])
        self._starts = np.array([own.start for own in origins])

    def _gather(self, column: str, dtype: np.dtype[np.generic], numbers: Ints, starts: Ints, sizes: Ints) -> Array:
        if column in (BROKEN, PLACE):
            return super()._gather(column, dtype, numbers, starts, sizes)
        if PLACE in self.blocks[0].columns:
            parts = self.parts(column, (self.first_elements(column)[numbers] + starts)[sizes > 0], sizes[sizes > 0])
            located = self.locate(parts.rows)
            numbers, starts, sizes = located.numbers, self.scalars(PLACE, located) + parts.offsets, parts.lengths
        files, starts = self._file_numbers[numbers], self._starts[numbers] + starts * dtype.itemsize
        ids = read_ranges(self._files, files, starts, sizes * dtype.itemsize).view(dtype)
        if (position := first_unknown(ids, self._files[0].id_limit)) is not None:
            at = int(offsets_of(sizes).searchsorted(position, "right")) - 1
            byte = int(starts[at] + (position - sizes[:at].sum()) * dtype.itemsize)
            raise unknown_id(self._files[files[at]], int(ids[position]), byte)
        return ids


def table_of(cache: Cache, blocks: Sequence[Block]) -> Table:
    return TokenTable(cache, blocks) if blocks[0].origin else Table(cache, blocks)


def first_unknown(ids: Array, limit: int) -> int | None:
    if not limit or not len(ids) or ((ids.dtype.kind == "u" or ids.min() >= 0) and int(ids.max()) < limit):
        return None
    return int(((ids < 0) | (ids.astype(np.int64) >= limit)).argmax())


def unknown_id(file: Origin, found: int, byte: int) -> DataError:
    return DataError(
        f"{file.name} holds the id {found} at byte {byte:,}, outside the vocabulary of {file.id_limit:,}; "
        "name the `tokenizer` that the file was made with, and check any `dtype`"
    )


def token_block(
    cache: Cache, origin: Origin, name: str, stored: Stored, lengths: Ints, extra: dict[str, Column] | None = None
) -> Block:
    """`stored` gives the column's types and the digest of its tokens. `extra` has a value for each row."""
    # A block is named by its content, so that includes which tokens it stands for.
    key, offsets = key_of(origin, name, stored), offsets_of(lengths)
    longer = {each: own._replace(values=np.pad(own.values, (0, 1))) for each, own in (extra or {}).items()}
    block = write_block(cache, {key: Column(INTEGER, offsets)} | longer)
    columns, tokens = dict(block.columns), int(offsets[-1])
    columns[name] = replace(
        stored,
        elements=tokens,
        offsets_at=columns.pop(key).values_at,
        values_digest=Digest(tokens, stored.values_digest.value),
        lengths_digest=Digest.of(lengths),
    )
    return replace(block, rows=len(lengths), columns=columns, origin=origin)


def without_tokens_of(cache: Cache, block: Block, absences: Array) -> Block:
    """The block with these rows empty, so that chunks pass over them."""
    assert block.origin
    table, ((name, stored),) = Table(cache, [block]), block.columns.items()
    places, lengths = table.extents(name, table.locate(np.arange(block.rows)))
    extra = {PLACE: Column(INTEGER, places), BROKEN: Column(FLAGS, absences)}
    return token_block(cache, block.origin, name, stored, np.where(absences == 0, lengths, 0), extra)
