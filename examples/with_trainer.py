"""Hugging Face's Trainer. Run it again, and it resumes from its last checkpoint.

python examples/with_trainer.py
torchrun --standalone --nproc-per-node 2 examples/with_trainer.py
"""

import torch
import toy
from transformers import TrainingArguments

import headrace
from headrace.integrations.transformers import HeadraceTrainer

output = toy.parser().parse_args().output
args = TrainingArguments(
    output_dir=str(output / "trainer"),
    learning_rate=1e-2,
    eval_strategy="epoch",
    save_strategy="epoch",
    use_cpu=not torch.cuda.is_available(),
    report_to="none",
)
with headrace.Loader(toy.job(output)) as loader:
    trainer = HeadraceTrainer(model=toy.model(), args=args, train_dataset=loader)
    trainer.train(resume_from_checkpoint=any((output / "trainer").glob("checkpoint-*")))
    toy.report(loader.position, trainer.evaluate()["eval_loss"])
