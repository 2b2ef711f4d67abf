"""Random numbers with an address: an example's noise depends on its key and index, and on nothing else."""

import hashlib
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

NoiseKey = tuple[int | str, ...]

# SplitMix64's constants. NumPy applies an array without axes in half the time of a scalar.
GOLDEN_GAMMA = np.array(0x9E3779B97F4A7C15, np.uint64)
_MULTIPLIERS = [np.array(value, np.uint64) for value in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)]
_SHIFTS = [np.array(value, np.uint64) for value in (30, 27, 31)]


class Noise:
    """Hands out random numbers for a whole batch at once, one row per example.

    Each call gives new numbers. A row's first values do not depend on how many are asked for, so
    noise sized by a batch's longest sequence is still the same in any batch.

    Args:
        index: The examples' indices, int64 `[B]`.
        key: Everything else that the numbers depend on. A loader uses `(seed, split, epoch)`, and
            `Compose` adds each transform's position.
    """

    def __init__(self, index: Tensor, key: NoiseKey = ()) -> None:
        self.index = index
        self.key = key
        self._num_draws = 0

    def seeds(self) -> NDArray[np.uint64]:
        """Draws one 64-bit seed per example, `[B]`."""
        stream = _stream(self.key, self._num_draws)
        self._num_draws += 1
        return split_mix(self.index.numpy(force=True).astype(np.uint64) * GOLDEN_GAMMA + stream)

    def words(self, count: int) -> NDArray[np.uint32]:
        """Draws uniform 32-bit words, `[B, count]`."""
        halves = self.seeds().view(np.uint32).reshape(-1, 2)
        # The counters are hashed already, so two rounds are enough; 32-bit lanes keep them in SIMD.
        words = _hashed_counters(1 << count.bit_length())[:count] ^ halves[:, :1]
        words *= np.uint32(0x7FEB352D)
        shifted = words >> np.uint32(16)
        words ^= shifted
        words *= halves[:, 1:] | np.uint32(1)
        words ^= np.right_shift(words, np.uint32(16), out=shifted)
        return words

    def uniform(self, count: int) -> Tensor:
        """Draws float32 values in [0, 1), `[B, count]`, on the CPU."""
        return torch.from_numpy((self.words(count) >> np.uint32(8)).astype(np.float32) * np.float32(2**-24))


@lru_cache(maxsize=256)
def _stream(key: NoiseKey, draw: int) -> np.uint64:
    digest = hashlib.blake2b("/".join(map(str, (*key, draw))).encode(), digest_size=8).digest()
    return np.uint64(int.from_bytes(digest, "little"))


@lru_cache(maxsize=8)
def _hashed_counters(count: int) -> NDArray[np.uint32]:
    return split_mix(np.arange(1, count + 1, dtype=np.uint64) * GOLDEN_GAMMA).astype(np.uint32)


def split_mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The output function of SplitMix64, in place."""
    state ^= state >> _SHIFTS[0]
    state *= _MULTIPLIERS[0]
    state ^= state >> _SHIFTS[1]
    state *= _MULTIPLIERS[1]
    state ^= state >> _SHIFTS[2]
    return state
