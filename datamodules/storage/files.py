"""Reads byte ranges of local files and of fsspec URLs. It keeps no file open between calls."""

import glob
import os
import posixpath
import re
import stat
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, TypeVar

import fsspec

from batchwell.datamodules.storage.credentials import WAYS_TO_GIVE_CREDENTIALS, Credentials
from batchwell.datamodules.storage.retries import MAX_TRIES, tries
from batchwell.errors.extras import import_extra
from batchwell.saving.plain import without_numpy
from batchwell.saving.redaction import redact

REQUESTS_IN_FLIGHT = 32

_FIRST_WAIT_SECONDS = 0.2
_LARGEST_REQUEST_BYTES = 8 << 20

Range = tuple[str, int, int]
"""A file's path or URL, an offset and a size."""

_Result = TypeVar("_Result")


def is_url(location: str) -> bool:
    """Whether fsspec is needed to reach this place."""
    return "://" in location


class Files:
    """The way to the data's files, usable from any thread and in forked or spawned workers.

    A failed remote request is tried `MAX_TRIES` times in all, unless the file is missing or forbidden.

    Args:
        options: Keyword arguments for the fsspec file system.
        credentials: The secrets of its URLs, each of which must first go through `credentials.strip`.
    """

    def __init__(self, options: Mapping[str, Any] | None = None, credentials: Credentials | None = None) -> None:
        self.options: dict[str, Any] = without_numpy(options or {})
        self.credentials = credentials or Credentials()
        self._file_systems: dict[tuple[int, str, str], Any] = {}

    def __reduce__(self) -> tuple[type["Files"], tuple[dict[str, Any], Credentials]]:
        return Files, (self.options, self.credentials)

    def info(self, location: str) -> dict[str, Any] | None:
        """A file's or folder's `type`, `size` and marks of change, or None if there is none."""
        try:
            if is_url(location):
                info: dict[str, Any] = self._request(location, lambda system, path: dict(system.info(path)))
                # To a web server, a folder is a page that lists it.
                return info | {"type": "directory"} if info.get("mimetype") == "text/html" else info
            status = Path(location).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        kind = "directory" if stat.S_ISDIR(status.st_mode) else "file"
        return {"type": kind, "size": status.st_size, "mtime": status.st_mtime_ns, "created": status.st_ctime_ns}

    def glob(self, pattern: str) -> dict[str, dict[str, Any] | None]:
        """Each match with its `info`, which is None for a broken link."""
        if not is_url(pattern):
            return {path: self.info(path) for path in glob.iglob(pattern, recursive=True)}  # noqa: PTH207 (absolute)

        def matches(system: Any, path: str) -> dict[str, dict[str, Any]]:
            if not (found := system.glob(path, detail=True)):  # which is also what a listing that failed gives
                with suppress(FileNotFoundError):
                    system.ls(re.split(r"[*[]", path)[0].rpartition("/")[0] + "/")
                found = system.glob(path, detail=True)
            return {pattern.removesuffix(path) + name: info for name, info in found.items()}

        # A web server's listing gives no sizes.
        found = self._request(pattern, matches)
        unsized = [url for url, info in found.items() if info["size"] is None]
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            return {**found, **dict(zip(unsized, pool.map(self.info, unsized), strict=True))}

    def read(self, location: str, offset: int, size: int) -> bytes:
        """One range. It is short where the file is."""
        if not is_url(location):
            return b"".join(_read_local([(location, offset, size)]))
        data: bytes = self._request(
            location, lambda system, path: system.cat_file(path, start=offset, end=offset + size)
        )
        if len(data) > size:
            raise OSError(f"The server of {location} ignores range requests. Download the shards first.")
        return data

    def read_many(self, ranges: Iterable[Range], *, remote: bool) -> Iterator[bytes | memoryview]:
        """The ranges in their order. If any may be `remote`, many requests are in flight at once."""
        return self._read_remote(ranges) if remote else _read_local(ranges)

    @contextmanager
    def local_copy(self, location: str, size: int, scratch: Path | None = None) -> Iterator[Path]:
        """The file itself if it is local, or else a temporary download under `scratch`."""
        if not is_url(location):
            yield Path(location)
            return
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            path = Path(folder, posixpath.basename(location))
            with path.open("wb") as file:
                for offset in range(0, size, _LARGEST_REQUEST_BYTES):
                    file.write(self.read(location, offset, min(_LARGEST_REQUEST_BYTES, size - offset)))
            yield path

    def _read_remote(self, ranges: Iterable[Range]) -> Iterator[memoryview]:
        # Evaluation reads neighbours, which share a request.
        requests: list[Range] = []
        sizes: list[list[int]] = []
        for location, offset, size in ranges:
            last_location, last_offset, last_size = requests[-1] if requests else ("", 0, 0)
            if (location, offset) == (last_location, last_offset + last_size) and last_size < _LARGEST_REQUEST_BYTES:
                requests[-1] = (location, last_offset, last_size + size)
                sizes[-1].append(size)
            else:
                requests.append((location, offset, size))
                sizes.append([size])
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            for data, parts in zip(pool.map(lambda request: self.read(*request), requests), sizes, strict=True):
                rest = memoryview(data)
                for size in parts:
                    yield rest[:size]
                    rest = rest[size:]

    def _request(self, url: str, action: Callable[[Any, str], _Result]) -> _Result:
        system = self._file_system(url)
        for _ in tries(_FIRST_WAIT_SECONDS):
            try:
                return action(system, system._strip_protocol(self.credentials.signed(url)))
            except Exception as error:  # each file system has exceptions of its own
                # fsspec reports any failure of HTTP as a missing file, with the true one as its cause.
                failure = error.__cause__ if "http" in url.partition("://")[0] and error.__cause__ else error
            # Raised out here, our errors have no cause that could quote a secret.
            status, reason = getattr(failure, "status", None), redact(f"{type(failure).__name__}: {failure}")
            if status in (401, 403):
                raise PermissionError(
                    f"Cannot read {url}: access is forbidden (HTTP {status}). {WAYS_TO_GIVE_CREDENTIALS}."
                )
            if isinstance(failure, PermissionError) or type(failure).__name__.endswith("CredentialsError"):
                raise PermissionError(f"Cannot read {url}: {reason.rstrip('.')}. {WAYS_TO_GIVE_CREDENTIALS}.")
            if status == 404 or isinstance(failure, FileNotFoundError):
                raise FileNotFoundError(f"Cannot read {url}: {reason}")
        raise OSError(f"Cannot read {url} after {MAX_TRIES} tries: {reason}. Check the connection and storage_options.")

    def _file_system(self, url: str) -> Any:
        key = (os.getpid(), *self.credentials.account(url))  # connections do not survive a fork
        if key not in self._file_systems:
            url, options = self.credentials.connection(url, {"use_listings_cache": False, **self.options})
            if url.lower().startswith(("s3://", "s3a://")):
                import_extra("s3fs", "s3")
                # botocore's default of 10 connections would hold the requests back.
                pool_size = {"max_pool_connections": 2 * REQUESTS_IN_FLIGHT}
                options["config_kwargs"] = pool_size | options.get("config_kwargs", {})
            self._file_systems.setdefault(key, fsspec.url_to_fs(url, **options)[0])
        return self._file_systems[key]


def _read_local(ranges: Iterable[Range]) -> Iterator[bytes]:
    for path, parts in groupby(ranges, itemgetter(0)):
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (a Path costs more than the read)
            for _, offset, size in parts:
                file.seek(offset)
                yield file.read(size)
