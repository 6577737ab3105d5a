"""Decodes whole 16-bit FLAC files with dr_flac, which takes under two thirds of libsndfile's time.

That is the usual file of a speech corpus. Anything else, and any file with a fault, is left to libsndfile.
"""

import io
from typing import IO

import numpy as np

from headrace._wire.frames import PCM_SCALE
from headrace_server.core.arrays import Array
from headrace_server.ingest.files import SIZES

# The marker, and the type and size of the block that must follow it. The type's top bit says that it is the last.
_STARTS = b"fLaC\x00\x00\x00\x22", b"fLaC\x80\x00\x00\x22"
_FORMAT = slice(18, 26)  # 20 bits of rate, 3 of channels - 1, 5 of bits - 1, and 36 of frames


class DecodedFlac:
    """It answers as a `soundfile.SoundFile` does."""

    format, subtype = "FLAC", "PCM_16"

    def __init__(self, samples: Array, rate: int) -> None:
        self._samples, self.samplerate, (self.frames, self.channels) = samples, rate, samples.shape

    def seek(self, frame: int) -> None:
        self._samples = self._samples[frame:]

    def read(self, frames: int, dtype: str, always_2d: bool) -> Array:
        samples = self._samples[:frames]
        return samples if dtype == "int16" else np.multiply(samples, PCM_SCALE, dtype=np.float32)


def decoded_flac(stream: IO[bytes], most_seconds: float) -> DecodedFlac | None:
    """None for a longer file, in which it is faster to seek."""
    if not isinstance(stream, io.BytesIO) or not (content := stream.getvalue()).startswith(_STARTS):
        return None
    bits = int.from_bytes(content[_FORMAT], "big")
    rate, channels, depth, frames = bits >> 44, (bits >> 41 & 7) + 1, (bits >> 36 & 31) + 1, bits & 2**36 - 1
    if depth != 16 or not 0 < frames <= min(most_seconds * rate, SIZES.max_row_bytes / 4 / channels):
        return None
    # The library's own functions grow a buffer as they go, and then copy it.
    from miniaudio import ffi, lib

    if not (decoder := lib.ma_dr_flac_open_memory(content, len(content), ffi.NULL)):
        return None
    try:
        samples = np.empty((frames + 1, channels), np.int16)
        count = lib.ma_dr_flac_read_pcm_frames_s16(decoder, frames + 1, ffi.from_buffer("short[]", samples))
    finally:
        lib.ma_dr_flac_close(decoder)
    # It passes over a block whose checksum is wrong.
    return DecodedFlac(samples[:frames], rate) if count == frames else None
