"""Buckets, packing, long rows and topology, from files to tensors."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import headrace
from tests.datasets.ranks import batches_of, contents, every_rank
from tests.support.data import bytes_of, random_lengths, tokens_of, write_tokens

BUCKETS = [{"length": 8, "rows": 4}, {"length": 60, "rows": 2}]


def write_pairs(path, lengths):
    pq.write_table(pa.table({"source": [[1] * a for a, _ in lengths], "target": [[2] * b for _, b in lengths]}), path)
    return str(path)


@pytest.mark.parametrize("world_size", [2, 3])
def test_buckets_serve_only_their_shapes_and_fill_short_batches_with_no_targets(tmp_path, world_size):
    lengths = random_lengths(45)
    source = {"path": write_tokens(tmp_path / "a.parquet", lengths), "columns": {"input_ids": {"pad": 7}}}
    steps = every_rank(
        {"sources": {"a": source}, "batch": {"buckets": BUCKETS}, "loss": "causal", "ranks": 2}, world_size
    )
    batches = [batch for step in steps for own in step for batch in own]
    assert {tuple(batch["input_ids"].shape) for batch in batches} == {(4, 8), (2, 60)}
    assert sorted(row for batch in batches for row in batch.row_ids) == list(range(45))
    for batch in batches:
        for row, ids in zip(batch.row_ids, batch["input_ids"].tolist()):
            assert ids == tokens_of(row, lengths[row]) + [7] * (len(ids) - lengths[row])
        assert batch.is_dummy or (batch["labels"][:, 1:] != -100).sum() == batch.targets


def test_a_row_past_the_last_bucket_is_refused_or_counted(tmp_path):
    source = {"path": write_tokens(tmp_path / "a.parquet", [60, 61, 5])}
    with pytest.raises(headrace.DataError, match="61"):
        batches_of({"sources": {"a": source}, "batch": {"buckets": BUCKETS}})
    with headrace.Loader({"sources": {"a": source | {"too_long": "skip"}}, "batch": {"buckets": BUCKETS}}) as loader:
        assert sorted(row for step in loader for row in step[0].row_ids) == [0, 2]
        assert loader.stats.skipped == {"a": {"too_long": 1}}


def test_dropped_rows_are_counted(tmp_path):
    job = {"sources": write_tokens(tmp_path / "a.parquet", [5] * 11), "batch": {"max_rows": 4, "drop_remainder": True}}
    with headrace.Loader(job) as loader:
        assert [step.rows for step in loader] == [4, 4]
        assert sum(loader.stats.skipped["train"].values()) == 3


def test_packed_batches_hold_whole_rows_with_their_bounds(tmp_path):
    lengths = random_lengths(80)
    path = write_tokens(tmp_path / "a.parquet", lengths)
    steps = every_rank({"sources": path, "batch": {"max_tokens": 128, "layout": "packed"}, "loss": "causal"}, 2)
    assert sorted(row for step in steps for _, row in contents(step)) == list(range(80))
    for batch in [own[0] for step in steps for own in step]:
        rows = [tokens_of(row, lengths[row]) for row in batch.row_ids]
        assert batch["input_ids"].tolist() == [[token for row in rows for token in row]]
        assert batch["labels"].tolist() == [[token for row in rows for token in (-100, *row[1:])]]
        assert batch["cu_seq_lens_q"].diff().tolist() == list(map(len, rows))
        assert batch["input_ids"].shape[1] <= 128


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize(
    ("rule", "pieces"),
    [
        ("truncate", [(0, 0, 8), (1, 0, 3)]),
        ("split", [(0, 0, 8), (0, 8, 8), (0, 16, 4), (1, 0, 3)]),
    ],
)
def test_a_long_row_is_cut_and_its_pieces_keep_its_id(tmp_path, layout, rule, pieces):
    source = {"path": write_tokens(tmp_path / "a.parquet", [20, 3]), "max_length": 8, "too_long": rule}
    found = []
    for batch in batches_of(
        {"sources": {"a": source}, "batch": {"max_tokens": 16, "layout": layout}, "loss": "causal"}
    ):
        ids = batch["input_ids"][batch.mask()].split(batch.lengths().tolist())
        found += zip(batch.row_ids.tolist(), batch.offsets.tolist(), map(torch.Tensor.tolist, ids))
    assert sorted(found) == [(row, at, tokens_of(row, 20)[at : at + size]) for row, at, size in pieces]


def test_chunks_join_the_rows_of_all_files(tmp_path):
    write_tokens(tmp_path / "data" / "a.parquet", [5, 6])
    write_tokens(tmp_path / "data" / "b.parquet", [2, 14], first_row=2)
    source = {"path": tmp_path / "data", "chunk": 8}
    batches = batches_of({"sources": {"a": source}, "batch": {"max_rows": 1}, "loss": "causal", "shuffle": False})
    text = [token for row, length in enumerate([5, 6, 2, 14]) for token in tokens_of(row, length)]
    assert [batch["input_ids"][0].tolist() for batch in batches] == [text[:8], text[8:16], text[16:24], text[24:]]


def test_a_pair_has_a_limit_for_each_side_and_is_as_long_as_its_longer_one(tmp_path):
    path = write_pairs(tmp_path / "a.parquet", [(9, 2), (2, 5), (6, 2), (2, 4), (1, 1), (2, 4)])
    source = {"path": path, "columns": {"source": {"max_length": 8}, "target": {"max_length": 4}}, "too_long": "skip"}
    batches = batches_of({"sources": {"a": source}, "batch": {"max_tokens": 12}, "shuffle": False})
    assert [batch.row_ids.tolist() for batch in batches] == [[2, 3], [4, 5]]
    assert [(batch["source"].shape[1], batch["target"].shape[1]) for batch in batches] == [(6, 4), (2, 4)]


def test_devices_that_share_a_model_copy_get_the_same_batch(tmp_path):
    job = {"sources": write_tokens(tmp_path / "a.parquet", random_lengths(30)), "batch": {"max_rows": 4}}
    for split, plain in zip(every_rank(job, 4, split_size=2), every_rank(job, 2), strict=True):
        assert list(map(bytes_of, split)) == [bytes_of(plain[rank // 2]) for rank in range(4)]


@pytest.mark.parametrize("batch", [{"max_rows": 2}, {"buckets": BUCKETS}])
def test_a_host_takes_its_devices_batches_as_one(tmp_path, batch):
    topology = headrace.Topology(devices=4, hosts=2)
    job = {"sources": write_tokens(tmp_path / "a.parquet", random_lengths(45)), "batch": batch, "loss": "causal"}
    job["normalize"] = "mean"
    for hosts, devices in zip(every_rank(job, 2, infeed=topology.infeed), every_rank(job, 4), strict=True):
        for host, (joined,) in enumerate(hosts):
            own = [step[0] for step in devices[2 * host : 2 * host + 2]]
            assert joined.row_ids.tolist() == [row for batch in own for row in batch.row_ids]
            assert joined.weight == pytest.approx(sum(batch.weight for batch in own) / 2)
            if "buckets" in batch:
                assert len(joined["input_ids"]) == topology.split_to_infeed(len(own[0]["input_ids"]))
