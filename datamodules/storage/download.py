"""Verified downloads."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from batchwell.files import write_whole

log = logging.getLogger(__name__)

_TIMEOUT_S = 20


class Mirror(NamedTuple):
    """An address of a file, with a step that turns what it serves into the published form, if that differs."""

    url: str
    convert: Callable[[Path], None] | None = None


def download(mirrors: Sequence[Mirror], target: Path, verify: Callable[[Path], None]) -> list[str]:
    """Tries the mirrors in turn, until one gives a file for which `verify` raises no ValueError.

    Returns:
        Why each mirror that was tried failed. `target` exists only if one succeeded.
    """
    import pooch

    fetch = pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=_TIMEOUT_S)
    failures = []
    for mirror in mirrors:
        log.info("Downloading %s", mirror.url)
        try:
            with write_whole(target) as partial:
                fetch(mirror.url, str(partial), None)
                if mirror.convert:
                    mirror.convert(partial)
                verify(partial)
        except (OSError, ValueError) as error:  # the errors of requests are OSErrors
            failures.append(f"{mirror.url}: {_reason(error)}")
        else:
            return failures
    with suppress(OSError):
        target.parent.rmdir()  # only if it is empty
    return failures


def _reason(error: Exception) -> str:
    from requests import HTTPError, RequestException

    if isinstance(error, HTTPError) and error.response is not None:
        return f"HTTP {error.response.status_code}"
    if isinstance(error, RequestException):
        return f"no connection, or a broken one ({type(error).__name__})"
    return str(error) if isinstance(error, OSError) else "what it served is not the published file"
