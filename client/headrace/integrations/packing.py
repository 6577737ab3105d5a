"""Finds out whether a model keeps the rows of a packed batch apart. One that does not trains wrongly, in silence."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from headrace.errors import HeadraceWarning, UsageError

__all__ = ["check_packing"]

ROW = 8


def check_packing(model: torch.nn.Module) -> None:
    """Packs two rows, and raises unless the second one's output has a gradient of exactly zero in the first.

    The model takes Hugging Face's arguments. With a sharded model, every rank must call this.
    """
    model = _unwrapped(model)
    gradients = _gradients_of_second_row(model)
    if not any(each[:, ROW:].any() for each in gradients) or not all(each.isfinite().all() for each in gradients):
        warnings.warn(
            f"cannot tell whether {type(model).__name__} keeps the rows of a packed batch apart, as no finite gradient "
            "reaches its embeddings; if in doubt, use `layout: padded`",
            HeadraceWarning,
            stacklevel=2,
        )
    elif any(each[:, :ROW].any() for each in gradients):
        raise UsageError(
            f"{type(model).__name__} lets one row of a packed batch see another, so it would learn from the wrong "
            "context; use `layout: padded`"
        )


def _gradients_of_second_row(model: torch.nn.Module) -> list[torch.Tensor]:
    """With respect to the embedded tokens. No parameter gets a gradient, and frozen ones are no obstacle."""
    device = next(model.parameters()).device
    ends = torch.tensor([0, ROW, 2 * ROW], dtype=torch.int32, device=device)
    inputs = {
        "input_ids": torch.arange(4, 4 + 2 * ROW, device=device)[None],
        "position_ids": torch.arange(ROW, device=device).repeat(2)[None],
        "cu_seq_lens_q": ends,
        "cu_seq_lens_k": ends,
        "max_length_q": ROW,
        "max_length_k": ROW,
        "use_cache": False,
    }
    probes: list[torch.Tensor] = []

    def add_probe(module: Any, args: Any, embedded: torch.Tensor) -> torch.Tensor:
        if embedded.shape[:2] != (1, 2 * ROW):
            return embedded
        probes.append(torch.zeros_like(embedded, requires_grad=True))
        return embedded + probes[-1]

    with contextlib.ExitStack() as stack, torch.enable_grad():
        stack.enter_context(_evaluating(model))
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        for embedding in _embeddings(model):
            stack.enter_context(embedding.register_forward_hook(add_probe))
        output = model(**inputs)
        second = (output if isinstance(output, torch.Tensor) else output[0])[:, -ROW:]
        if probes and second.requires_grad:
            # A plain sum would be constant after a normalisation.
            direction = torch.randn(second.shape, generator=torch.Generator().manual_seed(0))
            second.backward(direction.to(second.device, second.dtype), inputs=probes)
    return [probe.grad for probe in probes if probe.grad is not None]


def _unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    """DDP and DeepSpeed's engine would take our backward pass for one of training."""
    if any(kind.__name__ in ("DistributedDataParallel", "DeepSpeedEngine") for kind in type(model).__mro__):
        return _unwrapped(model.get_submodule("module"))
    return _unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def _embeddings(model: Any) -> list[torch.nn.Module]:
    if hasattr(model, "get_input_embeddings"):
        return [model.get_input_embeddings()]
    return [module for module in model.modules() if isinstance(module, torch.nn.Embedding)]


@contextlib.contextmanager
def _evaluating(model: torch.nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        for module, training in modes:
            module.training = training
