"""Finds the rows of token files, in an index or by their `eos`, and stores their offsets as blocks."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from headrace.errors import DataError
from headrace.job.roles import IDS
from headrace_server.core.arrays import Array, Ints, offsets_of
from headrace_server.core.columns import ColumnType
from headrace_server.core.digests import Digest, key_of
from headrace_server.core.tasks import TaskRunner
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.pieces import PreparedPiece
from headrace_server.ingest.recipe import Recipe, TokenRecipe
from headrace_server.ingest.records import Listing
from headrace_server.ingest.stores import is_url
from headrace_server.ingest.tokenizing.encoder import tokenizer_of
from headrace_server.ingest.tokens.headers import LENGTH, POINTER, Layout, layout_of, read_at
from headrace_server.ingest.tokens.ranges import read_ranges
from headrace_server.ingest.tokens.table import first_unknown, token_block, unknown_id
from headrace_server.planning.cutting import cut_by_total
from headrace_server.storage.blocks import BLOCK_ROWS, Origin, Stored, all_present
from headrace_server.storage.cache import Cache

# The tokens that stand for a file in a state: all of a small one, and else so many evenly spaced runs. A stored format.
SAMPLED_WHOLE, SAMPLE_RUNS, SAMPLE_TOKENS = 2**19, 8, 2**12
BLOCK_TOKENS = 2**28
# Up to this much is read faster than workers start.
FEW_FILES, FEW_ROWS = 256, 2**23
# No vocabulary is this large, but two 16-bit ids that are read as one nearly always are.
IMPLAUSIBLE_ID = 2**24


@dataclass(frozen=True)
class _File:
    """All that decides a file's blocks."""

    file: File
    recipe: TokenRecipe
    column: str
    served: ColumnType
    id_limit: int

    def origin(self, start: int = 0, is_grouped: bool = False) -> Origin:
        file = self.file
        return Origin(file.name, file.location, file.size, file.version, self.id_limit, start, is_grouped)


@dataclass(frozen=True)
class _Piece:
    cache: Cache
    own: _File
    layout: Layout
    digest: int  # of the file's sample
    first: int  # a sequence of the index, or a token of a flat file
    stop: int


def served_types(recipe: Recipe) -> dict[str, ColumnType]:
    stated = {name: own.dtype for name, own in (recipe.columns or {}).items()} or {IDS: None}
    return {name: ColumnType("list", dtype or "int64") for name, dtype in stated.items()}


def scan_files(cache: Cache, name: str, listing: Listing, runner: TaskRunner) -> dict[File, list[PreparedPiece]]:
    """Reads only the files that the cache has not seen as they are now."""
    recipe, ((column, served),) = listing.recipe, served_types(listing.recipe).items()
    assert recipe.tokens
    limits = [int(np.iinfo(served.dtype).max) + 1] * (served.dtype != "int64")
    if recipe.vocabulary:
        limits.append(max(tokenizer_of(cache, recipe.vocabulary.digest).get_vocab().values()) + 1)
    files = [
        _File(file, recipe.tokens, column, served, min(limits, default=0)) for file in dict.fromkeys(listing.files)
    ]
    known = {own: cache.load("pieces", key_of(own, recipe.version), PreparedPiece) for own in files}
    done = {own: found for own, found in known.items() if found and all_present(cache, found.blocks)}
    missing = [own for own in files if own not in done]
    is_few = len(missing) <= FEW_FILES and not any(is_url(own.file.location) for own in missing)
    heads = runner.map(f"reading the headers of {name}", _head, missing, light=is_few)
    is_light = is_few and recipe.tokens.eos is None and sum(layout.sequences for layout, _, _ in heads) <= FEW_ROWS
    pieces = [
        _Piece(cache, own, layout, digest, first, stop)
        for own, (layout, digest, _) in zip(missing, heads)
        for first, stop in _ranges(own, layout)
    ]
    scanned: dict[_File, list[PreparedPiece]] = {own: [] for own in missing}
    for piece, found in zip(pieces, runner.map(f"scanning {name}", _scan, pieces, light=is_light)):
        scanned[piece.own].append(found)
    for own, (layout, _, remarks) in zip(missing, heads):
        blocks = [block for piece in scanned[own] for block in piece.blocks]
        rows = sum(block.rows for block in blocks)
        if own.recipe.eos is not None and rows == 1 and layout.tokens > SAMPLE_TOKENS:
            remarks.append(f"`eos: {own.recipe.eos}` ends no row within its file, which is so one row; check that id")
        done[own] = PreparedPiece(blocks, remarks=dict.fromkeys(remarks, rows))
        cache.save("pieces", key_of(own, recipe.version), done[own])
    # One warning of each kind, however many files there are.
    firsts = {remark: own.file.name for own in reversed(files) for remark in done[own].remarks}
    named = {
        own: {f"{remark}. The first such file is {firsts[remark]}": rows for remark, rows in done[own].remarks.items()}
        for own in files
    }
    return {own.file: [replace(done[own], remarks=named[own])] for own in files}


