"""Two real gloo processes give the gradient of one big batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import headrace
from tests.support.data import random_lengths, tokens_of, write_tokens

pytestmark = pytest.mark.slow

VOCABULARY = 50


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Tanh(), nn.Linear(8, VOCABULARY)).double()


def gradient_of(model):
    gradient = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return gradient


def train(rank, job, address, folder):
    dist.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    model, results = nn.parallel.DistributedDataParallel(make_model()), []
    with headrace.Loader(job, server=address) as loader:
        for step in loader:
            for batch in step.no_sync(model):
                logits = model(batch["input_ids"])[:, :-1]
                (nn.functional.cross_entropy(logits.transpose(1, 2), batch["labels"][:, 1:]) * batch.weight).backward()
            results.append((gradient_of(model), [(batch.row_ids.tolist(), batch.is_dummy) for batch in step]))
    torch.save(results, f"{folder}/{rank}.pt")
    dist.destroy_process_group()


def test_accumulation_and_a_dummy_give_the_gradient_of_one_big_batch(tmp_path, server, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    lengths = random_lengths(17, longest=30)
    path = write_tokens(tmp_path / "rows.parquet", lengths, vocabulary=VOCABULARY)
    job = {"sources": path, "batch": {"max_rows": 2}, "accumulate": 3, "loss": "causal"}
    torch.multiprocessing.spawn(train, (job, server.address, tmp_path), nprocs=2)

    steps, model = list(zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True)), make_model()
    assert [[is_dummy for _, is_dummy in second[1]] for _, second in steps] == [[False] * 3, [False, True]]
    for ranks in steps:
        rows = [row for _, batches in ranks for own, _ in batches for row in own]
        ids = [torch.tensor(tokens_of(row, lengths[row], VOCABULARY)) for row in rows]
        logits = model(torch.cat([each[:-1] for each in ids]))
        nn.functional.cross_entropy(logits, torch.cat([each[1:] for each in ids])).backward()
        expected = gradient_of(model)
        for gradient, _ in ranks:
            torch.testing.assert_close(gradient, expected, rtol=1e-10, atol=1e-12)
