"""Other loaders, each tuned for the same work: shuffled rows, about `slots` slots a batch, padded, with a mask.

Each function returns another that yields one epoch of (ids, mask). Their batches are planned beforehand and for
free, and their masks are a byte a slot where Headrace's are eight.
"""

import contextlib
import tempfile

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc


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
    real = lengths[:, None] > np.arange(lengths.max())
    ids = np.zeros(real.shape, np.int64)
    ids[real] = flat
    return ids, real


def padded_table(table: pa.Table) -> tuple[np.ndarray, np.ndarray]:
    return padded(pc.list_flatten(table[0]).to_numpy(), pc.list_value_length(table[0]).to_numpy())


def padded_list(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    return padded(np.concatenate(rows), np.fromiter(map(len, rows), np.int64, len(rows)))


def limit(table, lengths, slots, _):
    """No loader at all: one copy a row out of memory, then padding, on one core."""
    column = table[0].combine_chunks()
    byte_offsets = pa.py_buffer(4 * column.offsets.to_numpy())
    rows = pa.BinaryArray.from_buffers(pa.binary(), len(column), [None, byte_offsets, column.values.buffers()[1]])
    batches = plan_batches(lengths, slots)
    return lambda: (padded(np.frombuffer(rows.take(at).buffers()[2], np.int32), lengths[at]) for at in batches)


def hf_tuned(table, lengths, slots, cleanup: contextlib.ExitStack):
    """`datasets` in Arrow format, one lookup a batch, in the process, which beats its worker processes."""
    import datasets
    from torch.utils.data import DataLoader

    datasets.disable_progress_bars()
    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    datasets.Dataset(table).save_to_disk(folder)
    data = datasets.load_from_disk(folder).with_format("arrow")
    batches = [batch.tolist() for batch in plan_batches(lengths, slots)]
    return DataLoader(data, batch_size=None, sampler=batches, collate_fn=padded_table).__iter__


def ray_data(table, lengths, slots, cleanup: contextlib.ExitStack):
    """It cannot batch by tokens, and neither can the two below: they get the mean row count."""
    from headrace_server.cluster.private import private_ray

    cleanup.enter_context(private_ray(object_store_memory=2**31, log_to_driver=False))
    import ray

    ray.data.DataContext.get_current().enable_progress_bars = False
    parts = [pa.Table.from_batches([batch]) for batch in table.to_batches(16_000)]
    (stream,) = ray.data.from_arrow(parts).materialize().random_shuffle().streaming_split(1, equal=True)
    options = {"batch_size": int(slots / lengths.mean()), "batch_format": "pyarrow", "prefetch_batches": 4}
    return lambda: map(padded_table, stream.iter_batches(**options))


def grain(table, lengths, slots, _):
    import grain

    rows = np.split(pc.list_flatten(table[0]).to_numpy(), np.cumsum(lengths)[:-1])
    batches = grain.MapDataset.source(rows).shuffle(0).batch(int(slots / lengths.mean()), batch_fn=padded_list)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)).__iter__


def litdata(table, lengths, slots, cleanup: contextlib.ExitStack):
    import litdata
    from litdata.streaming.cache import Cache

    folder = cleanup.enter_context(tempfile.TemporaryDirectory())
    chunks = Cache(folder, chunk_bytes="16MB")
    for number, row in enumerate(table[0].to_numpy()):
        chunks[number] = row
    chunks.done()
    chunks.merge()
    data = litdata.StreamingDataset(folder, shuffle=True)
    return litdata.StreamingDataLoader(data, batch_size=int(slots / lengths.mean()), collate_fn=padded_list).__iter__


PEERS = {"limit": limit, "hf-tuned": hf_tuned, "Ray Data": ray_data, "Grain": grain, "LitData": litdata}