def _head(own: _File) -> tuple[Layout, int, list[str]]:
    """The layout, the digest of the sample, and what is odd about that."""
    layout = layout_of(own.file, own.recipe)
    dtype, starts, size = _stored_dtype(layout), np.zeros(1, np.int64), layout.tokens
    if layout.tokens > SAMPLED_WHOLE:
        size = SAMPLE_TOKENS
        starts = np.arange(SAMPLE_RUNS) * (layout.tokens - size) // (SAMPLE_RUNS - 1)
    ids = _tokens(own, layout, starts, size)
    if (at := first_unknown(ids, own.id_limit)) is not None:
        byte = layout.start + int(starts[at // size] + at % size) * dtype.itemsize
        raise unknown_id(own.origin(), int(ids[at]), byte)
    is_raw = not own.file.beside and not layout.start
    return layout, Digest.of(ids).value, list(itertools.islice(_doubts(ids, is_raw), 1))


def _doubts(ids: Array, is_raw: bool) -> Iterator[str]:
    """About a file's sample, the likeliest first. `is_raw`: only the job says what its type is."""
    if len(ids) < 64:
        return
    if is_raw and ids.itemsize == 1 and 4 * np.median(ids[1::2]) < np.median(ids[::2]):
        yield "every second id is small, as if they were wider than a byte; check `dtype` in `flat`"
    if is_raw and ids.itemsize < 8 and ids[1::2].max() < 4 < np.median(ids[::2]):
        yield f"every second id is about 0, as if they were wider than {ids.dtype}; check `dtype` in `flat`"
    if is_raw and ids.itemsize > 2 and np.median(np.abs(ids)) > IMPLAUSIBLE_ID:
        yield f"most ids are beyond any vocabulary, as if they were narrower than {ids.dtype}; check `dtype` in `flat`"
    if ids.min() < 0:
        yield "some ids are negative, as in a file of labels or with another `dtype`; check that and `path`"
    if len(ids) >= SAMPLE_TOKENS and not ids[-SAMPLE_TOKENS:].any():
        yield "the tokens end in thousands of zeros, as in a file that was never filled; check that it is finished"
    if not np.bitwise_and(np.ascontiguousarray(ids).view(np.uint8), 0xFE).any():
        yield "every byte is 0 or 1, as in a mask; name only the tokens in `path`"


def _ranges(own: _File, layout: Layout) -> Iterator[tuple[int, int]]:
    if own.file.beside:
        count, size = layout.sequences, SIZES.piece_bytes // (LENGTH.itemsize + POINTER.itemsize)
    else:
        count, size = layout.tokens, layout.tokens if own.recipe.eos is None else 8 * SIZES.piece_bytes
    return itertools.pairwise([*range(0, count, max(1, size)), count])


def _scan(piece: _Piece) -> PreparedPiece:
    own, layout, dtype = piece.own, piece.layout, _stored_dtype(piece.layout)
    bounds = _bounds_in_index(piece) if own.file.beside else _bounds_by_eos(piece)
    own.file.check_unchanged()
    blocks, cuts = [], offsets_of(cut_by_total(bounds, BLOCK_TOKENS, BLOCK_ROWS)).tolist()
    for first, stop in itertools.pairwise(cuts):
        origin = own.origin(layout.start + int(bounds[first]) * dtype.itemsize, 0 < layout.documents < layout.sequences)
        # Only the first block has the sample's digest, so that it does not matter where blocks end.
        digest = Digest(0, 0 if piece.first or first else piece.digest)
        stored = Stored(own.served, dtype.name, 0, 0, 0, digest, digest)
        blocks.append(token_block(piece.cache, origin, own.column, stored, np.diff(bounds[first : stop + 1])))
    return PreparedPiece(blocks)


def _bounds_in_index(piece: _Piece) -> Ints:
    """The token at which each of the piece's sequences starts, and that at which the last one ends."""
    layout, index, count = piece.layout, piece.own.file.beside[0], piece.stop - piece.first
    pointers_at, width = layout.lengths_at + layout.sequences * LENGTH.itemsize, np.dtype(layout.dtype).itemsize
    lengths = _array(index, layout.lengths_at, LENGTH, piece.first, count)
    pointers = _array(index, pointers_at, POINTER, piece.first, count + (piece.stop < layout.sequences))
    bounds = offsets_of(lengths) + (pointers[0] // width if piece.first else 0)
    wrong = (bounds[: len(pointers)] * width != pointers)[:count] | (lengths < 0) | (bounds[1:] > layout.tokens)
    wrong[-1] |= len(pointers) > count and bounds[-1] * width != pointers[-1]
    if wrong.any():
        raise DataError(
            f"{index.name} is damaged: the offset and the length of sequence {piece.first + int(wrong.argmax()):,} do "
            "not fit those around it; copy or write the pair again"
        )
    return bounds


def _bounds_by_eos(piece: _Piece) -> Ints:
    """The same for the rows that start in the piece, of which the last may end far beyond it."""
    own, layout = piece.own, piece.layout
    found, size = [np.zeros(int(not piece.first), np.int64)], 4 * SIZES.batch_bytes
    start = max(0, piece.first - 1)
    while own.recipe.eos is not None and start < layout.tokens:
        if start >= piece.stop - 1 and (not any(map(len, found)) or found[-1].max(initial=0) >= piece.stop):
            break
        size = min(size, piece.stop - 1 - start) if start < piece.stop - 1 else max(2 * size, SAMPLE_TOKENS)
        ids = _tokens(own, layout, np.array([start]), min(size, 4 * SIZES.batch_bytes, layout.tokens - start))
        found.append(np.flatnonzero(ids == own.recipe.eos) + start + 1)
        start, size = start + len(ids), len(ids)
    bounds = np.concatenate([*found, [layout.tokens]])
    return bounds[: bounds.searchsorted(piece.stop) + 1]


def _stored_dtype(layout: Layout) -> np.dtype[np.generic]:
    """No id needs the top bit of 64, and NumPy would join unsigned ones with signed ones as floats."""
    return np.dtype("int64" if layout.dtype == "uint64" else layout.dtype)


def _tokens(own: _File, layout: Layout, starts: Ints, size: int) -> Array:
    dtype = _stored_dtype(layout)
    at, sizes = layout.start + starts * dtype.itemsize, np.full_like(starts, size * dtype.itemsize)
    return read_ranges([own.origin()], np.zeros_like(starts), at, sizes).view(dtype)


def _array(file: File, at: int, dtype: np.dtype[np.generic], first: int, count: int) -> Array:
    return np.frombuffer(read_at(file, at + first * dtype.itemsize, count * dtype.itemsize), dtype)
