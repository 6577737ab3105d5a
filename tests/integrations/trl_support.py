"""A tiny model in a folder, rows in each of TRL's forms, and TRL's own trainers as the reference."""

import os
import signal

import numpy as np
import torch
import trl
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from tests.integrations.reference import weights_of
from tests.support.byte_tokens import TEMPLATE, byte_tokenizer, chat

CONFIGS = {"SFT": trl.SFTConfig, "DPO": trl.DPOConfig}
TIMINGS = "runtime", "per_second", "preparation_time"


def save_model(folder, words=()):
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), eos_token="</s>")
    tokenizer.chat_template = TEMPLATE + "{% if add_generation_prompt %}<assistant>{% endif %}"
    tokenizer.add_tokens(list(words))
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)).save_pretrained(folder)
    return str(folder)


def dataset_of(form, count=19, seed=0):
    random = np.random.default_rng(seed)
    rows = []
    for _ in range(count):
        a, b, c = ("".join(random.choice(list("abcdé "), random.integers(1, 14))) for _ in range(3))
        forms = {
            "text": {"text": a + b},
            "messages": {"messages": chat(a, b, c, a)},
            "completion": {"prompt": a, "completion": b},
            "chat completion": {"prompt": chat(a), "completion": chat(a, b)[1:]},
            "ids": {"input_ids": [*(a + b).encode()], "completion_mask": [0, *[1] * len((a + b).encode())][:-1]},
            "pairs": {"prompt": a, "chosen": b, "rejected": c},
            "chat pairs": {"chosen": chat(a, b), "rejected": chat(a, c + "!")},
        }
        rows.append(forms[form])
    return Dataset.from_list(rows)


def config_of(kind, folder, **settings):
    """SGD, as Adam would hide a gradient of the wrong scale."""
    defaults = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0.8, "logging_steps": 1, "save_strategy": "no"}
    defaults |= {"use_cpu": True}
    return CONFIGS[kind](str(folder), bf16=False, disable_tqdm=True, **defaults | settings)


def outcome(trainer):
    """The weights, and everything that was logged but times."""
    trainer.evaluate()
    logs = [entry for entry in trainer.state.log_history if "train_runtime" not in entry]
    return weights_of(trainer.model), [{k: v for k, v in each.items() if not k.endswith(TIMINGS)} for each in logs]


def in_big_batches(kind, model, folder, steps, settings, arguments):
    """TRL's own trainer, with the rows of each step as one batch, and the evaluation set as one."""

    class Stock(getattr(trl, f"{kind}Trainer")):
        def get_train_dataloader(self):
            return [self.data_collator([self.train_dataset[row] for row in rows]) for rows in steps]

    config = config_of(kind, folder, **settings | {"max_steps": len(steps), "per_device_eval_batch_size": 1000})
    trainer = Stock(model, args=config, **arguments)
    trainer.train()
    return outcome(trainer)


class Kill(TrainerCallback):
    def __init__(self, step):
        self._step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self._step:
            os.kill(os.getpid(), signal.SIGKILL)
