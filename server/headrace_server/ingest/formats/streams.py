"""Reads text files as chunks of whole records, in UTF-8, and cuts them into pieces."""

import bz2
import codecs
import contextlib
import io
import lzma
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from headrace.errors import DataError, LimitError
from headrace_server.ingest.files import SIZES, File
from headrace_server.ingest.formats.base import Dialect, Piece, Pieces, check_is_data, in_groups
from headrace_server.ingest.recipe import Reading
from headrace_server.ingest.stores import READ_AHEAD_BYTES, is_url

_CODECS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": lambda raw: pa.CompressedInputStream(raw, "gzip"),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda raw: pa.CompressedInputStream(raw, "zstd"),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2File,
    rb"\xfd7zXZ\x00": lzma.LZMAFile,
}
# What reading a damaged file may raise.
READ_ERRORS = (pa.ArrowException, OSError, EOFError, lzma.LZMAError)
NOT_UTF8 = "is not UTF-8 text; save the file as UTF-8, or name its encoding, as in `encoding: cp1252`"
SAVE_AS_CSV = "save the sheet as CSV UTF-8"

# Given bytes that start with a record, says where the last whole record ends.
Cutter = Callable[[bytes], int]


class Chunk(NamedTuple):
    data: bytes
    before: int  # lines


def after_last_line(data: bytes) -> int:
    return data.rfind(b"\n") + 1


def _codec_of(raw: pa.NativeFile) -> Callable[[Any], Any] | None:
    head = raw.read(10)
    raw.seek(0)
    return next((codec for mark, codec in _CODECS.items() if re.match(mark, head)), None)


def is_compressed(file: File) -> bool:
    with file.open() as raw:
        return _codec_of(raw) is not None


@contextlib.contextmanager
def decompressed(file: File) -> Iterator[Any]:
    """By the content and not the name, as browsers unpack a .gz and leave its ending."""
    with file.open() as raw:
        codec = _codec_of(raw)
        stream = pa.BufferedInputStream(raw, READ_AHEAD_BYTES) if is_url(file.location) else raw
        yield codec(stream) if codec else stream


class TextFile:
    def __init__(self, file: File, reading: Reading) -> None:
        self.file, self.encoding = file, reading.encoding
        self._piece_bytes, self._block_bytes = reading.piece_bytes, reading.small_pieces // 4

    def blocks(self, piece: Piece | None = None, copy: bytes | None = None) -> Iterator[bytes]:
        """A piece's bytes, cut anywhere."""
        if copy is not None:
            yield from _blocks(io.BytesIO(copy))
        elif piece and piece.stop is not None:
            with self.file.open() as raw:
                size = READ_AHEAD_BYTES if is_url(self.file.location) else SIZES.batch_bytes
                for start in range(piece.start, piece.stop, size):
                    yield from _blocks(io.BytesIO(raw.read_at(min(size, piece.stop - start), start)))
        else:
            blocks = self._decoded()
            first = next(blocks, b"").removeprefix(codecs.BOM_UTF8)
            old_mac = _has_only_returns(first)
            for block in (first,), blocks:
                yield from (each.replace(b"\r", b"\n") if old_mac else each for each in block)

    def chunks(
        self, piece: Piece | None = None, copy: bytes | None = None, cut: Cutter = after_last_line
    ) -> Iterator[Chunk]:
        before = piece.before if piece else 0
        held: list[bytes] = []
        size = tried = 0
        for block in _cut(self.blocks(piece, copy), 0 if piece else self._block_bytes):
            held.append(block)
            # A long record is looked at again only when it has doubled, or the time would be quadratic.
            if (size := size + len(block)) < min(2 * tried, SIZES.max_line_bytes):
                continue
            end = cut(data := b"".join(held))
            if not end and size > SIZES.max_line_bytes:
                raise self.too_long(before + 1)
            if end:
                yield Chunk(data[:end], before)
                before += data.count(b"\n", 0, end)
            held, size, tried = [data[end:]], size - end, 0 if end else size
        if size:
            yield Chunk(b"".join(held), before)

    def split(self, cut: Cutter = after_last_line, dialect: Dialect | None = None) -> Pieces:
        """Ranges of the file where its bytes are the text, and otherwise copies."""
        start = self._text_start()
        for chunks in in_groups(self.chunks(cut=cut), lambda chunk: len(chunk.data), self._piece_bytes):
            if start is None:
                yield Piece(0, None, chunks[0].before, True, dialect), b"".join(chunk.data for chunk in chunks)
            else:
                stop = start + sum(len(chunk.data) for chunk in chunks)
                yield Piece(start, stop, chunks[0].before, False, dialect), None
                start = stop

    def head(self) -> bytes:
        return next(self.blocks(), b"")

    def too_long(self, line: int) -> LimitError:
        return LimitError(
            f"{self.file.name}, line {line}: the row is longer than the limit of {SIZES.max_line_bytes // 2**20} MiB; "
            "check the file's format and its quotes, or split the row"
        )

    def _text_start(self) -> int | None:
        if self.encoding != "utf-8" or is_compressed(self.file):
            return None
        first = next(self._decoded(), b"")
        return None if _has_only_returns(first) else len(first) - len(first.removeprefix(codecs.BOM_UTF8))

    def _decoded(self) -> Iterator[bytes]:
        name = self.file.name
        with decompressed(self.file) as stream:
            if self.encoding != "utf-8":
                try:
                    yield from (text.encode() for text in codecs.iterdecode(_blocks(stream), self.encoding))
                except UnicodeError as error:
                    raise DataError(f"{name} is not {self.encoding} text ({error}); correct `encoding`") from None
                return
            first = stream.read(SIZES.batch_bytes)
            if first.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise DataError(f"{name} is a workbook or an archive; {SAVE_AS_CSV}, or unpack it")
            if first.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or first.count(0, 0, 64) > 8:
                tabbed = b"\t" in first[:4096] and name.lower().endswith(".txt")  # Excel's "Unicode Text"
                other = "and `format: tsv` if it is a table" if tabbed else "or the right `format`"
                raise DataError(f"{name} is UTF-16 or binary; set `encoding: utf-16`, {other}")
            check_is_data(name, first)
            yield first
            yield from _blocks(stream)


def _blocks(stream: Any) -> Iterator[bytes]:
    return iter(lambda: stream.read(SIZES.batch_bytes), b"")


def _cut(blocks: Iterator[bytes], size: int) -> Iterator[bytes]:
    return (block[at : at + size] for block in blocks for at in range(0, len(block), size)) if size else blocks


def _has_only_returns(first: bytes) -> bool:
    """Elsewhere a lone carriage return is text, and splitting at it would shift aligned lines."""
    body = first.rstrip(b"\r\n")  # an editor may have added the last line end
    return b"\n" not in body and b"\r" in body


def lines_of(chunk: Chunk) -> list[bytes]:
    """Without their ends. Files that were joined may have a byte-order mark at the start of any line."""
    data = chunk.data.replace(b"\r\n", b"\n") if b"\r" in chunk.data else chunk.data
    if codecs.BOM_UTF8[:1] in data:
        data = data.removeprefix(codecs.BOM_UTF8).replace(b"\n" + codecs.BOM_UTF8, b"\n")
    return data.removesuffix(b"\n").split(b"\n")
