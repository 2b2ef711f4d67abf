"""Where data and derived files live."""

import os
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import platformdirs

from batchwell.saving.private_folders import user_id


def data_folder(data_dir: str | Path | None) -> Path:
    """The argument, else `BATCHWELL_DATA`, else the user's data folder."""
    return Path(data_dir or os.environ.get("BATCHWELL_DATA") or platformdirs.user_data_dir("batchwell")).expanduser()


def cache_folder(cache_dir: str | Path | None) -> Path:
    """The argument, else `BATCHWELL_CACHE`, else the user's cache folder."""
    return Path(cache_dir or os.environ.get("BATCHWELL_CACHE") or platformdirs.user_cache_dir("batchwell")).expanduser()


def spare_folders(cache_dir: Path) -> list[Path]:
    """Private stand-ins for a cache that cannot be written, best first. Every rank arrives at the same ones."""
    name = f"spare-{user_id()}-{zlib.crc32(os.fsencode(cache_dir.absolute())):08x}"
    folders = [cache_dir / f"user-{user_id()}", Path(platformdirs.user_cache_dir("batchwell"), name)]
    with suppress(FileNotFoundError):  # no temporary folder can be written
        folders.append(Path(tempfile.gettempdir(), f"batchwell-{name}"))
    return folders
