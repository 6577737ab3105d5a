"""Fine-tunes Whisper from a NeMo manifest, with Hugging Face's Trainer. Run it again, and it resumes.

python -m benchmarks.speech_corpus    # prints the path of a manifest
python examples/speech_whisper.py MANIFEST
"""

from pathlib import Path

import torch
import toy
from transformers import TrainingArguments, WhisperForConditionalGeneration

import headrace
from headrace import audio
from headrace.integrations.transformers import HeadraceTrainer

options = toy.parser()
options.add_argument("manifest", type=Path, help="JSON lines with audio_filepath, duration, text and lang")
options.add_argument("--model", default="openai/whisper-tiny")
options.add_argument("--steps", type=int, default=200)
options.add_argument("--rows", type=int, default=16, help="in a batch")
options.add_argument("--held-out", type=int, default=64, help="rows")
flags = options.parse_args()

job = {
    "name": "whisper",
    "sources": {
        "speech": {
            "path": flags.manifest.resolve(),
            "tokenizer": flags.model,
            "columns": {
                "input_values": {"audio": "audio_filepath", "rate": 16_000, "duration": "duration"},
                "labels": {"text": "text", "language": {"from": "lang"}},
            },
            "process": "augment",
            "too_long": "skip",  # past Whisper's 30 seconds or 448 labels
            "holdout": {"valid": flags.held_out},
        }
    },
    "loss": "tokens",
    "steps": flags.steps,
    # Whisper pads every row to 30 seconds, so rows cost alike and need no sorting.
    "batch": {"max_rows": flags.rows, "pool": 0},
    "lr": {"schedule": "linear", "warmup_steps": flags.steps // 10},
}
model = WhisperForConditionalGeneration.from_pretrained(flags.model)


def features(batch: headrace.Batch) -> headrace.Batch:
    return audio.spec_augment(audio.whisper_features(batch, model.config.num_mel_bins))


args = TrainingArguments(
    output_dir=str(flags.output / "whisper"),
    learning_rate=2e-5,
    save_steps=100,
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
with headrace.Loader(job, batch_transform=features) as loader:
    trainer = HeadraceTrainer(model=model, args=args, train_dataset=loader)
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=any((flags.output / "whisper").glob("checkpoint-*")))
    print(
        f"after {loader.position} steps, the held-out loss is {trainer.evaluate()['eval_loss']:.3f}, from {before:.3f}"
    )
