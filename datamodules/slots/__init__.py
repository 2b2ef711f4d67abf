"""Any data that slots can describe."""

from batchwell.datamodules.slots.datamodule import SlotDataModule

__all__ = ["SlotDataModule"]
