"""TIMIT's utterances as recordings, and their phones aligned with the frames."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from batchwell.datamodules.speech.audio import Clip
from batchwell.datamodules.speech.audio_source import AudioSource
from batchwell.datamodules.speech.phone_sets import PHONES
from batchwell.datamodules.speech.recording import Recording
from batchwell.datamodules.speech.source import Transcript
from batchwell.datamodules.timit.phone_labels import read_phone_labels
from batchwell.datamodules.timit.tree import TimitFiles

_KNOWN_PHONES = frozenset(PHONES)
_LONGEST_UNLABELLED_END_S = 1  # the longest in NLTK's sample is 0.18 s


def read_recording(files: TimitFiles) -> Recording:
    """Its `place` is its label file."""
    label_file, audio_file = files.require_paths()
    text = " ".join(read_phone_labels(label_file, _KNOWN_PHONES).phones)
    return Recording(files.id, Clip(str(audio_file)), text, files.speaker, str(label_file))


class TimitSource(AudioSource):
    """Gives each frame the phone at its centre."""

    exact_rate = True

    def transcripts(self, rows: Sequence[int], num_samples: Sequence[int]) -> Iterator[Transcript]:
        for recording, length in zip(map(self.listing.__getitem__, rows), num_samples, strict=True):
            labels = read_phone_labels(label_file := Path(recording.place), _KNOWN_PHONES)
            if labels.end > length + self.front_end.fbank.frame_size:
                raise ValueError(
                    f"{recording.clip.path} has {length:,} samples, but {label_file.name} runs to {labels.end:,}. "
                    "The audio is truncated, or the labels are another recording's. Copy both again."
                )
            if length - labels.end > _LONGEST_UNLABELLED_END_S * self.front_end.sample_rate:
                warnings.warn(
                    f"{label_file} ends at sample {labels.end:,} of {length:,}, so it may be truncated.", stacklevel=1
                )
            yield Transcript(recording.id, labels.phones, labels.positions_at(self.front_end.frame_centers(length)))
