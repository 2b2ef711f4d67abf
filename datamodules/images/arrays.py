"""The datamodule for a user's own images."""

from pathlib import Path
from typing import Unpack

import numpy as np

from batchwell.datamodules.images.base import ImageDataModule
from batchwell.datamodules.images.dataset import ImageDataset, Part, with_channel_axis
from batchwell.datamodules.images.own_files import Source, read_own_images
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.options import LoaderOptions
from batchwell.transforms.images import Binarization


class BinarizedArrayDataModule(ImageDataModule):
    """Grey images of your own, binarized by the protocol of Burda, Grosse and Salakhutdinov (2016).

    Training noise is fresh in each epoch. Validation and test noise is drawn once, and is the same
    for every seed. `transforms` see grey float32 images in [0, 1]; `device_transforms` see binary ones.

    A batch has `image`, float32 zeros and ones, and `label`, int64 `[B]`, if there are labels. Images
    `[N, H, W]` become `[B, 1, H, W]`; other shapes stay.

    Args:
        train: The training images, as integers up to 255 or values in [0, 1]: an array, a `.npy` file, or a `.npz`
            file, which may also hold labels and other splits, as `x_train`, `y_train` and `x_test` do.
        test: The test images, likewise.
        val: The validation images, likewise, in place of `val_size`.
        train_labels: One class number per training image, likewise.
        val_labels: Those of `val`.
        test_labels: Those of `test`.
        val_size: How many of the last training images are held out for validation; 0 holds out none.
        shuffle_seed: If given, NumPy's legacy generator permutes the training images before that split.
        binarization: `dynamic` is the benchmarks' protocol. Scores under the others are not comparable with it.
    """

    name = "own images"
    _provenance = "own"

    def __init__(
        self,
        train: Source | None = None,
        test: Source | None = None,
        *,
        val: Source | None = None,
        train_labels: Source | None = None,
        val_labels: Source | None = None,
        test_labels: Source | None = None,
        val_size: int = 0,
        shuffle_seed: int | None = None,
        binarization: Binarization = "dynamic",
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(val_size=val_size, shuffle_seed=shuffle_seed, binarization=binarization, **loader)
        self._sources = {"train": (train, train_labels), "val": (val, val_labels), "test": (test, test_labels)}
        for part, (images, labels) in self._sources.items():
            if images is None and labels is not None:
                raise ValueError(f"{part}_labels is given without the images, {part}.")
        if val is not None and val_size:
            raise ValueError(f"Give either val or val_size, which is {val_size}, but not both.")
        self.compares_test_in_fit = test is not None
        self._has_val_part = val is not None

    def open_part(self, part: Part) -> ImageDataset | None:
        images, labels = self._sources[part]
        if images is None:
            return None
        dataset = ImageDataset(with_channel_axis(read_own_images(part, images, labels)))
        dataset.watched_files = [Path(each).expanduser() for each in (images, labels) if isinstance(each, str | Path)]
        if arrays := [np.asarray(each) for each in (images, labels) if not isinstance(each, str | Path | None)]:
            dataset.memory_version = digest(*arrays)
        return dataset
