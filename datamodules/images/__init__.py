"""Binarized MNIST and Omniglot, and a user's own grey images."""

from batchwell.datamodules.images.arrays import BinarizedArrayDataModule
from batchwell.datamodules.images.by_name import load_dataset_from_name
from batchwell.datamodules.images.fashion_mnist import BinarizedFashionMNISTDataModule
from batchwell.datamodules.images.mnist import BinarizedMNISTDataModule
from batchwell.datamodules.images.mnist_sample import MNISTSampleDataModule
from batchwell.datamodules.images.omniglot import BinarizedOmniglotDataModule
from batchwell.datamodules.images.static_mnist import StaticMNISTDataModule

__all__ = [
    "BinarizedArrayDataModule",
    "BinarizedFashionMNISTDataModule",
    "BinarizedMNISTDataModule",
    "BinarizedOmniglotDataModule",
    "MNISTSampleDataModule",
    "StaticMNISTDataModule",
    "load_dataset_from_name",
]
