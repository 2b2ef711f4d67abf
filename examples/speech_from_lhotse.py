"""Lhotse's cuts in `SpeechDataModule`, one utterance per supervision. The recording is made up."""

from collections.abc import Iterator

import numpy as np
import soundfile
from lhotse import CutSet, Recording, RecordingSet, SupervisionSegment, SupervisionSet

from batchwell.datamodules import SpeechDataModule


def entries_of(cuts: CutSet) -> Iterator[dict[str, object]]:
    """The dicts of plain cuts. Mixed, padded or perturbed ones have no file of their own: use `save_audios` first."""
    for cut in cuts:
        for segment in cut.supervisions:
            source = next(source for source in cut.recording.sources if segment.channel in source.channels)
            if source.type != "file" or cut.recording.transforms:
                raise ValueError(f"The cut {cut.id} is not a plain part of a file.")
            yield {
                "audio_filepath": source.source,
                "channel": source.channels.index(segment.channel),
                "offset": cut.start + segment.start,
                "duration": segment.duration,
                **{name: getattr(segment, name) for name in ("id", "text", "speaker")},
            }


soundfile.write("call.wav", np.random.default_rng(0).normal(0, 0.1, (48_000, 2)), 16_000)
segments = [
    SupervisionSegment("first", "call", start=0.5, duration=1, channel=0, text="hello", speaker="caller"),
    SupervisionSegment("second", "call", start=1.75, duration=0.75, channel=1, text="hi there", speaker="agent"),
]
# For real ones: CutSet.from_file("cuts.jsonl.gz")
cuts = CutSet.from_manifests(
    RecordingSet.from_recordings([Recording.from_file("call.wav")]), SupervisionSet.from_segments(segments)
).trim_to_supervisions(keep_overlapping=False)

data = SpeechDataModule(list(entries_of(cuts)), units="words", features="waveform")
data.prepare_data()
data.setup("fit")
batch = next(iter(data.train_dataloader()))
print(batch["text"], batch["speaker"], batch["waveform"].shape)
