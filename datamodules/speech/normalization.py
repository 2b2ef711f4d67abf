"""The mean and deviation of features: measuring them, and going from one pair to another."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from batchwell.batch.rows import UNCHANGED, Conversion

_LEAST_STD = 1e-5  # a feature that varies less is constant, and is left unscaled

Statistics = dict[str, list[float]]  # the `mean` and `std` of each feature
Normalization = Statistics | Literal["own", "speaker"] | None  # by given statistics, a split's own or each speaker's


def moments_of(features: NDArray[np.float32]) -> NDArray[np.float64]:
    """The count, the sum and the sum of squares of each feature, `[3, D]`."""
    precise = features.astype(np.float64)
    counts = np.full(features.shape[1], len(features))
    return np.stack([counts, precise.sum(0), np.einsum("td,td->d", precise, precise)])


def mean_and_std(moments: NDArray[np.float64]) -> NDArray[np.float32]:
    """Both, as `[2, D]`."""
    count, sums, squares = moments
    std = np.sqrt(np.maximum(squares / count - (sums / count) ** 2, 0))
    return np.array([sums / count, np.where(std < _LEAST_STD, 1, std)], np.float32)


def normalized_alone(features: NDArray[np.float32]) -> NDArray[np.float32]:
    """The features of an utterance that is its speaker's only one."""
    mean, std = mean_and_std(moments_of(features))
    return np.asarray((features - mean) / std)


def rescaling(applied: Statistics | None, wanted: Statistics | None) -> Conversion:
    """What turns features normalised by `applied` into features normalised by `wanted`."""
    if wanted is None or wanted == applied:
        return UNCHANGED
    mean, std = np.array(wanted["mean"]), np.array(wanted["std"])
    if applied is not None:
        mean, std = (mean - applied["mean"]) / applied["std"], std / applied["std"]
    return Conversion.standardize(mean, std)
