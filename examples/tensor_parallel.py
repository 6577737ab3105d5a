"""Tensor parallelism inside pairs of processes, and FSDP2 across them. The two of a pair read the same batches.

torchrun --standalone --nproc-per-node 4 examples/tensor_parallel.py
"""

import torch.distributed as distributed
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import headrace
from headrace.integrations.evaluation import mean_loss

output, device = toy.parser().parse_args().output, toy.device()
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
mesh = init_device_mesh(device.type, (distributed.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
model = toy.model().to(device)
for layer in model.model.layers:
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
    parallelize_module(layer.mlp, mesh["tp"], plan)
    fully_shard(layer, mesh=mesh["dp"])
fully_shard(model, mesh=mesh["dp"])
optimizer = headrace.optim.adamw(model, lr=1e-2, weight_decay=0.01, foreach=False)  # its tensors lie on two meshes

with headrace.Loader(toy.job(output), group=mesh["dp"], device=device) as loader:
    schedule = headrace.optim.scheduler(optimizer, loader)
    for step in loader:
        for batch in step:
            (model(**batch).loss * batch.weight).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    toy.report(loader.position, mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss, group=mesh["dp"]))

distributed.destroy_process_group()
