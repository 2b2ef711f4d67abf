"""The parent of the image benchmarks, which also takes a user's own arrays."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

import numpy as np
import torch
from torch import Tensor

from batchwell.batch.containers import Batch
from batchwell.batch.image_grid import image_grid
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.images.dataset import Columns, ImageDataset
from batchwell.datamodules.images.own_files import Source, read_own_images
from batchwell.datamodules.images.published import PublishedFiles
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.errors.arguments import whole_number
from batchwell.transforms.images import Binarization, Binarize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Part = Literal["train", "val", "test"]


class BinarizedArrayDataModule(BaseDataModule):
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

    default_batch_size = 20
    name = "own images"
    scored_fields = ("image",)
    _files: PublishedFiles | None = None  # a benchmark's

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
        super().__init__(**loader)
        self._sources = {"train": (train, train_labels), "val": (val, val_labels), "test": (test, test_labels)}
        for part, (images, labels) in self._sources.items():
            if images is None and labels is not None:
                raise ValueError(f"{part}_labels is given without the images, {part}.")
        if val is not None and val_size:
            raise ValueError(f"Give either val or val_size, which is {val_size}, but not both.")
        self.compares_test_in_fit = test is not None
        self.val_size = whole_number("val_size", val_size, 0)
        self.shuffle_seed = None if shuffle_seed is None else whole_number("shuffle_seed", shuffle_seed, 0)
        self.binarization = binarization
        self._binarize = Binarize(binarization)

    def columns(self, part: Part) -> Columns | None:
        """The arrays of the training or the test images before any split, or those of `val`."""
        images, labels = self._sources[part]
        return None if images is None else read_own_images(part, images, labels)

    def departures(self) -> list[str]:
        """How the open splits differ from the benchmark's own data."""
        return self._files.departures() if self._files else ["These images are not a published benchmark."]

    def load_split(self, split: Split) -> ImageDataset | None:
        part = "val" if split == "val" and self._sources["val"][0] is not None else published_part(split)
        if (part == "train" and split == "val" and self.val_size == 0) or (columns := self.columns(part)) is None:
            return None
        sources = self._sources[part]
        dataset = ImageDataset(columns, origin=f"{self.name} {part}" if sources[0] is None else "")
        if files := [Path(source).expanduser() for source in sources if isinstance(source, str | Path)]:
            dataset.watched_files = files
        if arrays := [np.asarray(source) for source in sources if not isinstance(source, str | Path | None)]:
            dataset.memory_version = digest(*arrays)
        if part != "train":
            return dataset
        if self.val_size >= len(dataset):
            raise ValueError(
                f"val_size={self.val_size} leaves none of the {len(dataset)} images to train on. Lower it."
            )
        rows = dataset.rows
        if self.shuffle_seed is not None:
            rows = np.random.RandomState(self.shuffle_seed).permutation(rows)  # the published splits need this one
        train, val = np.split(rows, [len(rows) - self.val_size])
        dataset.rows = train if split == "train" else val
        return dataset

    def steps(self, split: Split) -> Steps:
        has_transforms = self.transforms or (split == "train" and self.train_transforms)
        return Steps(before=[Binarize("none")] if has_transforms else [], after=[self._binarize])

    def describe(self) -> dict[str, Any]:
        departures = self.departures()
        if self.binarization != "dynamic":
            departures.append(f"The binarization is {self.binarization!r}, which is another protocol.")
        protocol = {
            "dataset": self._files.name_of(self.name) if self._files else self.name,
            "binarization": self.binarization,
            "val_size": self.val_size,
        }
        statistics = {"output_bias": self.train_bias.flatten().tolist()} if "train" in self.datasets else {}
        # A sixth is what the common 50,000 / 10,000 split of MNIST holds out.
        of_training = []
        if "train" in self.datasets and 5 * self.val_size > len(self.train_dataset) and not departures:
            of_training.append(f"val_size={self.val_size} holds out over a sixth of the training images.")
        protocol["departures"] = departures
        return {"protocol": protocol, "split_departures": {"train": of_training}, **statistics}

    def resume_settings(self) -> dict[str, Any]:
        return {"binarization": self.binarization, "labels": self._images("train").label_digest}

    def draw(self, batch: Batch, figure: "Figure") -> None:
        grid = image_grid(batch["image"][:100], columns=10)
        figure.set_size_inches(5, 5 * grid.shape[1] / grid.shape[2] + 0.4)
        axes = figure.subplots()
        axes.imshow(grid.permute(1, 2, 0).numpy(), interpolation="nearest")
        axes.set_title(self.name, parse_math=False)
        axes.set_axis_off()

    @property
    def data_dim(self) -> int:
        """The number of values in an image, after the transforms."""
        return math.prod(self.spec["fields"]["image"]["shape"])

    @property
    def train_mean(self) -> Tensor:
        """Each pixel's mean grey value over the training split, in the shape of an image."""
        return torch.from_numpy(self._images("train").mean).float()

    @property
    def train_bias(self) -> Tensor:
        """The logit of `train_mean`, clipped first to [0.001, 0.999]: where a decoder's output bias starts."""
        return self.train_mean.double().logit(eps=0.001).float()

    def _images(self, split: Split) -> ImageDataset:
        return cast(ImageDataset, self.dataset(split))


def published_part(split: Split) -> Part:
    """Which of a dataset's two published parts a split is taken from."""
    return "train" if split in ("train", "val") else "test"
