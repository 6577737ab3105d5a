"""For Hugging Face's Trainer: `HeadraceTrainer(model=model, args=args, train_dataset=loader).train()`."""

from headrace.integrations.transformers.trainer import HeadraceTrainer

__all__ = ["HeadraceTrainer"]
