"""The datamodules, and what it takes to write another."""

from batchwell.datamodules.base import BaseDataModule
from batchwell.datamodules.images import (
    BinarizedArrayDataModule,
    BinarizedFashionMNISTDataModule,
    BinarizedMNISTDataModule,
    BinarizedOmniglotDataModule,
    MNISTSampleDataModule,
    StaticMNISTDataModule,
    load_dataset_from_name,
)
from batchwell.datamodules.loading.dataset import BatchDataset, Indices
from batchwell.datamodules.loading.digests import digest
from batchwell.datamodules.loading.pipeline import Steps
from batchwell.datamodules.loading.plan import Batching, FixedSize, LengthBudget, Plan
from batchwell.datamodules.loading.views import join_datasets
from batchwell.datamodules.options import LoaderOptions, Split
from batchwell.datamodules.slots import SlotDataModule
from batchwell.datamodules.speech import AN4DataModule, FuelSpeechDataModule, SpeechDataModule
from batchwell.datamodules.statistics import Statistic
from batchwell.datamodules.storage.arrays import ArrayWriter, MappedArray, gather_ragged
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.folders import data_folder
from batchwell.datamodules.storage.table import Table, write_table
from batchwell.datamodules.timit import TIMITDataModule
from batchwell.datamodules.youtube8m import (
    AudioSetDataModule,
    YouTube8MDataModule,
    YouTube8MSegmentsDataModule,
    write_shards,
)

__all__ = [
    "AN4DataModule",
    "ArrayWriter",
    "AudioSetDataModule",
    "BaseDataModule",
    "BatchDataset",
    "Batching",
    "BinarizedArrayDataModule",
    "BinarizedFashionMNISTDataModule",
    "BinarizedMNISTDataModule",
    "BinarizedOmniglotDataModule",
    "CacheEntry",
    "FixedSize",
    "FuelSpeechDataModule",
    "Indices",
    "LengthBudget",
    "LoaderOptions",
    "MNISTSampleDataModule",
    "MappedArray",
    "Plan",
    "SlotDataModule",
    "SpeechDataModule",
    "Split",
    "StaticMNISTDataModule",
    "Statistic",
    "Steps",
    "TIMITDataModule",
    "Table",
    "YouTube8MDataModule",
    "YouTube8MSegmentsDataModule",
    "data_folder",
    "digest",
    "gather_ragged",
    "join_datasets",
    "load_dataset_from_name",
    "write_shards",
    "write_table",
]
