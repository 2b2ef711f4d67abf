"""The one policy for trying a remote request again."""

from collections.abc import Callable
from typing import TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

MAX_TRIES = 4

_FIRST_WAIT_S = 0.5

_Result = TypeVar("_Result")


def with_retries(action: Callable[[], _Result], is_transient: Callable[[Exception], bool]) -> _Result:
    """Calls `action` again after each transient error, with waits that double. Raises the last error."""
    policy = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Exception) and is_transient(error)),
        stop=stop_after_attempt(MAX_TRIES),
        wait=wait_exponential(_FIRST_WAIT_S),
        reraise=True,
    )
    return policy(action)
