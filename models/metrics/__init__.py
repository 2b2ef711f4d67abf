"""The benchmarks' scores, exact on any number of ranks."""

from batchwell.models.metrics.error_rate import ErrorRate, PhoneErrorRate
from batchwell.models.metrics.latent import ActiveUnits, MeanNLL, StandardError
from batchwell.models.metrics.segments import SegmentMetrics
from batchwell.models.metrics.youtube8m import AudioSetMetrics, YouTube8MMetrics

__all__ = [
    "ActiveUnits",
    "AudioSetMetrics",
    "ErrorRate",
    "MeanNLL",
    "PhoneErrorRate",
    "SegmentMetrics",
    "StandardError",
    "YouTube8MMetrics",
]
