"""Finds where in a Parquet file the bytes of embedded files lie, so that each can be read without its row group.

Arrow decodes the rows as usual. This only walks the pages, and notes each plain value's place under its digest.
A value that it does not find is copied into the cache instead.
"""

import bisect
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from headrace_server.ingest.media.references import Place, digest_of

CODECS = {"UNCOMPRESSED": "", "SNAPPY": "snappy", "ZSTD": "zstd", "GZIP": "gzip", "BROTLI": "brotli", "LZ4": "lz4_raw"}
WHY_COPIED = "their Parquet pages cannot be read in part; write the files with Snappy, or with no compression"
# A compressed page is decoded whole for one value if it is no larger than this, or than twice the value.
SMALL_PAGE = 2**20
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, RLE = 0, 3
HEADER_BYTES = 2**14
# Snappy compresses this many bytes at a time, and no copy reaches from one such fragment into another.
FRAGMENT = 2**16

Struct = dict[int, Any]  # by the field numbers of parquet.thrift


class _Page(NamedTuple):
    start: int  # of what is compressed
    stored: bytes
    codec: str
    decoded_size: int
    levels: int  # so many runs of levels come before the values, each behind its length


def places_in(stream: pa.NativeFile, chunk: Any, leaf: Any) -> dict[str, Place]:
    """`chunk` is the metadata of a column in a row group, and `leaf` its schema."""
    found: dict[str, Place] = {}
    if chunk.compression in CODECS:
        levels = (leaf.max_repetition_level > 0) + (leaf.max_definition_level > 0)
        try:
            for page in _pages(stream, chunk, levels):
                found.update(_places(page))
        except (LookupError, ValueError, TypeError, RecursionError):  # Arrow tells what is wrong with the file
            pass
    return found


def _pages(stream: pa.NativeFile, chunk: Any, levels: int) -> Iterator[_Page]:
    """Those whose values are plain."""
    at = (chunk.has_dictionary_page and chunk.dictionary_page_offset) or chunk.data_page_offset
    stop, codec = at + chunk.total_compressed_size, CODECS[chunk.compression]
    while at < stop:
        header, size = _header(stream, at, stop)
        kind, start, decoded_size, stored_size = header[1], at + size, header[2], header[3]
        if stored_size < 0:
            return
        at = start + stored_size
        if kind == DICTIONARY_PAGE:
            yield _Page(start, stream.read_at(stored_size, start), codec, decoded_size, 0)
        elif kind == DATA_PAGE and header[5][2] == PLAIN and (header[5][3] == RLE or not levels):
            yield _Page(start, stream.read_at(stored_size, start), codec, decoded_size, levels)
        elif kind == DATA_PAGE_V2 and header[8][4] == PLAIN:
            skip, own = header[8][5] + header[8][6], codec if header[8].get(7, True) else ""
            yield _Page(start + skip, stream.read_at(stored_size - skip, start + skip), own, decoded_size - skip, 0)


def _header(stream: pa.NativeFile, at: int, stop: int) -> tuple[Struct, int]:
    """Its statistics may hold whole values."""
    size = HEADER_BYTES
    while size < stop - at:
        with contextlib.suppress(IndexError):
            return _struct(stream.read_at(size, at), 0)
        size *= 8
    return _struct(stream.read_at(stop - at, at), 0)


def _places(page: _Page) -> Iterator[tuple[str, Place]]:
    if not page.decoded_size:  # it has only nulls, and then no codec's header either
        return
    decoded = pa.decompress(page.stored, page.decoded_size, page.codec, asbytes=True) if page.codec else page.stored
    cuts = _fragments(page.stored) if page.codec == "snappy" else []
    firsts, view, at, number = [first for first, _ in cuts], memoryview(decoded), 0, 0
    while at + 4 <= len(view):
        size = int.from_bytes(view[at : at + 4], "little")
        start, at, number = at + 4, at + 4 + size, number + 1
        if number <= page.levels or at > len(view) or not size:
            continue
        if not page.codec:
            place = Place(page.start + start, size)
        elif cuts:
            (first, begin), (stop, end) = cuts[bisect.bisect(firsts, start) - 1], cuts[bisect.bisect_left(firsts, at)]
            place = Place(page.start + begin, end - begin, page.codec, stop - first, start - first, size)
        else:
            place = Place(page.start, len(page.stored), page.codec, len(view), start, size)
        if place.decoded_size <= max(SMALL_PAGE, 2 * size):
            yield digest_of(view[start:at]), place


def _fragments(stored: bytes) -> list[tuple[int, int]]:
    """Where a Snappy stream can be cut, as the bytes decoded and the bytes stored before there. Both ends count."""
    at, decoded, cut = _varint(stored, 0)[1], 0, 0
    cuts, stop = [(0, at)], len(stored)
    while at < stop:
        tag = stored[at]
        kind, size = tag & 3, (tag >> 2) + 1
        if not kind:
            if size > 60:
                at, size = at + size - 60, int.from_bytes(stored[at + 1 : at + size - 59], "little") + 1
            at += size + 1
        else:
            if kind == 1:
                at, size, distance = at + 2, (tag >> 2 & 7) + 4, (tag >> 5) << 8 | stored[at + 1]
            elif kind == 2:
                at, distance = at + 3, stored[at + 1] | stored[at + 2] << 8
            else:
                at, distance = at + 5, int.from_bytes(stored[at + 1 : at + 5], "little")
            while decoded - distance < cut:  # not every compressor keeps to fragments
                cuts.pop()
                cut = cuts[-1][0]
        decoded += size
        if not decoded % FRAGMENT or at == stop:
            cuts.append((cut := decoded, at))
    return cuts


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value, shift, at = value | (data[at] & 0x7F) << shift, shift + 7, at + 1
    return value | data[at] << shift, at + 1


def _struct(data: bytes, at: int) -> tuple[Struct, int]:
    """In Thrift's compact protocol. A page's header holds only flags, integers, strings and structs."""
    fields: Struct = {}
    number = 0
    while mark := data[at]:
        kind, number, at = mark & 15, number + (mark >> 4), at + 1
        if mark < 16 or kind not in (1, 2, 4, 5, 6, 8, 12):
            raise ValueError(mark)
        if kind == 12:
            fields[number], at = _struct(data, at)
        elif kind <= 2:
            fields[number] = kind == 1
        else:
            value, at = _varint(data, at)
            fields[number], at = value >> 1 ^ -(value & 1), at + value * (kind == 8)
    return fields, at + 1
