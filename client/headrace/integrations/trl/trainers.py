"""TRL prepares the rows as it always does, and a Loader over them makes the batches."""

import copy
import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from datasets import Dataset, IterableDataset
from transformers import DataCollatorForSeq2Seq
from trl.trainer import dpo_trainer, sft_trainer

from headrace.errors import StateError, UsageError
from headrace.integrations.transformers import HeadraceTrainer
from headrace.integrations.transformers.arguments import Unused, warn, warn_of
from headrace.integrations.transformers.bases import base_of
from headrace.integrations.trl.jobs import job_of, merged
from headrace.integrations.trl.rows import dpo_source, sft_source
from headrace.loader import Evaluation, Loader

Keys = dict[str, Any]
# Where `trainer.args` keeps the accumulation, for a trainer that is made from them.
ROUNDS = "headrace_accumulate"
# Those that decide the job.
JOB_ARGUMENTS = (
    *("num_train_epochs", "max_steps", "gradient_accumulation_steps", "data_seed", "train_sampling_strategy"),
    *("dataloader_drop_last", "packing", "padding_free", "pad_to_multiple_of"),
)


class DatasetTrainer(HeadraceTrainer):
    """A HeadraceTrainer that makes its `loader` from the data sets that the class behind it has prepared."""

    _trl: Any  # that class
    _loss: str
    _collators: tuple[type, ...]  # those that do nothing but what the loader does

    def __init__(
        self, *args: Any, batch: Mapping[str, Any] | None = None, job: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        names = list(inspect.signature(self._trl.__init__).parameters)[1:]
        given = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
        self._keys: Keys | None = None
        self._sets: list[tuple[Dataset, Evaluation]] = []
        if isinstance(given.get("train_dataset"), Loader):
            if batch is not None or job is not None:
                raise UsageError("a Loader has its job already; move `batch` and `job` into that")
            super().__init__(**given)
            return
        self._keys = _keys_of(batch, job)
        self._check_given(given)
        self._base = base_of(type(self))
        config = given.get("args")
        rounds = getattr(config, "gradient_accumulation_steps", 1)
        rounds = getattr(config, ROUNDS, 1) if rounds == 1 else rounds
        self._copied_config = config if rounds != 1 else None
        if self._copied_config:
            given["args"] = copy.copy(config)  # as we are about to change it
            vars(given["args"]).update({"gradient_accumulation_steps": rounds, ROUNDS: rounds})
        if given.get("eval_dataset") is None:
            given["eval_dataset"] = {}  # `job` may have sets, so the Trainer must not yet miss them
        super(HeadraceTrainer, self).__init__(**given)
        self._open()
        self._opened_with = self._inputs()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().train(*args, **kwargs)
        except StateError as error:
            if self._keys is None or "pad_multiple" not in str(error):
                raise
            cause, *entry = str(error).split(".\n", 1)  # the entry of `changes` stays last, to be pasted
            cause += ". It comes from `pad_to_multiple_of`, whose default depends on the GPU"
            raise StateError(".\n".join([cause, *entry])) from None

    def get_train_dataloader(self) -> Any:
        for name, now in self._inputs().items() if self._keys is not None else ():
            if now is not self._opened_with[name] and now != self._opened_with[name]:
                raise UsageError(
                    f"{name} was changed after the trainer was made, and the steps are planned already; "
                    "make the change first, or make a new trainer with the changed value"
                )
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str) and isinstance(self.eval_dataset, dict):
            chosen = self.eval_dataset[chosen]
        return super().get_eval_dataloader(self._steps_of(chosen))

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        return super().get_test_dataloader(self._steps_of(test_dataset))

    def _source(self, dataset: Dataset) -> Keys:
        raise NotImplementedError

    def _is_packed(self, training: bool) -> bool:
        return False

    def _inputs(self) -> Keys:
        """What a later change would not reach."""
        found = {f"`{name}`": getattr(self, name) for name in ("train_dataset", "data_collator")}
        found |= {f"`args.{name}`": getattr(self.args, name, None) for name in JOB_ARGUMENTS}
        if config := self._copied_config:
            found |= {f"the config's `{own.name}`": getattr(config, own.name) for own in dataclasses.fields(config)}
        return found

    def _check_given(self, given: Keys) -> None:
        collator = given.get("data_collator")
        if collator is not None and type(collator) not in self._collators:
            raise UsageError(
                f"`data_collator` is a {type(collator).__name__}, but the loader makes the batches and never calls it; "
                "remove it, and make the ids and labels beforehand with the data set's `map`"
            )
        sets = given.get("eval_dataset")
        for dataset in given.get("train_dataset"), *(sets.values() if isinstance(sets, dict) else [sets]):
            _check_dataset(dataset)

    def _open(self) -> None:
        assert self._keys is not None
        sets = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"valid": self.eval_dataset}
        rows = self._rows(self.train_dataset, {str(name): dataset for name, dataset in sets.items()})
        loader = self._loader_of(job_of(self.args, rows, self._keys))
        self._sets = [(dataset, loader.eval(str(name))) for name, dataset in sets.items()]
        if others := {name: loader.eval(name) for name in loader.job.eval if name not in map(str, sets)}:
            self.eval_dataset = {**sets, **others} if sets or len(others) > 1 else next(iter(others.values()))
        elif not sets:
            self.eval_dataset = None
            self._validate_args()
        self.args.gradient_accumulation_steps = 1  # a step holds them all
        self._follow(loader, map(loader.eval, loader.job.eval))
        overridden = self._is_packed(True) and loader.job.batch.layout != "packed"
        warn_of(
            self.args, [Unused(name, "`batch` has another layout", overridden) for name in ("packing", "padding_free")]
        )

    def _rows(self, train: Any, sets: Mapping[str, Any]) -> Keys:
        assert self._keys is not None
        stated = self._keys.get("batch", {})
        batch: Keys = {}
        own: Keys = {}
        if not stated.get("buckets"):
            if multiple := getattr(self.data_collator, "pad_to_multiple_of", None) or self.args.pad_to_multiple_of:  # type: ignore[attr-defined]
                batch["pad_multiple"] = multiple
            if self._is_packed(True):
                batch["layout"] = "packed"
            if getattr(self.args, "eval_packing", None) is not None:
                own["batch"] = {"layout": "packed" if self._is_packed(False) else "padded"}
        with self.args.main_process_first(desc="making the rows"):
            sources = {"train": self._source(train)}
            evaluated = {name: self._source(dataset) | own for name, dataset in sets.items()}
        return {"loss": self._loss, "sources": sources, "eval": evaluated, "batch": batch}

    def _steps_of(self, dataset: Any) -> Any:
        """For a data set that is first seen in `evaluate` or `predict`, a loader of its own."""
        if self._keys is None or not isinstance(dataset, Dataset):
            return dataset
        if known := [steps for each, steps in self._sets if each is dataset]:
            return known[0]
        _check_dataset(dataset)
        limits: Keys = {key: self._keys[key] for key in ("batch", "ramp") if key in self._keys}
        job = merged(self._rows(dataset, {"valid": dataset}), limits)
        job["batch"] = {key: value for key, value in job["batch"].items() if key != "drop_remainder"}
        with warnings.catch_warnings():  # a job needs a source, so the set stands in for one
            warnings.filterwarnings("ignore", ".* is trained on, and is also in the evaluation set")
            len(steps := self._loader_of(job).eval("valid"))
        return steps

    def _loader_of(self, job: Keys) -> Loader:
        device = self.args.device if self.args.device.type == "cuda" else "cpu"
        return Loader(job, device=device, split_size=self.get_tp_size())


