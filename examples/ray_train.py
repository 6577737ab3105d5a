"""Ray Train, on a private Ray on this machine. Each worker opens a Loader of its own; no Ray Data set is involved.

    python examples/ray_train.py

Ray stays on loopback, but the store where torch's workers meet listens on every address while they train.
On a cluster, leave out `private_ray`, and give the Loader the address of a `headrace serve`.
"""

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


output, gpus = toy.parser().parse_args().output, torch.cuda.device_count()
with private_ray(num_cpus=max(gpus, 2), num_gpus=gpus, log_to_driver=False):
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    result = TorchTrainer(
        train,
        train_loop_config={"job": toy.job(output)},
        scaling_config=ScalingConfig(num_workers=gpus or 2, use_gpu=gpus > 0),
        run_config=RunConfig(storage_path=str(output / "ray"), failure_config=FailureConfig(max_failures=1)),
    ).fit()
toy.report(result.metrics["steps"], result.metrics["loss"])
