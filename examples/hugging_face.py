"""A Hugging Face `datasets.Dataset` in `SlotDataModule`. The data is made up: the label says whether 0 occurs."""

import numpy as np
from datasets import Dataset
from lightning.pytorch import Trainer, seed_everything

from batchwell.datamodules import SlotDataModule
from batchwell.models import SequenceClassifier
from batchwell.transforms import Slot

seed_everything(0)
rng = np.random.default_rng(0)
sentences = [rng.integers(10, size=rng.integers(1, 12)).tolist() for _ in range(1000)]
dataset = Dataset.from_dict({"tokens": sentences, "label": [int(0 in words) for words in sentences]})
splits = dataset.train_test_split(0.2, seed=0)

slots = {"tokens": Slot("index", 10, levels=1), "label": Slot("index", 2)}
data = SlotDataModule(slots, train=splits["train"], test=splits["test"], max_frames=200)
model, trainer = SequenceClassifier(pooling="max"), Trainer(max_epochs=3, logger=False, enable_checkpointing=False)
trainer.fit(model, data)
scores = trainer.test(model, data)[0]