class SFTTrainer(DatasetTrainer, sft_trainer.SFTTrainer):
    """TRL's class, with two more arguments: `batch` holds the limits of one batch, and `job` any further job keys."""

    _trl, _loss = sft_trainer.SFTTrainer, "causal"
    _collators = sft_trainer.DataCollatorForLanguageModeling, DataCollatorForSeq2Seq

    def _check_given(self, given: Keys) -> None:
        super()._check_given(given)
        if isinstance(given.get("data_collator"), DataCollatorForSeq2Seq):
            warn("`data_collator` (DataCollatorForSeq2Seq) is not used, as the loader pads the rows; remove it")

    def _source(self, dataset: Dataset) -> Keys:
        return sft_source(dataset, getattr(self.data_collator, "pad_token_id", self._tokenizer.pad_token_id) or 0)

    def _is_packed(self, training: bool) -> bool:
        args: Any = self.args
        packing = args.packing if training or args.eval_packing is None else args.eval_packing
        # `wrapped` gives rows of one length, which need no packing.
        flattens = args.padding_free or getattr(self.data_collator, "padding_free", False)
        return bool(flattens or (packing and args.packing_strategy != "wrapped"))


class DPOTrainer(DatasetTrainer, dpo_trainer.DPOTrainer):
    """TRL's class, with two more arguments: `batch` holds the limits of one batch, and `job` any further job keys."""

    _trl, _loss = dpo_trainer.DPOTrainer, "rows"
    _collators = (dpo_trainer.DataCollatorForPreference,)

    def _source(self, dataset: Dataset) -> Keys:
        collator: Any = self.data_collator  # TRL truncates there
        return dpo_source(dataset, collator.pad_token_id, collator.max_length, collator.truncation_mode == "keep_end")


def _keys_of(batch: Mapping[str, Any] | None, job: Mapping[str, Any] | None) -> Keys:
    for name, value in ("batch", batch), ("job", job):
        if not isinstance(value, Mapping | None):
            raise UsageError(f'`{name}` is a {type(value).__name__}; pass a dict, as in `batch={{"max_tokens": 8192}}`')
    keys = merged(job or {}, {"batch": batch} if batch else {})
    if not keys.keys() & {"batch", "ramp"}:
        raise UsageError(
            'the trainer needs the limits of a batch, as in `batch={"max_tokens": 8192}`; for steps of the same size '
            "as before, take `per_device_train_batch_size` times the mean length of a row"
        )
    return keys


def _check_dataset(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset):
        raise UsageError(
            "the data set is an IterableDataset, and the loader needs every row's length before step 0; load it "
            "without `streaming=True`, or pass a headrace.Loader over its files"
        )
    if not isinstance(dataset, Dataset):
        return  # TRL says what it takes
    if dataset.format["type"] == "custom":
        raise UsageError("the data set has `with_transform`, and the loader reads its stored rows; apply it with `map`")
    if images := {"image", "images"} & set(dataset.column_names):
        raise UsageError(
            f"the data set has `{images.pop()}`, whose tokens TRL makes only in its collator, so the rows' lengths are "
            "not known; use TRL's own trainer"
        )
