"""A compiled model on fixed buckets: one graph for each shape, and never another.

python examples/compiled.py
"""

import torch
import toy

import headrace
from headrace.integrations.evaluation import mean_loss

parser = toy.parser()
parser.add_argument("--backend", default="inductor", help="torch.compile's")
options, device = parser.parse_args(), toy.device()
buckets = [{"length": 16, "rows": 32}, {"length": 32, "rows": 16}, {"length": toy.LONGEST, "rows": 8}]

model = toy.model().to(device)
optimizer = headrace.optim.adamw(model, lr=1e-2, weight_decay=0.01)
# With `fullgraph`, a graph past this limit is an error.
torch._dynamo.config.recompile_limit = len(buckets)
compiled = torch.compile(model, backend=options.backend, dynamic=False, fullgraph=True)

with headrace.Loader(toy.job(options.output) | {"batch": {"buckets": buckets}}, device=device) as loader:
    schedule = headrace.optim.scheduler(optimizer, loader)
    for step in loader:
        for batch in step:
            # The weight stays outside the graph, as each new value of a Python number would be compiled anew.
            (compiled(**batch).loss * batch.weight).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    toy.report(loader.position, mean_loss(loader.eval("valid"), lambda batch: model(**batch).loss))
