"""Measures and decodes audio, with libsndfile, dr_flac and libsoxr."""

import contextlib
import functools
import importlib.util
import math
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from headrace._wire.frames import PCM_SCALE
from headrace.errors import JobError
from headrace_server.core.arrays import Array
from headrace_server.ingest.files import SIZES
from headrace_server.ingest.media.flac import decoded_flac
from headrace_server.ingest.media.references import BrokenFileError, Reference

# A file may differ by this much from its `duration`, which tools round, and guess for MP3.
TOLERANCE_SECONDS = 0.1
MARGIN_SECONDS = 0.05  # more than the resampler's filter reaches
# Lossy codecs overshoot, which is clipped. Far more means that integers were stored as floats.
HIGHEST_PEAK = 8
_FITS_16_BITS = {"PCM_16", "PCM_S8", "PCM_U8", "ULAW", "ALAW"}
_UNKNOWN_FRAMES = 2**62
# What libsndfile notes of a WAV file that ends early. Writers to a pipe state a size of 2 GB or more.
_CUT_SHORT = re.compile(r"data : (\d+) \(should be (\d+)\)")


def check_libraries() -> None:
    if not all(map(importlib.util.find_spec, ("soundfile", "soxr", "miniaudio"))):
        raise JobError("`audio` needs soundfile, soxr and miniaudio where the data is read; install `headrace[audio]`")


def check_size(samples: float, remedy: str = "") -> None:
    if 4 * samples > SIZES.max_row_bytes:
        raise BrokenFileError(
            f"it decodes to {4 * samples / 2**20:,.0f} MiB, above the limit of {SIZES.max_row_bytes // 2**20:,} MiB; "
            f"{remedy}cut it into rows with `offset` and `duration`, or set `too_long: split`"
        )


