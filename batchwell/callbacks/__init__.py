"""Exact resume, and the writers of a run's files."""

from batchwell.callbacks.checkpoints import BestCheckpoint, LastCheckpoint
from batchwell.callbacks.class_scores import ClassScoreWriter
from batchwell.callbacks.curves import CurveWriter
from batchwell.callbacks.divergence import StopOnNaN
from batchwell.callbacks.errors import ErrorWriter
from batchwell.callbacks.exact_resume import ExactResume
from batchwell.callbacks.kaggle import KaggleWriter
from batchwell.callbacks.pictures import PictureWriter
from batchwell.callbacks.predictions import PredictionWriter
from batchwell.callbacks.results import ResultsWriter

__all__ = [
    "BestCheckpoint",
    "ClassScoreWriter",
    "CurveWriter",
    "ErrorWriter",
    "ExactResume",
    "KaggleWriter",
    "LastCheckpoint",
    "PictureWriter",
    "PredictionWriter",
    "ResultsWriter",
    "StopOnNaN",
]
