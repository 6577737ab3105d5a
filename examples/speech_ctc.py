"""Fine-tunes a CTC model such as wav2vec2 from a NeMo manifest, in a plain loop.

python -m benchmarks.speech_corpus    # prints the path of a manifest
python examples/speech_ctc.py MANIFEST
"""

from pathlib import Path

import torch
import toy
from transformers import AutoModelForCTC

import headrace
from headrace import audio
from headrace.integrations.evaluation import mean_loss


def job(manifest: Path, tokenizer: str, epochs: int, seconds: float) -> dict:
    source = {
        "path": manifest.resolve(),
        "where": {"lang": "en", "duration": {"max": 20}},
        "tokenizer": tokenizer,
        "columns": {
            "input_values": {"audio": "audio_filepath", "duration": "duration", "mask": "attention_mask"},
            "labels": {"text": "text", "normalize": True},
        },
        "process": "augment",
        "on_error": "skip",  # transcripts with digits, which the vocabulary lacks
        "holdout": {"valid": 0.1},
    }
    sizes = {"epochs": epochs, "batch": {"max_seconds": seconds}, "accumulate": 2}
    return {"name": "ctc", "sources": {"speech": source}, "loss": "tokens"} | sizes


def loss_of(model: torch.nn.Module, batch: headrace.Batch) -> torch.Tensor:
    """The mean over the batch's labels, which is what `batch.weight` multiplies. The model gives their sum."""
    return model(**audio.normalize(batch)).loss / max(batch.targets, 1)


if __name__ == "__main__":
    options = toy.parser()
    options.add_argument("manifest", type=Path, help="JSON lines with audio_filepath, duration, text and lang")
    options.add_argument("--model", default="facebook/wav2vec2-base-960h")
    options.add_argument("--epochs", type=int, default=3)
    options.add_argument("--seconds", type=float, default=60, help="of audio in a batch")
    options.add_argument("--lr", type=float, default=2e-5)
    flags, device = options.parse_args(), toy.device()

    # A row that is spoken too fast for its labels has an infinite loss, and is left out.
    settings = {"ctc_loss_reduction": "sum", "ctc_zero_infinity": True}
    # The model's own SpecAugment needs a vector that this checkpoint lacks.
    model = AutoModelForCTC.from_pretrained(flags.model, mask_time_prob=0.0, **settings).to(device)
    optimizer = headrace.optim.adamw(model, lr=flags.lr, weight_decay=0.01)

    with headrace.Loader(job(flags.manifest, flags.model, flags.epochs, flags.seconds), device=device) as loader:
        before = mean_loss(loader.eval("valid"), lambda batch: loss_of(model.eval(), batch))
        model.train()
        for step in loader:
            for batch in step:
                (loss_of(model, batch) * batch.weight).backward()
            optimizer.step()
            optimizer.zero_grad()
        after = mean_loss(loader.eval("valid"), lambda batch: loss_of(model.eval(), batch))
    model.save_pretrained(flags.output / "ctc")
    print(f"after {len(loader)} steps, the held-out loss is {after:.3f}, from {before:.3f}")
