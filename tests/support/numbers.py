"""The smallest datamodule: example i is the number i, with noise beside it."""

import numpy as np
import torch

from batchwell.datamodules import BaseDataModule, BatchDataset
from batchwell.transforms import RandomTransform


class NumberDataset(BatchDataset):
    def __init__(self, size, read_ahead=0):
        self.size, self.read_ahead = size, read_ahead
        self.lengths = np.arange(size) * 7 % 11 + 1

    def __len__(self):
        return self.size

    def read(self, indices):
        return {"x": torch.from_numpy(indices).float()[:, None] / self.size}


class AddNoise(RandomTransform):
    def __call__(self, batch, noise):
        return {**batch, "noise": noise.uniform(3).to(batch["x"].device)}


class Numbers(BaseDataModule):
    def __init__(self, train=24, val=5, test=11, *, max_frames=None, read_ahead=0, **loader):
        super().__init__(**{"transforms": [AddNoise()], "batch_size": None if max_frames else 4, **loader})
        self.sizes = {"train": train, "val": val, "test": test, "predict": test}
        self.max_frames, self.read_ahead = max_frames, read_ahead

    def load_split(self, split):
        return NumberDataset(self.sizes[split], self.read_ahead) if self.sizes[split] else None
