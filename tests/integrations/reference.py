"""One run that every adapter must reproduce, and its weights when each step is one big batch in one process."""

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

import headrace
from tests.support.data import random_lengths, row_ids, tokens_of, write_tokens

VOCABULARY = 64
TRAIN, VALID = random_lengths(43, longest=24, seed=1), random_lengths(13, longest=24, seed=2)
RATE, MOMENTUM, CLIP = 0.3, 0.9, 1.3
STOP = 5  # in the middle of the second epoch


def write_job(folder):
    """A ramp, accumulation, a schedule, and a last round of one row, which leaves one of two ranks a dummy."""
    return {
        "sources": write_tokens(folder / "train.parquet", TRAIN, vocabulary=VOCABULARY),
        "eval": {"valid": write_tokens(folder / "valid.parquet", VALID, vocabulary=VOCABULARY)},
        "loss": "causal",
        "ranks": 2,
        "epochs": 3,
        "batch": {"max_rows": 3},
        "ramp": {"of": "accumulate", "stages": {0: 2, 1: 3, 2: 4}},
        "lr": {"schedule": "cosine", "warmup_steps": 2},
    }


def tiny_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.2, use_cache=False, **sizes))


def optimizer_for(model):
    """Not Adam, which would hide a gradient of the wrong scale. Momentum gives a checkpoint something to restore."""
    return torch.optim.SGD(model.parameters(), lr=RATE, momentum=MOMENTUM)


def weights_of(model):
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in model.parameters()]
    return torch.cat([each.detach().flatten() for each in whole]).numpy()


def big_batch(rows, lengths):
    """Made from the rows' ids alone."""
    labels = torch.full((len(rows), max(lengths[row] for row in rows)), -100)
    for line, row in enumerate(rows):
        labels[line, : lengths[row]] = torch.tensor(tokens_of(row, lengths[row], VOCABULARY))
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


class Reference:
    def __init__(self, job):
        self.job = job
        with headrace.Loader(job, rank=0, world_size=2) as first, headrace.Loader(job, rank=1, world_size=2) as second:
            self.pairs = list(zip(first, second))
        model = tiny_model()
        optimizer = optimizer_for(model)
        self.losses, self.norms = [], []
        for ours, theirs in self.pairs:
            optimizer.param_groups[0]["lr"] = RATE * ours.lr_factor
            loss = model(**big_batch(row_ids(ours) + row_ids(theirs), TRAIN)).loss
            loss.backward()
            self.norms.append(float(torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)))
            self.losses.append(loss.item())
            optimizer.step()
            optimizer.zero_grad()
        self.weights = weights_of(model)
        with torch.no_grad():
            self.valid = big_batch(range(len(VALID)), VALID)
            output = model(**self.valid)
        self.valid_loss, self.valid_logits = output.loss.item(), output.logits.numpy()

    def check(self, weights):
        np.testing.assert_allclose(weights, self.weights, atol=2e-5, rtol=0)
