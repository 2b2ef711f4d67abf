"""A batchwell dataset and `Collate` in PyTorch's own DataLoader."""

from torch.utils.data import DataLoader

from batchwell.datamodules import MNISTSampleDataModule
from batchwell.transforms import Binarize, Collate, Slot

data = MNISTSampleDataModule()
data.prepare_data()
data.setup("fit")

# A dataset gives grey images. Outside the datamodule's own loaders, binarizing is the collate function's job.
collate = Collate({"image": Slot("dense", shape=(1, 28, 28)), "label": Slot("index", 10)}, transforms=[Binarize()])
batch = next(iter(DataLoader(data.train_dataset, batch_size=32, shuffle=True, collate_fn=collate)))
print(batch["image"].shape, batch["image"].unique())
