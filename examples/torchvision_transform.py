"""A torchvision augmentation, as repeatable as batchwell's own noise."""

from torchvision.transforms import v2

from batchwell.datamodules import MNISTSampleDataModule
from batchwell.transforms import PerExample

# It acts on the grey images, before they are binarized.
data = MNISTSampleDataModule(train_transforms=[PerExample(v2.RandomAffine(15, translate=(0.1, 0.1)))])
data.prepare_data()
data.setup("fit")

batch = next(iter(data.train_dataloader()))
data.set_epoch(0)
again = next(iter(data.train_dataloader()))
print("The same epoch gives the same images:", batch["image"].equal(again["image"]))
