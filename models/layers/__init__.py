"""Layers that run on ragged and sparse batches."""

from batchwell.models.layers.convolution import SequenceConv
from batchwell.models.layers.lengths import rank_table
from batchwell.models.layers.linear import MultiLinear, SparseLinear
from batchwell.models.layers.lstm import SequenceLSTM
from batchwell.models.layers.pooling import SequencePool, sequence_pool, sequence_softmax
from batchwell.models.layers.quaternion import QuaternionConv2d, QuaternionLinear
from batchwell.models.layers.recurrence import scan
from batchwell.models.layers.video_pooling import (
    AttentionCluster,
    MaskedBatchNorm,
    NeXtVLAD,
)

__all__ = [
    "AttentionCluster",
    "MaskedBatchNorm",
    "MultiLinear",
    "NeXtVLAD",
    "QuaternionConv2d",
    "QuaternionLinear",
    "SequenceConv",
    "SequenceLSTM",
    "SequencePool",
    "SparseLinear",
    "rank_table",
    "scan",
    "sequence_pool",
    "sequence_softmax",
]
