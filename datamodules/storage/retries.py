"""Trying a remote request again."""

import time
from collections.abc import Iterator

MAX_TRIES = 4


def tries(first_wait_s: float) -> Iterator[int]:
    """Yields once for each try. The waits between them double."""
    for number in range(MAX_TRIES):
        time.sleep(first_wait_s * 2 ** (number - 1) if number else 0)
        yield number
