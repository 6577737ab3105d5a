"""Writes the pairs in this folder with `megatron-core`, which the tests then do not need. Version 0.16.1 wrote them.

pip install --no-deps --target /tmp/megatron megatron-core
PYTHONPATH=/tmp/megatron python -m tests.tokens.megatron.write
"""

import numpy as np
import torch
from megatron.core.datasets.indexed_dataset import IndexedDataset, IndexedDatasetBuilder

from tests.tokens.support import MEGATRON, MEGATRON_DTYPES, megatron_rows


def write(name, dtype, fill, multimodal=False):
    builder = IndexedDatasetBuilder(f"{MEGATRON / name}.bin", np.dtype(dtype).type, multimodal)
    fill(builder, megatron_rows(dtype))
    builder.finalize(f"{MEGATRON / name}.idx")
    read = IndexedDataset(str(MEGATRON / name), multimodal)
    assert [(own[0] if multimodal else own).tolist() for own in read] == megatron_rows(dtype) * (1 + (name == "merged"))


def documents(builder, rows):
    for row in rows:
        builder.add_document(row, [len(row)], [0] if builder.multimodal else None)


def sentences(builder, rows):
    for number, row in enumerate(rows, 1):
        builder.add_item(torch.tensor(row))
        if number % 4 == 0:
            builder.end_document()


if __name__ == "__main__":
    for dtype in MEGATRON_DTYPES:
        write(dtype, dtype, documents)
    write("sentences", "uint16", sentences)
    write("multimodal", "uint16", documents, multimodal=True)
    write("merged", "uint16", lambda builder, _: [builder.add_index(str(MEGATRON / "uint16")) for _ in range(2)])
    write("float32", "float32", documents)
