"""MNIST (LeCun, Cortes and Burges; CC BY-SA 3.0), binarized afresh in every epoch."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.images.arrays import BinarizedArrayDataModule, Part, published_part
from batchwell.datamodules.images.dataset import Columns
from batchwell.datamodules.images.idx import read_idx
from batchwell.datamodules.images.published import PublishedFile, PublishedFiles
from batchwell.datamodules.options import LoaderOptions, Split, only_loader_options
from batchwell.datamodules.storage.download import Mirror
from batchwell.datamodules.storage.folders import data_folder
from batchwell.transforms.images import Binarization

_HOSTS = (
    "https://ossci-datasets.s3.amazonaws.com/mnist",
    "https://storage.googleapis.com/cvdf-datasets/mnist",
    "http://yann.lecun.com/exdb/mnist",  # the authors' own, last since it often refuses
)


def _parse(path: Path, field: str) -> tuple[dict[str, NDArray[Any]], str]:
    values, digest = read_idx(path, 3 if field == "image" else 1)
    return {field: values if field == "image" else values.astype(np.int64)}, digest


def idx_files(hosts: Sequence[str], **sha256: str) -> dict[str, tuple[PublishedFile, ...]]:
    """The four files of a dataset in MNIST's layout, by part, given the digests of their unpacked contents."""

    def file(part: str, kind: str) -> PublishedFile:
        name = f"{part.replace('test', 't10k')}-{kind}s-idx{3 if kind == 'image' else 1}-ubyte.gz"
        mirrors = [Mirror(f"{host}/{name}") for host in hosts]
        return PublishedFile(name, sha256[f"{part}_{kind}s"], partial(_parse, field=kind), mirrors)

    return {part: (file(part, "image"), file(part, "label")) for part in ("train", "test")}


FILES = idx_files(
    _HOSTS,
    train_images="ba891046e6505d7aadcbbe25680a0738ad16aec93bde7f9b65e87a2fc25776db",
    train_labels="65a50cbbf4e906d70832878ad85ccda5333a97f0f4c3dd2ef09a8a9eef7101c5",
    test_images="0fa7898d509279e482958e8ce81c8e77db3f2f8254e26661ceb7762c4d494ce7",
    test_labels="ff7bcfd416de33731a308c3f266cc351222c34898ecbeaf847f06e48f7ec33f2",
)


class BinarizedMNISTDataModule(BinarizedArrayDataModule):
    """Dynamically binarized MNIST as in the IWAE code: 59,600 training, 400 validation and 10,000 test images.

    A batch has `image`, float32 `[B, 1, 28, 28]` of 0 and 1, and `label`, int64 `[B]`.

    Args:
        data_dir: Holds the idx files, directly or in a folder such as `MNIST/raw`; by default `BATCHWELL_DATA`.
        val_size: How many of the last training images are held out for validation; 0 holds out none.
        binarization: `dynamic` is the benchmark's protocol. Scores under the others are not comparable with it.
        download: Whether to fetch files that are not there.
        mirrors: Addresses of folders to fetch them from, in place of the usual ones.
    """

    name = "MNIST"
    _files: PublishedFiles
    _parts = FILES
    _folders = ("MNIST", "MNIST/raw", "raw")
    _lookalikes: Mapping[str, str] = {}

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        val_size: int = 400,
        binarization: Binarization = "dynamic",
        download: bool = True,
        mirrors: list[str] | None = None,
        **loader: Unpack[LoaderOptions],
    ) -> None:
        super().__init__(val_size=val_size, binarization=binarization, **only_loader_options(self, loader))
        self.data_dir = data_folder(data_dir)
        files = [*self._parts["train"], *self._parts["test"]]
        self._files = PublishedFiles(
            files, self.data_dir, self._folders, self.cache_dir, download, mirrors, self._lookalikes
        )

    def prepare_split(self, split: Split) -> None:
        self._files.prepare(*self._parts[published_part(split)])

    def columns(self, part: Part) -> Columns:
        return self._files.open(*self._parts[part])
