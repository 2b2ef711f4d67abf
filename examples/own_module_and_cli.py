"""A LightningModule and a LightningCLI of your own, on batchwell's datamodules.

python examples/own_module_and_cli.py fit --data MNISTSampleDataModule --trainer.max_epochs 3
"""

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningCLI
from torchmetrics.classification import MulticlassAccuracy

from batchwell import Batch
from batchwell.callbacks import ExactResume
from batchwell.datamodules import BaseDataModule


class DigitClassifier(LightningModule):
    """Logistic regression on binarized digits."""

    def __init__(self, learning_rate: float = 0.01) -> None:
        super().__init__()
        self.learning_rate = learning_rate
        self.linear = torch.nn.Linear(28 * 28, 10)
        self.accuracy = MulticlassAccuracy(10, average="micro")  # unlike a logged mean, exact on several ranks

    def training_step(self, batch: Batch) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.linear(batch["image"].flatten(1)), batch["label"])

    def validation_step(self, batch: Batch) -> None:
        self.accuracy.update(self.linear(batch["image"].flatten(1)), batch["label"])
        self.log("val/accuracy", self.accuracy, prog_bar=True, batch_size=len(batch["index"]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.learning_rate)


if __name__ == "__main__":
    cli = LightningCLI(
        DigitClassifier,
        BaseDataModule,
        subclass_mode_data=True,
        seed_everything_default=0,
        trainer_defaults={"callbacks": [ExactResume()]},
    )
