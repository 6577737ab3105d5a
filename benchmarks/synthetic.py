"""Random data of the shapes of text and of speech."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from benchmarks.corpus import lengths_of

FEATURES = 80


def write_rows(path: Path, lengths: np.ndarray, speech: bool = False) -> int:
    """An Arrow file of `input_ids` below 50,000, or of `input_features` of [frames, 80]. Returns its values' bytes."""
    random, offsets = np.random.default_rng(list(path.name.encode())), np.cumsum([0, *lengths])
    if speech:
        flat = random.random(offsets[-1] * FEATURES, np.float32)
        columns = {
            "input_features": pa.ListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(flat, FEATURES))
        }
    else:
        flat = random.integers(1, 50_000, offsets[-1], np.uint16)
        columns = {"input_ids": pa.LargeListArray.from_arrays(offsets, flat)}
    table = pa.table(columns)
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max(1, len(lengths) * 2**22 // flat.nbytes))
    return flat.nbytes


def short_text_lengths(count: int) -> np.ndarray:
    """The dictionary's, up to 1,024 tokens, over and over."""
    lengths = lengths_of("dictionary")
    return np.resize(lengths[lengths <= 1024], count)


def utterance_lengths(count: int) -> np.ndarray:
    """From 2 to 20 seconds, at 100 frames a second."""
    return np.random.default_rng(count).integers(200, 2000, count)
