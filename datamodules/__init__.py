"""The datamodules, and what it takes to write another."""

from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.fuel_speech import FuelSpeechDataModule
from batchwell.datamodules.image_benchmarks import load_dataset_from_name
from batchwell.datamodules.images import BinarizedArrayDataModule
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.mnist import BinarizedMNISTDataModule
from batchwell.datamodules.mnist_sample import MNISTSampleDataModule
from batchwell.datamodules.omniglot import BinarizedOmniglotDataModule
from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.datamodules.slots import SlotDataModule
from batchwell.datamodules.speech import SpeechDataModule
from batchwell.datamodules.static_mnist import StaticMNISTDataModule
from batchwell.datamodules.timit import TIMITDataModule
from batchwell.datamodules.youtube8m import YouTube8MDataModule

__all__ = [
    "BaseDataModule",
    "BatchDataset",
    "BinarizedArrayDataModule",
    "BinarizedMNISTDataModule",
    "BinarizedOmniglotDataModule",
    "FuelSpeechDataModule",
    "Indices",
    "LoaderOptions",
    "MNISTSampleDataModule",
    "SlotDataModule",
    "SpeechDataModule",
    "Split",
    "StaticMNISTDataModule",
    "Steps",
    "TIMITDataModule",
    "YouTube8MDataModule",
    "load_dataset_from_name",
]
