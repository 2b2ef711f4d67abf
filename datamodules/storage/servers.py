"""Requests to servers: logged in, tried again, and reported without a secret."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import fsspec
from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from batchwell.datamodules.storage.credentials import WAYS_TO_GIVE_CREDENTIALS, Credentials
from batchwell.errors.extras import import_extra
from batchwell.saving.redaction import redact

REQUESTS_IN_FLIGHT = 32

_MAX_TRIES = 4
_FIRST_WAIT_S = 0.5

_Result = TypeVar("_Result")


def with_retries(action: Callable[[], _Result], is_transient: Callable[[Exception], bool]) -> _Result:
    """Calls `action` again after each transient error, with waits that double. Raises the last error."""
    policy = Retrying(
        retry=retry_if_exception(lambda error: isinstance(error, Exception) and is_transient(error)),
        stop=stop_after_attempt(_MAX_TRIES),
        wait=wait_exponential(_FIRST_WAIT_S),
        reraise=True,
    )
    return policy(action)


class Servers:
    """Keeps an fsspec file system for each process, host and login."""

    def __init__(self, options: Mapping[str, Any], credentials: Credentials) -> None:
        self._options, self._credentials = options, credentials
        self._file_systems: dict[tuple[int, str, str], Any] = {}

    def request(self, url: str, action: Callable[[Any, str], _Result]) -> _Result:
        """Calls `action` with the URL's file system and path. A missing or forbidden file is not tried again."""
        system = self._file_system(url)

        def attempt() -> _Result:
            try:
                return action(system, system._strip_protocol(self._credentials.signed(url)))
            except Exception as error:  # each file system has exceptions of its own
                failure = _without_secrets(url, error)
            raise failure  # out here, it has no context that could quote a secret

        return with_retries(attempt, lambda error: not isinstance(error, FileNotFoundError | PermissionError))

    def _file_system(self, url: str) -> Any:
        key = (os.getpid(), *self._credentials.account(url))  # connections do not survive a fork
        if key not in self._file_systems:
            url, options = self._credentials.connection(url, {"use_listings_cache": False, **self._options})
            if url.lower().startswith(("s3://", "s3a://")):
                import_extra("s3fs", "s3")
                # botocore's default of 10 connections would hold the requests back.
                pool_size = {"max_pool_connections": 2 * REQUESTS_IN_FLIGHT}
                options["config_kwargs"] = pool_size | options.get("config_kwargs", {})
            self._file_systems.setdefault(key, fsspec.url_to_fs(url, **options)[0])
        return self._file_systems[key]


def _without_secrets(url: str, error: BaseException) -> OSError:
    """The error to raise in place of a file system's own, if this try is the last."""
    # fsspec reports any failure of HTTP as a missing file, with the true one as its cause.
    if "http" in url.partition("://")[0] and error.__cause__:
        error = error.__cause__
    status, reason = getattr(error, "status", None), redact(f"{type(error).__name__}: {error}")
    if status in (401, 403):
        return PermissionError(f"Cannot read {url}: access is forbidden (HTTP {status}). {WAYS_TO_GIVE_CREDENTIALS}.")
    if isinstance(error, PermissionError) or type(error).__name__.endswith("CredentialsError"):
        return PermissionError(f"Cannot read {url}: {reason.rstrip('.')}. {WAYS_TO_GIVE_CREDENTIALS}.")
    if status == 404 or isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"Cannot read {url}: {reason}")
    return OSError(f"Cannot read {url} after {_MAX_TRIES} tries: {reason}. Check the connection and storage_options.")
