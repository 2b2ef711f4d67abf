"""Verified downloads."""

import gzip
import logging
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit
from urllib.request import url2pathname

from batchwell.datamodules.storage.servers import with_retries
from batchwell.saving.redaction import redact
from batchwell.saving.whole_files import write_whole

log = logging.getLogger(__name__)

TIMEOUT_S = 20

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class Mirror(NamedTuple):
    """An address of a file, with a step that turns what it serves into the published form, if that differs."""

    url: str
    convert: Callable[[Path], None] | None = None


def download(mirrors: Sequence[Mirror], target: Path, verify: Callable[[Path], None]) -> list[str]:
    """Tries the mirrors in turn, until one gives a file for which `verify` raises no ValueError.

    Those whose failure is transient get further rounds.

    Returns:
        Why each mirror failed, or nothing if one succeeded. `target` exists only then.
    """
    failures, pending = {}, list(mirrors)

    def try_pending() -> None:
        for mirror in list(pending):
            try:
                return _fetch(mirror, target, verify)
            except (OSError, ValueError) as error:  # the errors of requests are OSErrors
                failures[mirror.url] = f"{redact(mirror.url)}: {failure_reason(error)}"
                if not is_transient(error):
                    pending.remove(mirror)
        raise FileNotFoundError(target)

    with suppress(FileNotFoundError):
        with_retries(try_pending, lambda error: isinstance(error, FileNotFoundError) and bool(pending))
        return []
    with suppress(OSError):
        target.parent.rmdir()  # only if it is empty
    return list(failures.values())


def _fetch(mirror: Mirror, target: Path, verify: Callable[[Path], None]) -> None:
    import pooch

    log.info("Downloading %s", redact(mirror.url))
    with write_whole(target) as partial:
        if mirror.url.startswith("file:"):
            shutil.copyfile(url2pathname(urlsplit(mirror.url).path), partial)
        else:
            pooch.HTTPDownloader(progressbar=True, chunk_size=2**16, timeout=TIMEOUT_S)(mirror.url, str(partial), None)
        # A server may send a .gz file as `Content-Encoding: gzip`, and it then arrives unpacked.
        if target.suffix == ".gz" and not (content := partial.read_bytes()).startswith(b"\x1f\x8b"):
            partial.write_bytes(gzip.compress(content, compresslevel=1))
        if mirror.convert:
            mirror.convert(partial)
        verify(partial)


def is_transient(error: Exception) -> bool:
    """Whether another try might succeed."""
    from requests import exceptions

    if isinstance(error, exceptions.HTTPError):
        return error.response is not None and error.response.status_code in _TRANSIENT_STATUSES
    # A host that never answered has had its wait, and a bad certificate stays bad.
    broken = (exceptions.ConnectionError, exceptions.ChunkedEncodingError, exceptions.ReadTimeout)
    return isinstance(error, broken) and not isinstance(error, exceptions.ConnectTimeout | exceptions.SSLError)


def failure_reason(error: Exception) -> str:
    """Why a download failed, in a few words."""
    from requests import HTTPError, RequestException

    if isinstance(error, HTTPError) and error.response is not None:
        if error.response.status_code == 401:
            return "HTTP 401 (a run saves no login: give it in the URL or in ~/.netrc)"
        return f"HTTP {error.response.status_code}"
    if isinstance(error, RequestException):
        return f"no connection, or a broken one ({type(error).__name__})"
    return str(redact(str(error))) if isinstance(error, OSError) else "what it served is not the published file"
