"""Lightning, which starts its own processes. Run it again, and it resumes from its last checkpoint.

python examples/with_lightning.py --devices 2
"""

import lightning
import toy
from lightning.pytorch.callbacks import ModelCheckpoint

import headrace
from headrace.integrations.lightning import HeadraceDataModule, HeadraceModule


class Counter(HeadraceModule):
    def __init__(self):
        super().__init__()
        self.network = toy.model()

    def batch_loss(self, batch):
        return self.network(**batch).loss

    def configure_optimizers(self):
        return headrace.optim.adamw(self, lr=1e-2, weight_decay=0.01)

    def on_before_optimizer_step(self, optimizer):
        self.clip_gradients(optimizer, gradient_clip_val=1.0)


parser = toy.parser()
parser.add_argument("--devices", type=int, default=1)
options = parser.parse_args()
saving = ModelCheckpoint(options.output / "lightning", every_n_train_steps=25)
trainer = lightning.Trainer(devices=options.devices, max_epochs=1, callbacks=[saving], logger=False)
latest = next((options.output / "lightning").glob("*.ckpt"), None)
trainer.fit(Counter(), HeadraceDataModule(toy.job(options.output)), ckpt_path=latest)
if trainer.is_global_zero:
    toy.report(trainer.global_step, float(trainer.callback_metrics["valid_loss"]))
