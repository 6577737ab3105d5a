"""Cuts every sequence of a batch among the peers of context parallelism."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from headrace._wire.frames import Array
from headrace._wire.protocol import IGNORED_LABEL
from headrace.errors import UsageError
from headrace.job.roles import LABELS
from headrace_proto.v1 import headrace_pb2 as pb

SHIFTED, POSITIONS = "shift_labels", "position_ids"
SEQUENCE_KEYS = "cu_seq_lens_", "max_length_"


class Shard(NamedTuple):
    inputs: dict[str, Any]
    tokens: int
    targets: int
    all_targets: int  # of all peers


def shard_of(
    inputs: Mapping[str, Any], real: torch.Tensor, layout: pb.SourceLayout, parts: list[int], of: int
) -> Shard:
    """These `parts` of each sequence, which is cut into `of` equal ones. `real` is the batch's mask."""
    whole = {name: own for name, own in inputs.items() if layout.packed or not name.startswith(SEQUENCE_KEYS)}
    ends = whole["cu_seq_lens_q"].tolist() if layout.packed else [0, real.shape[1]]
    causal, pads = layout.causal, {own.name: own.pad_float or own.pad_integer for own in layout.columns}
    if not causal and layout.packed and (np.diff(ends) % of).any():
        raise UsageError(f"only a causal model ignores the padding that makes packed rows divide by {of}; use `padded`")
    if causal:  # before the cut, as a part's last token predicts the first of another peer's
        whole[SHIFTED] = torch.nn.functional.pad(whole[LABELS][:, 1:], (0, 1), value=IGNORED_LABEL)
    whole.setdefault(POSITIONS, torch.arange(real.shape[1], device=real.device).expand_as(real))
    slots, beyond, sizes = _slots(np.array(ends), parts, of)
    taken, past_end = (torch.from_numpy(own).to(real.device) for own in (slots, beyond))

    def cut(name: str, value: torch.Tensor) -> torch.Tensor:
        own = value.index_select(1, taken)
        if name == POSITIONS:
            return own + past_end
        pad = IGNORED_LABEL if name in (LABELS, SHIFTED) else pads.get(name, 0)
        return own.masked_fill_((past_end > 0).view(1, -1, *[1] * (own.ndim - 2)), pad)

    per_token = [name for name, own in whole.items() if isinstance(own, torch.Tensor) and own.ndim > 1]
    for name in per_token:
        if whole[name].shape[:2] != real.shape:
            raise UsageError(f"{name!r} does not line up with the tokens, so it has no parts; remove it from the batch")
    shard = whole | {name: cut(name, whole[name]) for name in per_token}
    if layout.packed:
        own_ends = torch.tensor([0, *np.cumsum(sizes).tolist()], dtype=torch.int32, device=real.device)
        shard |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), own_ends)
        shard |= dict.fromkeys(("max_length_q", "max_length_k"), int(sizes.max()))
    counted = (own[SHIFTED if causal else LABELS].ne(IGNORED_LABEL).sum() for own in (shard, whole))
    return Shard(shard, *torch.stack([cut("", real).sum(), *counted]).tolist())


def _slots(ends: Array, parts: list[int], of: int) -> tuple[Array, Array, Array]:
    """The slots to take, how far each lies past its sequence's end, and how many each sequence gives."""
    part_sizes = -(-np.diff(ends) // of)
    runs = np.repeat(part_sizes, len(parts))
    starts = (ends[:-1, None] + part_sizes[:, None] * np.array(parts)).ravel()
    wanted = np.arange(runs.sum()) + np.repeat(starts - (np.cumsum(runs) - runs), runs)
    slots = np.minimum(wanted, np.repeat(ends[1:] - 1, part_sizes * len(parts)))
    return slots, wanted - slots, part_sizes * len(parts)
