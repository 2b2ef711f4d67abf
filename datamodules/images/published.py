"""A benchmark's published files: finding or fetching them, telling what they are, and caching them parsed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.storage.arrays import MappedArray
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.download import Mirror, download

CACHE_VERSION = 1


@dataclass(frozen=True)
class PublishedFile:
    """One file of a benchmark.

    Attributes:
        name: Its name as downloaded.
        digest: What `parse` gives for the genuine file, however that is packed or spelt.
        parse: Returns the file's arrays by name, and the digest of its content.
        mirrors: Where to get it, best first.
    """

    name: str
    digest: str
    parse: Callable[[Path], tuple[Mapping[str, NDArray[Any]], str]]
    mirrors: Sequence[Mirror]


@dataclass
class PublishedFiles:
    """The files of one benchmark, as they lie on this machine.

    Attributes:
        files: All of them, so that one saved under another's name is noticed.
        data_dir: The folder to search.
        folders: Where within it they may lie, besides directly in it. Downloads go to the first.
        cache_dir: Where the parsed arrays go.
        download: Whether to fetch a file that is not there.
        mirrors: Addresses of folders, to be tried instead of each file's own mirrors.
        lookalikes: The digests of files that have the same names, each with the name of its dataset.
    """

    files: Sequence[PublishedFile]
    data_dir: Path
    folders: Sequence[str]
    cache_dir: Path
    download: bool = True
    mirrors: Sequence[str] | None = None
    lookalikes: Mapping[str, str] = field(default_factory=dict)
    _is_genuine: dict[str, bool] = field(default_factory=dict)

    def prepare(self, *files: PublishedFile) -> None:
        """Makes sure that the files are on disk and parsed."""
        for file in files:
            if self.download and self._find(file) is None and (failures := self._download(file)):
                raise FileNotFoundError("\n  ".join([f"{self._missing(files)} These downloads failed:", *failures]))
        for file in files:
            self._entry(file, files).build(partial(self._parse, file))

    def open(self, *files: PublishedFile) -> dict[str, MappedArray]:
        """The arrays of prepared files."""
        arrays: dict[str, MappedArray] = {}
        for file in files:
            folder = self._entry(file).open()
            if (digest := (folder / "digest").read_text()) in self.lookalikes:
                raise ValueError(
                    f"{self._find(file)} belongs to {self.lookalikes[digest]}, whose files have the same names. "
                    f"Use another data_dir, or put the right files in {self.data_dir / self.folders[0]}."
                )
            self._is_genuine[file.name] = digest == file.digest
            arrays |= {path.stem: MappedArray(path) for path in sorted(folder.glob("*.npy"))}
        return arrays

    def departures(self) -> list[str]:
        """A sentence for each of the opened files that is not the published one."""
        altered = [file.name for file in self.files if not self._is_genuine.get(file.name, True)]
        return [f"{name} is not the published file." for name in altered]

    def name_of(self, benchmark: str) -> str:
        """What to call the opened files, which have the benchmark's name only if they are its own."""
        return benchmark if all(self._is_genuine.values()) else "unverified images"

    def _find(self, file: PublishedFile) -> Path | None:
        plain = file.name.removesuffix(".gz")
        # Some unpackers restore the dotted name that MNIST's gzip headers hold.
        names = [name + suffix for name in (plain, plain.replace("-idx", ".idx")) for suffix in ("", ".gz")]
        paths = (self.data_dir / folder / name for folder in (*self.folders, ".") for name in names)
        return next((path for path in paths if path.is_file()), None)

    def _entry(self, file: PublishedFile, wanted_with: Sequence[PublishedFile] = ()) -> CacheEntry:
        if (path := self._find(file)) is None:
            raise FileNotFoundError(self._missing(wanted_with or [file]))
        return CacheEntry(self.cache_dir, "images", version=CACHE_VERSION, sources=[path], options=file.name)

    def _missing(self, files: Sequence[PublishedFile]) -> str:
        names = " and ".join(file.name for file in files if self._find(file) is None)
        others = [file.name for file in self.files if file not in files and self._find(file) is None]
        return (
            f"Found no {names} under {self.data_dir}. Put them, packed or not, in {self.data_dir / self.folders[0]}, "
            "or set data_dir to where they are." + (f" Other splits also need {', '.join(others)}." if others else "")
        )

    def _download(self, file: PublishedFile) -> list[str]:
        def verify(path: Path) -> None:
            if file.parse(path)[1] != file.digest:
                raise ValueError("wrong digest")

        own = None if self.mirrors is None else [Mirror(f"{url.rstrip('/')}/{file.name}") for url in self.mirrors]
        return download(file.mirrors if own is None else own, self.data_dir / self.folders[0] / file.name, verify)

    def _parse(self, file: PublishedFile, folder: Path) -> None:
        path = self._find(file)
        assert path is not None
        arrays, digest = file.parse(path)
        for other in self.files:
            if other.digest == digest != file.digest:
                raise ValueError(f"{path} holds the contents of {other.name}. Replace it with the real {file.name}.")
        for name, array in arrays.items():
            np.save(folder / f"{name}.npy", array)
        (folder / "digest").write_text(digest)
