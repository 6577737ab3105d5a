"""For TRL: `SFTTrainer(model, args=args, train_dataset=dataset, batch={"max_tokens": 8192}).train()`.

The configurations are TRL's own. They are here so that a script changes only one import.
"""

from trl.trainer.dpo_config import DPOConfig
from trl.trainer.sft_config import SFTConfig

from headrace.integrations.trl.trainers import DPOTrainer, SFTTrainer

__all__ = ["DPOConfig", "DPOTrainer", "SFTConfig", "SFTTrainer"]
