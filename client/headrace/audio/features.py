"""Log-mel features, and the normalization of each utterance."""

import contextlib
from typing import Any

import numpy as np
import torch

from headrace._wire.frames import Array
from headrace.audio.columns import FEATURES, SAMPLES, Signal, mask_of, signal_of, to_device
from headrace.audio.filters import kaldi_filters, povey_window, slaney_filters
from headrace.batch import Batch, Extent
from headrace.errors import UsageError
from headrace.job.roles import ATTENTION_MASK

WHISPER_RATE, WHISPER_WINDOW, WHISPER_HOP, WHISPER_SAMPLES = 16_000, 400, 160, 480_000
WHISPER_FLOOR = -10  # the logarithm that silence gets
KALDI_WINDOW_MS, KALDI_HOP_MS, PRE_EMPHASIS = 25, 10, 0.97


def whisper_features(batch: Batch, mels: int = 80, *, column: str | None = None) -> Batch:
    """Replaces the audio by `input_features` of shape [rows, mels, 3000], as `WhisperFeatureExtractor` makes them.

    `mels` is the model's `config.num_mel_bins`.
    """
    audio = signal_of(batch, column, (SAMPLES,), (2,))
    if (rate := _rate(batch, audio, None)) != WHISPER_RATE:
        raise UsageError(f"Whisper takes audio at 16,000 Hz, and {audio.name!r} has {rate:,}; give it `rate: 16000`")
    if (longest := int(audio.lengths.max())) > WHISPER_SAMPLES:
        raise UsageError(
            f"a row has {longest / rate:.2f} seconds, and Whisper takes 30, so its transcript would run past its "
            f"audio; give {audio.name!r} `max_length: {WHISPER_SAMPLES}`, and the source `too_long: skip`"
        )
    # Beyond this, every frame is silence and need not be transformed.
    width, frames = min(longest + WHISPER_WINDOW, WHISPER_SAMPLES), WHISPER_SAMPLES // WHISPER_HOP
    samples, device = audio.values.where(audio.real, 0)[:, :longest], audio.values.device
    with _in_float32(device):
        window = torch.hann_window(WHISPER_WINDOW, dtype=torch.float32, device=device)
        samples = torch.nn.functional.pad(samples, (0, width - longest))
        spectrum = torch.stft(samples, WHISPER_WINDOW, WHISPER_HOP, window=window, return_complex=True)[..., :-1]
        energies = slaney_filters(mels, WHISPER_WINDOW, rate, device) @ _power(spectrum)
        logs = energies.clamp(min=10.0**WHISPER_FLOOR).log10()
        logs = torch.nn.functional.pad(logs, (0, frames - logs.shape[2]), value=WHISPER_FLOOR)
        features = (torch.maximum(logs, logs.amax((1, 2), keepdim=True) - 8) + 4) / 4
    return _with_features(batch, audio, features, -(-audio.lengths // WHISPER_HOP), axis=2)


def fbank(
    batch: Batch,
    mels: int = 80,
    *,
    column: str | None = None,
    rate: int | None = None,
    low: float = 20,
    high: float = -400,
    snip_edges: bool = False,
    scale: float = 1,
    pad: float = 0,
) -> Batch:
    """Replaces the audio by Kaldi's filter banks, as `input_features` of shape [rows, frames, mels].

    The defaults are Lhotse's. Kaldi's own are `high=0, snip_edges=True, scale=32768`, with dither besides.
    `low` and `high` bound the filters in hertz, and a `high` of 0 or less counts down from half the rate.
    """
    audio = signal_of(batch, column, (SAMPLES,), (2,))
    rate, device = _rate(batch, audio, rate), audio.values.device
    if not 0 <= low < (high := high if high > 0 else rate / 2 + high) <= rate / 2:
        raise UsageError(f"the filters would span {low:g} to {high:g} Hz; choose `low` and `high` within {rate / 2:g}")
    size, hop = rate * KALDI_WINDOW_MS // 1000, rate * KALDI_HOP_MS // 1000

    def frames_in(samples: Any) -> Any:
        return np.maximum((samples - size) // hop + 1, 0) if snip_edges else (samples + hop // 2) // hop

    lengths, frames = frames_in(audio.lengths), max(1, int(frames_in(audio.values.shape[1])))
    fft_size, first = 1 << (size - 1).bit_length(), 0 if snip_edges else hop // 2 - size // 2
    with _in_float32(device):
        samples = _mirrored(audio, first, first + (frames - 1) * hop + size) * scale
        windows = samples.unfold(1, size, hop)
        windows = windows - windows.mean(2, keepdim=True)
        windows = windows - PRE_EMPHASIS * torch.cat([windows[..., :1], windows[..., :-1]], 2)
        power = _power(torch.fft.rfft(windows * povey_window(size, device), fft_size))
        energies = power @ kaldi_filters(mels, fft_size, rate, low, high, device).T
        features = energies.clamp(min=torch.finfo(torch.float32).eps).log()
    return _with_features(batch, audio, features.where(mask_of(lengths, frames, device)[..., None], pad), lengths, 1)


def normalize(batch: Batch, *, column: str | None = None) -> Batch:
    """Gives each row a mean of 0 and a variance of 1 over its own time, and its padding the value 0.

    For samples that is what `Wav2Vec2FeatureExtractor` does. Features are normalized one by one.
    """
    signal = signal_of(batch, column, (FEATURES, SAMPLES), (2, 3))
    centred = (signal.values - signal.mean(signal.values)).where(signal.real, 0)
    return signal.put_into(batch, centred * (signal.mean(centred.square()) + 1e-7).rsqrt())


def _rate(batch: Batch, audio: Signal, given: int | None) -> int:
    """Only an `audio` column knows its rate. Stored samples are taken to have the usual one."""
    known = batch._extent(audio.name).rate
    if given and known and given != known:
        raise UsageError(f"rate is {given:,}, and the job serves {audio.name!r} at {known:,} Hz; leave `rate=` out")
    return given or known or WHISPER_RATE


def _mirrored(audio: Signal, start: int, stop: int) -> torch.Tensor:
    """These positions of every row, where each row is continued by its own reflection and never by padding."""
    lengths = to_device(audio.lengths.clip(min=1), audio.values.device)[:, None]
    positions = torch.arange(start, stop, device=lengths.device) % (2 * lengths)
    return audio.values.gather(1, torch.minimum(positions, 2 * lengths - 1 - positions))


def _power(spectrum: torch.Tensor) -> torch.Tensor:
    return (spectrum.real.square() + spectrum.imag.square()).contiguous()


def _in_float32(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Energies span more than half precision holds."""
    return torch.autocast(device.type, enabled=False) if device.type in ("cpu", "cuda") else contextlib.nullcontext()


def _with_features(batch: Batch, audio: Signal, features: torch.Tensor, lengths: Array, axis: int) -> Batch:
    """`chosen_input_values` becomes `chosen_input_features`, with a `chosen_attention_mask`."""
    prefix = audio.name.removesuffix(SAMPLES) if audio.name.endswith(SAMPLES) else ""
    mask = batch._extent(audio.name).mask or prefix + ATTENTION_MASK
    if mask in batch and mask != batch._extent(audio.name).mask:
        mask = f"{prefix}{FEATURES}_mask"  # the usual name is that of the text's mask
    changed = batch._with_extent(prefix + FEATURES, Extent(lengths, axis, mask=mask))
    del changed[audio.name]
    changed[prefix + FEATURES] = features.to(batch[audio.name].dtype)
    changed[mask] = mask_of(lengths, features.shape[axis], features.device).long()
    return changed
