"""FSDP2 on packed batches, with sharded checkpoints. Run it again, on any number of processes, and it resumes.

torchrun --standalone --nproc-per-node 2 examples/fsdp2.py
"""

import torch.distributed as distributed
import toy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import headrace
from headrace.integrations.checkpoint import Checkpoints
from headrace.integrations.evaluation import mean_loss
from headrace.integrations.packing import check_packing

output, device = toy.parser().parse_args().output, toy.device()
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
model = toy.model()
check_packing(model)
for module in [*model.model.layers, model]:
    fully_shard(module, mesh=mesh)
optimizer = headrace.optim.adamw(model, lr=1e-2, weight_decay=0.01)

job = toy.job(output) | {"batch": {"max_tokens": 256, "layout": "packed"}}
with headrace.Loader(job, device=device) as loader:
    schedule = headrace.optim.scheduler(optimizer, loader)
    checkpoints = Checkpoints(output / "fsdp2", loader, model, optimizer)
    checkpoints.resume()
    for step in loader:
        # `step.no_sync(model)` would save traffic, but keep whole gradients in memory until the last batch.
        for batch in step:
            (model(**batch).loss * batch.weight).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if loader.position % 25 == 0:
            checkpoints.save()
    model.eval()
    toy.report(loader.position, mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss))

distributed.destroy_process_group()
