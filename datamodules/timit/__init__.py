"""The TIMIT corpus: its folders, label files and standard splits."""

from batchwell.datamodules.timit.datamodule import TIMITDataModule

__all__ = ["TIMITDataModule"]
