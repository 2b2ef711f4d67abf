"""YouTube-8M, its segments and AudioSet: their shards, their index and their records."""

from batchwell.datamodules.youtube8m.audioset import AudioSetDataModule
from batchwell.datamodules.youtube8m.datamodule import YouTube8MDataModule
from batchwell.datamodules.youtube8m.segments import YouTube8MSegmentsDataModule
from batchwell.datamodules.youtube8m.writer import write_shards

__all__ = ["AudioSetDataModule", "YouTube8MDataModule", "YouTube8MSegmentsDataModule", "write_shards"]
