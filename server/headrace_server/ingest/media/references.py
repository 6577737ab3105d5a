"""What a block holds in place of a row's file.

The column itself has the `Reference`, which stays the same wherever the data is moved, so states and `holdout` go by
it. Two hidden columns have the `Place` of bytes that lie inside the row's own file, and the length of audio.
"""

import re
import struct
from typing import NamedTuple

import xxhash
from pydantic_core import from_json, to_json

HIDDEN = "\x00"
UNMEASURED = -1
# The hidden column of a `length` that names a field which is not served.
STATED_LENGTH = f"{HIDDEN}length"
CODECS = "", "snappy", "zstd", "gzip", "brotli", "lz4_raw"
COPIED = b"\xfe"  # in place of a codec: the bytes themselves follow
AUDIO_ENDINGS = "wav|flac|mp3|ogg|opus|sph|m4a|aiff?"
AUDIO_PATH = re.compile(rf".*\.({AUDIO_ENDINGS})", re.I)
_PLACE = struct.Struct("<B5q")


class BrokenFileError(Exception):
    """A fault of the file itself, which every feeder finds alike. A failure of the storage is none."""


def places_of(column: str) -> str:
    return f"{HIDDEN}place of {column}"


def samples_of(column: str) -> str:
    return f"{HIDDEN}samples of {column}"


def digest_of(content: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(content)


class Reference(NamedTuple):
    path: str | None = None  # as the row has it
    digest: str | None = None  # or else, of the bytes that the row holds
    offset: float | None = None  # with one, the row is a part of the file
    duration: float | None = None
    channels: list[int] | None = None  # None: all

    def encode(self) -> bytes:
        return to_json({key: value for key, value in zip(self._fields, self) if value is not None})

    @classmethod
    def decode(cls, stored: bytes) -> "Reference":
        return cls(**from_json(stored))


class Place(NamedTuple):
    """Some bytes of a file. If they are compressed, the wanted ones are a part of what they decode to."""

    start: int
    size: int
    codec: str = ""
    decoded_size: int = 0
    skip: int = 0
    length: int = 0

    def encode(self) -> bytes:
        return _PLACE.pack(CODECS.index(self.codec), self.start, self.size, *self[3:])

    @classmethod
    def decode(cls, stored: bytes) -> "Place":
        codec, start, size, *rest = _PLACE.unpack(stored)
        return cls(start, size, CODECS[codec], *rest)
