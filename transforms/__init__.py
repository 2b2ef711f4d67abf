"""The collate function, and steps from batch to batch."""

from batchwell.transforms.alignment import FrameLabels, PadAlignment, UniformAlignment
from batchwell.transforms.boundaries import AddBoundaries, StripBoundaries
from batchwell.transforms.collate import Collate
from batchwell.transforms.compose import BatchTransform, Compose, RandomTransform, Transform
from batchwell.transforms.dequantize import Dequantize
from batchwell.transforms.fbank import Fbank
from batchwell.transforms.features import ConvReshape, Deltas, Normalize, Subsample, WindowFeatures
from batchwell.transforms.images import Binarize
from batchwell.transforms.layout import InputsAndTargets, Reshape, SortByLength, Transpose
from batchwell.transforms.multi_hot import MultiHot
from batchwell.transforms.noise import Noise
from batchwell.transforms.pad import Pad
from batchwell.transforms.per_example import PerExample
from batchwell.transforms.segments import SampleSegments
from batchwell.transforms.slot import Slot
from batchwell.transforms.spec_augment import SpecAugment

__all__ = [
    "AddBoundaries",
    "BatchTransform",
    "Binarize",
    "Collate",
    "Compose",
    "ConvReshape",
    "Deltas",
    "Dequantize",
    "Fbank",
    "FrameLabels",
    "InputsAndTargets",
    "MultiHot",
    "Noise",
    "Normalize",
    "Pad",
    "PadAlignment",
    "PerExample",
    "RandomTransform",
    "Reshape",
    "SampleSegments",
    "Slot",
    "SortByLength",
    "SpecAugment",
    "StripBoundaries",
    "Subsample",
    "Transform",
    "Transpose",
    "UniformAlignment",
    "WindowFeatures",
]