def measure(stream: IO[bytes], reference: Reference, rate: int, is_cut: bool) -> int:
    """The row's samples at this rate, by the file's header. `is_cut`: a long row will be served in parts."""
    with _sound(stream) as sound:
        if (sizes := _CUT_SHORT.search(sound.extra_info)) and int(sizes[2]) + 4096 < int(sizes[1]) < 2**31 - 2**16:
            raise BrokenFileError("it ends before its header says; copy it again")
        frames = _part(sound, reference)[1]
        if not is_cut:
            check_size(frames * max(sound.channels, rate / sound.samplerate))
        return int(-(-frames * rate // sound.samplerate))


def decode(stream: IO[bytes], reference: Reference, rate: int, first: int, count: int, whole: int) -> Array:
    """Up to `count` of the row's samples, from `first` on. The plan gave the row `whole`.

    They are int16 if the file's own are, and nothing had to be done to them, and else float32.
    """
    flac = decoded_flac(stream, count / rate + TOLERANCE_SECONDS)
    with contextlib.nullcontext(flac) if flac else _sound(stream) as sound:
        own_rate, (start, frames) = sound.samplerate, _part(sound, reference)
        if abs(frames / own_rate - whole / rate) > TOLERANCE_SECONDS:
            raise BrokenFileError(
                f"it lasts {frames / own_rate:.2f} s, and {whole / rate:.2f} s when the job was opened; open it again"
            )
        # A part is resampled with its neighbours, from a moment at which both rates have a sample.
        margin, period = round(MARGIN_SECONDS * rate) * (own_rate != rate), rate // math.gcd(rate, own_rate)
        begin = max(0, first - margin) // period * period
        passed = min(frames, begin * own_rate // rate)
        frames = min(frames - passed, math.ceil((first - begin + count + margin) * own_rate / rate))
        check_size(frames * max(sound.channels, rate / own_rate))
        channels = reference.channels or range(sound.channels)
        if max(channels) >= sound.channels:
            raise BrokenFileError(f"it has no channel {max(channels)}, only {sound.channels} from 0; correct the row")
        is_exact = sound.subtype in _FITS_16_BITS and own_rate == rate and len(channels) == 1
        if start + passed or sound.format == "MP3":  # as `soundfile.read` does, and it changes an MP3's last bits
            sound.seek(start + passed)
        samples: Array = sound.read(frames, "int16" if is_exact else "float32", always_2d=True)
        if frames - len(samples) > TOLERANCE_SECONDS * own_rate:
            raise BrokenFileError(f"it ends {(frames - len(samples)) / own_rate:.2f} s early; copy it again")
    if is_exact:
        return np.ascontiguousarray(samples[:, channels[0]])
    # By columns, as a mean along so short an axis is many times slower.
    mono: Array = functools.reduce(np.add, (samples[:, each] for each in channels)) / np.float32(len(channels))
    if not (peak := np.abs(mono).max(initial=0)) <= HIGHEST_PEAK:
        raise BrokenFileError(f"its samples reach {peak:g}; write it again, scaled to lie between -1 and 1")
    mono = resampled(mono, own_rate, rate)[first - begin :][:count]
    return mono.clip(-1, 1, out=mono)


def resampled(samples: Array, rate: float, new_rate: float) -> Array:
    if rate == new_rate or not len(samples):
        return samples
    import soxr

    made: Array = soxr.resample(samples, rate, new_rate)
    return made


def as_floats(samples: Array) -> Array:
    return np.multiply(samples, PCM_SCALE, dtype=np.float32) if samples.dtype == np.int16 else samples


def as_16_bits_if_exact(samples: Array) -> Array:
    with np.errstate(invalid="ignore", over="ignore"):
        for part in samples[len(samples) // 2 :][:64], samples:  # a few mostly settle it
            scaled = part / np.float32(PCM_SCALE)
            if not np.array_equal(narrow := scaled.astype(np.int16), scaled):
                return samples
    return narrow


def _part(sound: Any, reference: Reference) -> tuple[int, int]:
    """The row's first frame in the file, and its frames."""
    rate, frames, duration = sound.samplerate, sound.frames, reference.duration
    if not 0 < frames < _UNKNOWN_FRAMES:
        raise BrokenFileError("it holds no samples, or its header does not say how many; write it again")
    start = round((reference.offset or 0) * rate)
    excess = (frames - start) / rate - (duration or 0)
    if duration and reference.offset is None and abs(excess) > TOLERANCE_SECONDS:
        hint = ", or name the row's start in `offset` to serve a part" * (excess > 0)
        raise BrokenFileError(f"it lasts {frames / rate:.2f} s, and its `duration` is {duration:g}; correct that{hint}")
    if start >= frames or excess < -TOLERANCE_SECONDS:
        end = (reference.offset or 0) + (duration or 0)
        raise BrokenFileError(f"it lasts {frames / rate:.2f} s, and the row reaches to {end:g}; correct the row")
    is_part = duration and reference.offset is not None
    return start, min(frames - start, round((duration or 0) * rate)) if is_part else frames - start


@contextlib.contextmanager
def _sound(stream: IO[bytes]) -> Iterator[Any]:
    import soundfile

    try:
        with _reader()(stream) as sound:
            yield sound
    except soundfile.LibsndfileError as error:
        stream.seek(0)
        if stream.read(23) == b"version https://git-lfs":
            raise BrokenFileError("it is a Git LFS pointer, not the audio; run `git lfs pull`") from None
        # The text of a failure to open is global, so another thread may have changed it.
        reason = "" if "opening" in error.prefix else f" ({error.error_string.strip().rstrip('.')})"
        raise BrokenFileError(
            f"it cannot be decoded{reason}; check that it is a whole WAV, FLAC, MP3, Ogg Opus or Vorbis file"
        ) from None


@functools.cache
def _reader() -> Any:
    import soundfile

    class Reader(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Or `read` would seek to where it ended, which decodes a block again."""
            return False

    return Reader
