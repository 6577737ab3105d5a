"""Keeps what a Trainer gathers and averages right, when ranks have unequal rows and some batches are dummies."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply

from headrace.batch import Batch


@contextlib.contextmanager
def gathering_real_rows(accelerator: Any, batch: Batch) -> Iterator[None]:
    """Lets `accelerator.gather` take any number of rows from each rank, and none from a dummy.

    Its own needs equal shapes, and otherwise hangs or fails.
    """
    equal, replaced = accelerator.gather, "gather" in vars(accelerator)

    def gather(tensor: torch.Tensor) -> torch.Tensor:
        if accelerator.num_processes == 1 and not batch.is_dummy:
            return tensor  # with its gradient, as Accelerate gives it
        rows: torch.Tensor = torch.atleast_1d(tensor)[: 0 if batch.is_dummy else None]
        if accelerator.num_processes == 1:
            return rows
        counts = equal(torch.tensor([len(rows)], device=rows.device)).tolist()
        padded = rows.new_zeros((max(1, *counts), *rows.shape[1:]))
        padded[: len(rows)] = rows.detach()
        return torch.cat([part[:count] for part, count in zip(equal(padded).chunk(len(counts)), counts)])

    accelerator.gather = lambda tensors: recursively_apply(gather, tensors, error_on_other_type=True)
    try:
        yield
    finally:
        if replaced:
            accelerator.gather = equal
        else:
            del accelerator.gather


class WeightedMeans:
    """TRL appends a mean for each batch to its lists, and logs their plain mean. That suits batches of one size.

    This keeps a single value in each list, which is the mean as if all the batches since the last log were one.
    """

    def __init__(self) -> None:
        self._weights: dict[tuple[str, str], float] = {}

    @contextlib.contextmanager
    def updating(
        self, metrics: Mapping[str, dict[str, list[float]]], weight_of: Callable[[str], float]
    ) -> Iterator[None]:
        known = {(mode, name): len(values) for mode, lists in metrics.items() for name, values in lists.items()}
        yield
        for mode, lists in metrics.items():
            for name, values in lists.items():
                count = known.get((mode, name), 0)
                if not (new := values[count:]):  # a total, which TRL replaces
                    continue
                before = self._weights.get((mode, name), 0) if count else 0
                weight = weight_of(name)
                if not before:
                    values[:] = new if len(new) == 1 else [sum(new) / len(new)]
                elif weight:
                    values[:] = [(values[0] * before + sum(new) / len(new) * weight) / (before + weight)]
                else:
                    del values[count:]
                self._weights[mode, name] = before + weight
