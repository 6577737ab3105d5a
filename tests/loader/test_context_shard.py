"""The shards of a batch together are the batch, and their weighted losses give its gradient."""

import itertools

import pytest
import torch

import headrace
from tests.ingest.support import write_parquet
from tests.support.data import random_lengths, tokens_of

LAYOUTS = {
    "padded": {"batch": {"max_tokens": 256}},
    "left": {"batch": {"max_tokens": 256}, "columns": {"input_ids": {"side": "left"}, "labels": {}}},
    "packed": {"batch": {"max_tokens": 256, "layout": "packed", "pad_multiple": 16}},
    "buckets": {"batch": {"buckets": [{"length": 64, "rows": 5}]}},
    "chunks": {"batch": {"max_rows": 3}, "chunk": 48},
    "documents": {"batch": {"max_rows": 3}, "chunk": 48, "boundaries": "documents"},
    "packed documents": {"batch": {"max_tokens": 96, "layout": "packed"}, "chunk": 48, "boundaries": "documents"},
    "tags": {"batch": {"max_tokens": 256}, "loss": "tokens"},
}


def loader_of(tmp_path, settings, **options):
    ids = [[1 + own for own in tokens_of(row, length + 1, 97)] for row, length in enumerate(random_lengths(23))]
    path = write_parquet(tmp_path / "a.parquet", {"input_ids": ids, "labels": [[-100, *own[1:]] for own in ids]})
    return headrace.Loader({"sources": {"a": {"path": path} | settings}, "loss": "causal", "accumulate": 2}, **options)


def loss_of(table, ids, positions, labels):
    scores = table[ids] * (1 + positions[..., None] / 50)
    return torch.nn.functional.cross_entropy(scores.flatten(0, 1), labels.flatten())


def sequences_of(batch, name):
    ends = batch["cu_seq_lens_q"].tolist() if "cu_seq_lens_q" in batch else [0, batch[name].shape[1]]
    return [batch[name][:, start:stop] for start, stop in itertools.pairwise(ends)]


def joined(shards, name, order):
    for parts in zip(*(sequences_of(shard, name) for shard in shards)):
        if order == "zigzag":
            firsts, lasts = zip(*(own.chunk(2, dim=1) for own in parts))
            parts = firsts + lasts[::-1]
        yield torch.cat(parts, dim=1)


@pytest.mark.parametrize("order", ["zigzag", "contiguous"])
@pytest.mark.parametrize("count", [1, 3, 4])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_shards_are_the_batch_and_give_its_gradient(tmp_path, layout, count, order):
    table = torch.randn(98, 98, dtype=torch.float64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for batch in itertools.chain(*loader_of(tmp_path, LAYOUTS[layout], rank=2, world_size=3)):
        shards = [batch.context_shard(index, count, order) for index in range(count)]
        whole, labels = batch.copy(), "labels" if layout == "tags" else "shift_labels"
        whole.setdefault("position_ids", torch.arange(batch["labels"].shape[1]).expand_as(batch["labels"]))
        whole.setdefault(labels, torch.cat([batch["labels"][:, 1:], torch.full_like(batch["labels"][:, :1], -100)], 1))
        for name in [name for name in whole if layout == "documents" and name.endswith(("_q", "_k"))]:
            del whole[name]  # a padded batch is cut row by row
        assert set(shards[0]) == set(whole)
        for name in {"input_ids", "labels", labels, "position_ids", "attention_mask"} & set(whole):
            for own, expected in zip(joined(shards, name, order), sequences_of(whole, name), strict=True):
                own, added = own.split([expected.shape[1], own.shape[1] - expected.shape[1]], dim=1)
                assert own.equal(expected) and added.shape[1] < 2 * count
                assert name == "position_ids" or added.eq(-100 if "labels" in name else 0).all()
        assert [sum(getattr(own, name) for own in shards) for name in ("tokens", "targets")] == [
            batch.tokens,
            batch.targets,
        ]

        def gradient(parts, labels=labels):
            losses = [loss_of(table, own["input_ids"], own["position_ids"], own[labels]) * own.weight for own in parts]
            return torch.autograd.grad(sum(losses) / len(parts), table)[0]

        torch.testing.assert_close(gradient(shards), gradient([whole]))


def test_a_dummy_has_shards_of_no_weight(tmp_path):
    loader = loader_of(tmp_path, {"batch": {"max_rows": 1}}, rank=31, world_size=32)
    shard = loader.step(0)[0].context_shard(0, 2).to("cpu")
    assert shard.is_dummy and (shard.weight, shard.targets, shard.tokens) == (0, 0, 0)


def test_what_has_no_shards_is_refused(tmp_path):
    batch = loader_of(tmp_path, LAYOUTS["padded"]).step(0)[0]
    uneven = loader_of(tmp_path, LAYOUTS["packed"] | {"loss": "tokens"}).step(0)[0]
    (other := batch.copy())["decoder_input_ids"] = torch.zeros(1, 999)
    for call, cause in [
        (lambda: batch.context_shard(2, 2), "peers count from 0"),
        (lambda: batch.context_shard(0, 2, "ring"), "zigzag or contiguous"),
        (lambda: batch.context_shard(0, 2).copy().context_shard(0, 2), "ask the whole batch"),
        (lambda: batch.context_shard(0, 2).mask(), "ask the whole batch"),
        (lambda: other.context_shard(0, 2), "does not line up"),
        (lambda: uneven.context_shard(0, 2), "only a causal model"),
        (lambda: loader_of(tmp_path, LAYOUTS["padded"] | {"loss": "rows"}).step(0)[0].context_shard(0, 2), "a label"),
    ]:
        with pytest.raises(headrace.UsageError, match=cause):
            call()
