"""Which files, and which of their videos, make up each split."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from batchwell.datamodules.options import Split
from batchwell.datamodules.storage.files import Files, locate
from batchwell.datamodules.storage.shards import Shard, find_shards
from batchwell.datamodules.youtube8m.corpus import Corpus
from batchwell.datamodules.youtube8m.options import FileEntries
from batchwell.datamodules.youtube8m.shards import VIDEO_FORMATS
from batchwell.datamodules.youtube8m.split_index import SplitIndex
from batchwell.saving.plain import without_numpy


class SplitFiles:
    """The options `train_files`, `val_files`, `test_files` and `predict_files` by split, and `val_share`.

    Attributes:
        entries: Each split's globs, files, folders and file lists, without their secrets.
        held_out: The splits that are a share of the training files.
    """

    def __init__(self, storage: Files, files: Mapping[Split, FileEntries], val_share: float) -> None:
        if not 0 <= val_share < 1:
            raise ValueError(f"val_share must be from 0 to below 1, but got {val_share}.")
        if val_share and files["val"]:
            raise ValueError("val_share holds validation out of training. Set val_files to null, or val_share to 0.")
        self.storage = storage
        self.entries = {split: self._entries_of(option) for split, option in files.items()}
        validation: list[Split] = ["val", "test"] if files["test"] is None else ["val"]
        self.entries |= dict.fromkeys(validation, self.entries["train" if val_share else "val"])
        self.held_out = validation if val_share else []

    def find(self, split: Split, data_dir: str, corpus: Corpus) -> list[Shard]:
        """The shards of a split."""
        if corpus.archive_folder and self.storage.stamp(unpacked := locate(data_dir, corpus.archive_folder)):
            data_dir = unpacked
        try:
            return find_shards(self.storage, data_dir, self.entries[split], VIDEO_FORMATS)
        except FileNotFoundError as error:
            option = "train" if split in self.held_out else split
            other_way = ", or val_files to null" if option == "val" else f". {corpus.ways_to_get_shards}"
            raise FileNotFoundError(
                f"{error} Set data_dir and {option}_files to your {corpus.facts.name} shards{other_way}."
            ) from error

    def used_videos(self, split: Split, index: SplitIndex, val_share: float) -> NDArray[np.bool_]:
        """A mask of the videos in a split's shards that belong to it."""
        if not val_share or split not in ("train", *self.held_out):
            return np.ones(len(index), bool)
        if index.faults:
            raise ValueError(
                f"val_share goes by each video's place in its shard, which a skipped record shifts: "
                f"{index.faults[0]}. Fetch that shard again, exclude it, or use val_files."
            )
        # By its key, a video stays on its side whichever other shards are there.
        is_held_out = index.video_keys() / 2.0**64 < val_share
        return ~is_held_out if split == "train" else is_held_out

    def _entries_of(self, option: str | Path | Sequence[str | Path] | None) -> list[str]:
        entries = [option] if isinstance(option, str | Path) else without_numpy(option) or []
        return [self._without_secrets(str(entry)) for entry in entries]

    def _without_secrets(self, entry: str) -> str:
        location = entry.removeprefix("!")
        return entry.removesuffix(location) + self.storage.credentials.strip(location)
