"""AN4, by its published split."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from batchwell.datamodules.options import Split
from batchwell.datamodules.speech import an4_files
from batchwell.datamodules.speech.an4_files import digests_of, find_root, install, list_files, read_half
from batchwell.datamodules.speech.audio_datamodule import AudioDataModule
from batchwell.datamodules.speech.corpora import Corpus
from batchwell.datamodules.speech.recording import Recording
from batchwell.datamodules.storage.cache import CacheEntry
from batchwell.datamodules.storage.folders import data_folder
from batchwell.datamodules.storage.table import Table, write_table
from batchwell.scores.facts.speech import AN4_HALVES, AN4Facts, Digests
from batchwell.spelling import Units

VAL_SIZE = 100


class AN4DataModule(AudioDataModule):
    """The AN4 census corpus (Acero 1990; Carnegie Mellon University, free for any use with its notice).

    People spell out names, addresses and numbers. Of the 948 published training utterances, ESPnet's 100 are held out
    for validation and 848 are trained on; the test set has 130. Batches are those of `SpeechDataModule`.

    Args:
        data_dir: The corpus, or the folder above `an4`; by default `BATCHWELL_DATA`, else the user's data folder.
        units: What a label stands for: `characters` or `words`.
        download: Whether to fetch the corpus if it is not there.
        mirrors: Addresses of folders that hold `an4_sphere.tar.gz`, to be tried instead of the usual sources.
        **options: Those of `SpeechDataModule` for text and audio, and those of every datamodule.
    """

    def __init__(
        self,
        data_dir: str | Path | None = None,
        *,
        units: Units = "characters",
        download: bool = True,
        mirrors: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(units=units, **options)
        self.data_dir, self.download = data_folder(data_dir), download
        self.urls = an4_files.URLS if mirrors is None else [f"{url.rstrip('/')}/{an4_files.ARCHIVE}" for url in mirrors]

    def prepare_data(self) -> None:
        can_install = (self.download and self.urls) or (self.data_dir / an4_files.ARCHIVE).exists()
        if can_install and not find_root(self.data_dir) and (failures := install(self.data_dir, self.urls)):
            raise FileNotFoundError("\n  ".join([f"{self._missing()} These downloads failed:", *failures]))
        super().prepare_data()

    def prepare_split(self, split: Split) -> None:
        super().prepare_split(split)
        entry, recordings = self._digests_entry(split)
        entry.build(lambda folder: write_table(folder, [], digests_of(recordings)._asdict()))

    def corpora(self, split: Split) -> list[Corpus]:
        root, part = self._root(), "test" if split == "predict" else split
        files = list_files(root, AN4_HALVES[split])
        # The audio's names count too, since a copy may be converted to another format in place.
        options = [part, [recording.clip.path for recording in read_half(root, AN4_HALVES[split])]]
        return [Corpus(f"The {split} split of {root}", files, options, partial(_read_split, root, split))]

    def describe_corpus(self) -> dict[str, Any]:
        tables = {split: Table.open(self._digests_entry(split)[0].open()) for split in self.datasets}
        facts = AN4Facts(self._recording_counts(), {split: Digests(**table.facts) for split, table in tables.items()})
        return facts.described(dataset="AN4", **self._text_options())

    def _digests_entry(self, split: Split) -> tuple[CacheEntry, list[Recording]]:
        recordings = list(read_half(self._root(), AN4_HALVES[split]))
        files = [*list_files(self._root(), AN4_HALVES[split]), *(Path(recording.clip.path) for recording in recordings)]
        return CacheEntry(self.cache_dir, "speech/an4", version=2, sources=files), recordings

    def _root(self) -> Path:
        if (root := find_root(self.data_dir)) is None:
            raise FileNotFoundError(self._missing())
        return root

    def _missing(self) -> str:
        return (
            f"Found no AN4 under {self.data_dir}. Put its folder, with etc and wav, or {an4_files.ARCHIVE} there, "
            "or set data_dir to where it is."
        )


def _read_split(root: Path, split: Split) -> Iterator[Recording]:
    recordings = list(read_half(root, AN4_HALVES[split]))
    if AN4_HALVES[split] == "test":
        return iter(recordings)
    # ESPnet puts the speaker first in each id, sorts, and validates on the first ones.
    held_out = {*sorted(recordings, key=lambda recording: (recording.speaker, recording.id))[:VAL_SIZE]}
    return (recording for recording in recordings if (recording in held_out) == (split == "val"))
