"""What HeadraceTrainer does for the class behind it, as in `class Mine(HeadraceTrainer, trl.SFTTrainer)`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import Trainer

from headrace._wire.protocol import IGNORED_LABEL
from headrace.batch import Batch
from headrace.errors import UsageError
from headrace.integrations.transformers.arguments import Unused, is_packed, warn, warn_of
from headrace.integrations.transformers.metrics import WeightedMeans, gathering_real_rows
from headrace.job import Job

SIDES = "chosen", "rejected"
# Their value for a pair depends on the other pairs in its batch.
BATCH_LOSSES = "sft", "aot", "aot_unpaired"


class Base:
    """The Trainer itself, and subclasses that leave the data to it."""

    joins_pairs = False

    def stand_in(self, job: Job) -> Any:
        """The `train_dataset` that the class is made with."""
        return None

    def check(self, trainer: Any, job: Job) -> None:
        pass

    def check_preparation(self, args: Any, given: dict[str, Any], job: Job) -> None:
        """For a Loader of the user's, whose rows the class never prepares."""

    def convert(self, batch: Batch) -> None:
        """Gives a batch the keys that the class expects, in place."""

    @contextlib.contextmanager
    def running(self, trainer: Any, batch: Batch) -> Iterator[None]:
        """Surrounds the class's work on one batch."""
        with gathering_real_rows(trainer.accelerator, batch):
            yield


class Trl(Base):
    name: str
    loss: str

    def __init__(self) -> None:
        self._means = WeightedMeans()

    def check(self, trainer: Any, job: Job) -> None:
        for name, source in [*job.sources.items(), *job.eval.items()]:
            if job.loss_of(source) != self.loss:
                raise UsageError(
                    f"{self.name} needs `loss: {self.loss}`, and the job's {name!r} has `{job.loss_of(source)}`; set it"
                )
        multiple = trainer.args.pad_to_multiple_of
        differs = isinstance(multiple, int) and job.batch.pad_multiple % multiple > 0 and not job.batch.buckets
        warn_of(trainer.args, [Unused("pad_to_multiple_of", "set `batch.pad_multiple`", differs)])

    def check_preparation(self, args: Any, given: dict[str, Any], job: Job) -> None:
        limits = [source.chunk or source.max_length for source in job.sources.values()]
        exceeds = any(limit is None or limit > (getattr(args, "max_length", None) or limit) for limit in limits)
        columns = "the job's `columns` make the ids and labels; remove it"
        unused = [
            Unused("max_length", "set the source's `max_length` and `too_long`", exceeds),
            Unused("truncation_mode", "set the source's `too_long`"),
            Unused("chat_template_path", "it changes only the saved tokenizer; also set the source's `chat_template`"),
            Unused("eos_token", "it changes only the saved tokenizer; give the source a tokenizer that has it"),
            Unused("pad_token", "set the column's `pad`"),
            Unused("shuffle_dataset", "set the job's `shuffle`", not job.shuffle),
            Unused("eval_packing", "set the evaluation set's `batch.layout`"),
            Unused("packing_strategy", "set the source's `too_long` or `chunk`"),
            *(Unused(name, "set `batch.layout: packed`", not is_packed(job)) for name in ("packing", "padding_free")),
            *(Unused(name, columns) for name in ("assistant_only_loss", "completion_only_loss", "dataset_text_field")),
            Unused("dataset_num_proc", "the loader prepares the rows; remove it"),
        ]
        warn_of(args, unused)
        if given.get("formatting_func"):
            raise UsageError("`formatting_func` cannot change a Loader's rows; give the job's column a `template`")

    @contextlib.contextmanager
    def running(self, trainer: Any, batch: Batch) -> Iterator[None]:
        with super().running(trainer, batch):
            own = self._counts(batch).to(trainer.args.device)
            counts = trainer.accelerator.gather(own[None]).sum(0).tolist()
            with self._means.updating(trainer._metrics, lambda metric: self._weight(metric, counts)):
                yield

    def _counts(self, batch: Batch) -> torch.Tensor:
        return torch.tensor([batch.targets])

    def _weight(self, metric: str, counts: list[int]) -> float:
        """What a metric is a mean over, in one round."""
        return counts[0]


