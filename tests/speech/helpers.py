import torch

from batchwell.batch import Ragged
from tests.helpers import write_json_lines

UTTERANCE = "TRAIN/DR1/FVMH0/SX3"


def random_batch(frames=(9, 1, 14, 5), labels=(3, 1, 4, 0), width=6, num_phones=5):
    """A ragged batch with every field of an aligned one."""
    phonemes = [torch.randperm(num_phones)[:count] for count in labels]
    positions = [
        torch.randint(count, (length,)).sort().values if count else torch.full((length,), -100)
        for length, count in zip(frames, labels, strict=True)
    ]
    frame_labels = [own[where] if len(own) else where for own, where in zip(phonemes, positions, strict=True)]
    return {
        "features": Ragged.from_list([torch.randn(length, width) for length in frames]),
        "phonemes": Ragged.from_list(phonemes),
        "frame_labels": Ragged.from_list(frame_labels),
        "alignment": Ragged.from_list(positions),
        "id": [f"u{row}" for row in range(len(frames))],
        "index": torch.arange(len(frames)),
    }


def manifest_of(folder, path):
    """Lists the utterances below a folder of the synthetic corpus, as TIMITDataModule would."""
    entries = [
        {
            "audio_filepath": str(labels.with_suffix(".WAV")),
            "text": " ".join(labels.read_text().split()[2::3]),
            "id": f"{labels.parent.name}_{labels.stem}".lower(),
        }
        for labels in folder.rglob("S[IX]*.PHN")
    ]
    return write_json_lines(path, sorted(entries, key=lambda entry: entry["id"]))
