"""Ray Train, on a private Ray on this machine. Each worker opens a Loader of its own; no Ray Data set is involved.

    python examples/ray_train.py

Nothing listens beyond loopback. On a cluster, leave out `private_ray` and `torch_config`, and give the Loader the
address of a `headrace serve`.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import toy

import headrace
from headrace.integrations.evaluation import mean_loss
from headrace_server.cluster.private import private_ray


def train(config):
    import ray.train.torch

    model = ray.train.torch.prepare_model(toy.model())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    with headrace.Loader(config["job"], device=ray.train.torch.get_device()) as loader:
        schedule = headrace.optim.scheduler(optimizer, loader)
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        if checkpoint := ray.train.get_checkpoint():  # after a worker failed
            with checkpoint.as_directory() as folder:
                for name, state in torch.load(Path(folder, "state.pt"), map_location="cpu").items():
                    parts[name].load_state_dict(state)
        for epoch in loader.epochs():
            model.train()
            for step in epoch:
                for batch in step.no_sync(model):
                    (model(**batch).loss * batch.weight).backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            model.eval()
            loss = mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss)
            with tempfile.TemporaryDirectory() as folder:
                checkpoint = None
                if loader.rank == 0:
                    torch.save({name: part.state_dict() for name, part in parts.items()}, Path(folder, "state.pt"))
                    checkpoint = ray.train.Checkpoint.from_directory(folder)
                ray.train.report({"steps": loader.position, "loss": loss}, checkpoint)


def on_this_machine():
    """As Ray sets it up, torch's workers meet at a store that listens on every address. These meet in a file."""
    import ray.train.torch

    def join(rank, size, store):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        torch.distributed.init_process_group("nccl" if gpus else "gloo", store, rank=rank, world_size=size)

    class Backend(ray.train.torch.TorchConfig().backend_cls):
        def on_start(self, workers, _):
            size, store = len(workers), Path(tempfile.mkdtemp(dir=output), "store").absolute().as_uri()
            ray.get([workers.execute_single_async(rank, join, rank, size, store) for rank in range(size)])

    class Config(ray.train.torch.TorchConfig):
        backend_cls = Backend

    return Config()


output, gpus = toy.parser().parse_args().output, torch.cuda.device_count()
with private_ray(num_cpus=max(gpus, 2), num_gpus=gpus, log_to_driver=False):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    result = TorchTrainer(
        train,
        train_loop_config={"job": toy.job(output)},
        scaling_config=ScalingConfig(num_workers=gpus or 2, use_gpu=gpus > 0),
        torch_config=on_this_machine(),
        run_config=RunConfig(storage_path=str(output / "ray"), failure_config=FailureConfig(max_failures=1)),
    ).fit()
toy.report(result.metrics["steps"], result.metrics["loss"])
