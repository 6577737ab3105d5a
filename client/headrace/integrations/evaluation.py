"""The loss of an evaluation set, for loops of your own."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as distributed

from headrace.batch import Batch

__all__ = ["mean_loss"]


def mean_loss(
    steps: Iterable[Iterable[Batch]], loss_of: Callable[[Batch], torch.Tensor], *, group: Any = None
) -> float:
    """The mean over every target of the set, on all ranks. `loss_of` gives one batch's mean loss.

    Every process of `group` must call it. A mean of the batches' means would depend on how the rows were batched.
    """
    sums, targets = [], 0
    with torch.no_grad():
        for step in steps:
            for batch in step:
                loss = loss_of(batch)  # for a dummy too, as a sharded model needs every rank in each forward pass
                if batch.targets:
                    sums.append(loss.float() * batch.targets)
                    targets += batch.targets
    totals = [(math.fsum(torch.stack(sums).flatten().tolist()) if sums else 0.0, targets)]
    if distributed.is_available() and distributed.is_initialized():
        group = group.get_group() if hasattr(group, "get_group") else group
        own, totals = totals[0], totals * distributed.get_world_size(group)
        distributed.all_gather_object(totals, own, group)
    total, count = map(math.fsum, zip(*totals))
    return total / count if count else math.nan
