"""From a data set that TRL has prepared to a job's source, with the ids and labels that TRL's collator would give."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from headrace._wire.protocol import IGNORED_LABEL
from headrace.errors import UsageError
from headrace.integrations.transformers.bases import SIDES

REFERENCE = "ref_chosen_logps", "ref_rejected_logps"


def sft_source(dataset: Dataset, pad: int) -> dict[str, Any]:
    _check_prepared(dataset, "input_ids")
    columns = {"input_ids": {"pad": pad}, **({"labels": {}} if "labels" in dataset.column_names else {})}
    if "seq_lengths" in dataset.column_names:
        dataset = _mapped(dataset, [*columns, "seq_lengths"], _unpacked)
    return {"data": dataset.select_columns(list(columns)).with_format(None), "columns": columns}


def dpo_source(dataset: Dataset, pad: int, max_length: int | None, keep_end: bool) -> dict[str, Any]:
    _check_prepared(dataset, "prompt_ids")
    fields = [name for name in ("prompt_ids", "chosen_ids", "rejected_ids", *REFERENCE) if name in dataset.column_names]
    pairs = _mapped(dataset, fields, _pairs, max_length=max_length, keep_end=keep_end)
    columns = {name: {"pad": pad} if name.endswith("input_ids") else {} for name in pairs.column_names}
    return {"data": pairs, "columns": columns}


def _check_prepared(dataset: Dataset, field: str) -> None:
    if field not in dataset.column_names:
        raise UsageError(
            f"TRL does not prepare rows for `predict` or with `skip_prepare_dataset`, so they need `{field}`, and "
            f"have {dataset.column_names}; tokenize them with the data set's `map`"
        )


def _mapped(dataset: Dataset, fields: list[str], function: Any, **options: Any) -> Dataset:
    """By `map`, so that the result lies in the data set's cache and not in memory."""
    table = dataset.select_columns(fields).with_format("arrow")
    return table.map(function, batched=True, fn_kwargs=options, remove_columns=fields).with_format(None)


def _unpacked(packs: pa.Table) -> pa.Table:
    """The rows that TRL has packed, cut as it cut them. The loader packs them anew in each epoch."""
    offsets = np.r_[0, np.cumsum(_flat(packs["seq_lengths"]))]
    names = [name for name in packs.column_names if name != "seq_lengths"]
    return pa.table({name: pa.LargeListArray.from_arrays(offsets, _flat(packs[name])) for name in names})


def _pairs(rows: pa.Table, max_length: int | None, keep_end: bool) -> pa.Table:
    """Each side is the prompt and one completion, cut to `max_length`."""
    columns = {name: rows[name] for name in REFERENCE if name in rows.column_names}
    prompts = pc.list_value_length(rows["prompt_ids"]).to_numpy()
    for side in SIDES:
        completions = pc.list_value_length(rows[f"{side}_ids"]).to_numpy()
        whole = prompts + completions
        kept = np.minimum(whole, max_length or whole)
        offsets = np.r_[0, np.cumsum(kept)]
        row = np.repeat(np.arange(len(rows)), kept)
        position = np.arange(offsets[-1]) - offsets[row] + (whole - kept)[row] * keep_end
        in_prompt = position < prompts[row]
        # Where each token lies among all the prompts' tokens, followed by all the completions'.
        prompt_start, completion_start = np.cumsum(prompts) - prompts, np.cumsum(completions) - completions
        index = position + np.where(in_prompt, prompt_start[row], (prompts.sum() + completion_start - prompts)[row])
        ids = np.concatenate([_flat(rows["prompt_ids"]), _flat(rows[f"{side}_ids"])])[index]
        columns[f"{side}_input_ids"] = pa.LargeListArray.from_arrays(offsets, ids)
        columns[f"{side}_labels"] = pa.LargeListArray.from_arrays(offsets, np.where(in_prompt, IGNORED_LABEL, ids))
    return pa.table(columns)


def _flat(lists: pa.ChunkedArray) -> Any:
    return pc.list_flatten(lists).cast(pa.int32()).to_numpy()
