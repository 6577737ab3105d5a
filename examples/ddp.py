"""Plain DDP. Run it again, and it resumes from its last checkpoint.

torchrun --standalone --nproc-per-node 2 examples/ddp.py
"""

import torch.distributed as distributed
import toy
from torch.nn.parallel import DistributedDataParallel

import headrace
from headrace.integrations.checkpoint import Checkpoints
from headrace.integrations.evaluation import mean_loss

output, device = toy.parser().parse_args().output, toy.device()
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
model = DistributedDataParallel(toy.model().to(device))
optimizer = headrace.optim.adamw(model, lr=1e-2, weight_decay=0.01)

with headrace.Loader(toy.job(output), device=device) as loader:
    schedule = headrace.optim.scheduler(optimizer, loader)
    checkpoints = Checkpoints(output / "ddp", loader, model, optimizer)
    checkpoints.resume()
    for step in loader:
        for batch in step.no_sync(model):
            (model(**batch).loss * batch.weight).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if loader.position % 25 == 0:
            checkpoints.save()
    model.eval()
    toy.report(loader.position, mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss))

distributed.destroy_process_group()
