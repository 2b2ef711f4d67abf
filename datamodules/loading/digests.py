"""Short names for contents."""

import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.saving.plain import without_numpy


def digest(*parts: bytes | NDArray[Any]) -> str:
    """A short name for some contents."""
    return digest_stream(parts)


def digest_stream(parts: Iterable[bytes | NDArray[Any]]) -> str:
    """The same for contents that need not fit in memory."""
    hasher = hashlib.sha256()
    for part in parts:
        if getattr(part, "dtype", None) == np.dtype(object):  # its bytes are addresses
            part = repr(without_numpy(part)).encode()
        hasher.update(part if isinstance(part, bytes) else np.ascontiguousarray(part).data)
    return hasher.hexdigest()[:20]
