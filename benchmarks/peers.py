"""Other loaders, each tuned for the same work: shuffled rows, about `slots` slots a batch, padded, with a mask.

Each function returns another that yields one epoch of (ids, mask). Every peer gets batches of like length that were
planned beforehand and for free, ids stored in 16 bits, and masks of a byte a slot where Headrace's are eight.

Loaders that fetch by index gather each batch's rows, as Headrace does. Loaders that stream their own files cannot do
that quickly, so each planned batch is written as one sample. Its rows and its size are then fixed in the files.
"""

import contextlib
import sys
import tempfile
import types
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def plan_batches(lengths: np.ndarray, slots: int) -> list[np.ndarray]:
    """Rows of like length, up to the token limit."""
    random = np.random.default_rng(0)
    shuffled = random.permutation(len(lengths))
    remaining, batches = shuffled[np.argsort(-lengths[shuffled], kind="stable")], []
    while len(remaining):
        batch, remaining = np.split(remaining, [slots // lengths[remaining[0]]])
        batches.append(batch)
    return [batches[number] for number in random.permutation(len(batches))]


def padded(flat: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    real = lengths[:, None] > np.arange(lengths.max(), dtype=lengths.dtype)
    ids = np.zeros(real.shape, np.int64)
    ids[real] = flat
    return ids, real


def padded_table(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    rows = table[0].chunk(0)
    return padded(rows.values.to_numpy(), np.diff(rows.offsets.to_numpy()).astype(np.uint16))


def gatherer(table, lengths):
    """The fastest way found to gather and pad rows: viewed as strings, each is one copy."""
    column, lengths = table[0].combine_chunks(), lengths.astype(np.uint16)
    byte_offsets = pa.py_buffer(2 * column.offsets.to_numpy())
    rows = pa.BinaryArray.from_buffers(pa.binary(), len(column), [None, byte_offsets, column.values.buffers()[1]])
    return lambda at: padded(np.frombuffer(rows.take(at).buffers()[2], np.uint16), lengths[at])


def limit(table, lengths, slots, _):
    """No loader at all: a loop that gathers and pads, on one core."""
    gather, batches = gatherer(table, lengths), plan_batches(lengths, slots)
    return lambda: map(gather, batches)


def widening(table, lengths, slots, _):
    """The least that a trainer does for Headrace's tensors: rows are padded already, and only become int64."""
    batches = map(gatherer(table, lengths), plan_batches(lengths, slots))
    narrow = [(ids.astype(np.uint16), real.view(np.uint8)) for ids, real in batches]
    return lambda: ((ids.astype(np.int64), real.astype(np.int64)) for ids, real in narrow)


def hf_take(table, lengths, slots, cleanup: contextlib.ExitStack):
    """One `take` a batch on the Arrow table under `datasets`, in the process, which beats its worker processes."""
    import datasets
    from torch.utils.data import DataLoader

    datasets.disable_progress_bars()
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    datasets.Dataset(table.combine_chunks()).save_to_disk(folder)
    data = datasets.load_from_disk(folder).data.table.combine_chunks()
    batches = plan_batches(lengths, slots)
    return DataLoader(batches, batch_size=None, collate_fn=lambda at: padded_table(data.take(at))).__iter__


def grain(table, lengths, slots, _):
    """Its threads only slow it down on data in memory."""
    import grain

    batches = grain.MapDataset.source(plan_batches(lengths, slots)).shuffle(0).map(gatherer(table, lengths))
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)).__iter__


def spdl(table, lengths, slots, _):
    """Each task makes several batches, as a task costs more than one batch does."""
    from spdl.pipeline import PipelineBuilder

    gather, batches = gatherer(table, lengths), plan_batches(lengths, slots)
    # Eight epochs in one pipeline, which is slow to stop.
    tasks = [batches[start : start + 16] for start in range(0, len(batches), 16)] * 8

    def epoch():
        stages = PipelineBuilder().add_source(tasks).pipe(lambda task: list(map(gather, task)), concurrency=1)
        pipeline = stages.add_sink(3).build(num_threads=1)
        with pipeline.auto_stop():
            for done in pipeline:
                yield from done

    return epoch


def whole_batches(table, lengths, slots) -> list[bytes]:
    """Each planned batch as one sample: the number of its rows, their lengths, and their ids."""
    column = table[0].combine_chunks()
    return [
        np.concatenate([[len(at)], lengths[at], column.take(at).values.to_numpy()]).astype(np.uint16).tobytes()
        for at in plan_batches(lengths, slots)
    ]


def padded_sample(sample) -> tuple[np.ndarray, np.ndarray]:
    numbers = np.frombuffer(sample, np.uint16)
    return padded(numbers[1 + numbers[0] :], numbers[1 : 1 + numbers[0]])


def ray_data(table, lengths, slots, cleanup: contextlib.ExitStack):
    from headrace_server.cluster.private import private_ray

    cleanup.enter_context(private_ray(object_store_memory=2**31, log_to_driver=False))
    import ray

    ray.data.DataContext.get_current().enable_progress_bars = False
    blocks = pa.table({"batch": whole_batches(table, lengths, slots)}).to_batches(128)
    # Eight epochs in one run of its executor, which is slow to start.
    data = ray.data.from_arrow([pa.Table.from_batches([block]) for block in blocks] * 8)
    data = data.randomize_block_order().materialize()
    options = {"batch_size": None, "batch_format": "pyarrow", "prefetch_batches": 4}
    return lambda: (padded_sample(sample.as_buffer()) for block in data.iter_batches(**options) for sample in block[0])


def litdata(table, lengths, slots, cleanup: contextlib.ExitStack):
    import litdata
    from litdata.streaming.cache import Cache

    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    chunks = Cache(folder, chunk_bytes="64MB")
    for number, sample in enumerate(whole_batches(table, lengths, slots)):
        chunks[number] = sample
    chunks.done()
    chunks.merge()
    data = litdata.StreamingDataset(folder, shuffle=True)
    return lambda: map(padded_sample, data)


def import_mosaic():
    sys.modules["streaming.vision"] = types.ModuleType("vision")  # it would import torchvision
    import streaming

    return streaming


def mosaic(table, lengths, slots, cleanup: contextlib.ExitStack):
    streaming, folder = import_mosaic(), cleanup.enter_context(tempfile.TemporaryDirectory())
    with streaming.MDSWriter(out=folder, columns={"batch": "bytes"}) as writer:
        for sample in whole_batches(table, lengths, slots) * 8:  # eight epochs, as each is slow to start
            writer.write({"batch": sample})
    data = streaming.StreamingDataset(local=folder, shuffle=True, batch_size=1, predownload=1024)
    return lambda: (padded_sample(sample["batch"]) for sample in data)


def zephon(table, lengths, slots, cleanup: contextlib.ExitStack):
    """From Parquet. One run repeats the data without end."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    samples = pa.table({"batch": whole_batches(table, lengths, slots)})
    pq.write_table(samples, Path(folder, "0.parquet"), compression="none", use_dictionary=False)
    data = Dataset.from_path("train", folder)
    options = {"shuffle_within_shard": True, "exhausted_policy": "repeat", "stop_after_passes": None}
    work = StaticMixtureWorkSource([data], {"train": 1.0}, chunk_size=len(samples), **options)
    pipeline = Pipeline(work).batch(microbatch_size=16)
    return lambda: (padded_sample(record.payload["batch"]) for batch in pipeline for record in batch.records)


GATHERING = {"`datasets`": hf_take, "Grain": grain, "SPDL": spdl}
STREAMING = {"Ray Data": ray_data, "LitData": litdata, "Mosaic Streaming": mosaic, "Zephon": zephon}
PEERS = {"no loader": limit, "only widening": widening} | GATHERING | STREAMING
