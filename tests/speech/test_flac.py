"""The fast way to decode FLAC gives what libsndfile does, or nothing."""

import io
import random
from pathlib import Path

import numpy as np
import pytest
import soundfile

from headrace_server.ingest.media.flac import decoded_flac
from tests.support.speech import prompts

pytestmark = pytest.mark.slow


def flac_of(samples, subtype="PCM_16", rate=16_000, **settings):
    soundfile.write(stream := io.BytesIO(), samples, rate, subtype, format="FLAC", **settings)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", ["int16", "float32"])
def test_samples_equal_soundfiles(dtype):
    contents = [Path(row["audio_filepath"]).read_bytes() for row in prompts(20, longest=30)]
    speech, loud = soundfile.read(io.BytesIO(contents[0]))[0], np.random.default_rng(0).choice([-1.0, 1.0], (9000, 2))
    made = np.stack([speech, 0.9 * speech], 1), loud, np.tile(loud, 3), np.zeros(5000), speech[:1]
    contents += [flac_of(own, rate=44_100, compression_level=level) for own in made for level in (0, 1)]
    for content in contents:
        expected, rate = soundfile.read(io.BytesIO(content), dtype=dtype, always_2d=True)
        flac = decoded_flac(io.BytesIO(content), 30)
        assert flac.samplerate == rate
        np.testing.assert_array_equal(flac.read(flac.frames, dtype, True), expected, strict=True)


def test_other_depths_and_long_files_are_left_to_libsndfile():
    assert decoded_flac(io.BytesIO(flac_of(np.zeros(16_000), "PCM_24")), 30) is None
    assert decoded_flac(io.BytesIO(flac_of(np.zeros(16_000))), 0.5) is None


def test_a_damaged_file_never_gives_other_samples():
    content, chance = Path(prompts(1)[0]["audio_filepath"]).read_bytes(), random.Random(0)
    first_block = content.index(b"\xff\xf8", 42)
    for at in chance.sample(range(first_block, len(content)), 300):
        flipped = content[:at] + bytes([content[at] ^ 1 << chance.randrange(8)]) + content[at + 1 :]
        for damaged in flipped, content[:at], content[:at] + bytes(512) + content[at + 512 :]:
            assert decoded_flac(io.BytesIO(damaged), 30) is None
