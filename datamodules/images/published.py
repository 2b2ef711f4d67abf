"""The parent of the datamodules that read a benchmark's published files."""

from abc import abstractmethod
from dataclasses import replace
from pathlib import Path
from typing import Any

from batchwell.datamodules.images.base import ImageDataModule
from batchwell.datamodules.images.dataset import ImageDataset, Part
from batchwell.datamodules.images.published_files import Publication, PublishedFiles
from batchwell.datamodules.options import Split
from batchwell.datamodules.storage.folders import data_folder
from batchwell.scores.facts.images import ImageFacts


class PublishedImageDataModule(ImageDataModule):
    """A subclass describes its files in `_publication`, and states its options with their published defaults."""

    _provenance = "published"

    def __init__(self, data_dir: str | Path | None, download: bool, mirrors: list[str] | None, **options: Any) -> None:
        super().__init__(**options)
        self.data_dir = data_folder(data_dir)
        self._files = PublishedFiles(self._publication, self.data_dir, self.cache_dir, download, mirrors)
        self._has_val_part = "val" in self._publication.parts

    @property
    @abstractmethod
    def _publication(self) -> Publication: ...

    def prepare_split(self, split: Split) -> None:
        self._files.prepare(self._part_of(split))

    def open_part(self, part: Part) -> ImageDataset:
        return self._files.open(part, origin=f"{self.name} {part}")

    def _facts(self) -> ImageFacts:
        seed = self._publication.shuffle_seed
        return replace(super()._facts(), altered_files=self._files.altered, published_shuffle_seed=seed)
