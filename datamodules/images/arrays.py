"""The parent of the image benchmarks, which also serves a user's own arrays."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Unpack, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchwell.arguments import whole_number
from batchwell.batch import Batch
from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.images.dataset import Columns, ImageDataset
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.pictures import image_grid
from batchwell.transforms.images import Binarization, Binarize

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Part = Literal["train", "test"]


class BinarizedArrayDataModule(BaseDataModule):
    """Grey images of your own, binarized by the protocol of Burda, Grosse and Salakhutdinov (2016).

    Training noise is fresh in each epoch. Validation and test noise is drawn once, and is the same
    for every seed. `transforms` see grey float32 images in [0, 1]; `device_transforms` see binary ones.

    A batch has `image`, float32 zeros and ones. Images `[N, H, W]` become `[B, 1, H, W]`; other shapes stay.

    Args:
        train: The training images: an array or a `.npy` file, of integers up to 255 or of values in [0, 1].
        test: The test images, likewise.
        val_size: How many of the last training images are held out for validation; 0 holds out none.
        shuffle_seed: If given, NumPy's legacy generator permutes the training images before that split.
        binarization: `dynamic` is the benchmarks' protocol. Scores under the others are not comparable with it.
    """

    default_batch_size = 20
    name = "own images"
    scored_fields = ("image",)

    def __init__(
        self,
        train: str | Path | np.ndarray | Tensor | None = None,
        test: str | Path | np.ndarray | Tensor | None = None,
        *,
        val_size: int = 0,
        shuffle_seed: int | None = None,
        binarization: Binarization = "dynamic",
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(**loader)
        self._sources = {"train": train, "test": test}
        self.compares_test_in_fit = test is not None
        self.val_size = whole_number("val_size", val_size, 0)
        self.shuffle_seed = None if shuffle_seed is None else whole_number("shuffle_seed", shuffle_seed, 0)
        self.binarization = binarization
        self._binarize = Binarize(binarization)

    def columns(self, part: Part) -> Columns | None:
        """The arrays of the training or the test images, before any split."""
        source = self._sources[part]
        return None if source is None else {"image": _grey_images(source, part)}

    def departures(self) -> list[str]:
        """How the open splits differ from the benchmark's own data."""
        return ["These images are not a published benchmark."]

    def load_split(self, split: Split) -> ImageDataset | None:
        if split == "val" and self.val_size == 0:
            return None
        columns = self.columns(published_part(split))
        if columns is None:
            return None
        source = self._sources[published_part(split)]
        dataset = ImageDataset(columns, origin=f"{self.name} {published_part(split)}" if source is None else "")
        if isinstance(source, str | Path):
            dataset.watched_files = [Path(source).expanduser()]
        if published_part(split) == "test":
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
        protocol = {"dataset": self.name, "binarization": self.binarization, "val_size": self.val_size}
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


def _grey_images(source: str | Path | NDArray[Any] | Tensor, part: Part) -> NDArray[Any]:
    """The images as bool, uint8 or float32."""
    name = str(source) if isinstance(source, str | Path) else f"The {part} array"
    if isinstance(source, str | Path):
        try:
            source = np.lib.format.open_memmap(Path(source).expanduser(), mode="r")
        except ValueError as error:
            raise ValueError(f"{name} is no whole .npy file of numbers ({error}). Write it with numpy.save.") from error
    images = np.ascontiguousarray(source)
    if images.ndim < 2 or not images.size or images.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, one image per row, but is {images.dtype} of shape {images.shape}.")
    low, high, is_float = images.min(), images.max(), images.dtype.kind == "f"
    if not (low >= 0 and high <= (1 if is_float else 255)):
        raise ValueError(
            f"{name} runs from {low} to {high}, but grey values are floats in [0, 1] or integers up to 255. "
            "Scale it, or cast it to uint8."
        )
    # Integers that are all 0 or 1 are binary images, not nearly black ones.
    return images.astype(np.float32 if is_float else np.uint8 if high > 1 else np.bool_, copy=False)
