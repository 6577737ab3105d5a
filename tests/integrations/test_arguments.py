"""An argument that a job takes the place of is refused or warned of by name. One that agrees with the job is not."""

import re
import warnings

import pytest
import transformers
import trl
from datasets import Dataset

import headrace
from headrace.integrations.transformers import HeadraceTrainer
from tests.integrations.processes import on_processes
from tests.integrations.test_trainer import trainer_for
from tests.integrations.trl_support import config_of

pytestmark = pytest.mark.slow

UNUSED = {
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "data_seed": 5,
    "dataloader_drop_last": True,
    "dataloader_num_workers": 1,
    "dataloader_prefetch_factor": 3,
    "dataloader_persistent_workers": True,
    "dataloader_multiprocessing_context": "spawn",
    "dataloader_in_order": False,
    "train_sampling_strategy": "group_by_length",
    "length_column_name": "size",
    "average_tokens_across_devices": False,
    "lr_scheduler_kwargs": {"num_cycles": 2},
    "eval_do_concat_batches": False,
}
UNPREPARED = {
    "max_length": 8,
    "packing": True,
    "packing_strategy": "wrapped",
    "padding_free": True,
    "eval_packing": False,
    "pad_to_multiple_of": 8,
    "completion_only_loss": True,
    "dataset_text_field": "body",
    "dataset_num_proc": 2,
    "eos_token": "</s>",
}


def named_by(make, *args, **kwargs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make(*args, **kwargs)
    return sorted(
        re.match(r"`(\w+)", str(each.message))[1] for each in caught if each.category is headrace.HeadraceWarning
    )


def with_a_loader(job, folder, model):
    def given(**arguments):
        return lambda **usual: HeadraceTrainer(**usual, **arguments)

    assert named_by(trainer_for, job, folder) == []
    assert named_by(trainer_for, job, folder, **UNUSED) == sorted(UNUSED)
    assert named_by(trainer_for, job, folder, accelerator_config={"split_batches": True}) == ["split_batches"]
    sequential = {"train_sampling_strategy": "sequential", "data_seed": 5}
    assert named_by(trainer_for, job, folder, **sequential) == sorted(sequential)
    assert named_by(trainer_for, job | {"seed": 5, "shuffle": False}, folder, **sequential) == []
    packed = job | {"batch": {"max_tokens": 64, "layout": "packed"}}
    assert named_by(trainer_for, packed, folder, neftune_noise_alpha=5) == ["neftune_noise_alpha"]
    ordinary = given(eval_dataset=Dataset.from_dict({"input_ids": [[1, 2]]}))
    assert named_by(trainer_for, job, folder, ordinary, per_device_eval_batch_size=2) == []

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, mask_token="<user>")
    masking = transformers.DataCollatorForLanguageModeling(tokenizer)
    with pytest.raises(headrace.UsageError, match="set `loss: masked`"):
        trainer_for(job, folder, given(data_collator=masking))
    with pytest.raises(headrace.UsageError, match="set `loss: masked`"):
        HeadraceTrainer(None, None, masking, train_dataset=headrace.Loader(job))
    assert named_by(trainer_for, job, folder, given(data_collator=lambda rows: rows)) == ["data_collator"]


def test_the_trainers_arguments(reference, tmp_path, model_folder):
    on_processes(1, with_a_loader, reference.job, tmp_path, model_folder)


def with_trl(job, folder, model):
    def mine(kind, job=job, arguments=None, **settings):
        combined = type("Mine", (HeadraceTrainer, getattr(trl, f"{kind}Trainer")), {})
        config = config_of(kind, folder, **settings) if kind in ("SFT", "DPO") else None
        return combined(model, args=config, train_dataset=headrace.Loader(job), **arguments or {})

    assert named_by(mine, "SFT") == named_by(mine, "SFT", dataset_kwargs={"skip_prepare_dataset": True}) == []
    assert named_by(mine, "SFT", **UNPREPARED) == sorted(UNPREPARED)
    assert named_by(mine, "DPO", job | {"loss": "rows"}, loss_type=["sigmoid", "sft"]) == ["loss_type"]
    for make, message in [
        (lambda: mine("SFT", arguments={"formatting_func": str}), "`formatting_func` cannot"),
        (lambda: mine("SFT", job | {"loss": "rows"}), "SFTTrainer needs `loss: causal`"),
        (lambda: mine("DPO"), "DPOTrainer needs `loss: rows`"),
        (lambda: mine("DPO", job | {"loss": "rows"}).train(), "needs the columns `chosen_input_ids`"),
        (lambda: mine("DPO", precompute_ref_log_probs=True), "`precompute_ref_log_probs` needs a data set"),
        (lambda: mine("GRPO"), "GRPOTrainer repeats each prompt .* use TRL's class alone"),
        (lambda: mine("Reward"), "RewardTrainer makes its batches with a collator of its own"),
    ]:
        with pytest.raises(headrace.UsageError, match=message):
            make()


def test_trls_arguments_beside_a_loader(reference, tmp_path, model_folder):
    on_processes(1, with_trl, reference.job, tmp_path, model_folder)
