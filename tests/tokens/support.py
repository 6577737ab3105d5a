"""Writes token files, and reads back what a job serves."""

import struct
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import headrace
from tests.support.data import bytes_of

MEGATRON = Path(__file__).parent / "megatron"
MEGATRON_DTYPES = "uint8", "int8", "int16", "uint16", "int32", "int64"
FAIRSEQ_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8, "uint32": 9, "uint64": 10}
EOS = 0


def megatron_rows(dtype):
    """What the pairs that megatron-core wrote hold. Their ids reach the top of the type."""
    top = 100 if dtype == "float32" else int(np.iinfo(dtype).max)
    return [[top - (row * 13 + at * 7) % 100 for at in range(2 + row * 5 % 11)] for row in range(12)]


def documents(count, longest=40, seed=0, vocabulary=50_000, shortest=1):
    """Each ends with EOS, and holds it nowhere else."""
    rng = np.random.default_rng(seed)
    return [[*rng.integers(1, vocabulary, n - 1).tolist(), EOS] for n in rng.integers(shortest, longest + 1, count)]


def joined(rows):
    return [token for row in rows for token in row]


def write_pair(prefix, rows, dtype="uint16"):
    """By the rules of fairseq's `MMapIndexedDatasetBuilder`."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    lengths = np.array([len(row) for row in rows], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, FAIRSEQ_CODES[dtype], len(rows))
    Path(f"{prefix}.idx").write_bytes(head + lengths.tobytes() + pointers.tobytes())
    np.array(joined(rows), dtype).tofile(f"{prefix}.bin")
    return str(prefix)


def write_llmc(path, tokens, dtype):
    header = np.zeros(256, "<i4")
    header[:3] = *{"uint16": (20240520, 1), "uint32": (20240801, 7)}[dtype], len(tokens)
    path.write_bytes(header.tobytes() + np.array(tokens, dtype).tobytes())


def write_parquet(path, rows, **columns):
    pq.write_table(pa.table({"input_ids": pa.array(rows, pa.list_(pa.int32())), **columns}), path)
    return str(path)


def job_of(source, **keys):
    return {"sources": {"web": source}, "batch": {"max_tokens": 256}} | keys


def served(job, **options):
    """The ids of each row or chunk, in the order of their numbers."""
    found = {}
    with headrace.Loader(job, device="cpu", **options) as loader:
        for batch in (batch for step in loader for batch in step):
            for row, ids, length in zip(batch.row_ids.tolist(), batch["input_ids"], batch.lengths()):
                assert row not in found
                found[row] = ids[:length].tolist()
    return [found[row] for row in sorted(found)]


def steps_of(job, **options):
    """Everything that the run and its evaluation sets hold."""
    with headrace.Loader(job, device="cpu", **options) as loader:
        sets = [loader.eval(name) for name in loader.job.eval]
        return [[bytes_of(step) for step in each] for each in (loader, *sets)]
