"""Turns a batch's audio into a speech model's input, on the batch's device. docs/speech.md shows how.

Each function takes a `Batch` and gives a new one. None waits for the device, and a row's result depends on neither the
other rows nor the padding.
"""

from headrace.audio.augmenting import spec_augment
from headrace.audio.features import fbank, normalize, whisper_features

__all__ = ["fbank", "normalize", "spec_augment", "whisper_features"]
