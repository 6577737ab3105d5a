"""TRL's SFTTrainer beside Headrace's, for one epoch of real chats on one CPU core.

Every method trains the same small Llama, from the same first weights, on the same rows, with the same schedule, and
with as many tokens in a step as TRL's default of 8 rows has on average. The time runs from making the trainer, which
prepares the rows, to the last update. The held-out loss is then taken in one way for all.

The model starts from random weights, with a small vocabulary learnt from the chats: on one core, a pretrained one
would take hours. "Tuned" turns off two defaults that cost time on a CPU: activation checkpointing and bfloat16.
"""

import argparse
import bisect
import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TOKENIZERS_PARALLELISM="false")

import datasets
import numpy as np
import pyarrow as pa
import tokenizers
import torch
import transformers
import trl

import headrace
from benchmarks.chats import chats
from headrace.integrations.trl import SFTTrainer

VOCABULARY, HELD_OUT, RATE = 1024, 100, 3e-3
BATCHES = 4  # in one of Headrace's steps
ROWS, LONGEST = trl.SFTConfig.per_device_train_batch_size, trl.SFTConfig.max_length
TEMPLATE = "{% for message in messages %}<{{ message.role }}>{{ message.content }}</s>{% endfor %}"
TUNED = {"activation_checkpointing": False, "bf16": False}
METHODS = {
    "default": "TRL, default settings",
    "headrace": "Headrace, default settings",
    "grouped": "TRL, tuned, length grouping",
    "packed": "TRL, tuned, packing",
    "single": "TRL, tuned, one row a batch",
    "headrace-tuned": "Headrace, tuned",
}


class Result(NamedTuple):
    steps: int
    wall_seconds: float
    cpu_seconds: float
    loss: float


def tokenizer_for(rows: datasets.Dataset) -> transformers.PreTrainedTokenizerFast:
    learnt = tokenizers.ByteLevelBPETokenizer()
    texts = (message["content"] for messages in rows["messages"] for message in messages)
    special = ["</s>", "<system>", "<user>", "<assistant>"]
    learnt.train_from_iterator(texts, VOCABULARY, special_tokens=special, show_progress=False)
    whole = tokenizers.Tokenizer.from_str(learnt.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=whole, eos_token="</s>", chat_template=TEMPLATE)


def model_for(seed: int) -> transformers.LlamaForCausalLM:
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=VOCABULARY, **sizes))


def ids_of(rows: datasets.Dataset, tokenizer: transformers.PreTrainedTokenizerFast) -> list[list[int]]:
    return [ids[:LONGEST] for ids in tokenizer.apply_chat_template(rows["messages"][:])["input_ids"]]


def limit_for(lengths: list[int]) -> int:
    """The least `max_tokens` that gives no more steps than TRL takes. Batches of whole rows are never quite full."""
    rows = pa.table({"input_ids": [np.ones(length, np.int32) for length in lengths]})

    def fits(limit: int) -> bool:
        job = {"sources": rows, "loss": "causal", "batch": {"max_tokens": limit}, "accumulate": BATCHES}
        with headrace.Loader(job | {"stratify": True}) as loader:
            return len(loader) <= -(-len(lengths) // ROWS)

    return bisect.bisect_left(range(ROWS * LONGEST), True, lo=max(lengths), key=fits)


def settings_of(method: str, lengths: list[int]) -> tuple[dict, dict]:
    """For the configuration, and for the trainer."""
    if method.startswith("headrace"):
        settings = {"gradient_accumulation_steps": BATCHES} | (TUNED if "tuned" in method else {})
        return settings, {"batch": {"max_tokens": limit_for(lengths)}}
    step_tokens = ROWS * np.mean(lengths)
    return {
        "default": {},
        "grouped": TUNED | {"train_sampling_strategy": "group_by_length"},
        "packed": TUNED | {"packing": True, "per_device_train_batch_size": max(1, round(step_tokens / LONGEST))},
        "single": TUNED | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": ROWS},
    }[method], {}


def held_out_loss(model: torch.nn.Module, rows: list[list[int]]) -> float:
    model.eval()
    with torch.no_grad():
        losses = [model(input_ids=ids, labels=ids).loss.item() for ids in (torch.tensor([row]) for row in rows)]
    return float(np.average(losses, weights=[len(row) - 1 for row in rows]))


def run(method: str, seed: int, rows: datasets.Dataset, tokenizer, lengths: list[int], held_out: list) -> Result:
    model = model_for(seed)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        os.environ["HEADRACE_CACHE"] = folder
        settings, arguments = settings_of(method, lengths)
        schedule = {"num_train_epochs": 1, "learning_rate": RATE, "warmup_steps": 0.1}
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        config = trl.SFTConfig(folder, seed=seed, use_cpu=True, **schedule, **quiet, **settings)
        wall, cpu = time.perf_counter(), time.process_time()
        kind = SFTTrainer if arguments else trl.SFTTrainer
        trainer = kind(model, config, train_dataset=rows, processing_class=tokenizer, **arguments)
        steps = trainer.train().global_step
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    plain = model_for(seed)  # without the trainer's autocast
    plain.load_state_dict(model.state_dict())
    return Result(steps, wall, cpu, held_out_loss(plain, held_out))


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--data", type=Path, help="a JSON Lines file of `messages`, in place of the Chit-Chat set")
    options.add_argument("--rows", type=int, default=480)
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    chosen = options.parse_args()
    torch.set_num_threads(1)
    datasets.disable_progress_bars()
    # In memory, so that no run finds another's preparation in a cache.
    everything = datasets.Dataset.from_json(str(chosen.data or chats()), keep_in_memory=True).shuffle(seed=0)
    held = min(HELD_OUT, len(everything) // 5)
    rows = everything.skip(held).take(min(chosen.rows, len(everything) - held))
    tokenizer = tokenizer_for(rows)
    lengths, held_out = [len(ids) for ids in ids_of(rows, tokenizer)], ids_of(everything.take(held), tokenizer)
    print(f"{len(rows):,} chats, {sum(lengths):,} tokens, median {np.median(lengths):.0f}, longest {max(lengths):,}\n")
    results: dict[str, list[Result]] = {method: [] for method in chosen.methods}
    for seed in range(chosen.seeds):  # by turns, so that a change in the machine's load falls on all alike
        for method in chosen.methods:
            results[method].append(run(method, seed, rows, tokenizer, lengths, held_out))
            print(method, seed, results[method][-1], file=sys.stderr)
    print("| trainer | steps | CPU time, s | wall time, s | held-out loss | its range over the seeds |")
    print("|---|---|---|---|---|---|")
    for method, runs in results.items():
        steps, wall, cpu, loss = np.mean(runs, axis=0)
        low, high = min(each.loss for each in runs), max(each.loss for each in runs)
        print(f"| {METHODS[method]} | {steps:.0f} | {cpu:.1f} | {wall:.1f} | {loss:.3f} | {low:.3f} to {high:.3f} |")


if __name__ == "__main__":
    main()