class Sft(Trl):
    name, loss = "SFTTrainer", "causal"

    def stand_in(self, job: Job) -> Any:
        from datasets import Dataset

        # For chats, TRL also makes generation stop at the end of a turn.
        columns = [column for source in job.sources.values() for column in (source.columns or {}).values()]
        chat = {"messages": [{"role": "user", "content": ""}]} if any(column.chat for column in columns) else {}
        return Dataset.from_list([{"input_ids": [0], "labels": [0], **chat}])


class Dpo(Trl):
    name, loss = "DPOTrainer", "rows"
    joins_pairs = True
    _pad = 0

    def stand_in(self, job: Job) -> Any:
        from datasets import Dataset

        return Dataset.from_list([{"prompt_ids": [0], "chosen_ids": [0], "rejected_ids": [0]}])

    def check(self, trainer: Any, job: Job) -> None:
        super().check(trainer, job)
        self._pad = trainer._tokenizer.pad_token_id
        if job.batch.shapes or job.batch.buckets:
            warn("filler rows would count as pairs and are removed, so `shapes` and `buckets` fix only the widths")
        for kind in sorted(set(trainer.loss_types) & set(BATCH_LOSSES)):
            warn(
                f"`loss_type` {kind!r} is computed over a batch's pairs together, and those are now of like length; "
                'for pairs at random, use `batch={"max_rows": ..., "pool": 0}`'
            )

    def check_preparation(self, args: Any, given: dict[str, Any], job: Job) -> None:
        if getattr(args, "precompute_ref_log_probs", False):
            raise UsageError("`precompute_ref_log_probs` needs a data set to add them to; pass one, or turn it off")
        super().check_preparation(args, given, job)

    def convert(self, batch: Batch) -> None:
        """TRL takes the chosen rows and then the rejected ones, in one tensor."""
        roles = "input_ids", "attention_mask", "labels"
        missing = [name for side in SIDES for role in roles if (name := f"{side}_{role}") not in batch]
        if missing or any(f"{side}_position_ids" in batch for side in SIDES):
            raise UsageError(
                f"DPOTrainer needs the columns `chosen_input_ids` and `rejected_input_ids`, each with its labels and "
                f"padded on the right, but source {batch.source!r} serves {list(batch)}; write, for each side, "
                "`chosen_input_ids: {chat: [prompt, chosen], train_on: last}`"
            )
        # A filler row would count in TRL's mean over the pairs.
        pairs = max(len(batch.row_ids), 1)
        sides = {role: [batch.pop(f"{side}_{role}")[:pairs] for side in SIDES] for role in roles}
        batch.update({name: value[:pairs] for name, value in batch.items()})
        batch["input_ids"] = _stacked(sides["input_ids"], self._pad)
        batch["attention_mask"] = _stacked(sides["attention_mask"], 0)
        batch["completion_mask"] = (_stacked(sides["labels"], IGNORED_LABEL) != IGNORED_LABEL).long()

    def _counts(self, batch: Batch) -> torch.Tensor:
        targets: torch.Tensor = batch["completion_mask"][:, 1:].reshape(2, -1).sum(1)
        return torch.cat([targets, targets.new_tensor([batch.targets])])

    def _weight(self, metric: str, counts: list[int]) -> float:
        chosen, rejected, pairs = counts
        by_token = {"logits/chosen": chosen, "mean_token_accuracy": chosen, "logits/rejected": rejected}
        return (by_token | {"entropy": chosen + rejected}).get(metric, pairs)


def base_of(kind: type) -> Base:
    """By name, since TRL need not be installed."""
    trainers = [each for each in kind.__mro__ if issubclass(each, Trainer) and each.__module__.startswith("trl.")]
    name = next((each.__name__ for each in trainers if not each.__name__.endswith("BaseTrainer")), None)
    if name is None:
        return Base()
    for known in Sft, Dpo:
        if name == known.name:
            return known()
    reason = "makes its batches with a collator of its own"
    if any(hasattr(kind, method) for method in ("_generate_and_score_completions", "_generate")):
        reason = (
            "repeats each prompt over the ranks with a sampler of its own, and its cost lies in completions whose "
            "lengths nobody knows beforehand"
        )
    raise UsageError(
        f"{name} {reason}, so it cannot take a Loader's steps; use TRL's class alone, with a data set. "
        "Of TRL's trainers, SFTTrainer and DPOTrainer work with Headrace"
    )


def _stacked(sides: list[torch.Tensor], pad: int) -> torch.Tensor:
    width = max(side.shape[1] for side in sides)
    return torch.cat([torch.nn.functional.pad(side, (0, width - side.shape[1]), value=pad) for side in sides])
