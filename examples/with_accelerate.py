"""Accelerate. Run it again, and it resumes from its last checkpoint.

python examples/with_accelerate.py
torchrun --standalone --nproc-per-node 2 examples/with_accelerate.py
"""

import torch
import toy
from accelerate import Accelerator

import headrace
from headrace.integrations.accelerate import batches, prepare
from headrace.integrations.evaluation import mean_loss

output = toy.parser().parse_args().output
accelerator = Accelerator(cpu=not torch.cuda.is_available())
model = toy.model()
model, optimizer = accelerator.prepare(model, headrace.optim.adamw(model, lr=1e-2, weight_decay=0.01))

with prepare(accelerator, headrace.Loader(toy.job(output), device=accelerator.device)) as loader:
    schedule = headrace.optim.scheduler(optimizer, loader)
    if (checkpoint := output / "accelerate").exists():
        accelerator.load_state(checkpoint)
    for step in loader:
        for batch in batches(accelerator, step, model):
            accelerator.backward(model(**batch).loss * batch.weight)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if loader.position % 25 == 0:
            accelerator.save_state(checkpoint)
    model.eval()
    toy.report(loader.position, mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss))

accelerator.end_training()
