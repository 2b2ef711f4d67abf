"""Speech from manifests or Fuel's files, and what TIMIT shares with them."""

from batchwell.datamodules.speech.datamodule import SpeechDataModule
from batchwell.datamodules.speech.fuel import FuelSpeechDataModule

__all__ = ["FuelSpeechDataModule", "SpeechDataModule"]
