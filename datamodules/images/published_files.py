"""A benchmark's published files: finding or fetching them, telling what they are, and caching them parsed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from batchwell.datamodules.images.dataset import Arrays, ImageDataset, Part, with_channel_axis
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.download import Mirror, download
from batchwell.datamodules.storage.table import Table, TableWriter

CACHE_VERSION = 2

Parsed = tuple[Mapping[Part, Arrays], str]  # a file's fields for each part that it holds, and its digest


@dataclass(frozen=True)
class PublishedFile:
    """One file of a benchmark.

    Attributes:
        name: Its name as downloaded.
        digest: What `parse` gives for the genuine file, however that is packed or spelt.
        parse: Reads it.
        mirrors: Where to get it, best first.
    """

    name: str
    digest: str
    parse: Callable[[Path], Parsed]
    mirrors: Sequence[Mirror]


@dataclass(frozen=True)
class Publication:
    """How a benchmark's images are published.

    Attributes:
        parts: The files of each part.
        folders: Where within `data_dir` they may lie, besides directly in it. Downloads go to the first.
        shuffle_seed: What permutes the training images before some are held out, if anything does.
        lookalikes: The digests of files that have the same names, each with the name of its dataset.
    """

    parts: Mapping[Part, Sequence[PublishedFile]]
    folders: Sequence[str]
    shuffle_seed: int | None = None
    lookalikes: Mapping[str, str] = field(default_factory=dict)

    @property
    def files(self) -> list[PublishedFile]:
        """Each file once, though it may hold several parts."""
        return list({file.name: file for files in self.parts.values() for file in files}.values())


class PublishedFiles:
    """The files of one benchmark, as they lie on this machine. The arguments are its datamodule's."""

    def __init__(
        self, publication: Publication, data_dir: Path, cache_dir: Path, download: bool, mirrors: Sequence[str] | None
    ) -> None:
        self.publication, self.data_dir, self.cache_dir = publication, data_dir, cache_dir
        self.download, self.mirrors = download, mirrors
        self._usual_folder = data_dir / publication.folders[0]
        self._is_altered: dict[str, bool] = {}

    def prepare(self, part: Part) -> None:
        """Makes sure that a part's files are on disk and parsed."""
        for file in self.publication.parts[part]:
            if self.download and self._find(file) is None and (failures := self._download(file)):
                raise FileNotFoundError("\n  ".join([f"{self._missing(part)} These downloads failed:", *failures]))
        for file in self.publication.parts[part]:
            path = self._require(file, part)
            self._entry(file, path).build(partial(self._parse, file, path))

    def open(self, part: Part, origin: str) -> ImageDataset:
        """The columns of a prepared part's files, side by side."""
        tables = [self._open_file(file, part) for file in self.publication.parts[part]]
        columns = {name: column for table in tables for name, column in table.columns.items()}
        for name, column in columns.items():
            if len(column) != (count := len(columns["image"])):
                raise ValueError(f"There are {count} images but {len(column)} of {name!r}; the files do not match.")
        dataset = ImageDataset(columns, origin=origin)
        dataset.watched_files = [path for table in tables for path in table.watched_files]
        return dataset

    @property
    def altered(self) -> tuple[str, ...]:
        """The names of the opened files that are not the published ones."""
        return tuple(file.name for file in self.publication.files if self._is_altered.get(file.name))

    def _open_file(self, file: PublishedFile, part: Part) -> Table:
        path = self._require(file, part)
        table = Table.open(self._entry(file, path).open() / part)
        if other := self.publication.lookalikes.get(table.fingerprint):
            raise ValueError(
                f"{path} belongs to {other}, whose files have the same names. "
                f"Use another data_dir, or put the right files in {self._usual_folder}."
            )
        self._is_altered[file.name] = table.fingerprint != file.digest
        return table

    def _find(self, file: PublishedFile) -> Path | None:
        plain = file.name.removesuffix(".gz")
        # Some unpackers restore the dotted name that MNIST's gzip headers hold.
        names = [name + suffix for name in (plain, plain.replace("-idx", ".idx")) for suffix in ("", ".gz")]
        paths = (self.data_dir / folder / name for folder in (*self.publication.folders, ".") for name in names)
        return next((path for path in paths if path.is_file()), None)

    def _require(self, file: PublishedFile, part: Part) -> Path:
        if (path := self._find(file)) is None:
            raise FileNotFoundError(self._missing(part))
        return path

    def _entry(self, file: PublishedFile, path: Path) -> CacheEntry:
        return CacheEntry(self.cache_dir, "images", version=CACHE_VERSION, sources=[path], options=file.name)

    def _missing(self, part: Part) -> str:
        absent = [file for file in self.publication.files if self._find(file) is None]
        needed = " and ".join(file.name for file in absent if file in self.publication.parts[part])
        others = ", ".join(file.name for file in absent if file not in self.publication.parts[part])
        message = (
            f"Found no {needed} under {self.data_dir}. Put them, packed or not, in {self._usual_folder}, "
            "or set data_dir to where they are."
        )
        return f"{message} Other splits also need {others}." if others else message

    def _download(self, file: PublishedFile) -> list[str]:
        def verify(path: Path) -> None:
            if file.parse(path)[1] != file.digest:
                raise ValueError("wrong digest")

        mirrors = file.mirrors
        if self.mirrors is not None:
            mirrors = [Mirror(f"{url.rstrip('/')}/{file.name}") for url in self.mirrors]
        return download(mirrors, self._usual_folder / file.name, verify)

    def _parse(self, file: PublishedFile, path: Path, folder: Path) -> None:
        parts, digest = file.parse(path)
        for other in self.publication.files:
            if other.digest == digest != file.digest:
                raise ValueError(f"{path} holds the contents of {other.name}. Replace it with the real {file.name}.")
        for part, arrays in parts.items():
            (folder / part).mkdir()
            writer = TableWriter(folder / part)
            writer.append(with_channel_axis(arrays))
            writer.finish(fingerprint=digest)
