"""Any corpus of speech, AN4 and Fuel's files, and what TIMIT shares with them."""

from batchwell.datamodules.speech.an4 import AN4DataModule
from batchwell.datamodules.speech.datamodule import SpeechDataModule
from batchwell.datamodules.speech.fuel import FuelSpeechDataModule

__all__ = ["AN4DataModule", "FuelSpeechDataModule", "SpeechDataModule"]
