"""The benchmarks' scores, exact on any number of ranks."""

from batchwell.models.metrics.error_rate import ErrorRate, PhoneErrorRate
from batchwell.models.metrics.segments import SegmentMetrics
from batchwell.models.metrics.youtube8m import AudioSetMetrics, YouTube8MMetrics

__all__ = [
    "AudioSetMetrics",
    "ErrorRate",
    "PhoneErrorRate",
    "SegmentMetrics",
    "YouTube8MMetrics",
]
