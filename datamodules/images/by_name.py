"""The image benchmarks by the names that the IWAE code gave them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

from batchwell.datamodules.images.base import ImageDataModule
from batchwell.datamodules.images.mnist import BinarizedMNISTDataModule
from batchwell.datamodules.images.omniglot import BinarizedOmniglotDataModule
from batchwell.datamodules.images.static_mnist import StaticMNISTDataModule

_BY_NAME: dict[str, Callable[..., ImageDataModule]] = {
    "MNIST": BinarizedMNISTDataModule,
    "BinFixMNIST": StaticMNISTDataModule,
    "OMNI": BinarizedOmniglotDataModule,
}


def load_dataset_from_name(
    name: Literal["MNIST", "BinFixMNIST", "OMNI"], data_dir: str | Path | None = None, **options: Any
) -> ImageDataModule:
    """Returns a benchmark's datamodule, prepared and set up. `options` go to its constructor."""
    if name not in _BY_NAME:
        raise ValueError(f"There is no image benchmark {name!r}. The names are {', '.join(_BY_NAME)}.")
    datamodule = _BY_NAME[name](data_dir, **options)
    datamodule.prepare_data()
    datamodule.setup()
    return datamodule
