"""YouTube-8M: its shards, their index and their records."""

from batchwell.datamodules.youtube8m.datamodule import YouTube8MDataModule

__all__ = ["YouTube8MDataModule"]
