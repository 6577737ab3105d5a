import sys

import pytest
import torch

from benchmarks import gpu


def run(monkeypatch, *flags):
    monkeypatch.setattr(sys, "argv", ["gpu", *flags])
    gpu.main()


def test_the_gpu_benchmark_rehearses_on_a_cpu(monkeypatch, capsys):
    run(monkeypatch, "--device=cpu", "--rows=300")
    table = capsys.readouterr().out
    assert "REHEARSAL" in table and table.count(" equal |") == 8


def test_the_gpu_benchmark_notices_values_that_changed_places():
    ids = torch.arange(12).view(3, 4)
    assert gpu.checksum({"ids": ids}) != gpu.checksum({"ids": ids.flip(0)})


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a CUDA device")
def test_the_gpu_benchmark_says_that_it_needs_a_gpu(monkeypatch):
    with pytest.raises(SystemExit, match="needs a GPU"):
        run(monkeypatch)
