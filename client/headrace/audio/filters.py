"""Mel filter banks and windows. They are made once for each device."""

import functools

import numpy as np
import torch

from headrace._wire.frames import Array

# Slaney's scale is linear up to 1 kHz, which is 15 mels, and then has 27 mels for each factor of 6.4.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


@functools.lru_cache(32)
def slaney_filters(count: int, fft_size: int, rate: int, device: torch.device) -> torch.Tensor:
    """[count, frequencies]: triangles in hertz, each of area 1."""
    mels = np.linspace(0, _KNEE_MELS + np.log(rate / 2 / _KNEE_HERTZ) / _LOG_STEP, count + 2)
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp((mels - _KNEE_MELS) * _LOG_STEP))
    heights = 2 / (edges[2:] - edges[:-2])
    return _constant(_triangles(edges, np.fft.rfftfreq(fft_size, 1 / rate)) * heights[:, None], device)


@functools.lru_cache(32)
def kaldi_filters(count: int, fft_size: int, rate: int, low: float, high: float, device: torch.device) -> torch.Tensor:
    """[count, frequencies]: triangles in mels, each of height 1."""
    edges = np.linspace(np.log1p(low / 700), np.log1p(high / 700), count + 2)
    return _constant(_triangles(edges, np.log1p(np.fft.rfftfreq(fft_size, 1 / rate) / 700)), device)


@functools.lru_cache(32)
def povey_window(size: int, device: torch.device) -> torch.Tensor:
    return _constant(np.hanning(size) ** 0.85, device)


def _triangles(edges: Array, points: Array) -> Array:
    left, middle, right = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    weights: Array = np.minimum((points - left) / (middle - left), (right - points) / (right - middle)).clip(min=0)
    return weights


def _constant(values: Array, device: torch.device) -> torch.Tensor:
    # It is kept and may be used on another stream, so this one copy is waited for.
    with torch.inference_mode(False):
        return torch.from_numpy(values.astype(np.float32)).to(device)
