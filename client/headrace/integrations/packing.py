"""Finds out whether a model keeps the rows of a packed batch apart. One that does not trains wrongly, in silence."""

import torch

from headrace.errors import UsageError

__all__ = ["check_packing"]

ROW = 8


def check_packing(model: torch.nn.Module) -> None:
    """Changes the first of two packed rows, and raises if the second one's output follows.

    The model takes Hugging Face's arguments. With a sharded model, every rank must call this.
    """
    device = next(model.parameters()).device
    ends = torch.tensor([0, ROW, 2 * ROW], dtype=torch.int32, device=device)
    positions = torch.arange(ROW, device=device).repeat(2)[None]
    ids = torch.arange(4, 4 + 2 * ROW, device=device)[None]
    changed = torch.cat([ids[:, ROW:].flip(1), ids[:, ROW:]], dim=1)
    rest = {"position_ids": positions, "cu_seq_lens_q": ends, "cu_seq_lens_k": ends, "use_cache": False}
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        with torch.no_grad():
            outputs = [model(input_ids=each, max_length_q=ROW, max_length_k=ROW, **rest) for each in (ids, changed)]
    finally:
        for module, training in modes:
            module.training = training
    before, after = (output if isinstance(output, torch.Tensor) else output[0] for output in outputs)
    # The first row may change how experts are batched, and so the rounding.
    rounding = 1e-5 if before.dtype in (torch.float32, torch.float64) and device.type == "cpu" else 2e-2
    if (before - after)[:, ROW:].abs().max() > rounding * before.abs().max():
        raise UsageError(
            f"{type(model).__name__} lets one row of a packed batch see another, so it would learn from the wrong "
            "context; use `layout: padded`"
        )
