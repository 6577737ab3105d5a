"""What the tests' processes import once, before they are forked."""

import importlib

for name in [
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "transformers.models.llama.modeling_llama",
    "headrace.integrations.checkpoint",
    "headrace.integrations.lightning",
    "headrace.integrations.transformers",
    "headrace.integrations.trl",
    "headrace_server.local",
]:
    importlib.import_module(name)
