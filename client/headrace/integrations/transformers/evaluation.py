"""The Trainer's evaluation, over Headrace steps.

Its own loop takes the mean of the batches' means, and gathers as if every rank had as many rows. This one weights by
targets, leaves out dummies and filler rows, and returns predictions in the order of the files.
"""

import functools
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object, recursively_apply
from transformers import EvalPrediction, Trainer
from transformers.trainer_pt_utils import nested_concat, nested_numpify
from transformers.trainer_utils import EvalLoopOutput, denumpify_detensorize

from headrace._wire.frames import Array
from headrace.batch import Batch
from headrace.integrations.evaluation import mean_loss
from headrace.integrations.transformers.arguments import check_metrics
from headrace.integrations.transformers.bases import Base
from headrace.loader import Evaluation

# A batch's rows as [id, offset] (None if its tensors have no line for each), its predictions and its labels.
Part = tuple[Array | None, Any, Any]


def evaluate_steps(
    trainer: Trainer,
    base: Base,
    steps: Evaluation,
    rank: int,
    loss_only: bool | None,
    ignore_keys: list[str] | None,
    prefix: str,
) -> EvalLoopOutput:
    args, model = trainer.args, trainer.model
    loss_only = args.prediction_loss_only if loss_only is None else loss_only
    check_metrics(trainer)
    trainer.callback_handler.eval_dataloader = steps
    parts: list[Part] = []
    rows, has_loss = 0, True

    def loss_of(batch: Batch) -> torch.Tensor:
        nonlocal has_loss
        base.convert(batch)
        with base.running(trainer, batch):
            loss, logits, labels = trainer.prediction_step(model, batch, loss_only, ignore_keys)  # type: ignore[arg-type]
        if logits is not None and not batch.is_dummy:
            if trainer.preprocess_logits_for_metrics:
                logits = trainer.preprocess_logits_for_metrics(logits, labels)  # type: ignore[arg-type]
            parts.append(_part(batch, logits, labels, base.joins_pairs or "cu_seq_lens_q" in batch))
        has_loss = loss is not None
        return torch.zeros(()) if loss is None else loss

    def announced() -> Any:
        nonlocal rows
        for step in steps:
            yield step
            rows += step.rows
            trainer.control = trainer.callback_handler.on_prediction_step(args, trainer.state, trainer.control)

    loss = mean_loss(announced(), loss_of)
    # By data-parallel rank, so that model-parallel peers count once.
    predictions, labels = _joined([part for own in dict(gather_object([(rank, parts)])).values() for part in own])
    metrics: dict[str, Any] = {}
    if trainer.compute_metrics and predictions is not None and labels is not None:
        metrics = denumpify_detensorize(trainer.compute_metrics(EvalPrediction(predictions, labels)))  # type: ignore[no-untyped-call]
    metrics |= {"loss": loss} if has_loss else {}
    named = {f"{prefix}_{key.removeprefix(f'{prefix}_')}": value for key, value in metrics.items()}
    return EvalLoopOutput(predictions, labels, named, rows)


def _part(batch: Batch, logits: Any, labels: Any, joined: bool) -> Part:
    rows = None if joined else np.stack([batch.row_ids, batch.offsets], axis=1)
    real = slice(None if rows is None else len(rows))
    kept = recursively_apply(lambda each: nested_numpify(each[real] if each.ndim else each), (logits, labels))  # type: ignore[no-untyped-call]
    return rows, kept[0], kept[1]


def _joined(parts: list[Part]) -> tuple[Any, Any]:
    if not parts:
        return None, None
    rows, logits, labels = zip(*parts)
    joined = _concatenated(logits), None if labels[0] is None else _concatenated(labels)
    if rows[0] is None:
        return joined
    order = np.lexsort(np.concatenate(rows).T[::-1])
    by_row = functools.partial(recursively_apply, test_type=lambda each: isinstance(each, np.ndarray))
    ordered: tuple[Any, Any] = by_row(lambda each: each[order] if len(each) == len(order) else each, joined)
    return ordered


def _concatenated(pieces: tuple[Any, ...]) -> Any:
    """By halves: joining one piece at a time would copy the first ones again for each."""
    if len(pieces) == 1:
        return pieces[0]
    half = len(pieces) // 2
    return nested_concat(_concatenated(pieces[:half]), _concatenated(pieces[half:]), padding_index=-100)  # type: ignore[no-untyped-call]
