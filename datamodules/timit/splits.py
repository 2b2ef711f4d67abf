"""Which of TIMIT's utterances make up each split."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from batchwell.datamodules.options import Split
from batchwell.datamodules.speech.audio import IncompleteCorpusError
from batchwell.datamodules.timit.tree import TimitFiles
from batchwell.errors.arguments import one_of

# The core test set of the corpus's own documentation, and the development set that Kaldi made the convention.
_CORE_TEST_SPEAKERS = """
    fdhc0 felc0 fjlm0 fmgd0 fmld0 fnlp0 fpas0 fpkt0 mbpm0 mcmj0 mdab0 mgrt0 mjdh0 mjln0 mjmp0 mklt0 mlll0 mlnt0
    mnjm0 mpam0 mtas1 mtls0 mwbt0 mwew0
"""
_DEV_SPEAKERS = """
    fadg0 faks0 fcal1 fcmh0 fdac1 fdms0 fdrw0 fedw0 fgjd0 fjem0 fjmg0 fjsj0 fkms0 fmah0 fmml0 fnmr0 frew0 fsem0
    majc0 mbdg0 mbns0 mbwm0 mcsh0 mdlf0 mdls0 mdvc0 mers0 mgjf0 mglb0 mgwt0 mjar0 mjfc0 mjsw0 mmdb1 mmdm2 mmjr0
    mmwh0 mpdf0 mrcs0 mreb0 mrjm4 mrjr0 mroa0 mrtk0 mrws1 mtaa0 mtdt0 mteb0 mthc0 mwjg0
"""

CORE_TEST_SPEAKERS = tuple(_CORE_TEST_SPEAKERS.split())
DEV_SPEAKERS = tuple(_DEV_SPEAKERS.split())
SA_SENTENCES = ("sa1", "sa2")  # every speaker reads these two, beside eight others

_STANDARD_HELD_OUT = frozenset(CORE_TEST_SPEAKERS + DEV_SPEAKERS)


class TimitSplits:
    """The standard split by speaker, or one with the user's own held-out speakers."""

    def __init__(
        self,
        test_set: Literal["core", "complete"],
        val_speakers: Sequence[str] | None,
        test_speakers: Sequence[str] | None,
        include_sa: bool,
    ) -> None:
        one_of("test_set", test_set, ("core", "complete"))
        self.test_set, self.include_sa = test_set, include_sa
        given = {"val": val_speakers, "test": test_speakers}
        self.named = {split: _speaker_names(names) for split, names in given.items() if names is not None}
        if shared := sorted({*self.named.get("val", ())} & {*self.named.get("test", ())}):
            raise ValueError(f"val_speakers and test_speakers both name {', '.join(shared)}. Keep each in one.")

    @property
    def options(self) -> dict[str, Any]:
        """The choices, in plain values."""
        named = {f"{split}_speakers": names for split, names in self.named.items()}
        return {"test_set": "chosen" if "test" in self.named else self.test_set, "include_sa": self.include_sa, **named}

    def choose(self, corpus: list[TimitFiles], split: Split, root: Path) -> list[TimitFiles]:
        """The utterances of a split, which must not be empty."""
        split = "test" if split == "predict" else split
        present = sorted({files.speaker for files in corpus})
        listing = ", ".join(present[:16]) + (" ..." if len(present) > 16 else "")
        # A misspelt test speaker would stay in training, so that split checks both lists.
        for name in self.named if split == "train" else self.named.keys() & {split}:
            if absent := sorted({*self.named[name]} - {*present}):
                raise IncompleteCorpusError(
                    f"{name}_speakers names {', '.join(absent)}, but {root} has only {listing}."
                )
        if chosen := self._members(corpus, split):
            return chosen
        raise FileNotFoundError(
            f"The {split} split is empty: none of the {len(present)} speakers under {root} belongs to it. For a "
            f"partial copy, set val_speakers and test_speakers to some, but not all, of {listing}."
        )

    def standard_sizes(self, corpus: list[TimitFiles]) -> tuple[int, ...]:
        """How many utterances the standard train, val and test splits have in a copy, whatever the user's choices."""
        standard = TimitSplits(self.test_set, None, None, include_sa=False)
        return tuple(len(standard._members(corpus, split)) for split in ("train", "val", "test"))

    def _members(self, corpus: list[TimitFiles], split: str) -> list[TimitFiles]:
        kept = [files for files in corpus if self.include_sa or files.sentence not in SA_SENTENCES]
        return [files for files in kept if self._belongs(files, split)]

    def _belongs(self, files: TimitFiles, split: str) -> bool:
        if split in self.named:
            return files.speaker in self.named[split]
        if any(files.speaker in names for names in self.named.values()):
            return False
        if split == "val":
            return files.speaker in DEV_SPEAKERS
        if split == "test" and self.test_set == "core":
            return files.speaker in CORE_TEST_SPEAKERS
        return (files.under_test or files.speaker in _STANDARD_HELD_OUT) == (split == "test")


def _speaker_names(names: Sequence[str]) -> list[str]:
    """Names as they come from a flag or from the lines of a file, with blanks or a byte-order mark among them."""
    text = names if isinstance(names, str) else " ".join(names)
    return sorted({*re.findall(r"[^\s,\ufeff]+", text.lower())})
