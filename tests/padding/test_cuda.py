"""What only a real GPU can show. These need no Ray."""

import pytest
import torch

import headrace
from headrace._padding import padder_for
from tests.padding.layouts import Case
from tests.support.data import random_lengths, write_tokens

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace_server.feeding.frames.FRAME_STEPS", 2)
    path = write_tokens(tmp_path / "rows.parquet", random_lengths(3000))
    return {"sources": path, "loss": "causal", "epochs": 6, "batch": {"max_tokens": 4096}}


def checksum(batch):
    return sum(
        (value * torch.arange(value.numel(), device=value.device).view_as(value)).sum() for value in batch.values()
    )


def test_cuda_means_the_current_card():
    assert padder_for("cuda").device == torch.device("cuda", torch.cuda.current_device())


def test_no_layout_makes_the_host_wait():
    padder, sources = padder_for("cuda"), [Case(seed).rows() for seed in range(50)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        padded = [padder.start([rows])()[0] for rows in sources]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(batches[0]["input_ids"].is_cuda for batches in padded)


def test_batches_are_intact_when_the_device_lags_far_behind_the_host(job):
    with headrace.Loader(job, device="cpu") as loader:
        expected = [int(checksum(batch)) for step in loader for batch in step]
    found = []
    with headrace.Loader(job, device="cuda") as loader, torch.cuda.stream(torch.cuda.Stream()):
        for step in loader:
            torch.cuda._sleep(10_000_000)
            found += [checksum(batch) for batch in step]
        assert torch.stack(found).tolist() == expected


def test_memory_stays_flat_over_epochs(job):
    peaks = []
    with headrace.Loader(job, device="cuda") as loader:
        for epoch in loader.epochs():
            torch.cuda.reset_peak_memory_stats()
            for _ in epoch:
                pass
            peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[-1] <= peaks[1] + 2**20
