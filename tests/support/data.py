"""Small data sets whose right tensors can be worked out from a row's id alone."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def tokens_of(row, length, vocabulary=50_000):
    """Never 0, so padding cannot pass for a token."""
    return ((row * 7919 + np.arange(length) * 31) % (vocabulary - 1) + 1).tolist()


def random_lengths(count, longest=60, seed=0):
    return np.random.default_rng(seed).integers(2, longest + 1, count).tolist()


def write_tokens(path, lengths, first_row=0, vocabulary=50_000, **columns):
    """A Parquet file of `input_ids` with these lengths, and any other columns. Returns its path as text."""
    rows = [tokens_of(row, length, vocabulary) for row, length in enumerate(lengths, first_row)]
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"input_ids": pa.array(rows, pa.list_(pa.int32())), **columns}), path)
    return str(path)


def row_ids(step):
    return [row for batch in step for row in batch.row_ids.tolist()]


def bytes_of(step):
    """Everything that a step holds, in a form that compares exactly."""
    totals = step.index, step.epoch, step.lr_factor, step.rows, step.tokens, step.targets
    return totals, [
        (
            (batch.source, batch.row_ids.tolist(), batch.is_dummy, batch.targets, batch.weight, batch.strings),
            {
                name: (value.shape, value.numpy().tobytes()) if hasattr(value, "shape") else value
                for name, value in batch.items()
            },
        )
        for batch in step
    ]
