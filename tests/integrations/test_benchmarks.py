import contextlib
import io
import sys

import pytest
import torch

from benchmarks import gpu
from tests.integrations.processes import on_processes
from tests.integrations.trl_support import dataset_of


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


def fine_tuning_table(folder):
    import datasets

    from benchmarks import fine_tuning

    datasets.config.HF_DATASETS_CACHE = folder
    sys.argv = ["fine_tuning", f"--data={folder / 'chats.jsonl'}", "--seeds=1", "--methods", "single", "headrace-tuned"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        fine_tuning.main()
    return [line.split(" | ") for line in printed.getvalue().splitlines()[-2:]]


@pytest.mark.slow
def test_the_fine_tuning_benchmark_takes_a_file_and_gives_both_trainers_as_many_steps(tmp_path):
    dataset_of("messages", 50).to_json(tmp_path / "chats.jsonl")
    stock, ours = on_processes(1, fine_tuning_table, tmp_path)[0]
    assert stock[1] == ours[1] == "5" and float(ours[4]) == pytest.approx(float(stock[4]), abs=0.1)
